"""What to say of each part of a device's idle time."""

import attrs

from collector.analysis.findings.cause import Cause, placed
from collector.analysis.findings.causes.describe import describe
from collector.analysis.findings.thresholds import DeviceLimits
from collector.analysis.model.coverage import has_unknown_cost
from collector.analysis.model.idle import Idle
from collector.analysis.model.locations import Hotspot
from collector.analysis.model.loop import Loop, by_activity
from collector.analysis.model.trace_facts import is_thinned
from collector.text.units import duration
from collector.vocabulary.activities import LAUNCH_GAPS, SLOWED_BY_TRACERS, Activity
from collector.vocabulary.frameworks import Call

# For each part: its name, and how "The device is idle" goes on.
PARTS = {
    Activity.DATA: ("waiting for data", "while the host waits for data"),
    Activity.PYTHON: ("Python", "while the host is outside operators"),
    Activity.WAITING: ("a line that waits", "while the host waits"),
    Activity.SYNCHRONIZATION: ("host-device synchronization", "after host-device synchronization"),
    Activity.LAUNCHES: ("launches (launch-bound)", "as the job is launch-bound"),
    Activity.HOST_OPERATOR: ("a long call on the host", "while the host is in a long call"),
    Activity.START_UP: ("start-up, in a first call", "during start-up"),
    Activity.COMMUNICATION: ("another rank", "while the host waits for another rank"),
    Activity.OTHER_DEVICE: ("another device", "while another device of its process works"),
    Activity.DEVICE_WAIT: (
        "the rest of a synchronizing call",
        "while the host is still synchronizing",
    ),
    Activity.GARBAGE_COLLECTION: ("garbage collection", "during garbage collection"),
    Activity.COMPILATION: ("compilation", "during compilation"),
    Activity.EVALUATION: ("evaluation", "during evaluation"),
    Activity.CHECKPOINT: ("checkpoints", "while the host saves"),
    Activity.QUEUED: ("launched, and not yet started", "with its next kernel launched"),
    Activity.SHORT_GAPS: ("short gaps between kernels", "in short gaps between its kernels"),
    Activity.COLLECTOR: ("collector, sampling kernels", "while collector samples its kernels"),
    Activity.UNKNOWN: ("the host's work was not recorded", "for a reason that was not recorded"),
}
_FUSE = "Fuse kernels, or replay them as a CUDA graph."
_ADVICE = {
    Activity.SHORT_GAPS: f"{_FUSE} Record launches too, to see whether the host keeps up.",
    Activity.COMMUNICATION: "Look at what the other ranks do meanwhile.",
    Activity.OTHER_DEVICE: "Give each device a process of its own, or pipeline micro-batches.",
    Activity.DEVICE_WAIT: "Synchronize less often. Look at any other streams and devices too.",
    Activity.UNKNOWN: "Record the host's operators and launches too.",
}
_RUNTIME_ADVICE = (
    "The device's runtime blocks there. Reuse memory and streams, copy from pinned memory, and "
    "look for other threads that call it."
)
_DESCRIBED = (Activity.DATA, Activity.GARBAGE_COLLECTION, Activity.WAITING, Activity.PYTHON)


def tracer_caveat(loop: Loop, activity: Activity) -> str | None:
    """A sentence if a tracer whose cost is not known may have caused time of that activity."""
    if activity in SLOWED_BY_TRACERS and has_unknown_cost(loop.dataset, loop.client):
        return "This includes collector's own cost: tracing slows launches, and may be the cause."
    if activity in LAUNCH_GAPS and loop.dataset.clients[loop.client].imported:
        return "The trace's profiler slows launches, and may have caused these gaps."
    return None


def part_name(loop: Loop, activity: Activity) -> str:
    """As in PARTS. Only in PyTorch is the time outside operators known to be Python's."""
    is_other_code = activity == Activity.PYTHON and _is_foreign(loop)
    return str(Activity.OUTSIDE_OPERATORS) if is_other_code else PARTS[activity][0]


def _is_foreign(loop: Loop) -> bool:
    """Whether it is a trace without PyTorch's operators."""
    is_imported = loop.dataset.clients[loop.client].imported
    return bool(is_imported) and not loop.dataset.labels.means(Call.TORCH_OPERATOR).any()


def idle_caveat(idle: Idle, activity: Activity) -> str | None:
    """A sentence if that part of the idle time may be the recording's, and not the job's."""
    loop = idle.loop
    if is_thinned(loop.dataset, loop.client):
        return "The trace lacks most of its events, and the device may have worked meanwhile."
    if loop.dataset.clients[loop.client].imported:
        is_long = activity in idle.in_long_gaps
        if activity == Activity.UNKNOWN and is_long:
            return None
        if activity == Activity.PYTHON and loop.locations.catalog.has_lines and not is_long:
            return "The trace's profiler slows each call of Python, and may have caused these gaps."
    return tracer_caveat(loop, activity)


def idle_cause(idle: Idle, activity: Activity) -> Cause:
    """For one part that the device has."""
    [(spot, all_ns)] = [n for n in by_activity(idle.parts).items() if n[0].activity == activity]
    own_ns = sum(ns for each, ns in idle.parts.items() if each.subject == spot.subject)
    cause = _cause(idle, spot)
    if not spot.location or own_ns >= 0.995 * all_ns or activity == Activity.LAUNCHES:
        return cause
    share = f"That place has {own_ns / all_ns:.0%} of it."
    return attrs.evolve(cause, evidence=(*cause.evidence, share))


def _cause(idle: Idle, spot: Hotspot) -> Cause:
    activity, location = spot
    call = f" ({location.span})" if location.span and location.line else ""
    if is_thinned(idle.loop.dataset, idle.loop.client):
        return Cause(spot, "", "Give the trace as the profiler wrote it.")
    if activity == Activity.UNKNOWN and activity in idle.in_long_gaps:
        return Cause(spot, f"The gaps last up to {duration(idle.longest_ns)}.", _ADVICE[activity])
    if activity == Activity.PYTHON and _is_foreign(idle.loop):
        if not location:
            return Cause(spot, "", "Record what the host does then: put its work in ranges.")
        advice = "If it is a first call, warm up before profiling. Else overlap it with kernels."
        return Cause(spot, placed("The largest part is", location), advice)
    if activity in _DESCRIBED:
        cause = describe(idle.loop, spot, idle.times.get(spot, idle.device.steps.when))
        if activity == Activity.PYTHON and not (location and len(idle.loop.samples["stack"])):
            return attrs.evolve(
                cause, text=placed("The largest part is", location) * bool(location)
            )
        return cause
    if activity == Activity.SYNCHRONIZATION:
        evidence = tuple(
            placed(f"Then the device waits through {PARTS[each.activity][0]}", each.location)
            for each, _ in by_activity(idle.after_drains).most_common(1)
        )
        advice = (
            "Keep results on the device, as with `total += loss.detach()`, and read many at once "
            "and seldom, as with `torch.stack(norms).tolist()`. Copy with non_blocking=True."
        )
        return Cause(spot, placed(f"The host waits for a result{call}", location), advice, evidence)
    if activity == Activity.LAUNCHES:
        text = "A step has" if idle.device.has_steps else "There are"
        text += " about" * (idle.share_read < 1 and not idle.device.has_steps)
        text += f" {idle.kernels // len(idle.device.numbers):,} kernels and copies"
        text += f", whose median takes {duration(idle.kernel_ns)}"
        text = placed(text + ", and the largest part of the gaps is" * bool(location), location)
        return Cause(spot, text, "Use larger batches, torch.compile or CUDA graphs.")
    if activity == Activity.START_UP:
        advice = "Warm up before profiling: run the work once, and then start the profiler."
        evidence = ("A first call starts the runtime or a library, or loads a kernel.",)
        return Cause(spot, placed(f"The largest part is{call}", location), advice, evidence)
    if activity == Activity.HOST_OPERATOR:
        labels, advice = idle.loop.dataset.labels, "Run it on the device, or out of the step."
        if (labels.is_kind("api") & labels.is_in("name", location.span or "")).any():
            advice = _RUNTIME_ADVICE
        return Cause(spot, placed(f"The largest part is{call}", location), advice)
    if activity == Activity.QUEUED:
        gaps_ns = idle.queued_ns
        if gaps_ns[gaps_ns > DeviceLimits.SHORT_GAP_NS].sum() <= gaps_ns.sum() / 2:
            return Cause(spot, "Those are the short gaps between many kernels.", _FUSE)
        text = f"The gaps last up to {duration(gaps_ns.max())}, and the host is not their cause."
        advice = "Look for waits on events and other streams, and for other users of the device."
        return Cause(spot, text, advice)
    return Cause(spot, "", _ADVICE.get(activity, "See these steps in `collector report`."))
