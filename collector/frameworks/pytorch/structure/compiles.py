"""Records each of torch.compile's compilations and graph breaks, from dynamo's own books.

Those are private to torch, so each field is read as if it might be missing.
"""

import collections
import re
import sys
from time import monotonic_ns
from types import CodeType, FrameType
from typing import Any

from collector.client.instrument import Instrument, RLock
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import RECOMPILE_LIMIT

MAX_REASON_CHARS = 500
MAX_ROWS = 10_000
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_([0-9]+)")
_AROUND_A_GUARD = re.compile(r"^[0-9]+/[0-9]+: |  +# .*")  # its compilation's id, and its source


class Compiles:
    """Sends what is new in those books each time that it is asked to `poll`."""

    def __init__(self, instrument: Instrument) -> None:
        self._instrument = instrument
        self._lock = RLock()
        self._steps: collections.deque[tuple[int, int]] = collections.deque(maxlen=4096)
        # Those from before we attached are not ours to tell. The objects keep their ids taken.
        self._told = {id(each): each for each in _metrics()}
        self._breaks_told = len(_graph_breaks())
        self._places_told: set[tuple[object, ...]] = set()
        self._places: dict[str, tuple[object, ...]] = {}  # by dynamo's number for a function
        self._rows = 0
        instrument.on_change(self._note_step)

    def poll(self) -> None:
        """On any thread. Dynamo keeps only the latest 64 compilations."""
        with self._lock:
            metrics = _metrics()
            new = [each for each in metrics if id(each) not in self._told]
            self._told = {id(each): each for each in metrics}
            for each in new:
                self._add_compilation(each)

    def after_compiling(self) -> None:
        """On the thread that has compiled. A graph break does not say when it was found."""
        with self._lock:
            breaks = _graph_breaks()
            new, self._breaks_told = breaks[self._breaks_told :], len(breaks)
            for each in new:
                if each.graph_break and each.user_stack:
                    self._add_break(each)

    def reach_limit(self) -> None:
        """Dynamo has just refused to compile a function again. Its books have no entry for that."""
        stack_frame: FrameType | None = sys._getframe()
        while stack_frame is not None and stack_frame.f_code.co_name != "_compile":
            stack_frame = stack_frame.f_back
        names = stack_frame.f_locals if stack_frame else {}
        if isinstance(code := names.get("code"), CodeType):
            place = _plain(code.co_name), code.co_filename, code.co_firstlineno
            with self._lock:
                self.poll()
                reason = _brief(names.get("recompile_reason"))
                self._add(RECOMPILE_LIMIT, monotonic_ns(), None, *place, reason)

    def _note_step(self) -> None:
        self._steps.append((monotonic_ns(), self._instrument.steps.current))

    def _add_break(self, found: Any) -> None:
        own = [frame for frame in found.user_stack if "-packages/torch/" not in frame.filename]
        frame = (own or found.user_stack)[-1]
        place = _plain(frame.name), frame.filename, frame.lineno, _brief(found.reason)
        if place not in self._places_told:  # each recompilation finds it again
            self._places_told.add(place)
            self._add("graph break", monotonic_ns(), None, *place)

    def _add_compilation(self, metrics: Any) -> None:
        def field(name: str) -> Any:
            return getattr(metrics, name, None)

        event, reason = "compile", field("recompile_reason")
        if field("is_forward") is False:
            event = "backward"
        elif field("is_runtime"):
            event = "autotune"
        elif failure := field("fail_reason"):
            is_limit = "limit" in f"{field('fail_type')} {_brief(failure)}".lower()
            event = RECOMPILE_LIMIT if is_limit else "failed"
            reason = reason if is_limit and reason else failure
        elif reason or field("cache_size"):
            event = "recompile"
        began_ns = 1000 * (field("start_time_us") or 0) - self._instrument.process.epoch_offset_ns()
        began_ns = began_ns if field("start_time_us") else monotonic_ns()
        place: tuple[object, ...]
        place = _plain(field("co_name")), field("co_filename"), field("co_firstlineno")
        if number := str(field("compile_id") or "").partition("/")[0]:
            # Only a function's own compilations name it.
            place = self._places[number] = place if place[0] else self._places.get(number, place)
        self._add(event, began_ns, 1000 * (field("duration_us") or 0), *place, _brief(reason))

    def _add(self, event: str, time_ns: int, duration_ns: int | None, *texts: object) -> None:
        instrument = self._instrument
        if event == RECOMPILE_LIMIT:  # an older torch tells of it in both ways
            if (key := (event, *texts[:3])) in self._places_told:
                return
            self._places_told.add(key)
        step = next((step for at_ns, step in reversed(list(self._steps)) if at_ns <= time_ns), NONE)
        self._rows += 1
        if self._rows == MAX_ROWS:
            instrument.note(f"there were over {MAX_ROWS:,} compilations; the rest are not listed.")
        if self._rows < MAX_ROWS and instrument.records_step(step):
            when = {"time_ns": time_ns, "duration_ns": duration_ns}
            what = dict(zip(("function", "file", "line", "reason"), texts, strict=True))
            step_or_null = None if step == NONE else step
            instrument.add_row("torch_compiles", event=event, step=step_or_null, **when, **what)


def _brief(reason: object) -> str | None:
    """Its first line. Hints and tracebacks follow that."""
    first_line = str(reason or "").strip().partition("\n")[0]
    return _AROUND_A_GUARD.sub("", first_line)[:MAX_REASON_CHARS] or None


def _plain(function: str | None) -> str | None:
    return function and _RESUMED.sub(r"\1, after the break at line \2", function)


def _metrics() -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), "_compilation_metrics", ()))


def _graph_breaks() -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ()))
