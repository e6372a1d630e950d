"""`with client.launch(...)`: a launch that the service decides on."""

from pathlib import Path
from time import monotonic_ns
from typing import Self

from collector.client.frame import Frame
from collector.client.recorder import Recorder
from collector.client.writer import MAX_NAME_CHARS
from collector.errors import ServiceError
from collector.protocol import packets

ANSWER_TIMEOUT_S = 2.0


class Launch:
    """Asks the kernel filter on entry, and reports the launch done on exit.

    `capture` says whether the launch is captured, and `output_dir` is then a folder of its own in
    the run. After the block, `should_stop` says whether the launch count is reached.
    """

    def __init__(self, recorder: Recorder | None, name: str, device: int) -> None:
        self.capture = False
        self.output_dir: Path | None = None
        self.should_stop = False
        self._recorder = recorder
        self._name = name[:MAX_NAME_CHARS]
        self._device = device
        self._frame: Frame | None = None

    def __enter__(self) -> Self:
        recorder = self._recorder
        if recorder is None:
            return self
        if not recorder.gate.admits_launches(recorder.step):
            self._frame = recorder.begin(self._name, "api", asked=False)
            return self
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
            return self
        if isinstance(reply, packets.LaunchReply) and reply.capture:
            self.capture = True
            self.output_dir = Path(reply.output_dir) if reply.output_dir else None
        # The block is the host's side of the launch, so it is an API call and not a kernel.
        self._frame = recorder.begin(self._name, "api", asked=self.capture)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        recorder = self._recorder
        if recorder is None:
            return
        if self._frame is not None:
            recorder.end(self._frame, monotonic_ns())
            self._frame = None
        if recorder.options.launch_count is None:
            return  # the answer can only be no
        reply = _ask(recorder, packets.LaunchDone(device=self._device))
        self.should_stop = isinstance(reply, packets.LaunchDoneReply) and reply.terminate
        if self.should_stop and recorder.options.kill and error is None:
            recorder.end_job()


def _ask(recorder: Recorder, request: packets.Request) -> packets.Reply | None:
    link = recorder.link
    if link.stalled or link.lost_at is not None:
        return None  # the job pays for a silent service once, not at every launch
    try:
        return link.ask(request, ANSWER_TIMEOUT_S)
    except ServiceError:
        return None
