"""`capture`: switches running jobs on, and off again."""

import contextlib
import shlex
import sys
from typing import Any

import click

from collector.cli import options
from collector.cli.output import write_table
from collector.errors import InputError, NoServiceError, RefusedError
from collector.text.messages import say

_ANSWER_TIMEOUT_S = 30.0


@click.command()
@options.any_address
@click.option("--run", metavar="NAME", help="Only this run.")
@click.option("--num-steps", type=click.IntRange(1), metavar="N", help="Capture N whole steps.")
@click.option("--duration", type=options.Duration(), help="Capture for this long, such as 30s.")
@options.capture_now
@options.output_format
def capture(
    address: str | None,
    run: str | None,
    num_steps: int | None,
    duration: float | None,
    capture: dict[str, Any],
    output_format: str,
) -> None:
    """Record running jobs for a while, and list the processes reached.

    It ends with the steps, the duration or the launch count, or else at Ctrl-C. The jobs then go
    back to their own options.

    \b
    Example:
      collector run --paused -- python train.py &
      collector capture --num-steps 5
    """
    import pyarrow as pa

    from collector.capture.options import checked
    from collector.client.transport.connection import Connection
    from collector.protocol.packets import Capture, Report
    from collector.protocol.transport.address import service_addresses

    if duration == 0:
        raise InputError("--duration must be above 0.")
    given = checked(capture | {"num_steps": num_steps})
    addresses = service_addresses(address)
    reached: dict[Connection, list[dict[str, Any]]] = {}
    with contextlib.ExitStack() as stack:
        for service in addresses:
            with (
                contextlib.suppress(NoServiceError) if address is None else contextlib.nullcontext()
            ):
                connection = stack.enter_context(Connection(service))
                connection.send(Capture(capture=given, run=run, duration_s=duration))
                try:
                    reached[connection] = connection.expect(Report, _ANSWER_TIMEOUT_S).body[
                        "clients"
                    ]
                except RefusedError as error:
                    raise InputError(str(error)) from None
        clients = [client for each in reached.values() for client in each]
        if not clients:
            which = "no job" if run is None else f"no job of the run {run!r}"
            raise InputError(f"{which} is connected. Start one with `collector run --paused`.")
        columns = ("run", "rank", "pid", "host", "command")
        table = pa.table({name: [client[name] for client in clients] for name in columns})
        write_table(table, output_format, sys.stdout)
        sys.stdout.flush()
        say("capturing" + (f" {num_steps} steps" if num_steps else "") + ". Ctrl-C ends it.")
        for connection in filter(reached.get, reached):
            try:
                report = connection.expect(Report, None)
            except KeyboardInterrupt:
                for each in reached:
                    each.end_sending()
                report = connection.expect(Report, _ANSWER_TIMEOUT_S)
            folders = shlex.join(dict.fromkeys(client["path"] for client in reached[connection]))
            say(f"the capture is over: {report.body['ending']}. See: collector summary {folders}")
