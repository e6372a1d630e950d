"""What a label tells of one call's inputs, and the reasons why that can be too little."""

import enum
import json
import re
from typing import NamedTuple

from collector.analysis.reading.shape_text import elements

Shape = list[int]


class Missing(enum.StrEnum):
    """What it would take to count some work."""

    SHAPES = "shapes"
    SETTINGS = "settings"  # inputs that are no tensors: strides, padding, `is_causal`
    SPARSITY = "sparsity"
    LENGTHS = "lengths"  # of the sequences that are packed into one tensor
    MASK = "mask"
    FORMULA = "formula"
    OPERATOR = "operator"  # a kernel ran outside any that could be counted


class Inputs(NamedTuple):
    """By position. The lists of texts are empty where nothing was recorded."""

    shapes: list[Shape]
    dtypes: list[str]
    values: list[str]
    nonzeros: list[str]  # how many elements a sparse tensor stores, or `?`. Empty for a dense one
    listed_elements: int = 0  # of the first input, if that is a list of tensors

    @classmethod
    def parse(cls, shapes: str, dtypes: str, details: str) -> "Inputs":
        try:
            texts = dict(json.loads(details or "{}"))
        except (ValueError, TypeError, RecursionError):
            texts = {}
        values, nonzeros = (_split(str(texts.get(key, ""))) for key in ("values", "nonzeros"))
        listed = elements(shapes.partition(";")[0]) if shapes.startswith("[") else 0
        return cls(list(map(numbers_in, _split(shapes))), _split(dtypes), values, nonzeros, listed)


def numbers_in(text: str) -> Shape:
    return [int(each) for each in re.findall(r"[0-9]{1,18}", text)[:8]]


def _split(text: str) -> list[str]:
    return text.split(";") if text else []
