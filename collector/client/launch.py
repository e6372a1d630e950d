"""`with client.launch(...)`: a launch that the service decides on.

A job without a service uses this too, so the packets are imported only once there is a recorder.
"""

from typing import TYPE_CHECKING

from collector.client.frame import Frame, new_frame
from collector.client.interrupts import Block, let_through
from collector.errors import ServiceError
from collector.protocol.kinds import MAX_NAME_CHARS

if TYPE_CHECKING:
    from pathlib import Path

    from collector.client.recorder import Recorder
    from collector.protocol import packets

ANSWER_TIMEOUT_S = 2.0


class Launch:
    """Asks the kernel filter on entry, and reports the launch done on exit.

    `capture` says whether the launch is captured, and `output_dir` is then a folder of its own in
    the run. After the block, `should_stop` says whether the launch count is reached.
    """

    def __init__(self, recorder: "Recorder | None", name: str, device: int) -> None:
        self.capture = False
        self.output_dir: Path | None = None
        self.should_stop = False
        self._recorder = recorder
        self._name = name[:MAX_NAME_CHARS]
        self._device = device
        self._frame: Frame | None = None

    __enter__ = Block.__enter__
    __exit__ = Block.__exit__

    def _begin(self) -> None:
        recorder = self._recorder
        if recorder is None:
            return
        from pathlib import Path

        from collector.protocol import packets

        self._frame = frame = new_frame(recorder)
        if not recorder.gate.admits_launches(recorder.step):
            recorder.begin(frame, self._name, "api", asked=False)
            return
        reply = _ask(
            recorder,
            packets.Launch(
                name=self._name,
                device=self._device,
                step=recorder.step,
                in_range=recorder.scope().in_range,
            ),
        )
        if reply is None:
            recorder.writer.count("spans_dropped")
            return
        if isinstance(reply, packets.LaunchReply) and reply.capture:
            self.capture = True
            self.output_dir = Path(reply.output_dir) if reply.output_dir else None
        # The block is the host's side of the launch, so it is an API call and not a kernel.
        recorder.begin(frame, self._name, "api", asked=self.capture)

    def _end(self, error: BaseException | None) -> None:
        if self._frame is None:
            return
        from collector.protocol import packets

        recorder = self._frame.recorder
        recorder.end(self._frame, error)
        self._frame = None  # so that an interrupted wait for the answer is not repeated
        if recorder.options.launch_count is None:
            return  # the answer can only be no
        reply = _ask(recorder, packets.LaunchDone(device=self._device))
        self.should_stop = isinstance(reply, packets.LaunchDoneReply) and reply.terminate
        if self.should_stop and recorder.options.kill and error is None:
            recorder.end_job()


def _ask(recorder: "Recorder", request: "packets.Request") -> "packets.Reply | None":
    link = recorder.link
    if link.stalled or link.lost_at is not None:
        return None  # the job pays for a silent service once, not at every launch
    try:
        return link.ask(request, ANSWER_TIMEOUT_S)
    except ServiceError as error:
        let_through(error)
        return None
