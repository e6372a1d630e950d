"""The object through which a framework records."""

from collections.abc import Callable, Mapping
from typing import Any

from collector.capture.options import CaptureOptions
from collector.client.client import ambient
from collector.client.instrument.native_lane import NativeLane
from collector.client.instrument.process import Process
from collector.client.instrument.spans import Spans
from collector.client.instrument.steps import Steps
from collector.client.recording import dumps
from collector.client.recording.recorder import Recorder
from collector.client.sampler.source_text import SourceText, process_start_ns
from collector.protocol.packets import Note
from collector.vocabulary.warnings import kind_of


class Instrument:
    """A framework's handle on the recording of this process. Any thread may use it.

    `spans`, `steps` and `process` have the calls of those names. Rows, dumps and notes are here.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.spans = Spans(recorder)
        self.steps = Steps(recorder)
        self.process = Process(recorder)
        self._recorder = recorder

    @property
    def options(self) -> CaptureOptions:
        return self._recorder.options

    @property
    def is_recording(self) -> bool:
        """False while it is paused, on another rank than those chosen, or outside their steps."""
        recorder = self._recorder
        return recorder.gate.admits_all or recorder.gate.admits(recorder.step)

    @property
    def is_recording_launches(self) -> bool:
        """The same for operators and kernels, which `--steps` also leaves out between steps."""
        recorder = self._recorder
        return recorder.gate.admits_all or recorder.gate.admits_launches(recorder.step)

    def records_step(self, step: int) -> bool:
        """The same as `is_recording`, for a row about an earlier step."""
        return self._recorder.gate.admits(step)

    def on_change(self, listener: Callable[[], None]) -> None:
        """Has `listener` called, on any thread, when the step or the options have changed."""
        self._recorder.on_change.append(listener)

    def add_row(self, table: str, **row: object) -> None:
        """For a table of `vocabulary/stored_tables.py`. Times are on the monotonic clock."""
        self._recorder.add_row(table, **row)

    def add_rows(self, table: str, **columns: list[Any]) -> None:
        """Several rows, at the cost of one."""
        self._recorder.add_rows(table, **columns)

    def add_fact(self, name: str, value: str) -> None:
        """Says something of the whole process. `vocabulary/names.py` has the names."""
        self._recorder.add_row("facts", name=name, value=value)

    def keep_source_line(self, file: str, line: int) -> None:
        """Stores the text of a line that no stack may name. It reads the file."""
        if columns := SourceText(process_start_ns()).columns([(file, line)]):
            self._recorder.add_rows("source_lines", **columns)

    def note(self, warning: str) -> None:
        """Keeps a warning with the run."""
        self._recorder.send(Note(text=str(warning), kind=kind_of(warning)))

    def wants_dump(self, name: str) -> bool:
        """Asks the launch rule about a call that has no span, which then counts as a launch."""
        return dumps.is_captured(self._recorder, name)

    def dump(self, name: str, tensors: Mapping[str, Any], **fields: Any) -> int | None:
        """Copies tensors out, with more `fields` of a `Dump` packet.

        Returns the number of the call, or None if it was dropped and counted.
        """
        return dumps.send_dump(self._recorder, name, tensors, **fields)

    def native_lane(self) -> NativeLane:
        return NativeLane(self._recorder)


def current_instrument() -> Instrument | None:
    """One for the client behind `collector.span`. None if the process records nothing."""
    recorder = ambient._active()
    return None if recorder is None else Instrument(recorder)
