"""The importer for the SQLite export of NVIDIA's Nsight Systems."""

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any

from collector.formats import annotations, kineto, nsight_diagnostics
from collector.formats.launch_config import MAX_CONFIGS, LaunchConfigs
from collector.importers.binary.database import Database, open_database
from collector.importers.events import STILL_OPEN, Events, Role, annotation
from collector.importers.registry import Importer, Sample, Source, importer
from collector.importers.text.text_file import Progress
from collector.importers.trace import Trace
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.names import FULL_QUEUE
from collector.vocabulary.warnings import Loss

_CUPTI = "CUPTI_ACTIVITY_KIND_"
_KERNELS, _COPIES, _MEMSETS = f"{_CUPTI}KERNEL", f"{_CUPTI}MEMCPY", f"{_CUPTI}MEMSET"
_GRAPHS = f"{_CUPTI}GRAPH_TRACE"  # by default, a graph's kernels are not listed one by one
_OVERHEAD, _RANGES, _STRINGS = f"{_CUPTI}OVERHEAD", "NVTX_EVENTS", "StringIds"
# For each table of tasks, the column that tells one from another.
_TASKS = {
    _KERNELS: "demangledName|shortName",
    _COPIES: "copyKind",
    _MEMSETS: "memKind",
    _GRAPHS: "graphId",
}
_CALLS = (f"{_CUPTI}RUNTIME", f"{_CUPTI}DRIVER", "CUBLAS_EVENTS", "CUDNN_EVENTS")
_NOT_WORK = (f"{_CUPTI}SYNCHRONIZATION", "PROFILER_OVERHEAD", "OSRT_API")  # OSRT: system calls
_KNOWN = (*_TASKS, *_CALLS, *_NOT_WORK, _OVERHEAD, _RANGES)
_RANGE_TYPES = (59, 60, 70, 71)  # the others are marks and names
# As Kineto has them, by CUPTI's number.
_DIRECTIONS = dict(
    enumerate(["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"], 1)
) | {11: "HtoD (unified)", 12: "DtoH (unified)", 13: "DtoD (unified)"}
_MEMORIES = dict(enumerate(["Pageable", "Pinned", "Device", "Array", "Managed"]))
_CONFIG = (*(part + axis for part in ("grid", "block") for axis in "XYZ"), "registersPerThread")
_MOST_WARNINGS = 5  # of one process
_ID_BITS = 24  # a global id holds a machine, a process and a thread


@importer
class Nsight(Importer):
    """One file may hold several processes. Each that has used a GPU is a rank."""

    contents = ("nsight",)
    order = 5  # it has no need of a file's text

    def recognise(self, sample: Sample) -> str | None:
        has_events = not sample.tables.isdisjoint(_KNOWN)
        is_nvprof = "StringTable" in sample.tables
        return "nsight" if has_events and not is_nvprof else None

    def read(self, source: Source, progress: Progress) -> Iterator[Trace]:
        (path,) = source.paths
        with open_database(path) as database:
            export = _Export(database)
        progress(path.stat().st_size)
        notes = database.notes
        by_device = sorted(export.devices, key=lambda each: (export.devices[each], each))
        ranks = by_device or sorted(export.processes) or [0]
        if count := sum(len(e) for each, e in export.processes.items() if each not in ranks):
            notes.append(f"an event of a process that used no GPU was skipped ({count:,}).")
        notes += export.warnings[NONE]
        for process in ranks:
            trace = export.processes[process].trace(path, export.role_of, export.base_ns)
            trace.name_threads(export.thread_names[process])
            trace.name_device(export.device_name)
            trace.notes, notes = notes + trace.notes, []
            trace.notes += export.warnings[process]
            yield trace


class _Export:
    """The events of one file, by process. Its tables about the host are never read."""

    def __init__(self, database: Database) -> None:
        self.processes: dict[int, Events] = collections.defaultdict(Events)
        self.devices: dict[int, int] = {}  # the first that each process has used
        self.thread_names: dict[int, dict[int, str]] = collections.defaultdict(dict)
        self.warnings: dict[int, list[str]] = collections.defaultdict(list)  # NONE: of no process
        self._called: set[int] = set()  # the names of CUDA's calls
        self._strings = database.names(_STRINGS)
        if not self._strings:
            database.notes.append(f"the table {_STRINGS} is missing, so names are only numbers.")
        (self.base_ns,) = next(database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"), (0,))
        (self.device_name,) = next(database.rows("TARGET_INFO_GPU", text="name"), ("",))
        for table in _TASKS:
            self._add_tasks(database, table)
        for table in (*_CALLS, _OVERHEAD):
            self._add_calls(database, table)
        self._add_ranges(database)
        self._add_warnings(database)
        for table, call in ((_KERNELS, "LaunchKernel"), (_COPIES, "Memcpy"), (_MEMSETS, "Memset")):
            is_called = any(
                re.match(f"cu(da)?{call}", self._strings.get(each, "")) for each in self._called
            )
            if is_called and table not in database.tables:
                database.notes.append(
                    Loss(f"the table {table} is missing, and with it each {call}.")
                )
        for owner, name in database.rows("ThreadNames", "globalTid", "nameId"):
            process, thread = divmod(owner, 1 << _ID_BITS)
            self.thread_names[process][thread] = self._strings.get(name, "")
        database.note_unread("start", "end", _KNOWN)

    def _add_tasks(self, database: Database, table: str) -> None:
        columns = ("start", "end", "globalPid", "deviceId", "streamId", "correlationId")
        configs = LaunchConfigs()

        @functools.lru_cache(MAX_CONFIGS)
        def described(which: int, *more: int) -> str:
            if table != _COPIES:
                return configs.details(which, more[:3], more[3:6], more[6])
            ends = [_MEMORIES.get(each) for each in more[7:]]
            return f"({ends[0]} -> {ends[1]})" if all(ends) else ""

        for start, end, owner, device, stream, link, which, *more in database.rows(
            table, *columns, _TASKS[table], *_CONFIG, "srcKind", "dstKind"
        ):
            process, device = owner >> _ID_BITS, max(device, 0)
            self.devices.setdefault(process, device)
            self.processes[process].add(
                (table, (which, described(which, *more)), device),
                start,
                end,
                stream=stream,
                link=link,
                task=link,
                blocks=more[0] * more[1] * more[2],
            )

    def _add_calls(self, database: Database, table: str) -> None:
        columns = ("start", "end", "globalTid", "correlationId", "nameId")
        for start, end, owner, link, name in database.rows(table, *columns):
            process, thread = divmod(owner, 1 << _ID_BITS)
            self._called.add(name)
            link = NONE if table == _OVERHEAD else link  # it has that of the call which it holds up
            self.processes[process].add((table, name, NONE), start, end, thread=thread, link=link)

    def _add_ranges(self, database: Database) -> None:
        columns = ("start", "end", "globalTid", "eventType", "textId")
        for start, end, owner, event_type, name, text in database.rows(
            _RANGES, *columns, text="text"
        ):
            if event_type in _RANGE_TYPES or end > start:
                process, thread = divmod(owner, 1 << _ID_BITS)
                text = annotations.without_counters(text or self._strings.get(name, "<unnamed>"))
                end = STILL_OPEN if end == NONE else end
                self.processes[process].add((_RANGES, text, NONE), start, end, thread=thread)

    def _add_warnings(self, database: Database) -> None:
        for owner, text in database.rows("DIAGNOSTIC_EVENT", "globalPid", text="text"):
            has_a_pid = owner > 0 and (owner >> _ID_BITS) % (1 << _ID_BITS)
            own = self.warnings[owner >> _ID_BITS if has_a_pid else NONE]
            if len(own) < _MOST_WARNINGS and (warning := nsight_diagnostics.warning(text)):
                own += [warning] * (warning not in own)

    def role_of(self, key: tuple[str, Any, int]) -> Role | None:
        table, which, device = key
        if table == _RANGES:
            return annotation(which)
        which, description = which if table in _TASKS else (which, "")
        name = self._strings.get(which, f"<name {which}>")
        task = functools.partial(Role, device=device)
        if table == _KERNELS:
            return task(kineto.task_meaning("kernel", name)._replace(details=description))
        if table == _GRAPHS:
            return task(kineto.task_meaning("kernel", f"CUDA graph {which}"))
        if table == _COPIES:
            words = filter(None, ["Memcpy", _DIRECTIONS.get(which), description])
            return task(kineto.task_meaning("memcpy", " ".join(words)))
        if table == _MEMSETS:
            return task(kineto.task_meaning("memset", "Memset"))
        if table == _OVERHEAD and name != FULL_QUEUE:
            return None
        return Role(Meaning(re.sub(r"_v[0-9]{4,}$", "", name), "api"))  # less CUDA's version
