"""`stop`: stops a running service."""

import click

from collector.cli import options
from collector.protocol.transport.address import parse_address
from collector.text.messages import say


@click.command()
@options.address
def stop(address: str | None) -> None:
    """Stop the service. Returns once everything is on disk.

    \b
    Example:
      collector stop --address unix:c.sock
    """
    from collector.client.transport.connection import command
    from collector.protocol.packets import Shutdown, Status

    service = parse_address(address)
    command(service, Status())  # one that hangs is an error; one that has much to store is not
    report = command(service, Shutdown(), None)
    say(f"stopped. The runs are in {report['output']}")
