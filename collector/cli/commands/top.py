"""`top`: a live view of the service."""

import contextlib
import json
import os
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from typing import Any

import click

from collector.cli import options
from collector.cli.output import write_table
from collector.errors import InputError, NoServiceError, ServiceError

Reports = list[dict[str, Any]]
_WIDTH = 140


@click.command(short_help="Watch running jobs live.")
@options.any_address
@click.option("--interval", type=options.Duration(), default="1s", help="Between refreshes: 1s.")
@options.output_format
def top(address: str | None, interval: float, output_format: str) -> None:
    """Watch running jobs: step rates, memory, what each is in, hot operators and losses.

    Press q to leave. Without a terminal, it prints one snapshot.

    \b
    Example:
      collector top
    """
    if interval < 0.1:
        raise InputError("--interval must be 100ms or more.")
    reports = _ask(address)
    if output_format == "json":
        print(json.dumps(reports, indent=2))
        return
    from collector.cli.top_view import clients_table, screen

    if output_format == "csv":
        write_table(clients_table(reports), "csv", sys.stdout)
    elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        with contextlib.suppress(KeyboardInterrupt):
            _watch(address, interval)
    else:
        print(*(line for line, _ in screen(reports, _WIDTH, None)), sep="\n")


def _ask(address: str | None) -> Reports:
    from collector.client.transport.connection import command
    from collector.protocol.packets import Status
    from collector.protocol.transport.address import service_addresses

    reports, absent = [], []
    for each in service_addresses(address):
        try:
            reports.append(command(each, Status(activity=True)))
        except NoServiceError as error:
            absent.append(error)
    if not reports:
        raise absent[0]
    return reports


def _watch(address: str | None, interval_s: float) -> None:
    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    from collector.cli.top_view import screen

    with _keys() as wait_for_quit, Live(screen=True, auto_refresh=False) as live:
        while True:
            try:
                lines = list(screen(_ask(address), *live.console.size))
            except ServiceError as error:  # it may be restarting
                lines = [(str(error), "yellow")]
            texts = (Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in lines)
            live.update(Group(*texts), refresh=True)
            if wait_for_quit(interval_s):
                return


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    inputs = [0] if os.isatty(0) else []
    with contextlib.ExitStack() as stack:
        for fd in inputs:
            stack.callback(termios.tcsetattr, fd, termios.TCSAFLUSH, termios.tcgetattr(fd))
            tty.setcbreak(fd)
        yield lambda seconds: any(
            os.read(fd, 1) in b"qQ" for fd in select.select(inputs, [], [], seconds)[0]
        )
