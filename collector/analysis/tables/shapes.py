"""The time of each operator for each set of input shapes."""

import collections
import math
import re

import numpy as np
import pyarrow as pa

from collector.analysis.data.cells import INTEGER, REAL, TEXT, from_rows
from collector.analysis.data.columns import numbers, pick
from collector.analysis.data.sums import sums
from collector.analysis.tables.registry import Inputs, Needs, assembler

MAX_LISTED = 4  # tensors of a list
# Where the two factors are among a product's inputs. `linear` and `matmul` call one of these.
_FACTORS_AT = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_COLUMNS = {"Operator": TEXT, "Shapes": TEXT, "Count": INTEGER, "Time(us)": REAL, "Share(%)": REAL}
_COLUMNS |= {"FLOPs": REAL, "Rank": INTEGER}


@assembler(
    Needs(columns=("step", "duration_ns", "self_ns"), tables=("windows",), by_rank=True),
    fed_by="operators, with record_shapes in a trace",
)
def shapes(data: Inputs) -> pa.Table:
    labels, on_device = data.labels, data.has_device_tasks
    is_operator, is_kernel = labels.is_kind("op"), labels.is_kind("kernel")
    operators = labels.first_of("origin", "op_type", "name")
    texts = [each or "" for each in labels["shapes"].to_pylist()]
    groups, names = labels.groups(operators, pa.array(map(readable, texts), TEXT))
    chunks = data.spans(is_operator | is_kernel)
    if on_device and len(sampled := numbers(data.table("windows")["step"])):
        chunks = (
            pick(each, np.isin(each["step"], sampled)) for each in chunks
        )  # as the kernels are
    calls: collections.Counter[tuple[int, int]] = collections.Counter()
    tasks, time_ns, work = calls.copy(), calls.copy(), calls.copy()
    for (rank, label), (count, ns) in sums(chunks, ("rank", "label"), "self_ns").items():
        key = rank, int(groups[label])
        (tasks if is_kernel[label] else calls)[key] += count
        if is_operator[label]:
            work[key] += count * flops(operators[label].as_py(), texts[label])
        if is_kernel[label] == on_device:
            time_ns[key] += ns
    whole: collections.Counter[int] = collections.Counter()
    for (rank, _), ns in time_ns.items():
        whole[rank] += ns
    rows = []
    for (rank, group), ns in time_ns.most_common():
        count = calls[rank, group] or tasks[rank, group]
        share = round(100 * ns / (whole[rank] or 1), 3)
        rows.append(
            (*names[group], count, ns / 1000, share, float(work[rank, group]) or None, rank)
        )
    return from_rows(_COLUMNS, rows)


def readable(text: str) -> str | None:
    """`128,512;512,128;;` as `[128, 512] × [512, 128]`. Inputs that are no tensors are left out."""
    inputs = []
    for each in filter(None, text.strip('"').split(";")):
        if len(listed := re.findall(r"\[[^][]*\]", each)) > MAX_LISTED:
            each = ",".join([*listed[:MAX_LISTED], "…"])
        inputs.append(f"[{each.replace(',', ', ')}]")
    return " × ".join(inputs) or None


def flops(operator: str, text: str) -> int:
    """Of one call of a matrix product. 0 for any other operator."""
    if (at := _FACTORS_AT.get(operator)) is None:
        return 0
    factors = text.split(";")[at : at + 2]
    if len(factors) < 2 or not all(
        re.fullmatch(r"[0-9]{1,18}(,[0-9]{1,18}){1,2}", n) for n in factors
    ):
        return 0
    left, right = (list(map(int, each.split(","))) for each in factors)
    return 2 * math.prod(left) * right[-1]
