"""Samples how the machine treats a client's process, as rows of the table `machine`."""

import time
from collections.abc import Callable

import trio

from collector.formats.linux_scheduling import Meter
from collector.protocol.packets import Rows

LEAST_PAUSE_S = 0.1
PAUSE_PER_COST = 100  # so that all of this takes a hundredth of a core
ROWS_A_PACKET = 10
_SIGNS_OF_WORK = ("used_ns", "queued_ns", "stopped_ns", "disk_ns")
_IDLE_SHARE = 0.02


async def sample_machine(
    pid: int, put: Callable[[Rows], None], clients: Callable[[], int], is_paused: Callable[[], bool]
) -> None:
    """Until it is cancelled. A process that only sleeps gets no rows."""
    await trio.sleep(LEAST_PAUSE_S * max(1, clients() / 10))  # many clients come and go at once
    meter, cost_s = Meter(pid), 0.0
    rows: list[dict[str, int]] = []

    def send() -> None:
        if rows:
            put(Rows(table="machine", columns={n: [row[n] for row in rows] for n in rows[0]}))
            rows.clear()

    try:
        while True:
            await trio.sleep(max(LEAST_PAUSE_S, PAUSE_PER_COST * cost_s * clients()))
            began_s = time.thread_time()
            row = meter.read()
            cost_s = time.thread_time() - began_s
            is_idle = (
                not row
                or max(map(row.__getitem__, _SIGNS_OF_WORK)) < _IDLE_SHARE * row["duration_ns"]
            )
            if row and not is_idle and not is_paused():
                rows.append(row)
            if len(rows) >= ROWS_A_PACKET:
                send()
    finally:
        send()
