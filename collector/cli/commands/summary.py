"""`summary`: shows where the time went, on one screen or as whole tables."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from collector.cli import options
from collector.cli.output import (
    json_pieces,
    refuse_source,
    report_failures,
    whole_or_absent,
    write_table,
)
from collector.errors import InputError, suggest
from collector.text.messages import say, screen_width, warn
from collector.text.progress import progress
from collector.workflows.process_tuning import tune_process
from collector.workflows.sources import open_sources

if TYPE_CHECKING:
    from collector.analysis.data.dataset import Dataset


def _complete_table(context: object, option: object, start: str) -> list[str]:
    from collector.analysis.tables.registry import ASSEMBLERS

    return [name for name in ASSEMBLERS if name.startswith(start)]


@click.command()
@options.sources
@click.option(
    "--table",
    "names",
    multiple=True,
    metavar="NAME",
    shell_complete=_complete_table,
    help="One table in full; repeatable.",
)
@click.option(
    "-o", "--output", type=options.PATH, metavar="FOLDER", help="Write each table to a file."
)
@options.narrowing
@options.peak_tflops
@options.cluster
@options.output_format
def summary(
    sources: tuple[Path, ...],
    names: tuple[str, ...],
    output: Path | None,
    narrowing: dict[str, Any],
    peak_tflops: float | None,
    cluster: str | None,
    output_format: str,
) -> int:
    """Show where the time went in runs or traces.

    \b
    Example:
      collector summary runs/first
      collector summary trace.json.gz --table task_time --format csv
    """
    tune_process()
    from collector.analysis.tables.registry import ASSEMBLERS

    for name in names:
        if name not in ASSEMBLERS:
            raise InputError(f"there is no table {name!r}. {suggest(name, ASSEMBLERS)}")
    if output_format == "csv" and output is None:
        if len(names) > 1:
            raise InputError("CSV holds one table. Choose one, or write them all with -o FOLDER.")
        names = names or ("op_statistic",)
    if output is not None:
        for name in (*(names or ASSEMBLERS), "warnings"):
            refuse_source(output / _file_name(name, output_format), sources)
    with open_sources(sources, narrowing, cluster, peak_tflops=peak_tflops) as dataset:
        if names or output is not None:
            return _tables(dataset, names or tuple(ASSEMBLERS), output, output_format)
        return _overview(dataset, output_format)


def _overview(dataset: "Dataset", output_format: str) -> int:
    from collector.analysis.caveats import losses
    from collector.analysis.findings.finding import as_dict
    from collector.analysis.overview import overview
    from collector.analysis.overview_text import overview_text
    from collector.analysis.text import DEFAULT_WIDTH

    with progress("reading"):
        view = overview(dataset)
    warnings = losses.warnings(dataset)
    if output_format == "json":
        tables = {section.key: section.table for section in view.sections}
        more = {"findings": list(map(as_dict, view.findings)), "warnings": warnings}
        print("".join(json_pieces(view.facts | tables | more)))
    else:
        print(overview_text(view, [], screen_width(sys.stdout) or DEFAULT_WIDTH), flush=True)
    warn(warnings)
    return report_failures(view.failures)


def _tables(
    dataset: "Dataset", names: tuple[str, ...], folder: Path | None, output_format: str
) -> int:
    from collector.analysis.caveats import losses
    from collector.analysis.tables.registry import ASSEMBLERS, build

    with progress("reading"):
        results = build(dataset, names)
    tables = {name: each for name, each in results.items() if not isinstance(each, Exception)}
    warnings = losses.warnings(dataset)
    if folder is not None:
        _make_folder(folder)
        for name, table in tables.items():
            path = folder / _file_name(name, output_format)
            with (
                whole_or_absent(path) as partial,
                open(partial, "w", encoding="utf-8", newline="") as file,
            ):
                write_table(table, path.suffix[1:], file)
            print(path)
        with whole_or_absent(folder / _file_name("warnings", output_format)) as partial:
            partial.write_text("".join(f"{each}\n" for each in warnings), encoding="utf-8")
    elif output_format == "json" and len(names) > 1:
        print("".join(json_pieces(tables)))
    else:
        for name, table in tables.items():
            if len(names) > 1:
                print(f"\n{name}")
            write_table(table, output_format, sys.stdout)
    sys.stdout.flush()
    for name, table in tables.items():
        if not len(table):
            say(f"{name} is empty. It needs {ASSEMBLERS[name].fed_by}.")
    warn(warnings)
    return report_failures({name: results[name] for name in results.keys() - tables.keys()})


def _file_name(table: str, output_format: str) -> str:
    if table == "warnings":
        return "warnings.txt"
    return f"{table}.json" if output_format == "json" else f"{table}.csv"


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make {folder}: {error.strerror}. Choose another folder."
        ) from None
