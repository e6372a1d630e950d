"""Measures what a job was doing in any stretch of time, and what differs between two stretches.

A *loop* is the thread of one process that takes the steps. A *lap* is a step together with what
came before it since the last one, so laps leave no time out. `findings/` judges what is measured.
"""
