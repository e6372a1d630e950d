"""The kernel that stands for some calls: the longest that they launched."""

from typing import NamedTuple

import numpy as np

from collector.analysis.model.roofline.calls import Calls
from collector.formats.launch_config import LaunchConfig
from collector.intervals import Times
from collector.vocabulary.kinds import NONE


class Kernel(NamedTuple):
    """Its name, and how it was launched."""

    name: str
    config: LaunchConfig = LaunchConfig()


class Kernels:
    """The longest kernel of each call."""

    def __init__(self, calls: Calls) -> None:
        tasks, self._labels = calls.sample.tasks, calls.sample.labels
        is_wanted = self._labels.is_kind("kernel")[tasks["label"]] & (calls.task_calls != NONE)
        rows = np.flatnonzero(is_wanted)
        rows = rows[np.argsort(-tasks["duration_ns"][rows], kind="stable")]
        owners, firsts = np.unique(calls.task_calls[rows], return_index=True)
        self._label, self._time_ns = np.full((2, len(calls)), NONE)
        self._label[owners] = tasks["label"][rows[firsts]]
        self._time_ns[owners] = tasks["duration_ns"][rows[firsts]]

    def longest(self, rows: Times) -> Kernel | None:
        """Of these calls. None if they launched none."""
        if (label := int(self._label[rows[self._time_ns[rows].argmax()]])) == NONE:
            return None
        name, details = (self._labels[each][label].as_py() for each in ("name", "details"))
        return Kernel(name, LaunchConfig.parse(details))
