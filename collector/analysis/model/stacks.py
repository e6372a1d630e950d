"""Resolves one process's stacks and sites to the job's line and to modules."""

import collections
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from collector.analysis.reading.dataset import Dataset
from collector.vocabulary.frameworks import RUNS_BACKWARD
from collector.vocabulary.names import BY_FUNCTION, LINES
from collector.vocabulary.python_files import OPENERS, is_installed, is_machinery

NO_FILE = "it has no file"
NOT_KEPT = "its file had changed or was gone"
FIRST_LINE = "the whole function"

# Packages that torch and the collector work with.
_HELPERS = re.compile(
    r"-packages/(sympy|mpmath|jinja2|networkx|filelock|triton|typing_ext|attr/|msgpack)|^<attrs "
)
_MOST_FRAMES = 256
_CALLS_A_MODULE = re.compile(r"(^|/)torch/nn/modules/module\.py$|/structure/module_spans\.py$")
_TORCH = re.compile(r"(^|/)torch/|/torchinductor_|^<eval_with_key>|/collector/frameworks/")
_SAMPLES_KERNELS = "/collector/frameworks/pytorch/device/"
# Frames in which a thread waits for work that it has given to others, or for something to do.
_WAITS_FOR_OTHERS = re.compile(
    r"/(threading|selectors|subprocess|queue|socketserver)\.py$|/(multiprocessing|concurrent)/"
)


class Line(NamedTuple):
    """A line of source code."""

    file: str
    number: int
    function: str

    @property
    def where(self) -> str:
        return f"{self.file}:{self.number}"


class Module(NamedTuple):
    """One of a model's modules."""

    path: str
    type: str


class Stack(NamedTuple):
    """What matters of a Python stack, or of a chain of modules."""

    line: Line | None = None  # the job's: the innermost outside torch, numpy and Python itself
    own_line: Line | None = None  # the innermost in the user's own files
    innermost: Line | None = None
    imports: bool = False
    samples_kernels: bool = False  # the collector is at work in it
    modules: tuple[Module, ...] = ()  # the outermost first
    calls_model: Line | None = None  # the user's own line that calls the outermost module
    passes_torch: bool = False  # between `own_line` and its innermost frame

    @property
    def is_in_torch(self) -> bool:
        """Whether torch, or the collector's hooks in it, were called after the job's line."""
        return self.passes_torch and self.innermost != self.line

    @property
    def runs_backward(self) -> bool:
        innermost = self.innermost
        return innermost is not None and innermost.function.endswith(RUNS_BACKWARD)

    @property
    def waits_for_others(self) -> bool:
        return self.innermost is not None and bool(_WAITS_FOR_OTHERS.search(self.innermost.file))


class Site(NamedTuple):
    """Where a span comes from. In a backward pass, that is where its forward operator did."""

    stack: Stack = Stack()
    modules: tuple[Module, ...] = ()
    is_backward: bool = False
    stack_number: int | None = None


class Catalog:
    """One process's stacks and sites, by their numbers. One that was lost is an empty one."""

    def __init__(self, rows: Mapping[str, list[tuple[Any, ...]]], is_by_function: bool) -> None:
        self.is_by_function = is_by_function  # it is a trace's, which has no samples
        self._texts = {(file, line): text for file, line, text in rows["source_lines"]}
        self._stacks: dict[int | None, Stack] = {}
        self._frames = {number: rest for number, *rest in rows["python_frames"]}
        self.has_lines = any(None not in each[:2] for each in self._frames.values())
        self._callers: dict[int | None, int | None] = {}
        self._innermost: dict[int | None, int] = {}
        # A caller has a lower number than its callees. A flight recorder changes the rows' order.
        for number, caller, frame in sorted(rows["python_stacks"], key=lambda row: row[0] or 0):
            if number is not None and number not in self._callers:
                self._callers[number] = caller if caller in self._callers else None
                self._innermost[number] = frame
        self.sites = {
            number: Site(self.stack(stack), self.stack(modules).modules, bool(is_backward), stack)
            for number, stack, modules, is_backward in rows["span_sites"]
        }

    def stack(self, number: int | None) -> Stack:
        """Worked out when it is first asked for. Most are only of start-up, and never are."""
        pending = []
        while number not in self._stacks and number in self._callers:
            pending.append(number)
            number = self._callers[number]
        stack = self._stacks.get(number) or Stack()
        for each in reversed(pending):
            frame = self._frames.get(self._innermost[each])
            stack = self._stacks[each] = _called(
                stack, self._read_frame(*frame) if frame else Stack()
            )
        return stack

    def caller(self, number: int) -> int | None:
        return self._callers.get(number)

    def callers(self, number: int | None) -> Iterator[int]:
        """That stack, and each that it was called from in turn."""
        for _ in range(_MOST_FRAMES):
            if number is None or not self.stack(number).innermost:
                return
            yield number
            number = self._callers[number]

    def frames(self, number: int | None) -> list[Line]:
        """All of a stack's, the innermost first."""
        return [line for each in self.callers(number) if (line := self.stack(each).innermost)]

    def has_function(self, name: str) -> bool:
        """Whether any stack has a frame of it."""
        return any(each[2] == name for each in self._frames.values())

    def site(self, number: int) -> Site:
        return self.sites.get(number) or Site()

    def text(self, line: Line) -> str | None:
        text: str | None = self._texts.get((line.file, line.number))
        return text

    def statement(self, line: Line) -> str | None:
        """The line's text, after that of the lines which open a bracket just before it."""
        text, number = self.text(line), line.number - 1
        while text and (before := self._texts.get((line.file, number)) or "").endswith(OPENERS):
            text, number = before + text, number - 1
        return text

    def note(self, line: Line) -> str | None:
        """Why a line has less detail than others."""
        if self.is_by_function:
            return FIRST_LINE
        if self.text(line) is not None:
            return None
        if line.file.startswith("<"):
            return NO_FILE
        return NOT_KEPT if (line.file, line.number) in self._texts else "its text did not arrive"

    def _read_frame(self, file: str | None, number: int | None, function: str, type: str) -> Stack:
        """The stack of this frame alone."""
        if file is None or number is None:
            return Stack(modules=(Module(function or "", type or ""),))
        line = Line(file, number, function or "")
        is_the_jobs = not (is_machinery(file) or (self.is_by_function and _is_bare_machinery(file)))
        is_own = is_the_jobs and not is_installed(file) and self.note(line) != NO_FILE
        return Stack(
            line=line if is_the_jobs else None,
            own_line=line if is_own else None,
            innermost=line,
            imports=file.startswith("<frozen importlib"),
            samples_kernels=_SAMPLES_KERNELS in file,
            passes_torch=not is_the_jobs and bool(_TORCH.search(file)),
        )


def _called(caller: Stack, frame: Stack) -> Stack:
    if frame.line and not frame.own_line and caller.line:
        # The price of an import is the importing line's, and torch's helpers are part of torch.
        is_for_torch = caller.innermost != caller.line and _HELPERS.search(frame.line.file)
        frame = frame._replace(line=None) if caller.imports or is_for_torch else frame
    calls_a_module = frame.innermost and _CALLS_A_MODULE.search(frame.innermost.file)
    return Stack(
        frame.line or caller.line,
        frame.own_line or caller.own_line,
        frame.innermost,
        frame.imports or caller.imports,
        frame.samples_kernels or caller.samples_kernels,
        (*caller.modules[-255:], *frame.modules),
        caller.calls_model or (caller.own_line if calls_a_module else None),
        frame.passes_torch or (caller.passes_torch and not frame.own_line),
    )


def _is_bare_machinery(file: str) -> bool:
    """torch.profiler cuts from each path the folder that it was imported from."""
    package = file.partition("/")[0].removesuffix(".py")
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


_COLUMNS = {
    "python_frames": ("frame", "file", "line", "function", "class"),
    "python_stacks": ("stack", "caller", "frame"),
    "span_sites": ("site", "stack", "modules", "backward"),
    "source_lines": ("file", "line", "text"),
}


def catalogs(dataset: Dataset) -> dict[int, Catalog]:
    """By row of `dataset.clients`, for those that have any. Ask through `dataset.once`."""
    rows: dict[int, dict[str, list[tuple[Any, ...]]]] = {}
    for name, columns in _COLUMNS.items():
        for process, *row in _rows(dataset.table(name), "process", *columns):
            if process not in rows:
                rows[process] = collections.defaultdict(list)
            rows[process][name].append(tuple(row))
    facts = set(_rows(dataset.table("facts"), "process", "name", "value"))
    return {n: Catalog(own, (n, LINES, BY_FUNCTION) in facts) for n, own in rows.items()}


NO_CATALOG = Catalog(collections.defaultdict(list), False)


def _rows(table: pa.Table, *columns: str) -> list[tuple[Any, ...]]:
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))
