"""Queues that are bounded in bytes."""

import collections

import trio

from collector.protocol.packets import Packet, Spans

CLIENT_QUEUE_BYTES = 4 << 20
SERVICE_QUEUE_BYTES = 64 << 20
_PACKET_BYTES = 512  # the objects around a packet's data


class QueueTotal:
    """What all clients' queues hold together."""

    def __init__(self) -> None:
        self.size_bytes = 0


class PacketQueue:
    """One client's packets. An empty queue always takes one, so a flood starves no other client."""

    def __init__(self, total: QueueTotal) -> None:
        self.size_bytes = 0
        self._total = total
        self._items: collections.deque[tuple[Packet, int]] = collections.deque()
        self._changed = trio.lowlevel.ParkingLot()
        self._is_closed = False

    async def put(self, packet: Packet, size_bytes: int) -> None:
        if isinstance(packet, Spans):  # a constant column is one number on the wire
            size_bytes = max(size_bytes, 32 * len(packet))
        while self._items and (
            self.size_bytes >= CLIENT_QUEUE_BYTES or self._total.size_bytes >= SERVICE_QUEUE_BYTES
        ):
            await self._changed.park()
        self.put_now(packet, size_bytes)

    def put_now(self, packet: Packet, size_bytes: int = 0) -> None:
        if not self._is_closed:
            self._items.append((packet, size_bytes + _PACKET_BYTES))
            self._grow(size_bytes + _PACKET_BYTES)

    async def get(self) -> Packet | None:
        """The next packet, or None once the queue is closed and empty."""
        await trio.lowlevel.checkpoint()
        while not self._items:
            if self._is_closed:
                return None
            await self._changed.park()
        packet, size_bytes = self._items.popleft()
        self._grow(-size_bytes)
        return packet

    def close(self) -> None:
        self._is_closed = True
        self._changed.unpark_all()

    def discard(self) -> None:
        self._items.clear()
        self._grow(-self.size_bytes)
        self.close()

    def _grow(self, change: int) -> None:
        self.size_bytes += change
        self._total.size_bytes += change
        self._changed.unpark_all()
