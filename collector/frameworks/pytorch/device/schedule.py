"""Which steps have their kernels sampled, when the user has not named any.

It depends on nothing but the count of steps. So all ranks sample the same ones with no word
between them; else each would hold up the others in turn. And no slow step puts off the next sample.
"""

# A window's first step only leads in. Eight more follow, as loaders stall in rounds of 2, 4 or 8.
_STEPS = 9
_EARLY = (range(1, 3), *(range(first, first + _STEPS) for first in (4, 64, 256)))
_PERIOD = 1024


def is_sampled(count: int) -> bool:
    """For the step that follows `count` others. The first warms up, and is passed over."""
    if count >= _PERIOD:
        return count % _PERIOD < _STEPS
    return any(count in steps for steps in _EARLY)
