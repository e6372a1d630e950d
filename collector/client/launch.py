"""`with client.launch(...)`: a launch that the service decides on.

A job without a service uses this too, so the packets are imported only once there is a recorder.
"""

from typing import TYPE_CHECKING

from collector.client.process.interrupts import Block, let_through
from collector.client.recording.open_span import OpenSpan, new_span
from collector.errors import ServiceError
from collector.vocabulary.kinds import MAX_NAME_CHARS

if TYPE_CHECKING:
    from pathlib import Path

    from collector.client.recording.recorder import Recorder
    from collector.protocol import packets

ANSWER_TIMEOUT_S = 2.0


class Launch:
    """A block around one launch, which the service may choose to capture.

    `capture` says whether it does, and `output_dir` is then a folder of its own in the run. After
    the block, `should_stop` says whether the launch count is reached.
    """

    def __init__(self, recorder: "Recorder | None", name: str, device: int) -> None:
        self.capture = False
        self.output_dir: Path | None = None
        self.should_stop = False
        self._recorder = recorder
        self._name = name[:MAX_NAME_CHARS]
        self._device = device
        self._span: OpenSpan | None = None

    __enter__ = Block.__enter__
    __exit__ = Block.__exit__

    def _begin(self) -> None:
        recorder = self._recorder
        if recorder is None:
            return
        from pathlib import Path

        from collector.protocol import packets

        self._span = span = new_span(recorder.root)
        if not recorder.gate.admits_launches(recorder.step):
            recorder.begin(span, self._name, "api", asked=False)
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
        recorder.begin(span, self._name, "api", asked=self.capture)

    def _end(self, error: BaseException | None) -> None:
        recorder = self._recorder
        if recorder is None or self._span is None:
            return
        from collector.protocol import packets

        recorder.end(self._span, error)
        self._span = None  # so that an interrupted wait for the answer is not repeated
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
