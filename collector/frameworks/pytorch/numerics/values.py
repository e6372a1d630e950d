"""Finds the values behind the job's tensors, and says which are not finite."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from collector.frameworks.pytorch.numerics.contents import contents_of
from collector.frameworks.pytorch.operators.calls import Tensors, all_tensors_in, is_plain

_SPARSE = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class Bad(NamedTuple):
    """Which values that are not finite a tensor has: NaN, +Inf and -Inf."""

    nan: bool = False
    above: bool = False
    below: bool = False

    def __bool__(self) -> bool:
        return self.nan or self.above or self.below

    @property
    def is_mask(self) -> bool:
        """Whether it has only -Inf, as healthy masks do."""
        return self.below and not (self.nan or self.above)


def bad_in(*tensors: Any) -> Bad:
    nan = above = below = False
    for tensor in filter(has_floats, tensors):
        low, high = (each.item() for each in torch.aminmax(as_real(tensor)))
        nan = nan or math.isnan(low)
        above = above or high == math.inf
        below = below or low == -math.inf
    return Bad(nan, above, below)


def has_floats(tensor: Any) -> bool:
    return bool((tensor.is_floating_point() or tensor.is_complex()) and tensor.numel())


def as_real(tensor: Any) -> Any:
    """In a dtype that torch can compare and sum."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.element_size() == 1 else tensor


def _norms_of(tensors: Sequence[Any]) -> list[float]:
    """It waits once for each device and dtype. A sum of squares may overflow, to Inf."""
    groups = collections.defaultdict(list)
    for at, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(at)
    norms = [0.0] * len(tensors)
    for places in groups.values():
        group = [as_real(tensors[at]) for at in places]
        wide = torch.float64 if group[0].dtype == torch.float64 else torch.float32
        stacked = torch.stack(torch._foreach_norm(group, 2, dtype=wide))
        for at, norm in zip(places, stacked.tolist(), strict=True):
            norms[at] = norm
    return norms


class Reader:
    """Reaches the dense tensors inside wrappers, such as DTensors and those of `torch.func`.

    `quick_norms` is the observer's. `skip` is told the kind of each tensor that cannot be read.
    """

    def __init__(
        self, quick_norms: Callable[[Sequence[Any]], list[float]], skip: Callable[[str], None]
    ) -> None:
        self._quick_norms = quick_norms
        self._skip = skip

    def local(self, value: Any) -> Any:
        """This process's part of a tensor's floats, or None."""
        if not isinstance(value, torch.Tensor):
            return None
        tensor: Any = value
        if is_plain(tensor):
            return tensor if has_floats(tensor) else None
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return self.local(torch._C._functorch.get_unwrapped(tensor))
        if type(tensor).__name__ == "AsyncCollectiveTensor" and not tensor.completed:
            self._skip("results of collectives that the job had not yet waited for")
        elif hasattr(tensor, "__tensor_flatten__"):
            inner = (self.local(getattr(tensor, n)) for n in tensor.__tensor_flatten__()[0])
            return next((each for each in inner if each is not None), None)
        elif tensor.is_sparse:
            return self.local(tensor._values())
        elif tensor.layout in _SPARSE or tensor.is_nested:
            return self.local(tensor.values())
        elif type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            self._skip(f"tensors of the class {type(tensor).__name__}")
        return None

    def values_in(self, value: Any, key: str = "") -> Tensors:
        """The `local` parts of `all_tensors_in`."""
        return self.parts_of(all_tensors_in(value, key))

    def given_in(self, value: Any) -> Tensors:
        """As `values_in`, and in objects too. For a batch, or for a module's arguments."""
        return self.parts_of(contents_of(value).tensors)

    def parts_of(self, tensors: Tensors) -> Tensors:
        parts = ((place, self.local(each)) for place, each in tensors.items())
        return {place: part for place, part in parts if part is not None}

    def norms(self, tensors: Sequence[Any]) -> list[float]:
        """Of each one's `local` part, or 0. Where a norm is finite, so are all its values."""
        norms = self._quick_norms(tensors) if tensors else []
        if not any(norm < 0 for norm in norms):
            return norms
        parts = {at: self.local(tensors[at]) for at, norm in enumerate(norms) if norm < 0}
        readable = {at: each for at, each in parts.items() if each is not None}
        found = dict(zip(readable, _norms_of(list(readable.values())), strict=True))
        for at in parts:
            norms[at] = found.get(at, 0.0)
        return norms

    def bad_among(self, tensors: Sequence[Any]) -> list[tuple[int, Bad]]:
        """The places of those that are not finite."""
        doubtful = (at for at, norm in enumerate(self.norms(tensors)) if not math.isfinite(norm))
        return [(at, bad) for at in doubtful if (bad := bad_in(self.local(tensors[at])))]

    def bad_values(self, tensors: Tensors) -> list[tuple[str, Any, Bad]]:
        keys, listed = list(tensors), list(tensors.values())
        return [(keys[at], listed[at], bad) for at, bad in self.bad_among(listed)]
