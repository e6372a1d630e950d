"""`dumps`: lists the dumped tensors of runs."""

import sys
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import write_table
from collector.text.messages import say, warn
from collector.workflows.sources import open_sources

_ON_A_SCREEN = ["step", "call", "name", "module", "tensor", "dtype", "shape", "min", "max", "mean"]


@click.command()
@options.sources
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
    with open_sources(sources, narrowing, lists_all_jobs=True) as dataset:
        from collector.analysis.caveats import lost_data
        from collector.analysis.numerics.dumps import CONTEXT_ROLES, as_table, damage, dumped_calls
        from collector.capture.options import CaptureOptions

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
        warn([*damage(chosen), *lost_data.warnings(dataset)])
