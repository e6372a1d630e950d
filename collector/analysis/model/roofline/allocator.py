"""What a device's allocator asks of the driver in some sampled steps. A steady job asks nothing."""

import functools

import attrs
import numpy as np

from collector.analysis.model.loop import StepSet
from collector.analysis.model.roofline.waits import LONG_CALL_NS, Waits
from collector.analysis.model.span_sample import nearest_above
from collector.analysis.reading.columns import grouped, numbers, pick
from collector.intervals import Intervals, Mask
from collector.vocabulary.frameworks import EMPTIES_THE_CACHE, Call
from collector.vocabulary.kinds import NONE
from collector.vocabulary.names import ALLOCATOR_RETRIES


@attrs.frozen(eq=False, slots=False)
class DriverCalls:
    """Masks are for the sample's spans."""

    waits: Waits

    @functools.cached_property
    def is_malloc(self) -> Mask:
        return self.waits.spans_meaning(Call.DEVICE_MALLOC)

    @functools.cached_property
    def is_free(self) -> Mask:
        return self.waits.spans_meaning(Call.DEVICE_FREE)

    @property
    def are_recorded(self) -> bool:
        """Else only Python's samples may show `empty_cache()`."""
        return bool((self.is_malloc | self.is_free).any())

    @functools.cached_property
    def are_freed_by_the_job(self) -> bool:
        """The allocator frees on its own only inside an operator, whose request has failed."""
        is_inside = self.waits.is_operator[self.waits.outermost]
        time_ns = self.waits.sample.spans["duration_ns"]
        return bool(2 * time_ns[self.is_free & is_inside].sum() <= time_ns[self.is_free].sum())

    @property
    def show_empty_cache(self) -> bool:
        """Whether a sample or a trace's Python calls have that name around the frees."""
        sample = self.waits.sample
        is_named = sample.labels.matching(rf"\b({'|'.join(EMPTIES_THE_CACHE)})$")
        above = nearest_above(sample.spans["up"], is_named[sample.spans["label"]])
        return bool(self.waits.sampled_releases.total or (above[self.is_free] != NONE).any())

    @property
    def hidden_mallocs(self) -> Intervals:
        """Where calls are not recorded: the innermost operators that are too long for a launch."""
        spans = self.waits.sample.spans
        is_long = self.waits.is_operator & (spans["duration_ns"] >= LONG_CALL_NS)
        is_long[spans["up"][is_long & (spans["up"] != NONE)]] = False
        is_long &= self.waits.sample.labels.means(Call.TORCH_OPERATOR)[spans["label"]]
        return self.waits.sample.time_of(is_long & self.waits.sample.is_of_the_loop)


def retries_during(steps: StepSet) -> int:
    """How often the allocator of a live job emptied its cache to serve a request, by its count."""
    table = steps.loop.dataset.table("samples")
    counts = {name: numbers(table[name]) for name in ("process", "device", "time_ns")}
    counts["value"] = np.nan_to_num(numbers(table["value"], 0.0))
    is_own = np.array([each == ALLOCATOR_RETRIES for each in table["name"].to_pylist()], bool)
    counts = pick(counts, is_own & (counts["process"] == steps.loop.client))
    first_ns, last_ns = steps.when.extent
    total = 0.0
    for _, own in grouped(pick(counts, np.argsort(counts["time_ns"], kind="stable")), "device"):
        # The first sample after the warm-up may still count retries of that.
        is_within = (own["time_ns"] >= first_ns) & (own["time_ns"] <= last_ns)
        total += np.diff(own["value"][is_within]).clip(0).sum()
    return int(total)
