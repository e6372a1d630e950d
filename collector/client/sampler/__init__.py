"""Ties time to lines: the Python stacks of operators, and samples of the time between them.

The work is done in `c/`, on a native thread that needs no GIL. Its files say how.
"""
