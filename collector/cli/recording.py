"""`run`: records a command."""

import contextlib
import functools
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from collector.cli import options
from collector.cli.output import say, screen_width
from collector.cli.tuning import tune_process
from collector.errors import CollectorError, InputError, ServiceError

if TYPE_CHECKING:
    from collector.cli.destination import Destination

COULD_NOT_START, CANNOT_EXECUTE, NO_SUCH_COMMAND = 125, 126, 127
_SHARED_SERVICE_WAIT_S = 5.0


@click.command(context_settings={"allow_interspersed_args": False})
@options.destination
@click.argument("command", nargs=-1, required=True, type=click.Path(readable=False))  # to complete
def run(command: tuple[str, ...], **given: Any) -> int:
    """Run COMMAND and record it.

    The command's input, output and exit status stay its own. A summary follows on stderr.

    \b
    Example:
      collector run -o runs/first --steps 10-20 -- python train.py
    """
    tune_process()
    from collector.cli import job
    from collector.cli.destination import Request, open_destination

    if shutil.which(command[0]) is None:
        if os.sep in command[0] and os.path.exists(command[0]):
            say(f"{command[0]} is not executable. Put its interpreter first, or chmod +x it.")
            return CANNOT_EXECUTE
        remedy = f"Try: python {command[0]}" if command[0].endswith(".py") else "Check your PATH."
        say(f"there is no command {command[0]!r}. {remedy}")
        return NO_SUCH_COMMAND
    status = None
    try:
        with open_destination(Request(stem=_stem(command), **given)) as destination:
            if given["capture"].get("paused"):
                say("recording is paused. In another shell: collector capture --num-steps 5")
            try:
                on_end = functools.partial(_wait_until_stored, destination)
                status = job.run_job(command, _environment(destination), on_end)
            except OSError as error:
                say(
                    f"cannot run {command[0]}: {error.strerror}. Check its first line and its mode."
                )
                return NO_SUCH_COMMAND if isinstance(error, FileNotFoundError) else CANNOT_EXECUTE
            if given["address"] is not None:
                _wait_until_stored(destination)
        job.restore_interrupts()
        if status < 0:
            say(f"the job was ended by {signal.strsignal(-status)} (signal {-status}).")
        _print_summary(destination)
    except (CollectorError, OSError) as error:
        if status is None and isinstance(error, InputError):
            raise
        with contextlib.suppress(OSError):
            say(str(error))
    if status is None:
        return COULD_NOT_START
    return status if status >= 0 else 128 - status


def _stem(command: tuple[str, ...]) -> str:
    scripts = [word for word in command if word.endswith((".py", ".sh"))]
    return Path(scripts[0] if scripts else command[0]).stem


def _environment(destination: "Destination") -> dict[str, str]:
    from collector.client.identity import CAPTURE_VARIABLE, RUN_VARIABLE
    from collector.protocol.address import ADDRESS_VARIABLE
    from collector.pytorch import launcher

    return (
        os.environ
        | launcher.environment()
        | {
            ADDRESS_VARIABLE: str(destination.address),
            RUN_VARIABLE: destination.name,
            CAPTURE_VARIABLE: json.dumps(destination.capture),
        }
    )


def _wait_until_stored(destination: "Destination", pid: int | None = None) -> None:
    """For one process or for the run. Other clients may keep that open, so only for a while."""
    from collector.client.connection import command
    from collector.protocol.packets import Status

    deadline = time.monotonic() + _SHARED_SERVICE_WAIT_S
    with contextlib.suppress(ServiceError):
        while time.monotonic() < deadline:
            clients = command(destination.address, Status(run=destination.name))["clients"]
            if not any(
                c["host"] == os.uname().nodename and pid in (None, c["pid"]) for c in clients
            ):
                return
            time.sleep(0.02)


def _print_summary(destination: "Destination") -> None:
    from collector.analysis import losses
    from collector.analysis.dataset import Dataset
    from collector.analysis.overview import overview
    from collector.analysis.text import DEFAULT_WIDTH, overview_text
    from collector.store import layout, seal
    from collector.store.reader import RunFolder

    parts = layout.part_folders(folder := destination.folder)
    if destination.address.is_remote and not parts:
        say(f"the run is in {folder}, on the host of {destination.address}")
        return
    if os.environ.get("SLURM_JOB_ID") and "live" in map(seal.part_state, parts):
        say(f"the run is in {folder}, and other tasks are still adding to it.")
        return  # each of a thousand would read it all
    if not parts:
        say(
            "the job recorded nothing. It must import torch, in a Python that heeds PYTHONPATH, "
            "or mark its work with collector.span(...)."
        )
        return
    dataset = Dataset([RunFolder(folder)])
    width = screen_width(sys.stderr) or DEFAULT_WIDTH
    print(
        f"\n{overview_text(overview(dataset), losses.warnings(dataset), width)}\n", file=sys.stderr
    )
    say(f"the run is in {folder}")


COMMANDS = (run,)
