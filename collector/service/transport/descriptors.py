"""Keeps the last file descriptors free, for commands such as `status` and for the run's files.

A new descriptor gets the lowest free number. So the highest numbers are the reserve: they are used
only when all others are taken, and a client that would keep one is refused.
"""

import math
import os
import resource

RESERVE = 64


def _limit() -> float:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _reserve() -> float:
    return min(RESERVE, _limit() / 3)


def _lowest_free() -> float:
    try:
        fd = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return math.inf
    os.close(fd)
    return fd


def can_keep(held: list[int]) -> bool:
    """Whether a connection that holds these descriptors may stay, as a client."""
    return max(*held, _lowest_free()) < _limit() - _reserve()


def can_accept() -> bool:
    """Whether one more connection may come in, if only to be refused."""
    return _lowest_free() < _limit() - _reserve() / 2
