"""`import`: other profilers' traces, through the service."""

import itertools
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from collector.cli import options
from collector.cli.output import say, warn
from collector.cli.progress import progress
from collector.cli.tuning import tune_process

if TYPE_CHECKING:
    from collector.cli.destination import Request


@click.command("import")
@click.argument("traces", nargs=-1, required=True, type=options.PATH)
@options.destination
def import_(traces: tuple[Path, ...], **given: Any) -> int:
    """Make a run from the TRACES of another profiler.

    They go through the service like a live job, so the capture options apply. Prints the run's
    folder.

    \b
    Example:
      collector import trace.json.gz -o runs/gemms --kernel-name '*gemm*'
    """
    tune_process()
    from collector.analysis.run import open_run
    from collector.cli.destination import Request

    stem = traces[0].resolve().name.partition(".")[0] or "import"
    folder = import_traces(traces, Request(stem=stem, **given))
    if not folder.exists():
        say(f"the run is on the host of {given['address']}.")
        print(folder)
        return 0
    imported = open_run(folder)
    warn(imported.warnings)
    spans = imported.spans
    for what, counts in (("spans", spans), ("dumps", imported.dumps)):
        if counts.recorded:
            fates = f"{counts.filtered:,} filtered, {counts.dropped:,} dropped"
            say(f"{counts.stored:,} {what} stored, {fates}.")
    print(folder)
    return 3 if spans.dropped or imported.dumps.dropped else 0


def import_traces(paths: tuple[Path, ...], request: "Request") -> Path:
    """A trace that cannot be read leaves no run, and adds nothing to one that exists."""
    from collector.cli.destination import open_destination
    from collector.importers.send import send
    from collector.importers.sources import find_sources, read_traces
    from collector.protocol.capture import CaptureOptions

    CaptureOptions.parse(request.capture)  # before the long part
    sources = find_sources(paths)
    total = sum(path.stat().st_size for source in sources for path in source.paths)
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


COMMANDS = (import_,)
