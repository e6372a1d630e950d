"""Finds an allocator that keeps going to the driver: after `empty_cache()`, or in retries."""

from collections.abc import Iterator

from collector.analysis.findings.causes.holdup import Holdup, Told, by_place, how_many, told
from collector.analysis.findings.finding import ALLOCATOR, Finding
from collector.analysis.findings.registry import Results, rule
from collector.analysis.findings.thresholds import AllocatorLimits as Limit
from collector.analysis.model.locations import Location
from collector.analysis.model.model import Model
from collector.analysis.model.roofline.allocator import DriverCalls, retries_during
from collector.analysis.model.roofline.replay import Change, Timeline
from collector.analysis.model.samples import cache_releases
from collector.intervals import Intervals
from collector.text.units import counted, duration
from collector.vocabulary.frameworks import Call

EMPTY_CACHE, RETRIES, GROWTH = "empty_cache", "retries", "growth"
_EXPANDABLE = "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`"
_ADVICE = {
    EMPTY_CACHE: "Take `torch.cuda.empty_cache()` out of the step. The allocator uses its cache "
    "again, and empties it by itself before it runs out of memory.",
    RETRIES: f"Memory is nearly full, or in fragments. Set {_EXPANDABLE}, or use less: a smaller "
    "batch, or activation checkpointing.",
    GROWTH: f"Warm up with the largest batch first, pad to a few sizes, or set {_EXPANDABLE}. "
    "`collector memory` shows whether something leaks.",
}


@rule
def allocator(model: Model) -> Results:
    findings = [each.finding for each in model.once(told_allocator)]
    yield from findings
    if model.has_steps and model.uses_a_device and all(n.cause != RETRIES for n in findings):
        yield from _counted_retries(model)


def told_allocator(model: Model) -> list[Told]:
    """Ask through `model.once`."""
    if not model.devices:
        return []
    has_calls = model.whole.labels.means(Call.DEVICE_MALLOC, Call.DEVICE_FREE).any()
    has_any = has_calls or len(model.whole.once(cache_releases)["stack"])
    return told(model, _holdups) if has_any else []


def _holdups(timeline: Timeline) -> Iterator[Holdup]:
    waits, steps = timeline.waits, timeline.calls.steps
    driver = DriverCalls(waits)
    mallocs, frees = waits.sample.time_of(driver.is_malloc), waits.releases
    # A first call starts libraries and fills the cache, and only later steps can show what stays.
    is_steady = steps.size >= Limit.LEAST_STEPS
    may_be_the_jobs = driver.show_empty_cache or (is_steady and mallocs.total)
    if may_be_the_jobs and driver.are_freed_by_the_job and waits.recurs(frees.start):
        cause = EMPTY_CACHE
        text = "empty_cache() gives the allocator's memory back to the driver"
        if not driver.show_empty_cache:
            text = "Memory is given back to the driver outside operators, as by empty_cache()"
    elif is_steady and not driver.are_freed_by_the_job and waits.recurs(frees.start):
        cause, text = RETRIES, "The allocator frees its cache inside operators, as in a retry"
    elif is_steady and waits.recurs(mallocs.start):
        cause, text = GROWTH, "The allocator keeps asking the driver for more memory"
    else:
        return
    freeing = frees.without(waits.blocked)  # the device works meanwhile, and that is no cost
    time_ns = (freeing.total + mallocs.total) / steps.size
    changes = [Change(no_waits=frees, host_cut=Intervals.union(frees, mallocs))]
    if driver.are_recorded:
        parts = [(driver.is_free, freeing, "free"), (driver.is_malloc, mallocs, "allocation")]
        evidence = ", and ".join(
            f"{how_many(timeline, int(rows.sum()), noun)} in {duration(when.total / steps.size)}"
            for rows, when, noun in parts
            if rows.any()
        )
        evidence = f"The driver gets {evidence}."
    else:
        evidence = "That time is from samples, without that of getting the memory again."
        changes.append(Change(no_waits=frees, host_cut=driver.hidden_mallocs))
    retries = retries_during(steps) if cause == RETRIES else 0
    yield Holdup(
        kind=ALLOCATOR,
        cause=cause,
        text=f"{text}: {duration(time_ns)}{' a step' * steps.loop.has_steps}.",
        advice=_ADVICE[cause],
        location=_place(timeline, mallocs if cause == GROWTH else frees),
        changes=tuple(changes),
        evidence=(
            evidence
            + " A free also waits until the device is idle, so the host loses its lead."
            * bool(frees.total),
            f"Its own count, num_alloc_retries, grows by {retries:,} meanwhile." * bool(retries),
        ),
        figures={"time_ns": time_ns},
    )


def _place(timeline: Timeline, calls: Intervals) -> Location:
    """A sample meets only some of the frees, so any place with a line comes first."""
    places = list(by_place(timeline, calls))
    return next((each for each in places if each.line), places[0] if places else Location())


def _counted_retries(model: Model) -> Iterator[Finding]:
    """For retries that the steps with kernels do not show. Their cost is then not known."""
    counts = [(retries_during(each), each.size, each.loop.rank) for each in model.judged]
    count, steps, rank = max(counts, default=(0, 0, 0))
    if count >= max(Limit.LEAST_RETRIES, Limit.RETRIES_A_STEP * steps):
        yield Finding(
            kind=ALLOCATOR,
            cause=RETRIES,
            text=f"The allocator has retried {counted(count, 'time')} in {counted(steps, 'step')}.",
            evidence=(
                "That is its num_alloc_retries. Each time a request failed, and it waited for the "
                "device and freed its cache.",
            ),
            advice=_ADVICE[RETRIES],
            ranks=[rank] * model.has_ranks,
            figures={"retries": count},
        )
