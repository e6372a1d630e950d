"""`nan`: names what made the first NaN or Inf."""

from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import write_records
from collector.errors import InputError
from collector.text.messages import warn
from collector.text.printable import printable
from collector.workflows.sources import open_sources


@click.command()
@options.sources
@options.narrowing
@options.output_format
def nan(sources: tuple[Path, ...], narrowing: dict[str, Any], output_format: str) -> int:
    """Name what made the first NaN or Inf. The exit status is 1 if there was one.

    \b
    Example:
      collector run -o runs/bad --find-nan -- python train.py; collector nan runs/bad
    """
    with open_sources(sources, narrowing) as dataset:
        from collector.analysis.caveats import losses
        from collector.analysis.numerics import nans

        found, checked = nans.first_nans(dataset)
        if not checked:
            raise InputError(
                "nothing in this run was checked or dumped. Record a PyTorch job with --find-nan, "
                "or with --dump stats."
            )
        if output_format != "text":
            write_records(nans.FirstNan, found, output_format)
        elif not found:
            print(f"No NaN or Inf was found: {checked}.")
        for number, each in enumerate(found if output_format == "text" else ()):
            print(printable(f"then {each.headline()}" if number else each.headline()))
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
