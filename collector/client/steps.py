"""A process's step numbers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from collector.protocol.kinds import NONE
from collector.protocol.packets import Progress

if TYPE_CHECKING:
    from collector.client.recorder import Recorder


class Steps:
    """`on_begin` and `on_end` are called on the job's thread, while the step is current."""

    def __init__(self, recorder: "Recorder") -> None:
        self.has_any = False
        self.are_marked = False  # by the job itself, so that none need be found
        self.on_begin: list[Callable[[], None]] = []
        self.on_end: list[Callable[[], None]] = []
        self._recorder = recorder
        self._next = 0
        self._open: list[int] = []

    def enter(self, number: int | None, *, marked: bool = True) -> int:
        recorder = self._recorder
        if marked and not self.are_marked:
            self.are_marked, self._next, self._open = True, 0, []
        if not self.has_any and recorder.gate.counts_steps:
            recorder.send(Progress())
        number = self._next if number is None else number
        self._next, self.has_any = number + 1, True
        self._open.append(number)
        recorder.gate.begin_step(number)
        recorder.set_step(number)
        for callback in self.on_begin:
            callback()
        return number

    def leave(self, number: int, *, is_followed: bool = False) -> None:
        """If the next step begins at once, nobody needs to hear of the gap."""
        recorder = self._recorder
        for callback in self.on_end:
            callback()
        self._open.remove(number)
        was_last = recorder.gate.end_step(number)
        if not is_followed:
            recorder.set_step((self._open[-1:] or [NONE])[0])
        if was_last:
            recorder.send(Progress(done=True))
