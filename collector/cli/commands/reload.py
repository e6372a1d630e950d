"""`reload`: has a running service read its configuration again."""

import click

from collector.cli import options
from collector.protocol.transport.address import parse_address
from collector.text.messages import say


@click.command()
@options.address
def reload(address: str | None) -> None:
    """Have the service read its config, token and certificate again.

    If they are wrong it says why, and keeps the old ones.

    \b
    Example:
      collector reload
    """
    from collector.client.transport.connection import command
    from collector.protocol.packets import Reload

    command(parse_address(address), Reload())
    say("the configuration was reloaded.")
