"""`diff`: one run against another."""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from collector.cli import options
from collector.cli.output import json_pieces, write_records
from collector.errors import CollectorError, InputError
from collector.text.messages import say, screen_width, warn, while_read
from collector.text.progress import reading
from collector.workflows.sources import open_sources

if TYPE_CHECKING:
    from collector.analysis.reading.dataset import Dataset

_WIDTH = 120


@click.command()
@click.argument("base", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option("--timing", is_flag=True, help="Compare where the time goes. This is the default.")
@click.option(
    "--fail-above",
    type=options.Amount(),
    metavar="PERCENT",
    help="Exit with 1 if the same work got slower by more than this, or with 3 if unclear.",
)
@click.option("--tensors", is_flag=True, help="Compare the dumps, and exit with 1 if they differ.")
@click.option(
    "--rtol",
    type=options.Amount(),
    help="The error allowed, as a share of a tensor's largest value. Default: by dtype.",
)
@click.option("--atol", type=options.Amount(), help="And this much more.")
@click.option(
    "--map",
    "mapped",
    multiple=True,
    metavar="BASE_MODULE=NEW_MODULE",
    help="Two modules that are the same, with their parts. It may be repeated.",
)
@options.narrowing
@options.cluster
@options.output_format
def diff(
    base: Path,
    new: Path,
    timing: bool,
    fail_above: float | None,
    tensors: bool,
    rtol: float | None,
    atol: float | None,
    mapped: tuple[str, ...],
    narrowing: dict[str, Any],
    cluster: str | None,
    output_format: str,
) -> int:
    """Show what got slower or faster, or where two runs' numbers part.

    \b
    Example:
      collector diff runs/main runs/mine --timing --fail-above 10
      collector diff runs/gpu runs/npu --tensors --steps 0
    """
    if tensors and (timing or fail_above is not None):
        raise InputError("--timing and --fail-above do not go with --tensors. Compare twice.")
    if not tensors and (rtol, atol, mapped) != (None, None, ()):
        raise InputError("--rtol, --atol and --map are for tensors. Add --tensors.")
    if any(each.count("=") != 1 for each in mapped):
        raise InputError("--map takes two modules' paths, as in encoder=model.backbone.")
    modules = dict(each.split("=") for each in mapped)
    with (
        open_sources((base,), narrowing, cluster) as first,
        open_sources((new,), narrowing, is_sent=cluster is not None) as second,
    ):
        from collector.analysis.caveats import lost_data

        second.runner = first.runner
        try:
            if tensors:
                return _tensors(first, second, rtol, atol or 0.0, modules, output_format)
            return _timing(first, second, fail_above, output_format)
        finally:
            for side, each in (("BASE", first), ("NEW", second)):
                warn(f"{side}: {warning}" for warning in lost_data.warnings(each))


def _timing(base: "Dataset", new: "Dataset", fail_above: float | None, output_format: str) -> int:
    import attrs

    from collector.analysis.compare.gate import CANNOT_JUDGE, compare
    from collector.analysis.compare.peaks import compare_peaks
    from collector.analysis.compare.timing import SLOWER, UNCLEAR, Change
    from collector.analysis.views import timing_diff
    from collector.analysis.views.memory_diff import peak_lines

    with reading("comparing", base.count_spans_read, new.count_spans_read):
        compared = compare(base, new, fail_above)
        notes = list(timing_diff.notes(base, new, compared))
        peaks = compare_peaks(base, new)
    timing, gate = compared.timing, None if fail_above is None else compared.gate(fail_above)
    with while_read(sys.stdout):
        if output_format == "text":
            width = screen_width(sys.stdout) or _WIDTH
            lines = [*timing_diff.timing_lines(compared, width), *peak_lines(peaks, width)]
            print(*lines, *notes, *timing_diff.unknown_settings(base, new), sep="\n")
        elif output_format == "csv":
            write_records(
                Change, [timing.step, *timing.phases, *timing.changes, *timing.lines], "csv"
            )
            warn(notes)
        else:
            more = {
                "gate": gate,
                "slowdown_percent": compared.slowdown_percent,
                "mean_steps_us": [timing.step.base_us, timing.step.new_us],
                "failures": compared.failures,
                "changed": list(map(attrs.asdict, compared.changed)),
                "predictions": list(map(attrs.asdict, compared.predictions)),
                "memory": list(map(attrs.asdict, peaks)),
                "notes": notes,
            }
            print("".join(json_pieces(attrs.asdict(timing) | more)))
    if fail_above is not None and gate == CANNOT_JUDGE:
        raise CollectorError(timing_diff.why_not_judged(compared, fail_above))
    if timing.same_work and gate == SLOWER:
        unit, percent = timing.same_work.unit, timing.same_work.percent
        say(f"a {unit} got {percent:g}% slower, and the limit is {fail_above:g}%.")
    elif timing.same_work and timing.same_work.verdict == UNCLEAR and gate:
        say(f"the gate passes: a slowdown above {timing.same_work.high:g}% is ruled out.")
    return int(gate == SLOWER)


def _tensors(
    base: "Dataset",
    new: "Dataset",
    rtol: float | None,
    atol: float,
    modules: dict[str, str],
    output_format: str,
) -> int:
    import attrs

    from collector.analysis.compare.differences import Difference
    from collector.analysis.compare.tensors import compare_runs
    from collector.analysis.reading.cells import records_table
    from collector.analysis.views.tensor_diff import tensor_lines

    with reading("comparing", base.count_spans_read, new.count_spans_read):
        result = base.apply(
            functools.partial(compare_runs, new=new, rtol=rtol, atol=atol, modules=modules)
        )
    with while_read(sys.stdout):
        if output_format == "text":
            print(*tensor_lines(result, screen_width(sys.stdout) or _WIDTH), sep="\n")
        elif output_format == "csv":
            listed = [*result.context, *filter(None, [result.first]), *result.others]
            write_records(Difference, listed, "csv")
        else:
            tables = {
                n: records_table(Difference, getattr(result, n))
                for n in ("context", "others", "passing")
            }
            print("".join(json_pieces(attrs.asdict(result) | tables)))
    warn(result.warnings)
    return int(result.differs)
