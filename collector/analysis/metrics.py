"""A run's headline figures. Each is None where the run does not tell it."""

import attrs
import numpy as np
from numpy.typing import NDArray

from collector.analysis.memory.records import peak_bytes
from collector.analysis.model.attempts import Attempt, attempts
from collector.analysis.model.coverage import folding
from collector.analysis.model.hardware.peaks import peak_of
from collector.analysis.model.hardware.utilisation import utilisation
from collector.analysis.model.loop import Loop
from collector.analysis.model.model import Model
from collector.analysis.model.throughput import batches
from collector.analysis.reading.dataset import Dataset, Selection
from collector.analysis.reading.settings import has_only_some_steps
from collector.vocabulary.activities import Activity


@attrs.frozen(kw_only=True)
class Metrics:
    """`docs/why.md` defines each."""

    step_time_ms: float | None = None
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu_percent: float | None = None
    device_idle_percent: float | None = None
    data_wait_percent: float | None = None
    peak_memory_bytes: int | None = None
    goodput_percent: float | None = None
    latency_p50_ms: float | None = None
    latency_p99_ms: float | None = None


def metrics(dataset: Dataset) -> Metrics:
    """Ask through `dataset.once`."""
    return dataset.apply(_metrics)


def _metrics(dataset: Dataset) -> Metrics:
    model = dataset.once(Model)
    hardware = dataset.once(utilisation) if dataset.once(peak_of).tflops else None
    read = model.once(batches)
    return Metrics(
        step_time_ms=round(model.step_ns) / 1e6 if model.has_steps and model.judged else None,
        samples_per_second=_per_second(model, read.samples) if read else None,
        tokens_per_second=_per_second(model, read.tokens) if read else None,
        mfu_percent=hardware.percent_of_peak if hardware else None,
        device_idle_percent=_device_idle_percent(model),
        data_wait_percent=_data_wait_percent(model),
        peak_memory_bytes=peak_bytes(dataset),
        goodput_percent=_goodput_percent(model),
    )


def _per_second(model: Model, counts: NDArray[np.float64] | None) -> float | None:
    return None if counts is None else round(1e9 * float(counts.mean()) / model.step_ns, 3)


def _percent(part: float, whole: float) -> float:
    return round(float(100 * part / whole), 3)


def _device_idle_percent(model: Model) -> float | None:
    idle_ns = model.on_device.get(Activity.IDLE, 0)
    return _percent(idle_ns, model.device_step_ns) if model.on_device else None


def _data_wait_percent(model: Model) -> float | None:
    """A job that loads without a DataLoader or a range called `data` waits unseen."""
    is_seen = model.judged and model.whole.labels.means(Activity.DATA).any()
    return _percent(model.activities.get(Activity.DATA, 0), model.step_ns) if is_seen else None


def _goodput_percent(model: Model) -> float | None:
    """Known for a job that was recorded from its start to its end, through all its attempts."""
    is_all = model.chosen == Selection(ranks=model.chosen.ranks) and not model.whole.once(folding)
    loops, every = [each.loop for each in model.steps_of_all_attempts], model.once(attempts)
    is_one_job = len(loops) == len({(each.rank, each.attempt) for each in loops})
    if not (is_all and is_one_job and model.has_steps and loops):
        return None
    if not all(_is_seen_whole(n) and every[n.attempt].redone_steps is not None for n in loops):
        return None
    by_rank = ([n for n in loops if n.rank == rank] for rank in {each.rank for each in loops})
    shares = [sum(_useful_ns(n, every[n.attempt]) for n in own) / _life_ns(own) for own in by_rank]
    return _percent(np.minimum(shares, 1).sum(), len(shares))


def _is_seen_whole(loop: Loop) -> bool:
    """Only samples show a process's set-up and its end."""
    has_all = not (loop.steps.windows.has_gaps or has_only_some_steps(loop.dataset, loop.client))
    return has_all and len(loop.samples["time_ns"]) > 0


def _useful_ns(loop: Loop, attempt: Attempt) -> int:
    lost_ns = loop.activities[Activity.COMPILATION] + loop.activities[Activity.CHECKPOINT]
    return int((loop.steps.time_ns - lost_ns)[: attempt.steps - (attempt.redone_steps or 0)].sum())


def _life_ns(loops: list[Loop]) -> int:
    """Of one rank, from its first attempt's start to its last one's end."""
    times = [np.append(each.samples["time_ns"], each.steps.windows.extent) for each in loops]
    return max(int(np.ptp(np.concatenate(times))), 1)
