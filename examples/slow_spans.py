"""A handler node that keeps a table of slow spans.

collector run --config examples/slow_spans.toml -- python examples/numpy_job.py
"""

import attrs

from collector.nodes import Context, Event, Node, Spans


@attrs.frozen
class SlowSpans(Node):
    """Fields are the node's options in the config file."""

    takes = (Spans,)
    over_ms: float = 100.0

    async def handle(self, packet: Spans, context: Context) -> Spans:
        slow = packet.select(packet.duration_ns > self.over_ms * 1e6)
        if len(slow):
            names = [context.labels[label].name for label in slow.label.tolist()]
            context.append("slow_spans", {"name": names, "duration_ns": slow.duration_ns})
            context.publish(Event(kind="slow", run=context.run.name, name=names[0]))
        return packet
