"""Opens the tensors that were saved with a NaN, and says what they show."""

import contextlib
import json

import numpy as np

from collector.analysis.numerics import reasons
from collector.errors import InputError
from collector.formats.safetensors import load_dump
from collector.vocabulary import nans


def numbers_in(arguments: str | None) -> dict[str, float]:
    """A dump's arguments that are no tensors, by their place."""
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        return {key: float(value) for key, value in json.loads(arguments or "{}").items()}
    return {}


def reason_in(
    path: str | None, operator: str, arguments: str | None, cause: str, tensor: str | None = None
) -> str:
    """`tensor` is the name of what the value has reached."""
    try:
        saved = load_dump(path) if path else {}
    except InputError as error:
        return f"Its tensors could not tell why: {error}"
    side = "output." if cause == nans.MADE else "input."
    own = (each for key, each in saved.items() if key.startswith(side))
    bad = next((each for each in own if not reasons.is_finite(each)), None)
    if bad is None:
        return ""
    if cause != nans.MADE:
        return reasons.where_in(bad, "The tensor")
    if operator not in nans.SINKS:
        return reasons.why_made(operator, saved, numbers_in(arguments))
    # A norm layer updates it unseen, from a sum of squares.
    if (tensor or "").endswith("running_var") and not np.isnan(bad).any():
        place = reasons.at(reasons.first_bad(bad))
        return f"The variance of the module's input{place} {reasons.overflow_of(bad.dtype)}."
    return reasons.where_in(bad, tensor or "The tensor")
