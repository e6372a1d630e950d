"""`summary` and `dumps`: the commands that read runs."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from collector.cli import options
from collector.cli.output import json_pieces, say, screen_width, warn, write_table
from collector.errors import InputError, suggest

if TYPE_CHECKING:
    from collector.analysis.dataset import Dataset

sources_argument = click.argument("sources", nargs=-1, required=True, type=options.PATH)


@contextlib.contextmanager
def open_sources(sources: tuple[Path, ...]) -> Iterator["Dataset"]:
    """Run folders as they are, and traces through a run that lasts as long as the block."""
    from collector.analysis.dataset import Dataset
    from collector.store import layout
    from collector.store.reader import RunFolder

    def is_run(path: Path) -> bool:
        signs = (layout.MANIFEST, f"*/{layout.MANIFEST}", f"{layout.PARTS}/*/{layout.PART_INFO}")
        return path.is_dir() and any(next(path.glob(sign), None) for sign in signs)

    folders = [RunFolder(path) for path in sources if is_run(path)]
    with contextlib.ExitStack() as stack:
        if traces := tuple(path for path in sources if not is_run(path)):
            from collector.cli.destination import Request
            from collector.cli.recording import import_traces

            output = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="collector-")))
            name = traces[0].resolve().name or "trace"
            folders.append(
                RunFolder(import_traces(traces, Request(stem="", name=name, output=output)))
            )
        yield Dataset(folders)


@click.command()
@sources_argument
@click.option(
    "--table", "names", multiple=True, metavar="NAME", help="One table in full; repeatable."
)
@click.option(
    "-o", "--output", type=options.PATH, metavar="FOLDER", help="Write each table to a file."
)
@options.output_format
def summary(
    sources: tuple[Path, ...], names: tuple[str, ...], output: Path | None, output_format: str
) -> int:
    """Show where the time went in runs or traces.

    \b
    Example:
      collector summary runs/first
      collector summary trace.json.gz --table task_time --format csv
    """
    from collector.analysis.registry import ASSEMBLERS

    for name in names:
        if name not in ASSEMBLERS:
            raise InputError(f"there is no table {name!r}. {suggest(name, ASSEMBLERS)}")
    if output_format == "csv" and output is None:
        if len(names) > 1:
            raise InputError("CSV holds one table. Choose one, or write them all with -o FOLDER.")
        names = names or ("op_statistic",)
    with open_sources(sources) as dataset:
        if names or output is not None:
            return _tables(dataset, names or tuple(ASSEMBLERS), output, output_format)
        _overview(dataset, output_format)
    return 0


def _overview(dataset: "Dataset", output_format: str) -> None:
    from collector.analysis import losses
    from collector.analysis.overview import overview
    from collector.analysis.text import DEFAULT_WIDTH, overview_text

    view = overview(dataset)
    warnings = losses.warnings(dataset)
    if output_format == "json":
        tables = {section.key: section.table for section in view.sections}
        print("".join(json_pieces(view.facts | tables | {"warnings": warnings})))
        warn(warnings)
    else:
        print(overview_text(view, [], screen_width(sys.stdout) or DEFAULT_WIDTH), flush=True)
        warn(warnings)


def _tables(
    dataset: "Dataset", names: tuple[str, ...], folder: Path | None, output_format: str
) -> int:
    from collector.analysis import losses
    from collector.analysis.registry import ASSEMBLERS, build

    results = build(dataset, names)
    tables = {name: each for name, each in results.items() if not isinstance(each, Exception)}
    warnings = losses.warnings(dataset)
    if folder is not None:
        ending = "json" if output_format == "json" else "csv"
        _make_folder(folder)
        for name, table in tables.items():
            with open(folder / f"{name}.{ending}", "w", encoding="utf-8", newline="") as file:
                write_table(table, ending, file)
            print(file.name)
        (folder / "warnings.txt").write_text("".join(f"{w}\n" for w in warnings), encoding="utf-8")
    elif output_format == "json" and len(names) > 1:
        print("".join(json_pieces(tables)))
    else:
        for name, table in tables.items():
            if len(names) > 1:
                print(f"\n{name}")
            write_table(table, output_format, sys.stdout)
    sys.stdout.flush()
    for name, result in results.items():
        if isinstance(result, Exception):
            say(f"the table {name} failed: {result!r:.300}. The run may be damaged.")
        elif not len(result):
            say(f"{name} is empty. It needs {ASSEMBLERS[name].fed_by}.")
    warn(warnings)
    return 0 if len(tables) == len(results) else 3


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make {folder}: {error.strerror}. Choose another folder."
        ) from None


@click.command()
@sources_argument
@options.output_format
def dumps(sources: tuple[Path, ...], output_format: str) -> None:
    """List the dumped tensors of runs.

    \b
    Example:
      collector dumps runs/first --format csv
    """
    from collector.analysis import losses
    from collector.analysis.dumps import list_dumps

    with open_sources(sources) as dataset:
        table = list_dumps(dataset)
        if output_format == "text" and sys.stdout.isatty():
            table = table.drop_columns(
                ["pid", "norm", "checksum", "physical_device", "path", "time(us)"]
            )
        write_table(table, output_format, sys.stdout)
        if not len(table):
            say("there are no dumps. Make some with collector.dump(name, inputs, outputs).")
        warn(losses.warnings(dataset))


COMMANDS = (summary, dumps)
