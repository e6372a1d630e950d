"""`serve`: runs a service in the foreground, for many jobs to share."""

import functools
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.protocol.transport.address import parse_address
from collector.store.layout import SERVICE_LOG
from collector.text.messages import say
from collector.workflows.process_tuning import tune_process


@click.command()
@options.service
@click.option("--check", is_flag=True, help="Only check the options and the config.")
@click.option("--detach", is_flag=True, hidden=True)
def serve(
    listen: tuple[str, ...],
    output: Path,
    config: Path | None,
    network: dict[str, str],
    capture: dict[str, Any],
    check: bool,
    detach: bool,
) -> None:
    """Run the service in the foreground, until Ctrl-C or SIGTERM. SIGHUP reloads its config.

    \b
    Example:
      collector serve --listen unix:c.sock -o runs
    """
    tune_process()
    from collector.service.config import load_config
    from collector.service.service import Service
    from collector.workflows.foreground_service import run_service

    addresses = [parse_address(address) for address in listen or [None]]
    load = functools.partial(load_config, config, capture=capture, network=network)
    service = Service(addresses, output, load)
    if check:
        nodes = ", ".join(type(node).__name__ for node in service.config.nodes)
        say(f"the configuration is valid. Its nodes are {nodes}.")
    else:
        run_service(service, service.output / SERVICE_LOG if detach else None)
