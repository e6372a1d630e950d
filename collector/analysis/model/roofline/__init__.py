"""What each call of an operator had to do, how long that took, and what a change would save.

`traffic.py` gives a call's FLOPs and bytes from its shapes. `calls.py` finds the calls of a few
steps with their times and bounds. `replay.py` runs those steps again with some calls changed.
"""
