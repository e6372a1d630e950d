"""A comparison of tensors, for a person."""

from collections.abc import Iterator

from collector.analysis.compare.tensors import Comparison, Difference
from collector.analysis.data.cells import records_table
from collector.analysis.text import table_lines
from collector.text.printable import printable

SHOWN = 10


def tensor_lines(result: Comparison, width: int) -> Iterator[str]:
    lines = [f"Compared {result.compared:,} calls."]
    if any(result.unmatched):
        lines[0] += " {:,} are only in BASE, and {:,} only in NEW.".format(*result.unmatched)
    for role, subject in (("weights", "The weights"), ("batch", "The batches")):
        wrong = [each for each in result.context if each.name == role]
        names = ", ".join(f"{each.tensor} (step {each.step})" for each in wrong[:3])
        verdict = f"differ in {len(wrong):,} tensors: {names}" if wrong else "agree"
        lines.append(f"{subject} {verdict if role in result.checked else 'were not recorded'}.")
    if (first := result.first) is None:
        lines.append("No output differs beyond its tolerance.")
    else:
        inputs = {True: "agree", False: "differ already", None: "were not recorded"}
        lines += ["", f"First difference: {_where(first)}"]
        if not first.tensor.startswith("input."):
            lines.append(f"  Its inputs {inputs[first.inputs_agree]}.")
        least = "at least " if first.basis == "statistics" else ""
        cosine = "" if first.cosine is None else f", cosine {first.cosine:.6f}"
        lines.append(
            f"  {first.tensor}: max error {least}{first.max_abs_error:.3g}, "
            f"relative {least}{first.max_rel_error:.3g}{cosine}"
        )
    if result.unsure or (first is not None and first.basis == "statistics"):
        lines.append(
            "From statistics alone, a difference is certain and so are equal bytes. "
            f"{result.unsure:,} tensors have other bytes and close statistics, so they only "
            "probably agree. To be sure, record with --dump tensors."
        )
    yield from map(printable, lines)
    if result.others:
        yield f"\nThe largest of {len(result.others):,} later differences:"
        table = records_table(Difference, result.others[:SHOWN])
        table = table.drop_columns(["node", "tensor", "inputs_agree", "basis"])
        yield from (f"  {line}" for line in table_lines(table, width - 2))


def _where(difference: Difference) -> str:
    module = f" in {difference.module}" if difference.module not in (None, difference.name) else ""
    node = f" ({difference.node})" if difference.node else ""
    step = "" if difference.step is None else f", step {difference.step}"
    return f"{difference.name}{module}{node}, rank {difference.rank}{step}"
