"""How a framework follows steps, and finds those of a job that marks none."""

from collections.abc import Callable

from collector.client.recording.found_steps import FoundSteps
from collector.client.recording.recorder import Recorder


class Steps:
    """The steps of an `Instrument`. `found` is for the framework to begin and advance."""

    def __init__(self, recorder: Recorder) -> None:
        self.found = FoundSteps(recorder)
        self._recorder = recorder

    @property
    def current(self) -> int:
        """Its number, or NONE between steps."""
        return self._recorder.step

    @property
    def are_marked(self) -> bool:
        """Whether the job uses `collector.step`, so that none are to be found."""
        return self._recorder.steps.are_marked

    def on_begin(self, listener: Callable[[], object]) -> None:
        """Has `listener` called on the job's thread, once a step is current."""
        self._recorder.steps.on_begin.append(listener)

    def on_end(self, listener: Callable[[], object]) -> None:
        """Has `listener` called on the job's thread, while the step that ends is still current."""
        self._recorder.steps.on_end.append(listener)
