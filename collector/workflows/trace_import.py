"""Makes a run from other profilers' traces, by sending them through a service."""

import itertools
import shutil
from pathlib import Path

from collector.capture.options import CaptureOptions
from collector.importers.discovery import find_sources, read_traces
from collector.importers.send import send
from collector.text.progress import progress
from collector.workflows.destination import Request, open_destination


def import_traces(paths: tuple[Path, ...], request: Request) -> Path:
    """Returns the run's folder.

    A trace that cannot be read leaves no run, and adds nothing to one that exists.
    """
    CaptureOptions.parse(request.capture)  # before the long part
    sources = find_sources(paths)
    total = sum(path.stat().st_size for _, source in sources for path in source.paths)
    folder = request.output
    is_new = request.address is None and not request.append and not (folder and folder.exists())
    made = None
    try:
        with progress("importing", total) as advance:
            traces = read_traces(sources, advance)
            # A new run can be removed again, so its traces need not all be in memory at once.
            ready = list(itertools.islice(traces, 1 if is_new else None))
            with open_destination(request) as to:
                made = to.folder if is_new else None
                while ready := ready or list(itertools.islice(traces, 1)):
                    send(ready.pop(0), to.address, run=to.name, capture=to.capture)
    except BaseException:
        if made is not None:
            shutil.rmtree(made, ignore_errors=True)
        raise
    return to.folder
