"""`status`: shows a running service's runs, clients and losses."""

import json
import sys

import click

from collector.cli import options
from collector.cli.output import write_table
from collector.protocol.transport.address import parse_address
from collector.text.printable import printable

_FATES = ("stored", "filtered", "dropped")


@click.command()
@options.address
@options.output_format
def status(address: str | None, output_format: str) -> None:
    """Show the service's runs, clients and losses.

    \b
    Example:
      collector status --format json
    """
    from collector.client.transport.connection import command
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
