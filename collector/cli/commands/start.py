"""`start`: starts a service in the background, for many jobs to share."""

from pathlib import Path
from typing import Any

import click

from collector.capture.options import as_flag
from collector.cli import options
from collector.workflows.background_service import start_in_background


@click.command()
@options.service
def start(
    listen: tuple[str, ...],
    output: Path,
    config: Path | None,
    network: dict[str, str],
    capture: dict[str, Any],
) -> int:
    """Start the service in the background. Returns once it is ready.

    \b
    Example:
      collector start -o runs && python train.py; collector stop
    """
    arguments = [f"--listen={address}" for address in listen] + [f"--output={output}"]
    arguments += [f"--config={config}"] if config else []
    for name, value in (network | capture).items():
        flag = f"--{as_flag(name)}"
        arguments.append(flag if value is True else f"{flag}={value}")
    return start_in_background(arguments, output)
