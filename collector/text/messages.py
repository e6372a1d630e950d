"""The lines that commands write to stderr, and the width of the screen."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from collector.text.printable import printable


@contextlib.contextmanager
def while_read(stream: TextIO) -> Iterator[None]:
    """A block that writes to a stream. If `| head` has seen enough, only the block ends."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        discard(stream)


def discard(stream: TextIO) -> None:
    """Sends the rest to nowhere. Python would else fail again, as it flushes at its exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    if sys.stderr is not None:  # it was closed, and `print` would take stdout
        with while_read(sys.stderr):
            print(f"collector: {printable(message)}", file=sys.stderr)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


def screen_width(stream: TextIO) -> int | None:
    return shutil.get_terminal_size().columns if stream.isatty() else None
