"""Turns torch.profiler's `[memory]` events into the records that a live job writes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.importers.infer import nesting
from collector.importers.trace import Columns, Trace, nearest
from collector.vocabulary.allocations import (
    ACTIVATIONS,
    ALLOCATION_DTYPE,
    BATCHES,
    CATEGORIES,
    GRADIENTS,
    TENSOR_LABEL,
    Event,
    Gap,
)
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning

Array = NDArray[Any]

_EARLIER = 1  # the address of one block that stands for all from before the trace


def allocation_records(trace: Trace, memory: Columns) -> Array | None:
    """`memory` is in order of time. None if it has no addresses, as before torch 1.10."""
    is_whole = (memory["address"] > _EARLIER) & (memory["size_bytes"] > 0)
    if not is_whole.any():
        return None
    memory = {name: column[is_whole] for name, column in memory.items()}
    blocks = _records(Event.ALLOCATED, memory["time_ns"], memory["device"], memory["size_bytes"])
    blocks["event"][memory["is_free"]] = Event.FREED
    blocks["address"] = memory["address"]
    if len(trace):
        _place(blocks, memory["thread"], trace)
    totals = _totals(memory, len(trace.labels))
    trace.labels.append(Meaning("made before the trace", "op", op_type=TENSOR_LABEL))
    late = _records(Event.MISSED, memory["time_ns"][:1], NONE, Gap.LATE)
    # Each total goes just before the event that has told it.
    parts = [(np.array([NONE]), late), *totals, (np.arange(len(blocks)), blocks)]
    if len(trace):
        is_step = trace.is_kind("step")
        start, duration, step = (
            trace.spans[n][is_step] for n in ("start_ns", "duration_ns", "step")
        )
        ends = _records(Event.STEP_ENDED, start + duration, NONE, 0)
        for _, each in parts:
            each["step"] = nesting.step_at(each["time_ns"], start, start + duration, step)
        ends["step"] = step
        parts.append((np.searchsorted(memory["time_ns"], ends["time_ns"], "right") - 1, ends))
    places, records = (np.concatenate(each) for each in zip(*parts, strict=True))
    return records.take(np.argsort(places, kind="stable"))


def _records(event: Event, time_ns: Array, device: Any, size_bytes: Any) -> Array:
    records = np.zeros(len(time_ns), ALLOCATION_DTYPE)
    for name in ("span", "step", "site", "owner", "label"):
        records[name] = NONE
    records["event"], records["time_ns"] = event, time_ns
    records["device"], records["size_bytes"] = device, size_bytes
    return records


def _totals(memory: Columns, earlier_label: int) -> list[tuple[Array, Array]]:
    """What each device has reserved, and what it has in blocks from before the trace."""
    found = []
    for device in np.unique(memory["device"]).tolist():
        rows = np.flatnonzero(memory["device"] == device)
        known = np.cumsum(
            _known_changes(*(memory[n][rows] for n in ("address", "size_bytes", "is_free")))
        )
        earlier = np.maximum(memory["tensors"][rows] - known, 0)
        reserved = np.maximum(memory["process"][rows], 0)
        for event, sizes in ((Event.ALLOCATED, earlier), (Event.RESERVED, reserved)):
            changed = np.flatnonzero(np.diff(sizes, prepend=0))
            records = _records(event, memory["time_ns"][rows[changed]], device, sizes[changed])
            records["address"], records["label"] = _EARLIER, earlier_label
            found.append((rows[changed], records))
    return found


def _known_changes(address: Array, size_bytes: Array, is_free: Array) -> Array:
    """How each event changes the bytes in the blocks that the trace has seen made."""
    order = np.argsort(address, kind="stable")
    made = np.where(is_free, 0, size_bytes)[order]
    replaced = np.append(0, made[:-1] * (np.diff(address[order]) == 0))
    changes = np.empty(len(order), np.int64)
    changes[order] = made - replaced
    return changes


def _place(blocks: Array, thread: Array, trace: Trace) -> None:
    """Gives each block the operator, the site and the category of the spans around it."""
    spans, time_ns = trace.spans, blocks["time_ns"]
    end_ns = spans["start_ns"] + spans["duration_ns"]
    pairs = ((spans["thread"], thread), (spans["start_ns"], time_ns), (end_ns, time_ns))
    parents = nesting.parents(*(np.append(*each) for each in pairs))
    inside = nearest(np.arange(len(parents)) < len(trace), parents)[len(trace) :]

    def around(is_wanted: Array) -> Array:
        found: Array = np.append(nearest(is_wanted, spans["parent"]), NONE)[inside]
        return found

    is_operator = trace.where(lambda each: each.name.startswith("aten::"))
    operator = around(is_operator & ~np.append(is_operator, False)[spans["parent"]])
    blocks["span"] = operator
    blocks["label"] = np.append(spans["label"], NONE)[operator]
    if "site" in spans:
        blocks["site"] = np.append(spans["site"], NONE)[inside]
    under = {
        ACTIVATIONS: trace.is_kind("module")
        | trace.where(lambda each: each.name.strip("# ").endswith("forward")),
        GRADIENTS: trace.where(lambda each: each.name.startswith("autograd::engine::")),
        BATCHES: trace.where(lambda each: each.name.startswith("enumerate(DataLoader)")),
    }
    for category, is_wanted in under.items():
        blocks["category"][around(is_wanted) != NONE] = CATEGORIES.index(category)
