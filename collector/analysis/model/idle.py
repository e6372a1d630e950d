"""Gives each gap in a device's work to what the host was doing.

A gap ends with a task. Until that task was launched, the device waited for the host; after that,
the task only waited for its turn. A wait of the host's that empties the queue gives up the lead
that the host had, so as much of the idle time after it is charged to that wait.
"""

import collections

import attrs
import numpy as np

from collector.analysis.model.device_time import DeviceSteps
from collector.analysis.model.idle_host import Host, Rows
from collector.analysis.model.idle_sample import IdleSample, sample_of
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.loop import Loop, Spent
from collector.analysis.model.operators import spans_during
from collector.analysis.model.trace_facts import is_thinned
from collector.analysis.reading.columns import Columns, pick
from collector.intervals import NO_TIMES, Intervals, Mask, Times
from collector.vocabulary.activities import LAUNCH_GAPS, SLOWED_BY_TRACERS, Activity
from collector.vocabulary.kinds import NONE

LONG_GAP_NS = 2_000_000  # a tracer adds microseconds to a call, and makes no such gap


@attrs.frozen(eq=False, kw_only=True)
class Idle:
    """Why a device is idle in some steps. `parts` add up to the IDLE of its account."""

    device: DeviceSteps
    parts: Spent
    share_read: float = 1  # of its windows. The parts' shares and the kernels are judged from those
    times: dict[Hotspot, Intervals] = attrs.Factory(dict)  # when the host did each
    after_drains: Spent = attrs.Factory(Spent)  # what the host did in the time charged to waits
    kernels: int = 0  # and copies
    kernel_ns: float = 0  # their median
    queued_ns: Times = NO_TIMES  # the length of each gap, after its kernel was launched
    in_long_gaps: frozenset[Activity] = frozenset()  # the parts that are mostly in such gaps
    longest_ns: int = 0  # of the gaps that were read

    @property
    def loop(self) -> Loop:
        return self.device.steps.loop

    def spent_ns(self, activity: Activity) -> int:
        return sum(ns for spot, ns in self.parts.items() if spot.activity == activity)


def idle_of(device: DeviceSteps) -> Idle:
    time, rows, loop = device.time, device.rows, device.steps.loop
    cost_ns, absorbed_ns = time.cost_ns[rows], time.absorbed_ns[rows]
    as_it_ran_ns = time.parts[Activity.IDLE][rows] + cost_ns
    sample = sample_of(loop, time, rows, as_it_ran_ns)
    spans = _spans_around(loop, sample.when, time.device)
    is_copy = loop.dataset.labels.is_kind("memcpy", "memset")[spans["label"]]
    is_its = spans["device"] == time.device
    causes = _Causes(
        loop, Host(loop, spans, time.device), sample, _time_of(spans, is_its & ~is_copy)
    )
    gaps = sample.when.without(_time_of(spans, is_its))
    if not is_thinned(loop.dataset, loop.client):  # else a gap may be full of what was taken out
        causes.divide(gaps, _time_of(spans, ~is_its & ~is_copy & (spans["device"] != NONE)))
    weights = +causes.parts or Spent({Hotspot(Activity.UNKNOWN): 1})
    parts = +_divided(int(as_it_ran_ns.sum()), weights)
    data = Hotspot(Activity.DATA)
    times = {data: loop.overheads[Activity.DATA]} | causes.times
    if absorbed_ns.any():  # the waits that tracing saved are to be seen in the other steps
        times[data] = device.steps.when.within(loop.overheads[Activity.DATA])
    lengths = spans["duration_ns"][is_its & sample.when.holds(spans["start_ns"])]
    return Idle(
        device=device,
        parts=_without_our_cost(parts, int(cost_ns.sum()), int(absorbed_ns.sum())),
        share_read=sample.share,
        times=times,
        after_drains=+causes.after_drains,
        kernels=round(len(lengths) / sample.share),
        kernel_ns=float(np.median(lengths)) if len(lengths) else 0,
        queued_ns=causes.queued_ns,
        in_long_gaps=frozenset(+causes.long_less_short_ns),
        longest_ns=int(gaps.lengths.max(initial=0)),
    )


def _time_of(spans: Columns, rows: Mask) -> Intervals:
    return Intervals.of(spans["start_ns"][rows], spans["duration_ns"][rows])


def _spans_around(loop: Loop, windows: Intervals, device: int) -> Columns:
    """From any wait that reaches into a window, to the kernel that ends its last gap."""
    waits = loop.overheads[Activity.DEVICE_WAIT]
    # A wait for the step before may end a moment before the window begins.
    just_before = Intervals.of(windows.start - windows.lengths // 8, windows.lengths)
    waits = waits.select(just_before.touches(*waits))
    longer = Intervals.of(windows.start, 2 * windows.lengths)
    spans = spans_during(loop, Intervals.union(longer, waits))
    starts = np.sort(spans["start_ns"][spans["device"] == device])
    next_start = np.append(starts, 0)[np.searchsorted(starts, windows.end)]
    longer = Intervals.of(windows.start, np.maximum(windows.end, next_start + 1) - windows.start)
    ends = spans["start_ns"] + spans["duration_ns"]
    return pick(spans, Intervals.union(longer, waits).touches(spans["start_ns"], ends))


def _without_our_cost(parts: Spent, cost_ns: int, absorbed_ns: int) -> Spent:
    """Takes a tracer's cost from the parts that it is likeliest to be in.

    A slower host also loses the lead that hid other things, so in the end any part may have some.
    The `absorbed_ns` would have been a wait for data, and is moved there.
    """
    parts, left_ns = Spent(parts), cost_ns + absorbed_ns
    of_the_host = {each.activity for each in parts} - {Activity.QUEUED}
    for activities in (
        [Activity.COLLECTOR],
        LAUNCH_GAPS,
        SLOWED_BY_TRACERS,
        of_the_host,
        [Activity.QUEUED],
    ):
        among = Spent({each: ns for each, ns in parts.items() if each.activity in activities})
        if taken_ns := min(left_ns, among.total()):
            # What is kept is divided, so that rounding leaves no part below zero.
            parts = parts - among + _divided(among.total() - taken_ns, among)
            left_ns -= taken_ns
    return parts + Spent({Hotspot(Activity.DATA): absorbed_ns - left_ns})


class _Causes:
    """Those of the gaps in a sample. Its attributes are as in `Idle`."""

    def __init__(self, loop: Loop, host: Host, sample: IdleSample, working: Intervals) -> None:
        self._loop, self._host, self._working = loop, host, working
        self._weighed = sample.weighed
        self.parts, self.after_drains = Spent(), Spent()
        self.times: dict[Hotspot, Intervals] = {}
        self.queued_ns: Times = np.empty(0, np.int64)
        self.long_less_short_ns = collections.Counter[Activity]()  # by the length of its gaps

    def divide(self, gaps: Intervals, others_work: Intervals) -> None:
        beside, gaps = gaps.within(others_work), gaps.without(others_work)
        beside_ns = self._weighed(beside.start, beside.lengths)
        self.parts[Hotspot(Activity.OTHER_DEVICE)] = int(beside_ns.sum())
        task, launched_ns = self._host.ending(gaps)
        waited = Intervals(gaps.start, np.clip(launched_ns, gaps.start, gaps.end))
        own_ns, is_launched = gaps.lengths - waited.lengths, self._host.has_launch(task)
        self.queued_ns = own_ns[is_launched]
        own_ns = self._weighed(gaps.start, own_ns)
        self.parts[Hotspot(Activity.QUEUED)] = int(own_ns[is_launched].sum())
        self.parts[Hotspot(Activity.SHORT_GAPS)] = int(own_ns[~is_launched].sum())
        lasts = waited.lengths > 0
        self._give_to_the_host(waited.select(lasts), task[lasts], self._host.draining_waits(gaps))

    def _give_to_the_host(self, waited: Intervals, task: Rows, waits: Intervals) -> None:
        """The time before each `task` was launched. The `waits` have drained the queue."""
        host = self._host
        pieces = waited.cut_at(*self._loop.overheads.values(), waits, *host.edges())
        gap = waited.row_at(pieces.start)
        spots, spot = host.hotspots(pieces, task[gap])
        could_hide = np.array([each.activity in _HIDDEN for each in spots], bool)[spot]
        drained_ns, wait = _drained(pieces, could_hide, waits, self._working)
        all_ns, drained_ns = (
            self._weighed(pieces.start, ns) for ns in (pieces.lengths, drained_ns)
        )
        signed_ns = np.where(waited.lengths[gap] >= LONG_GAP_NS, all_ns, -all_ns)
        for number in np.unique(spot).tolist():
            own, when = spot == number, pieces.select(spot == number)
            parts = host.by_samples(spots[number], when)
            drained = int(drained_ns[own].sum())
            self.parts.update(_divided(int(all_ns[own].sum()) - drained, parts))
            self.after_drains.update(_divided(drained, parts))
            self.long_less_short_ns[spots[number].activity] += int(signed_ns[own].sum())
            self.times |= dict.fromkeys(parts, when)
        for number, ns in enumerate(np.bincount(wait + 1, drained_ns)[1:].tolist()):
            if ns:
                location = host.location_of_wait(waits.select(np.array([number])))
                self.parts[Hotspot(Activity.SYNCHRONIZATION, location)] += int(ns)


# What a host that had kept its lead would have done while the device worked.
_HIDDEN = (Activity.PYTHON, Activity.LAUNCHES, Activity.HOST_OPERATOR, Activity.DEVICE_WAIT)


def _drained(
    pieces: Intervals, could_hide: Mask, waits: Intervals, working: Intervals
) -> tuple[Times, Rows]:
    """How much of each piece is caused by an earlier wait, and which wait that is."""
    latest = np.searchsorted(waits.start, pieces.start, "right") - 1
    leads = working.covered(*waits)
    lengths = pieces.lengths * could_hide
    used = np.bincount(latest + 1, lengths, len(leads) + 1)[1:]
    # A wait that finds the queue nearly empty leaves the blame with the one that emptied it.
    left, blamed = np.zeros(len(leads) + 1, np.int64), np.full(len(leads) + 1, NONE)
    for at, lead in enumerate(leads.tolist()):
        carried = left[at - 1] - used[at - 1]
        left[at], blamed[at] = (lead, at) if lead >= carried else (carried, blamed[at - 1])
    before = np.cumsum(lengths) - lengths
    before -= before[np.searchsorted(latest, latest)]
    return np.clip(left[latest] - before, 0, lengths), blamed[latest]


def _divided(ns: int, weights: Spent) -> Spent:
    """In whole nanoseconds that add up."""
    parts = Spent({spot: ns * weight // weights.total() for spot, weight in weights.items()})
    parts[weights.most_common(1)[0][0]] += ns - parts.total()
    return parts
