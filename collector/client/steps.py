"""A process's step numbers."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from collector.client.frame import Frame
from collector.protocol.kinds import NONE
from collector.protocol.packets import Progress

if TYPE_CHECKING:
    from collector.client.recorder import Recorder


class Steps:
    """Numbers the steps, and keeps the recorder's current one. Each open step is known by a frame.

    `on_begin` and `on_end` are called on the job's thread, while the step is current.
    """

    def __init__(self, recorder: "Recorder") -> None:
        self.has_any = False
        self.are_marked = False  # by the job itself, so that none need be found
        self.on_begin: list[Callable[[], None]] = []
        self.on_end: list[Callable[[], None]] = []
        self._recorder = recorder
        self._next = 0
        self._open: dict[Frame, int] = {}

    def enter(self, frame: Frame, number: int | None, *, marked: bool = True) -> int:
        recorder = self._recorder
        if marked and not self.are_marked:
            self.are_marked, self._next, self._open = True, 0, {}
        if not self.has_any and recorder.gate.counts_steps:
            recorder.send(Progress())
        number = self._next if number is None else number
        self._next, self.has_any = number + 1, True
        self._open[frame] = number
        recorder.gate.begin_step(frame, number)
        recorder.set_step(number)
        for callback in self.on_begin:
            callback()
        return number

    def leave(self, frame: Frame, *, is_followed: bool = False) -> None:
        """It may be called again. If the next step begins at once, nobody hears of the gap."""
        recorder, gate = self._recorder, self._recorder.gate
        if frame in self._open:
            for callback in self.on_end:
                callback()
            gate.end_step(frame)
            self._open.pop(frame, None)
        if not is_followed:
            recorder.set_step([NONE, *self._open.values()][-1])
        if gate.has_end_to_tell:
            recorder.send(Progress(done=True))
            gate.has_end_to_tell = False
