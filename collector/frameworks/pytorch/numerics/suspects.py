"""Above `--level op`, guesses which bad value a later one has come from.

Operators between two checks are not seen, so the trace breaks there. The *suspect* is a bad value
that the same module was given, or that one of its parts returned, in this step. One whose like has
been seen in a step that ended well is none.
"""

import threading

from collector.frameworks.pytorch.numerics.origins import Origin, likeliest

MAX_SITES = 1000


class _Thread(threading.local):
    """The suspect of each module that one thread is inside."""

    def __init__(self) -> None:
        self.inner: list[Origin | None] = []


class Suspects:
    """The suspect of the step, and of each module that is running."""

    def __init__(self) -> None:
        self._of_step: Origin | None = None
        self._thread = _Thread()
        self._seen: set[tuple[object, ...]] = set()
        self._harmless: set[tuple[object, ...]] = set()

    @property
    def current(self) -> Origin | None:
        inner = self._thread.inner
        return inner[-1] if inner else self._of_step

    def add(self, origin: Origin | None) -> None:
        if origin is None or origin.bad.is_mask or origin.site in self._harmless:
            return
        self._seen.add(origin.site)
        if inner := self._thread.inner:
            inner[-1] = likeliest([inner[-1], origin])
        else:
            self._of_step = likeliest([self._of_step, origin])

    def add_foreign(self, origin: Origin) -> None:
        """A collective of the backward pass, in which nothing bad has been seen yet."""
        self._of_step = self._of_step or origin

    def enter_module(self) -> int:
        """Returns what to leave it with."""
        self._thread.inner.append(None)
        return len(self._thread.inner) - 1

    def leave_module(self, depth: int) -> Origin | None:
        inner = self._thread.inner
        suspect = inner[depth] if depth < len(inner) else None
        del inner[depth:]
        return suspect

    def begin_step(self) -> None:
        if len(self._harmless) < MAX_SITES:
            self._harmless |= self._seen
        self._of_step, self._seen = None, set()
