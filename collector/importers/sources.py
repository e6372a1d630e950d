"""Finds the traces in what a user named, and reads each by its content."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from collector.errors import InputError
from collector.importers.chrome import read_chrome
from collector.importers.files import Progress, TextFile
from collector.importers.trace import Trace


def find_traces(paths: Sequence[Path]) -> list[Path]:
    found = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        inside = [path]
        if path.is_dir():
            inside = sorted(p for p in path.iterdir() if p.name.endswith((".json", ".json.gz")))
        if not inside:
            raise InputError(f"{path} holds no trace. Give a trace file, or a folder of them.")
        found += inside
    return found


def read_traces(paths: Sequence[Path], progress: Progress = lambda _: None) -> Iterator[Trace]:
    for index, path in enumerate(paths):
        trace = read_chrome(TextFile(path, progress))
        if trace.rank is None:
            trace.rank = index
        yield trace
