"""`serve`, `start`, `stop` and `status`: a service that many jobs share."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from collector.cli import options
from collector.cli.output import say, write_table
from collector.cli.tuning import tune_process
from collector.errors import ServiceError
from collector.printable import printable
from collector.protocol.address import socket_path

LOG_NAME = ".service.log"  # no run's folder starts with a dot


def _service_options(command: options.Command) -> options.Command:
    for option in (
        options.capture,
        options.config,
        click.option(
            "-o",
            "--output",
            type=options.PATH,
            default="runs",
            metavar="ROOT",
            show_default=True,
            help="Each run is ROOT/<run name>.",
        ),
        click.option(
            "--listen",
            multiple=True,
            metavar="unix:PATH",
            help="Repeatable. Default: $COLLECTOR_ADDRESS, else a private socket of this user.",
        ),
    ):
        command = option(command)
    return command


@click.command()
@_service_options
@click.option("--detach", is_flag=True, hidden=True)
def serve(
    listen: tuple[str, ...],
    output: Path,
    config: Path | None,
    capture: dict[str, Any],
    detach: bool,
) -> None:
    """Run the service in the foreground, until Ctrl-C or SIGTERM.

    \b
    Example:
      collector serve --listen unix:c.sock -o runs
    """
    tune_process()
    from collector.cli.foreground import run_service
    from collector.service.config import load_config
    from collector.service.core import Service

    paths = [socket_path(address) for address in listen or [None]]
    service = Service(paths, output, load_config(config, capture=capture))
    run_service(service, service.output / LOG_NAME if detach else None)


@click.command()
@_service_options
def start(
    listen: tuple[str, ...], output: Path, config: Path | None, capture: dict[str, Any]
) -> int:
    """Start the service in the background. Returns once it is ready.

    \b
    Example:
      collector start -o runs && python train.py; collector stop
    """
    arguments = [f"--listen={address}" for address in listen] + [f"--output={output}"]
    arguments += [f"--config={config}"] if config else []
    for name, value in capture.items():
        arguments.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    service = subprocess.Popen(
        [sys.executable, "-P", "-m", "collector", "serve", "--detach", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert service.stdout is not None
    with service.stdout:
        said = service.stdout.read()  # until it moves its output to its log, or fails
    sys.stderr.write(said.removesuffix(b"\0").decode(errors="replace"))
    if said.endswith(b"\0"):
        say(f"its pid is {service.pid}, and its log is {output / LOG_NAME}")
        return 0
    if (status := service.wait()) not in (2, 3):
        raise ServiceError(f"the service ended with status {status}. Try `collector serve`.")
    return status


@click.command()
@options.address
def stop(address: str | None) -> None:
    """Stop the service. Returns once everything is on disk.

    \b
    Example:
      collector stop --address unix:c.sock
    """
    from collector.client.connection import command
    from collector.protocol.packets import Shutdown, Status

    path = socket_path(address)
    command(path, Status())  # a service that hangs is an error; one that has much to store is not
    report = command(path, Shutdown(), None)
    say(f"stopped. The runs are in {report['output']}")


@click.command()
@options.address
@options.output_format
def status(address: str | None, output_format: str) -> None:
    """Show the service's runs, clients and losses.

    \b
    Example:
      collector status --format json
    """
    from collector.client.connection import command
    from collector.protocol.packets import Status

    report = command(socket_path(address), Status())
    if output_format == "json":
        print(json.dumps(report, indent=2))
        return
    import pyarrow as pa

    columns = ["run", "rank", "pid", "transport"]
    columns += [
        f"{what}_{fate}"
        for what in ("spans", "dumps")
        for fate in ("stored", "filtered", "dropped")
    ]
    clients = pa.table({name: [client[name] for client in report["clients"]] for name in columns})
    if output_format == "text":
        failures = ", ".join(f"{name} {count}" for name, count in report["node_failures"].items())
        for line in (
            f"running at {', '.join(report['addresses'])}",
            f"pid: {report['pid']}, up {report['uptime_s']:.0f} s",
            f"output: {report['output']}",
            f"nodes: {', '.join(report['nodes'])}"
            + (f" (failures: {failures})" if failures else ""),
            f"connections: {report['connections']}, of which {report['bad_connections']} bad",
            f"open runs: {len(report['runs'])}, clients: {len(clients)}",
        ):
            print(printable(line))
    if len(clients) or output_format == "csv":
        write_table(clients, output_format, sys.stdout)


COMMANDS = (serve, start, stop, status)
