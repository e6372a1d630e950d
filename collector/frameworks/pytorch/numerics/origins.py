"""Where each value that is not finite came from, and which tensors hold it now."""

from collections.abc import Iterable
from time import monotonic_ns
from typing import Any, NamedTuple

import attrs
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from collector.frameworks.pytorch.numerics.source_location import Location
from collector.frameworks.pytorch.numerics.values import Bad
from collector.frameworks.pytorch.operators.calls import Call, Tensors, copies
from collector.vocabulary.nans import COLLECTIVE, MADE, UNWRITTEN

MAX_HELD_BYTES = 256 << 20  # of a call's tensors, copied in case it turns out to matter
MAX_TRACED = 4096  # storages. The oldest are forgotten


@attrs.define(eq=False)
class Origin:
    """Where a value that is not finite came from. `vocabulary/nans.py` has the causes."""

    cause: str
    operator: str
    location: Location
    step: int
    bad: Bad
    is_scaled: bool = False  # a gradient scaler may yet skip it
    is_half: bool = False
    divides_by_zero: bool = False  # which no scale can mend
    has_spread: bool = False  # it came from outside, and `operator` is where one became many
    batch: str = ""  # the checksum of the loader's tensor in which it was seen
    reason: str = ""  # as far as the saved tensors cannot tell it
    notes: dict[str, str] = attrs.field(factory=dict)  # sentences, one on each subject
    tensors: Tensors = attrs.field(factory=dict)
    scalars: dict[str, float] = attrs.field(factory=dict)
    time_ns: int = attrs.field(factory=monotonic_ns)

    @property
    def site(self) -> tuple[object, ...]:
        """What is the same each time that the job runs this code."""
        return self.cause, self.operator, self.location

    @property
    def held_bytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def hold(self, call: Call) -> None:
        """Copies a call's tensors, or as many of them as fit."""
        self.scalars, held, room = call.scalars, {}, MAX_HELD_BYTES
        for key, tensor in call.named().items():
            if tensor.nbytes <= room:
                held[key], room = tensor, room - tensor.nbytes
        self.tensors = copies(held)
        if len(held) < len(call.named()):
            self.notes["size"] = f"Only {MAX_HELD_BYTES >> 20} MiB of its tensors were saved."


def likeliest(origins: Iterable[Origin | None]) -> Origin | None:
    """Of several that meet: one that was made here, before a mask or another rank's."""

    def order(each: Origin) -> tuple[object, ...]:
        return each.bad.is_mask, each.cause == COLLECTIVE, each.cause != MADE, each.time_ns

    return min(filter(None, origins), key=order, default=None)


class _Trace(NamedTuple):
    """The origin of what one storage holds."""

    storage: StorageWeakRef  # it keeps the storage's address from being used again
    origin: Origin
    places: Any  # which of its elements were not finite then, or None


class Origins:
    """The origin of each storage that has a bad value. Views share their storage's."""

    def __init__(self) -> None:
        self._traces: dict[int, _Trace] = {}

    def __bool__(self) -> bool:
        self._sweep()
        return bool(self._traces)

    def trace(self, tensor: Any, origin: Origin, *, is_written: bool = True) -> None:
        """Unless it `is_written` already, it is not read."""
        storage, places = tensor.untyped_storage(), None
        is_readable = is_written and tensor.is_floating_point() and tensor.element_size() > 1
        is_worth_it = origin.cause == UNWRITTEN or not origin.bad.is_mask
        if is_readable and is_worth_it and storage.nbytes() <= MAX_HELD_BYTES:
            places = ~tensor.new_empty(0).set_(storage).isfinite()
        self._traces.pop(storage._cdata, None)
        self._traces[storage._cdata] = _Trace(StorageWeakRef(storage), origin, places)
        if len(self._traces) % 64 == 0 or origin.tensors:
            self._sweep()

    def of(self, tensor: Any, values: Any = None) -> Origin | None:
        """`values` is a copy of what it held, if it has been written since."""
        trace = self._traces.get(tensor.untyped_storage()._cdata)
        if trace is None:
            return None
        values = tensor if values is None else values
        return (
            trace.origin
            if trace.places is None or _is_as_before(tensor, values, trace.places)
            else None
        )

    def forget(self, cause: str | None = None) -> None:
        """Those of one cause, or all."""
        kept = {key: each for key, each in self._traces.items() if each.origin.cause != cause}
        self._traces = kept if cause else {}

    def _sweep(self) -> None:
        live = [each for each in list(self._traces.items()) if not each[1].storage.expired()]
        self._traces = dict(live[-MAX_TRACED:])
        # A job may keep a harmless NaN from every step. The latest copies are the ones to keep.
        holders = dict.fromkeys(each.origin for _, each in reversed(live) if each.origin.tensors)
        room = 2 * MAX_HELD_BYTES
        for origin in holders:
            room -= origin.held_bytes
            if room < 0:
                origin.tensors = {}


def _is_as_before(tensor: Any, values: Any, places: Any) -> bool:
    """If it is bad in other places now, something that is no operator has written to it."""
    if places.numel() * tensor.element_size() != tensor.untyped_storage().nbytes():
        return False
    was_bad = places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return bool(torch.all(values.isfinite() | was_bad))
