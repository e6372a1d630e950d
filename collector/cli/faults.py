"""`faults`, and `header` for the C client that reports them."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import warn, write_table
from collector.cli.sources import open_sources, sources_argument
from collector.printable import printable

_NATIVE = Path(__file__).parents[1] / "native"


@click.command()
@sources_argument
@options.narrowing
@options.output_format
def faults(sources: tuple[Path, ...], narrowing: dict[str, Any], output_format: str) -> int:
    """Say what was running when a job died or hung. The exit status is 1 if one did.

    \b
    Example:
      collector run -o runs/stuck --hang-timeout 60 -- python train.py; collector faults runs/stuck
    """
    with open_sources(sources, narrowing) as dataset:
        import pyarrow as pa

        from collector.analysis import losses
        from collector.analysis.faults import detail_lines, fault_reports, headline

        reports = fault_reports(dataset)
        if output_format == "json":
            print(json.dumps(reports, indent=2))
        elif output_format == "csv":
            columns = ("kind", "cause", "rank", "pid", "host", "step", "time_ns", "recovered")
            write_table(
                pa.table({n: [each.get(n) for each in reports] for n in columns}), "csv", sys.stdout
            )
        else:
            texts = (
                [headline(each), *(f"  {line}" for line in detail_lines(each))] for each in reports
            )
            print("\n\n".join("\n".join(map(printable, lines)) for lines in texts) or "No faults.")
        warn(losses.warnings(dataset))
    return 1 if reports else 0


@click.command()
@click.option(
    "--dir", "folder", is_flag=True, help="Print the folder to give the compiler with -I."
)
def header(folder: bool) -> None:
    """Print the C client as one header.

    \b
    Example:
      collector header > collector.h
      cc -I"$(collector header --dir)" job.c
    """
    if folder:
        print(_NATIVE)
        return
    text = (_NATIVE / "collector.h").read_text()
    for part in ("ring.h", "frames.h"):
        text = text.replace(f'#include "{part}"\n', (_NATIVE / part).read_text(), 1)
    print(text, end="")


COMMANDS = (faults, header)
