"""`diff`: one run against another."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from collector.cli import options
from collector.cli.output import json_pieces, records_table, screen_width, warn, write_table
from collector.cli.progress import progress
from collector.cli.sources import open_sources
from collector.printable import printable

if TYPE_CHECKING:
    from collector.analysis.comparing.tensors import Comparison, Difference

SHOWN = 10


@click.command()
@click.argument("base", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option("--tensors", is_flag=True, required=True, help="Compare the runs' dumps.")
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    help="The error allowed, as a share of a tensor's largest value. Default: by dtype.",
)
@click.option("--atol", type=click.FloatRange(0), default=0.0, help="And this much more.")
@options.narrowing
@options.output_format
def diff(
    base: Path,
    new: Path,
    tensors: bool,
    rtol: float | None,
    atol: float,
    narrowing: dict[str, Any],
    output_format: str,
) -> int:
    """Find where two runs' numbers part. The exit status is 1 if they do.

    \b
    Example:
      collector diff runs/gpu runs/npu --tensors --steps 0
    """
    with open_sources((base,), narrowing) as first, open_sources((new,), narrowing) as second:
        from collector.analysis import losses
        from collector.analysis.comparing.tensors import Difference, compare
        from collector.analysis.dumps import dumped_calls

        with progress("comparing"):
            result = compare(dumped_calls(first), dumped_calls(second), rtol=rtol, atol=atol)
        listed = [*result.context, *filter(None, [result.first]), *result.others]
        if output_format == "text":
            _print(result)
        elif output_format == "csv":
            write_table(records_table(Difference, listed), "csv", sys.stdout)
        else:
            import attrs

            whole = attrs.asdict(result)
            tables = {
                n: records_table(Difference, getattr(result, n)) for n in ("context", "others")
            }
            print("".join(json_pieces(whole | tables)))
        sides = (("BASE", first), ("NEW", second))
        warn([*result.warnings, *(f"{n}: {w}" for n, each in sides for w in losses.warnings(each))])
    return int(result.differs)


def _print(result: "Comparison") -> None:
    from collector.analysis.comparing.tensors import Difference
    from collector.analysis.text import DEFAULT_WIDTH, table_lines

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
        lines += [
            "",
            f"First difference: {_where(first)}",
            f"  Its inputs {inputs[first.inputs_agree]}.",
        ]
        least = "at least " * (first.basis == "statistics")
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
    print("\n".join(map(printable, lines)))
    if result.others:
        print(f"\nThe largest of {len(result.others):,} later differences:")
        table = records_table(Difference, result.others[:SHOWN])
        table = table.drop_columns(["node", "tensor", "inputs_agree", "basis"])
        for line in table_lines(table, (screen_width(sys.stdout) or DEFAULT_WIDTH + 20) - 2):
            print(f"  {line}")


def _where(difference: "Difference") -> str:
    module = f" in {difference.module}" if difference.module not in (None, difference.name) else ""
    node = f" ({difference.node})" if difference.node else ""
    step = "" if difference.step is None else f", step {difference.step}"
    return f"{difference.name}{module}{node}, rank {difference.rank}{step}"


COMMANDS = (diff,)
