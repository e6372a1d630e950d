"""`dumps` and `nan`: the commands that look at a run's tensors."""

import sys
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import say, warn, write_records, write_table
from collector.cli.sources import open_sources, sources_argument
from collector.errors import InputError
from collector.printable import printable

_ON_A_SCREEN = ["step", "call", "name", "module", "tensor", "dtype", "shape", "min", "max", "mean"]


@click.command()
@sources_argument
@click.option("--name", "--kernel-name", metavar="PATTERNS", help="Prefixes or globs joined by |.")
@click.option("--module", metavar="PATTERNS", help="The same, for the module's path.")
@click.option("--bad", is_flag=True, help="Only calls with a NaN or an Inf.")
@click.option(
    "--all", "everything", is_flag=True, help="Also the weights' and batches' statistics."
)
@options.narrowing
@options.output_format
def dumps(
    sources: tuple[Path, ...],
    name: str | None,
    module: str | None,
    bad: bool,
    everything: bool,
    narrowing: dict[str, Any],
    output_format: str,
) -> None:
    """List the dumped tensors of runs.

    \b
    Example:
      collector dumps runs/first --name aten::linear --module 'layers.2*' --steps 10
    """
    with open_sources(sources, narrowing) as dataset:
        from collector.analysis import losses
        from collector.analysis.dumps import CONTEXT_ROLES, as_table, damage, dumped_calls
        from collector.protocol.capture import CaptureOptions

        names, modules = (CaptureOptions.parse({"kernel_name": each}) for each in (name, module))
        calls = dumped_calls(dataset)
        chosen = [
            each
            for each in calls
            if (everything or each.path or each.role not in CONTEXT_ROLES)
            and names.matches(each.name)
            and modules.matches(each.module or "")
            and (not bad or any(t["nan_count"] or t["inf_count"] for t in each.tensors.values()))
        ]
        table = as_table(chosen)
        if output_format == "text" and sys.stdout.isatty():
            table = table.select(["rank", *_ON_A_SCREEN, "nan_count", "inf_count"])
        write_table(table, output_format, sys.stdout)
        if not calls:
            say("there are no dumps. Record some with --dump stats, or with collector.dump(...).")
        elif not chosen:
            say(f"none of the {len(calls):,} dumps passes the filters.")
        warn([*damage(chosen), *losses.warnings(dataset)])


@click.command()
@sources_argument
@options.narrowing
@options.output_format
def nan(sources: tuple[Path, ...], narrowing: dict[str, Any], output_format: str) -> int:
    """Name what made the first NaN or Inf. The exit status is 1 if there was one.

    \b
    Example:
      collector run -o runs/bad --find-nan -- python train.py; collector nan runs/bad
    """
    with open_sources(sources, narrowing) as dataset:
        from collector.analysis import losses, nans

        found, checked = nans.findings(dataset)
        if not checked:
            raise InputError(
                "nothing in this run was checked or dumped. Record a PyTorch job with --find-nan, "
                "or with --dump stats."
            )
        if output_format != "text":
            write_records(nans.Finding, found, output_format)
        elif not found:
            print(f"No NaN or Inf was found: {checked}.")
        for number, each in enumerate(found if output_format == "text" else ()):
            print(printable(f"{'then ' * bool(number)}{each.headline()}"))
            origin = f", from {each.forward_operator}" if each.forward_operator else ""
            details = {
                "module": each.module,
                "backward": each.node and each.node + origin,
                "line": each.source,
                "note": each.detail,
                "tensors": each.path,
            }
            for title, text in details.items() if not number else ():
                if text:
                    print(printable(f"  {title + ':':<10}{text}"))
        warn(losses.warnings(dataset))
    return 1 if found else 0


COMMANDS = (dumps, nan)
