"""`serve`, `start`, `stop` and `status`: a service that many jobs share."""

import functools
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
from collector.protocol.address import parse_address

LOG_NAME = ".service.log"  # no run's folder starts with a dot
_FATES = ("stored", "filtered", "dropped")


def _service_options(command: options.Command) -> options.Command:
    for option in (
        options.capture,
        options.network,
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
            metavar="ADDRESS",
            help="unix:PATH, tcp:[HOST:]PORT or tls:HOST:PORT; repeatable. "
            "Default: $COLLECTOR_ADDRESS, else a private socket of this user.",
        ),
    ):
        command = option(command)
    return command


@click.command()
@_service_options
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
    from collector.cli.foreground import run_service
    from collector.service.config import load_config
    from collector.service.core import Service

    addresses = [parse_address(address) for address in listen or [None]]
    load = functools.partial(load_config, config, capture=capture, network=network)
    service = Service(addresses, output, load)
    if check:
        nodes = ", ".join(type(node).__name__ for node in service.config.nodes)
        say(f"the configuration is valid. Its nodes are {nodes}.")
    else:
        run_service(service, service.output / LOG_NAME if detach else None)


@click.command()
@_service_options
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

    service = parse_address(address)
    command(service, Status())  # one that hangs is an error; one that has much to store is not
    report = command(service, Shutdown(), None)
    say(f"stopped. The runs are in {report['output']}")


@click.command()
@options.address
def reload(address: str | None) -> None:
    """Have the service read its config, token and certificate again.

    If they are wrong it says why, and keeps the old ones.

    \b
    Example:
      collector reload
    """
    from collector.client.connection import command
    from collector.protocol.packets import Reload

    command(parse_address(address), Reload())
    say("the configuration was reloaded.")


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

    report = command(parse_address(address), Status())
    if output_format == "json":
        print(json.dumps(report, indent=2))
        return
    import pyarrow as pa

    columns = ["run", "rank", "host", "pid", "transport"]
    columns += [f"{what}_{fate}" for what in ("spans", "dumps") for fate in _FATES]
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
            *(
                f"{what} since the start: "
                + ", ".join(f"{report['totals'][f'{what}_{fate}']:,} {fate}" for fate in _FATES)
                for what in ("spans", "dumps")
            ),
            f"open runs: {len(report['runs'])}, clients: {len(clients)}",
        ):
            print(printable(line))
    if len(clients) or output_format == "csv":
        write_table(clients, output_format, sys.stdout)


COMMANDS = (serve, start, stop, reload, status)
