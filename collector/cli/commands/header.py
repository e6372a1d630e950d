"""`header`: prints the C client."""

from pathlib import Path

import click

_NATIVE = Path(__file__).parents[2] / "native"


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
