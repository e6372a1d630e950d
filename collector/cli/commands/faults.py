"""`faults`: says what was running when a job died or hung."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import write_table
from collector.text.messages import warn, while_read
from collector.text.printable import printable
from collector.workflows.sources import diagnose_dumps, open_sources


@click.command()
@options.sources
@options.narrowing
@options.output_format
def faults(sources: tuple[Path, ...], narrowing: dict[str, Any], output_format: str) -> int:
    """Say what was running when a job died or hung. The exit status is 1 if one did.

    Given a folder of torch's flight-recorder dumps, it names the ranks that hold up the others.

    \b
    Example:
      collector run -o runs/stuck --hang-timeout 60 -- python train.py; collector faults runs/stuck
    """
    if diagnosis := diagnose_dumps(sources, narrowing):
        from collector.analysis.faults.flight.words import report_lines

        reports = diagnosis.reports
        texts = [*map(report_lines, reports)] or [[diagnosis.verdict]]
        unchecked = (f"Not checked: {each[0].lower()}{each[1:]}" for each in diagnosis.not_checked)
        _write(reports, [*texts, [diagnosis.scope, *unchecked]], output_format)
        warn(diagnosis.warnings)
        return 1 if reports else 0
    with open_sources(sources, narrowing, lists_all_jobs=True) as dataset:
        from collector.analysis.caveats import lost_data
        from collector.analysis.faults.reports import fault_reports
        from collector.analysis.faults.text import detail_lines, headline
        from collector.analysis.faults.unseen_deaths import without_faults

        reports = fault_reports(dataset)
        details = ([headline(n), *(f"  {line}" for line in detail_lines(n))] for n in reports)
        _write(reports, details if reports else [[without_faults(dataset)]], output_format)
        warn(lost_data.warnings(dataset))
    return 1 if reports else 0


def _write(reports: list[dict[str, Any]], texts: Iterable[list[str]], output_format: str) -> None:
    import pyarrow as pa

    with while_read(sys.stdout):
        if output_format == "json":
            print(json.dumps(reports, indent=2))
        elif output_format == "csv":
            columns = ("kind", "cause", "rank", "pid", "host", "step", "time_ns", "recovered")
            table = pa.table({name: [each.get(name) for each in reports] for name in columns})
            write_table(table, "csv", sys.stdout)
        else:
            print("\n\n".join("\n".join(map(printable, lines)) for lines in texts))
