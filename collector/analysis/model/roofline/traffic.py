"""The FLOPs of one call, and the bytes that it must read and write, from its inputs' shapes.

Outputs are not recorded, so each family of operators has a rule for them. Every tensor counts
once, as if caches kept whatever is read again.
"""

import enum
import math
import re
from typing import NamedTuple

import numpy as np

from collector.analysis.model.hardware.attention import SIGNATURES
from collector.analysis.model.hardware.inputs import Inputs, Shape
from collector.vocabulary.dtypes import DTYPES
from collector.vocabulary.torch_operators import FACTORS_AT


class Family(enum.StrEnum):
    """Operators that read and write alike."""

    PRODUCT = "matrix product"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    NORMALIZATION = "normalization"  # and others that torch has fused by hand, such as softmax
    COPY = "copy"
    FILL = "fill"
    JOIN = "join"  # as `cat` does. The dtypes of a list of tensors are not recorded
    LOOKUP = "lookup"
    COMPILED = "compiled"  # a kernel of Inductor's, whose arguments include its outputs
    OTHER = "other"


ARITHMETIC = (Family.PRODUCT, Family.CONVOLUTION, Family.ATTENTION)
ONE_FOR_EACH_ELEMENT = (Family.POINTWISE, Family.REDUCTION, Family.NORMALIZATION)  # FLOP
HALF = ("float16", "bfloat16")

_COMPARISONS = "eq ne lt le gt ge isnan isinf logical_and logical_or logical_not"
_NAMES = {
    Family.POINTWISE: (
        f"{_COMPARISONS} add sub mul div neg abs sgn sign pow sqrt rsqrt reciprocal exp exp2 expm1 "
        "log log2 log1p sin cos tan tanh erf erfc sigmoid floor ceil round remainder fmod atan2 "
        "clamp clamp_min clamp_max maximum minimum where masked_fill lerp addcmul addcdiv "
        "bitwise_and bitwise_or bitwise_not nan_to_num triu tril threshold relu leaky_relu elu "
        "gelu silu mish softplus hardtanh hardswish hardsigmoid threshold_backward gelu_backward "
        "silu_backward mish_backward tanh_backward sigmoid_backward elu_backward softplus_backward "
        "leaky_relu_backward hardtanh_backward hardswish_backward hardsigmoid_backward "
        "mse_loss_backward native_dropout_backward"
    ),
    Family.REDUCTION: (
        "sum mean prod amax amin max min argmax argmin var std var_mean all any linalg_vector_norm "
        "mse_loss max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d"
    ),
    Family.NORMALIZATION: (
        "_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm "
        "native_layer_norm_backward native_group_norm native_group_norm_backward native_batch_norm "
        "native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm "
        "miopen_batch_norm_backward native_dropout cumsum max_pool2d_with_indices_backward"
    ),
    Family.COPY: "copy",
    Family.FILL: "fill normal uniform random bernoulli exponential",
    Family.JOIN: "cat",
    Family.LOOKUP: "embedding",
    Family.CONVOLUTION: "convolution convolution_backward",
}
_FAMILIES = {f"aten::{name}": each for each, names in _NAMES.items() for name in names.split()}
_FAMILIES |= dict.fromkeys(FACTORS_AT, Family.PRODUCT) | dict.fromkeys(SIGNATURES, Family.ATTENTION)
_INDUCTOR = re.compile(r"triton_(poi|red|per|for|tem)_|(graph_[0-9]+_)?cpp_fused")
# By the names of C++, which profilers use.
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "long int": "int64",
    "long": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
_ITEM_BYTES = DTYPES | {"float8": 1}


class Tensor(NamedTuple):
    """An input or an output. Its dtype has numpy's name."""

    shape: Shape
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * _ITEM_BYTES.get(self.dtype, 0)


class Traffic(NamedTuple):
    """What one call does. `flops` and `bytes` are 0 where they are not known."""

    name: str
    family: Family = Family.OTHER
    inputs: tuple[Tensor, ...] = ()  # without scalars. A product's are its two factors
    output: Tensor | None = None  # the largest, where that is known
    flops: float = 0
    bytes: float = 0
    values: tuple[
        str, ...
    ] = ()  # of its other inputs, for the few operators that have them recorded

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, self.output) if self.output else self.inputs

    @property
    def largest(self) -> Tensor:
        return max(self.tensors, key=lambda n: (n.elements, n.bytes), default=Tensor([0], ""))

    @property
    def dtype(self) -> str:
        """The one that it computes in."""
        return (self.inputs[0] if self.family in ARITHMETIC and self.inputs else self.largest).dtype

    @property
    def short_name(self) -> str:
        """Without its namespace, and the same whether or not it works in place."""
        return self.name.removeprefix("aten::").removesuffix("_")


def family_of(name: str) -> Family:
    known = _FAMILIES.get(name) or _FAMILIES.get(name.removesuffix("_"))
    return known or (Family.COMPILED if _INDUCTOR.match(name) else Family.OTHER)


def traffic(name: str, inputs: Inputs, flops: float = 0) -> Traffic:
    """`flops` are those of a product, a convolution or attention, if they are known."""
    family = family_of(name)
    every = [
        Tensor(shape, _dtype(dtype))
        for shape, dtype in zip(inputs.shapes, inputs.dtypes, strict=False)
    ]
    read = [each for each in every if each.shape and each.dtype in _ITEM_BYTES]
    if name in ("aten::max", "aten::min") and len(read) == 2:  # of two tensors, by element
        family = Family.POINTWISE
    if family == Family.JOIN:
        read = [Tensor([inputs.listed_elements], "")]
    unknown = Traffic(name, family, tuple(read), flops=flops)
    if not read or family in (Family.OTHER, Family.JOIN) or any(inputs.nonzeros):
        return unknown
    try:
        read, written, besides = _moved(name, family, every, read, flops)
    except (ValueError, LookupError, ArithmeticError):  # the shapes are not those of such a call
        return unknown
    if family in ONE_FOR_EACH_ELEMENT:
        flops = max(each.elements for each in (*read, *written))
    output = max(written, key=lambda each: each.elements, default=None)
    size = sum(each.bytes for each in (*read, *written)) + besides
    return Traffic(
        name, family, tuple(read), output, float(flops), float(size), tuple(inputs.values)
    )


def _dtype(text: str) -> str:
    return "float8" if "float8" in text.lower() else _DTYPES.get(text, text)


def _moved(
    name: str, family: Family, every: list[Tensor], tensors: list[Tensor], flops: float
) -> tuple[list[Tensor], list[Tensor], float]:
    """What it reads, what it writes, and any other bytes."""
    first = tensors[0]
    if family == Family.PRODUCT:
        at = FACTORS_AT[name]
        left, right = every[at : at + 2]
        dtype = {"float8": "bfloat16", "int8": "int32"}.get(left.dtype, left.dtype)
        result = Tensor(left.shape[:-1] + right.shape[1:][-1:], dtype)
        return [left, right], [result], sum(each.bytes for each in every[:at])
    if family == Family.CONVOLUTION and name.endswith("_backward"):
        return tensors[:3], tensors[1:3], 0
    if family == Family.CONVOLUTION:  # each number of the output takes two FLOPs for each weight
        size = round(flops / 2 / math.prod(tensors[1].shape[1:]))
        return tensors, [Tensor([size], first.dtype)], 0
    if family == Family.ATTENTION:
        named = dict(zip(SIGNATURES[name], every, strict=False))
        query, key, value = (named[each] for each in "qkv")
        result = Tensor(query.shape[:-1] + value.shape[-1:], query.dtype)
        return tensors, [query, key, value] if "backward" in name else [result], 0
    if family == Family.LOOKUP:
        table, ids = every[:2]
        rows = Tensor(ids.shape + table.shape[1:], table.dtype)
        return [table._replace(shape=rows.shape), ids], [rows], 0
    if family in (Family.COPY, Family.FILL):
        return tensors[1:], [first], 0
    if family == Family.POINTWISE:
        return tensors, [first if name.endswith("_") else _broadcast(name, every, tensors)], 0
    if family == Family.NORMALIZATION:
        return tensors, [max(tensors, key=lambda each: each.elements)], 0
    return tensors, [], 0


def _broadcast(name: str, every: list[Tensor], tensors: list[Tensor]) -> Tensor:
    # An `out` argument that is still empty has the shape [0].
    shape = np.broadcast_shapes(*(each.shape for each in tensors if each.elements))
    widest = max(tensors, key=lambda each: ("float" in each.dtype, _ITEM_BYTES[each.dtype]))
    is_comparison = name.removeprefix("aten::") in _COMPARISONS.split()
    # Whole numbers give floats with a float that has no shape, and in a division.
    is_promoted = name == "aten::div" or any("float" in each.dtype for each in every)
    dtype = (
        "float32" if is_promoted and not re.search("float|complex", widest.dtype) else widest.dtype
    )
    return Tensor(list(shape), "bool" if is_comparison else dtype)
