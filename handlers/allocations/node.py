"""The `allocations` node: it keeps the live tensor memory of each process."""

from collector.nodes import Allocations, Context, Node, Packet

from .history import History


class LiveMemory(Node):
    """The node that stores what holds memory: at each step's end, at the peak, and at the end.

    The allocations themselves are not stored, as there are more of them than operators.
    """

    takes = (Allocations,)

    def __init__(self) -> None:
        self._histories: dict[Context, History] = {}

    async def client_closed(self, context: Context) -> None:
        if history := self._histories.pop(context, None):
            history.close()

    async def handle(self, packet: Allocations, context: Context) -> Packet:
        if context not in self._histories:
            self._histories[context] = History(context)
        self._histories[context].add(packet)
        return packet
