"""The copies between a host and its device in some sampled steps, and what the host copies."""

import functools

import attrs
import numpy as np

from collector.analysis.model.hardware.inputs import Inputs
from collector.analysis.model.roofline.traffic import traffic
from collector.analysis.model.roofline.waits import Waits
from collector.analysis.reading.shape_text import elements
from collector.intervals import Mask, Times
from collector.vocabulary.activities import Activity
from collector.vocabulary.kinds import NONE
from collector.vocabulary.torch_operators import FACTORY, FILLS_A_PART, FROM_PYTHON

NEAREST_OPERATORS = 16  # before a copy, among which the one that made its tensor is looked for


@attrs.frozen(eq=False, slots=False)
class Transfers:
    """Each array has a value for each of the sample's tasks."""

    waits: Waits

    def _are_named(self, pattern: str) -> Mask:
        sample = self.waits.sample
        is_named = sample.labels.is_kind("memcpy") & sample.labels.matching(pattern)
        return np.asarray(is_named[sample.tasks["label"]])

    @functools.cached_property
    def is_upload(self) -> Mask:
        return self._are_named("HtoD")

    @functools.cached_property
    def is_pageable(self) -> Mask:
        return self._are_named("Pageable")

    @functools.cached_property
    def bytes(self) -> np.ndarray:
        """From the shape and the dtype that `copy_` was given. 0 if those are not known."""
        sample = self.waits.sample
        label, sizes = sample.tasks["label"], np.zeros(len(sample.labels))
        for row in np.unique(label[self.is_upload | self.is_pageable]).tolist():
            name, *inputs = (sample.labels[n][row].as_py() for n in ("origin", "shapes", "dtypes"))
            if name == "aten::copy_":
                copied = traffic(name, Inputs.parse(inputs[0] or "", inputs[1] or "", "")).output
                sizes[row] = copied.bytes if copied else 0
        return np.asarray(sizes[label])

    @functools.cached_property
    def makers(self) -> Times:
        """The row of the operator that made an uploaded tensor on the host, or NONE.

        Nothing records which tensor is which. It is the last of its size that a factory such as
        `torch.ones` made, outside the data loader, unless something has been put into it since.
        """
        waits, sample = self.waits, self.waits.sample
        spans, outermost = sample.spans, waits.outermost
        makers = np.full(len(self.is_upload), NONE)
        if not self.is_upload.any():
            return makers
        is_outer = waits.is_operator & sample.is_of_the_loop
        is_outer &= outermost == np.arange(len(outermost))
        is_outer &= ~sample.steps.loop.overheads[Activity.DATA].holds(spans["start_ns"])
        rows = np.flatnonzero(is_outer)
        rows = rows[np.argsort(spans["start_ns"][rows], kind="stable")]
        places = np.full(len(outermost), NONE)
        places[rows] = np.arange(len(rows))
        has_tasks = np.isin(rows, outermost[spans["device"] != NONE])
        names = sample.labels["name"].take(spans["label"][rows]).to_pylist()
        names = [
            "" if is_on_device else n for n, is_on_device in zip(names, has_tasks, strict=True)
        ]
        of_label = [
            elements((n or "").partition(";")[0]) for n in sample.labels["shapes"].to_pylist()
        ]
        # A factory has no tensor among its inputs, but the operator that fills its result has.
        sizes = np.zeros(len(outermost), np.int64)
        np.maximum.at(
            sizes,
            outermost,
            np.minimum(np.array(of_label, float), 2**62).astype(np.int64)[spans["label"]],
        )
        made = _Made(names, sizes[rows].tolist(), spans["site"][rows].tolist())
        for task in np.flatnonzero(self.is_upload).tolist():
            at = int(places[outermost[sample.tasks["row"][task]]])
            size = of_label[sample.tasks["label"][task]]
            if at != NONE and (maker := made.maker_before(at, size)) != NONE:
                makers[task] = rows[maker]
        return makers


@attrs.frozen
class _Made:
    """The outermost operators in order. One that ran on the device has no name."""

    names: list[str]
    sizes: list[int]  # in elements, or 0
    sites: list[int]

    def maker_before(self, copy: int, size: int) -> int:
        near = range(max(copy - 4, 0), min(copy + 2, len(self.names)))
        # `torch.tensor` fills an empty one. `from_numpy` has only the second of these calls.
        empty = [at for at in near if at < copy and self.names[at] == "aten::empty"]
        after = range(empty[-1], near.stop) if empty else ()
        if any(self.names[at] == FROM_PYTHON and self.sizes[at] == size for at in after):
            return empty[-1]
        for at in reversed(range(max(copy - NEAREST_OPERATORS, 0), copy)):
            if self.names[at] in FILLS_A_PART:
                break
            is_beside = at == copy - 1 or self.sites[at] == self.sites[copy] != NONE
            is_it = self.sizes[at] == size if size and self.sizes[at] else is_beside
            if is_it and FACTORY.match(self.names[at]):
                return at
        return NONE
