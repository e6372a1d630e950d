"""The parts of each device's idle time, as rows."""

from collections.abc import Iterator

import attrs
import pyarrow as pa

from collector.analysis.findings.causes.idle import idle_caveat, part_name
from collector.analysis.model.loop import by_activity
from collector.analysis.model.model import Model
from collector.analysis.reading.cells import REAL, TEXT, from_rows
from collector.analysis.views.table_text import table_lines, wrapped

ONLY_TRACED = "That is only of the traced steps: others did different work."
CAVEAT_SHARE = 0.01  # of the device's time, below which a part needs none


@attrs.frozen(kw_only=True)
class IdlePart:
    """One part of a device's idle time, in all of `steps` steps that take `wall_ns`."""

    rank: int
    device: int
    cause: str
    text: str
    time_ns: int
    where: str | None  # of its hottest location
    place: str
    steps: int
    wall_ns: int
    caveat: str | None = None  # if a tracer may have caused it, and its cost is not known


@attrs.frozen
class IdleView:
    """`parts` are each device's, and add up to its idle time. `mean` is the mean device's table."""

    parts: list[IdlePart] = attrs.Factory(list)
    mean: pa.Table | None = None
    caveats: list[str] = attrs.Factory(list)


def idle_view(model: Model) -> IdleView:
    parts = [
        IdlePart(
            rank=idle.loop.rank,
            device=idle.device.time.device,
            cause=str(spot.activity),
            text=part_name(idle.loop, spot.activity),
            time_ns=ns,
            where=spot.location.where,
            place=str(spot.location),
            steps=len(idle.device.numbers),
            wall_ns=idle.device.total_ns,
            caveat=idle_caveat(idle, spot.activity),
        )
        for idle in model.idle
        for spot, ns in by_activity(idle.parts).most_common()
    ]
    if not parts:
        return IdleView()
    largest = {each.cause: each for each in sorted(parts, key=lambda each: each.time_ns)}
    means = [(largest[n].text, ns, largest[n].place) for n, ns in model.idle_parts.items()]
    means.append(("in all", sum(model.idle_parts.values()), ""))
    rows = ((name, ns / 1000, 100 * ns / model.device_step_ns, at) for name, ns, at in means)
    title = f"Device {parts[0].device} of rank {parts[0].rank} is idle for"
    title = f"The mean of {len(model.devices)} devices is idle for" if model.devices[1:] else title
    time = "A step(us)" if parts[0].steps > 1 else "Time(us)"
    table = from_rows({title: TEXT, time: REAL, "Share(%)": REAL, "Largest part": TEXT}, rows)
    caveats = _caveats(model, largest)
    return IdleView(parts, table, [ONLY_TRACED] * bool(model.other_work) + caveats)


def _caveats(model: Model, parts: dict[str, IdlePart]) -> list[str]:
    """A trace's are each of some rows only, and say which."""
    if not model.whole.is_imported:
        return list(dict.fromkeys(each.caveat for each in parts.values() if each.caveat))
    rows: dict[str, list[str]] = {}
    for activity, ns in model.idle_parts.items():
        if (caveat := parts[activity].caveat) and ns >= CAVEAT_SHARE * model.device_step_ns:
            rows.setdefault(caveat, []).append(f'"{parts[activity].text}"')
    return [f"Of {' and '.join(own)}: {n[0].lower()}{n[1:]}" for n, own in rows.items()]


def idle_lines(view: IdleView, width: int) -> Iterator[str]:
    if view.mean is not None:
        yield ""
        yield from table_lines(view.mean, width, brief=True)
        yield from wrapped(width, *view.caveats)
