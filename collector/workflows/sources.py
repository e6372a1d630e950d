"""What every reader starts from: its sources, narrowed as the command line asks."""

import contextlib
import importlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from collector.errors import InputError
from collector.store import layout
from collector.text.messages import say, warn
from collector.workflows.flight_dumps import find_dumps, read_dumps
from collector.workflows.process_tuning import tune_all_but_arrow, tune_process
from collector.workflows.trace_reading import read_ahead

if TYPE_CHECKING:
    from collector.analysis.faults.flight.words import Diagnosis
    from collector.analysis.reading.dataset import Dataset, Selection
    from collector.importers.trace import Trace

# Most readers need these later, and a child is still reading the trace.
_LOADED_MEANWHILE = (
    "collector.analysis.views.summary",
    "collector.analysis.views.summary_text",
)


@contextlib.contextmanager
def open_sources(
    sources: tuple[Path, ...],
    narrowing: Mapping[str, Any],
    cluster: str | None = None,
    *,
    is_sent: bool = False,
    peak_tflops: float | None = None,
    lists_all_jobs: bool = False,
) -> Iterator["Dataset"]:
    """Run folders as they are, and traces through a run that lasts as long as the block.

    With `is_sent`, the dataset will go to a cluster that another has connected to.
    Of several jobs it has one, unless the command only `lists_all_jobs` and pools nothing.
    """
    tune_all_but_arrow()
    traces = tuple(path for path in sources if not _is_run(path))
    if (files := find_dumps(traces)).dumps and not files.has_traces():
        raise InputError(
            f"{files.dumps[0]} is a dump of torch's flight recorder, which has no timeline. "
            "Give the dumps by themselves to `collector faults` or `collector why`."
        )
    with contextlib.ExitStack() as stack:
        reading = stack.enter_context(read_ahead(traces))
        tune_process()
        from collector.analysis.reading.dataset import Dataset
        from collector.analysis.reading.jobs import ALL_JOBS, of_one_job
        from collector.store.reader import RunFolder, run_folders

        selection = _selection(narrowing)
        folders = [each for path in sources if path not in traces for each in run_folders(path)]
        if traces:
            output = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="collector-")))
            folders.append(RunFolder(_import(reading, traces[0].resolve().name, output / "run")))
            if cluster is not None or is_sent:
                folders[-1].load()  # its workers cannot see our temporary folder
        dataset = Dataset(folders, selection)
        dataset.peak_tflops = peak_tflops
        if cluster is not None:
            from collector.analysis.reading.cluster import cluster_runner

            dataset.runner = stack.enter_context(cluster_runner(cluster))
        dataset = of_one_job(dataset, narrowing.get("job", ALL_JOBS if lists_all_jobs else None))
        is_empty = narrowing and next(dataset.spans([], unfinished=True), None) is None
        if is_empty and not len(dataset.table("dumps")):
            flags = ", ".join(f"--{name}" for name in narrowing)
            say(f"no span lies within {flags}. {_extent(dataset)}")
        yield dataset


def diagnose_dumps(
    sources: tuple[Path, ...], narrowing: Mapping[str, Any], *, prefers_traces: bool = False
) -> "Diagnosis | None":
    """What the flight-recorder dumps in `sources` tell. None if those are runs or traces."""
    if any(map(_is_run, sources)) or not (files := find_dumps(sources)).dumps:
        return None
    if prefers_traces and files.has_traces():
        warn(["flight-recorder dumps lie beside the traces. `collector faults` reads those."])
        return None
    for path in (each for each in sources if not each.exists()):
        raise InputError(f"{path} does not exist. Check the path.")
    dumps = read_dumps(files.dumps, narrowing)
    from collector.analysis.faults.flight.words import diagnose

    return diagnose(dumps.by_rank, dumps.unread)


def _is_run(path: Path) -> bool:
    signs = (layout.MANIFEST, f"*/{layout.MANIFEST}", f"{layout.PARTS}/*/{layout.PART_INFO}")
    return path.is_dir() and any(next(path.glob(sign), None) for sign in signs)


def _import(reading: Iterator["Trace"], name: str, output: Path) -> Path:
    from collector.workflows.destination import Request
    from collector.workflows.trace_import import import_traces

    for module in _LOADED_MEANWHILE:
        importlib.import_module(module)
    return import_traces(
        reading, Request(stem="", name=name or "trace", output=output, is_temporary=True)
    )


def _selection(given: Mapping[str, Any]) -> "Selection":
    from collector.analysis.reading.dataset import Selection
    from collector.capture.values import intervals

    steps, ranks = (intervals(n, given[n]) if n in given else None for n in ("steps", "ranks"))
    since, until = (round(given[n] * 1e9) if n in given else None for n in ("since", "until"))
    if since is not None and until is not None and until < since:
        raise InputError("--until is before --since. Both count from the run's first span.")
    return Selection(steps=steps, ranks=ranks, since_ns=since, until_ns=until)


def _extent(dataset: "Dataset") -> str:
    import numpy as np

    from collector.analysis.caveats.lost_data import folded_by
    from collector.analysis.model.coverage import folding
    from collector.analysis.model.step_spans import whole_steps
    from collector.analysis.reading.dataset import Dataset
    from collector.analysis.reading.totals import totals
    from collector.text.units import duration

    whole = Dataset(dataset.folders, job=dataset.job)
    seen: dict[str, list[int]] = {"step": [], "rank": [], "start_ns": []}
    for chunk in totals(whole, ["step", "start_ns"], unfinished=True):
        for name, values in seen.items():
            both = np.append(chunk[name], chunk.get(f"last_{name}", chunk[name]))
            known = both[both != -1]
            values += [int(known.min()), int(known.max())] if len(known) else []
    if not seen["rank"]:
        return "The run has none."
    # What follows the last step carries the next number, and is no step.
    if len(ended := whole.once(whole_steps)["step"]):
        seen["step"] = [int(ended.min()), int(ended.max())]
    steps, ranks = (
        f"{n}s {min(seen[n])}-{max(seen[n])}" if seen[n] else f"no {n}s" for n in ("step", "rank")
    )
    length = duration(max(seen["start_ns"]) - min(seen["start_ns"]))
    if folded := whole.once(folding):
        left = f"What is left lies among {steps} and {ranks}."
        return f"{folded_by(folded)} has folded the older spans. {left}"
    return f"The run has {steps} and {ranks}, and lasts {length}."
