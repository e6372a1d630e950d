"""`nan`: names what made the first NaN or Inf."""

import sys
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import write_records
from collector.errors import InputError
from collector.text.messages import say, warn, while_read
from collector.text.printable import printable
from collector.workflows.sources import open_sources


@click.command()
@options.sources
@options.narrowing
@options.output_format
def nan(sources: tuple[Path, ...], narrowing: dict[str, Any], output_format: str) -> int:
    """Name what made the first NaN or Inf, and why. The exit status is 1 if one mattered.

    \b
    Example:
      collector run -o runs/bad --find-nan -- python train.py; collector nan runs/bad
    """
    with open_sources(sources, narrowing, lists_all_jobs=True) as dataset:
        from collector.analysis.caveats import lost_data
        from collector.analysis.numerics.first_nan import FirstNan
        from collector.analysis.numerics.nans import search_of
        from collector.analysis.numerics.nans_text import finding_lines, other_lines

        search = search_of(dataset)
        if not search.checked:
            raise InputError(f"nothing in this run was checked or dumped: {search.remedy}")
        with while_read(sys.stdout):
            if output_format == "text":
                print(*map(printable, (*finding_lines(search), *other_lines(search))), sep="\n")
            else:
                write_records(FirstNan, search.found, output_format)
                for line in other_lines(search):
                    say(line)
        warn(lost_data.warnings(dataset))
    return 1 if search.found else 0
