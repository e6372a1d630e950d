"""Finds the traces in what a user named, and reads each by its content."""

import collections
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from collector.errors import InputError
from collector.importers import ascend_dumps, ascend_rows, ascend_tasks, exported, sheets
from collector.importers.chrome import read_chrome
from collector.importers.files import Progress, TextFile
from collector.importers.finishing import finish
from collector.importers.trace import Trace

MAX_FILES = 100_000
MAX_DEPTH = 7
TIMELINE, TASKS, TASK_TIME, DUMPS = "timeline", "op_summary", "task_time", "dumps"
_ASCEND_TIMELINE = re.compile(r"trace_view|msprof_[0-9s]", re.IGNORECASE)
_NOT_TRACES = re.compile(r"profiler_(info|meta)|communication|manifest|sample|info\.json")
_SLICE = re.compile(r"_slice_[0-9]+|(?<=^msprof)(_[0-9]{1,6}){3}(?=\.)")


@attrs.define
class Source:
    """One process's files, by what each holds."""

    files: dict[str, list[Path]]
    notes: list[str] = attrs.field(factory=list)

    @property
    def paths(self) -> list[Path]:
        return list(itertools.chain(*self.files.values()))


def find_sources(paths: Sequence[Path]) -> list[Source]:
    by_folder: dict[Path, dict[Path, str]] = collections.defaultdict(dict)
    notes = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if not path.is_dir():
            by_folder[path.parent][path] = _content(path, is_named=True) or TIMELINE
            continue
        found = {each: _content(each, is_named=False) for each in _files_in(path)}
        if not any(found.values()):
            raise InputError(
                f"{path} holds no trace. Give a trace file, a folder of them, or the folder of "
                "msprof or torch_npu with its op_summary, kernel_details or timeline."
            )
        for each, content in found.items():
            if content:
                by_folder[each.parent][each] = content
            elif ".json" in each.name.lower() and not _NOT_TRACES.match(each.name):
                notes.append(f"{each} is not a trace, and was skipped.")
    dumps = collections.defaultdict(list)
    for files in by_folder.values():
        for each in [each for each, content in files.items() if content == DUMPS]:
            dumps[_process_folder(each)].append(each)
            del files[each]
    # torch_npu's folder has all that is in the msprof folder beside it, and more.
    preferred = {f.parent for f in by_folder if f.name == "ASCEND_PROFILER_OUTPUT"}
    sources = [
        source
        for folder, files in by_folder.items()
        if folder.name != "mindstudio_profiler_output" or folder.parent.parent not in preferred
        for source in _group(files)
    ]
    sources += [Source({DUMPS: own}) for own in dumps.values()]
    sources[0].notes += notes
    return sources


def _process_folder(dump: Path) -> Path:
    """One process's dumps lie in a numbered folder for each step."""
    return dump.parent.parent if dump.parent.name.isdecimal() else dump.parent


def _files_in(folder: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(folder):
        is_deep = len(Path(parent).relative_to(folder).parts) >= MAX_DEPTH
        folders[:] = [] if is_deep else sorted(filter(_is_shown, folders), key=_natural)
        if (count := count + len(names)) > MAX_FILES:
            raise InputError(f"{folder} has over {MAX_FILES:,} files. Name the traces in it.")
        files = (Path(parent, name) for name in sorted(filter(_is_shown, names), key=_natural))
        yield from filter(Path.is_file, files)


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(piece) * piece.isdecimal(), piece) for piece in re.split(r"([0-9]+)", name)]


def _table_of(keys: set[str]) -> str | None:
    if ascend_tasks.lists_tasks(keys):
        return TASK_TIME if "kernelname" in keys else TASKS
    return next((name for name, (needs, _) in ascend_rows.READERS.items() if needs <= keys), None)


def _content(path: Path, *, is_named: bool) -> str | None:
    if not path.is_file():
        return None  # a pipe can be read only once
    try:
        start = next(TextFile(path, block_bytes=1 << 18).blocks(), b"")
    except InputError:
        return None
    if ascend_dumps.is_dump(path, start) and b"\0" in start[:8]:
        return DUMPS
    if re.match(rb"\s*[\[{]", start):
        is_trace = re.search(rb'"(traceEvents|schemaVersion|ph)"\s*:', start, re.IGNORECASE)
        return TIMELINE if is_trace else None
    lines = start.decode(errors="replace").replace("\0", "").splitlines()[: sheets.HEADER_LINES]
    if header := sheets.find_header(lines, _table_of):
        return _table_of(set(map(sheets.key_of, header[2])))
    if is_named and (path.name.lower().endswith((".csv", ".csv.gz")) and start.strip()):
        raise InputError(
            f"{path} has no columns for each task's name, start and duration. Tables are computed "
            "from events: give op_summary or kernel_details, or the whole folder."
        )
    return None


def _group(files: dict[Path, str]) -> Iterator[Source]:
    """A folder's Ascend files are one process. Any other trace is a process of its own."""
    ascend: dict[str, dict[str, list[Path]]] = {}
    timelines = [path for path, content in files.items() if content == TIMELINE]
    for path, content in files.items():
        is_companion = len(timelines) == 1 and TASKS in files.values()
        if content == TIMELINE and not is_companion and not _ASCEND_TIMELINE.match(path.name):
            yield Source({TIMELINE: [path]})
        else:
            versions = ascend.setdefault(content, {})
            versions.setdefault(_SLICE.sub("", path.name).lower(), []).append(path)
    if ascend:
        source = Source({})
        for content, versions in ascend.items():
            # msprof stamps each export with its time, and each has the same events.
            source.files[content] = versions.pop(max(versions))
            for path in itertools.chain(*versions.values()):
                source.notes.append(f"{path.name} was skipped for {source.files[content][0].name}.")
        yield source


def read_traces(sources: Sequence[Source], progress: Progress = lambda _: None) -> Iterator[Trace]:
    """A trace that does not say its rank takes its place in the list."""
    for index, source in enumerate(sources):
        timelines = [TextFile(path, progress) for path in source.files.get(TIMELINE, [])]
        for trace in read_chrome(timelines) if timelines else [Trace(path=source.paths[0])]:
            if not isinstance(trace, exported.Exported):
                _add_tables(trace, source, progress)
                finish(trace)
                trace.check()
            trace.notes += source.notes
            if trace.rank is None:
                trace.rank = _rank_beside(source.paths[0], index)
            yield trace


def _add_tables(trace: Trace, source: Source, progress: Progress) -> None:
    def opened(table: str) -> list[sheets.Sheet]:
        paths = source.files.get(table, [])
        return [sheets.Sheet(TextFile(path, progress), _table_of) for path in paths]

    if source.files.keys() - {TIMELINE, DUMPS} and not trace.has("facts"):
        trace.add("facts", [{"name": "accelerator", "value": "npu"}])
    ascend_dumps.add_dumps(trace, source.files.get(DUMPS, []))
    if TASKS in source.files:
        ascend_tasks.add_tasks(trace, opened(TASKS))
    if TASK_TIME in source.files:
        ascend_tasks.add_tasks(
            trace, opened(TASK_TIME), only_copies=trace.is_kind("kernel").any().item()
        )
    in_timeline = {"npu_mem": trace.has("memory"), "step_trace": trace.has("marks")}
    for table, (_, read) in ascend_rows.READERS.items():
        for sheet in [] if in_timeline.get(table) else opened(table):
            for batch in sheet:
                read(trace, sheet, batch)
            trace.note({f"{sheet.path.name}: {fault}": n for fault, n in sheet.faults.items()})


def _rank_beside(path: Path, default: int) -> int:
    folder = path.absolute().parent
    is_output = folder.name in ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
    for each in (folder, *folder.parents[: 2 * is_output]):
        infos = [
            re.fullmatch(r"profiler_info_([0-9]{1,9})", p.stem)
            for p in each.glob("profiler_info_*.json")
        ]
        if len(infos) == 1 and infos[0]:
            return int(infos[0][1])
    name = _process_folder(path).name if ascend_dumps.NAME.fullmatch(path.name) else path.name
    in_name = re.search(r"rank[-_]?([0-9]{1,9})(?![0-9])", name, re.IGNORECASE)
    return int(in_name[1]) if in_name else default
