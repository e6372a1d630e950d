"""What a run's spans are called, and masks that answer a question for all labels at once."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from collector.analysis.reading.columns import numbers
from collector.intervals import Mask
from collector.store.arrow_schemas import SCHEMAS
from collector.vocabulary import frameworks
from collector.vocabulary.activities import Activity
from collector.vocabulary.frameworks import Call
from collector.vocabulary.torch_operators import DISPATCH_PLUMBING

UNKNOWN = "<unknown>"  # the name of a span whose label was lost with a damaged file
_OF_NODES = (Activity.BACKWARD, Call.AUTOGRAD_NODE)


class Labels:
    """A run's labels. Spans refer to them by row, and the last row stands for any that is lost."""

    def __init__(self, table: pa.Table) -> None:
        self._hashes, first = np.unique(numbers(table["label"]), return_index=True)
        unknown = pa.Table.from_pylist([{"name": UNKNOWN, "kind": "range"}], SCHEMAS["labels"])
        table = pa.concat_tables([table.take(first), unknown])
        # These only pass an operator on to Python code, and are none themselves.
        is_plumbing = pc.is_in(table["name"], pa.array(DISPATCH_PLUMBING))
        kinds = pc.if_else(is_plumbing, "api", table["kind"])
        self.table = table.set_column(
            table.column_names.index("kind"), "kind", kinds
        ).combine_chunks()
        self._meanings: dict[frameworks.Meaning, Mask] = {}

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, field: str) -> pa.Array:
        return self.table[field].chunk(0)

    def rows(self, hashes: pa.ChunkedArray) -> NDArray[np.int64]:
        return numbers(pc.index_in(hashes, pa.array(self._hashes)), len(self._hashes))

    def is_kind(self, *kinds: str) -> Mask:
        return self.is_in("kind", *kinds)

    def is_python_call(self) -> Mask:
        """Python's calls, in a trace that has them. They would bury the modules and operators."""
        return self.is_in("level", "python") & ~self.is_kind("module")

    def means(self, *meanings: frameworks.Meaning) -> Mask:
        """Whether its framework uses that name for any of these."""
        for each in set(meanings) - self._meanings.keys():
            self._meanings[each] = self._named_for(each)
            # Where nodes are wrapped, a forward function may be called `ScaleBackward` too.
            if each in _OF_NODES and not self._named_for(Call.AUTOGRAD_NODE).any():
                self._meanings[each] = self._named_for(each, Call.BARE_AUTOGRAD_NODE)
        return np.asarray(np.any([self._meanings[each] for each in meanings], axis=0))

    def _named_for(self, *meanings: frameworks.Meaning) -> Mask:
        return numbers(pc.match_substring_regex(self._texts, frameworks.pattern(*meanings)), False)

    @functools.cached_property
    def _texts(self) -> pa.Array:
        return pc.binary_join_element_wise(self["kind"], self["name"], ":")

    def is_in(self, field: str, *values: str) -> Mask:
        is_named: Mask = pc.is_in(self[field], pa.array(values)).to_numpy(zero_copy_only=False)
        return is_named

    def matching(self, pattern: str, field: str = "name") -> Mask:
        """By a regular expression, which may match anywhere."""
        return numbers(pc.match_substring_regex(self[field], pattern), False)

    def first_of(self, *fields: str) -> pa.Array:
        """For each label, the first of these fields that it has."""
        return pc.coalesce(*map(self.__getitem__, fields))

    def groups(self, *texts: pa.Array) -> tuple[NDArray[np.int64], list[tuple[Any, ...]]]:
        """Numbers the labels so that those with the same texts share one, and lists the texts."""
        numbered: dict[tuple[Any, ...], int] = {}
        keys = zip(*(each.to_pylist() for each in texts), strict=True)
        return np.array([numbered.setdefault(key, len(numbered)) for key in keys], np.int64), list(
            numbered
        )
