"""The `dump_buffer` node: each dumped call becomes one safetensors file, whole or absent."""

import functools
import re

import trio

from collector.nodes import Context, Dump, DumpChunk, Event, Node, NoRoomError, Packet, PendingFile
from collector.vocabulary.warnings import Loss

from ..call_folders import call_path
from .safetensors_header import header
from .side_by_side import side_by_side
from .statistics import Statistics

INLINE_BYTES = 256 << 10  # less than this is done sooner than a thread can be woken
SIDE_BY_SIDE_BYTES = 1 << 20  # from here, one thread writes a chunk while another measures it
_NOT_PLAIN = re.compile(r"[^a-zA-Z0-9]")


class DumpBuffer(Node):
    """The node that stores dumps.

    It writes each call's tensors to a safetensors file as their chunks arrive, and works out their
    statistics on the way. A finished dump gets rows in `dumps` and `tensors`, and an event.
    """

    takes = (Dump, DumpChunk)

    def __init__(self) -> None:
        self._open: dict[Context, dict[int, _OpenDump]] = {}

    async def client_opened(self, context: Context) -> None:
        self._open[context] = {}

    async def client_closed(self, context: Context) -> None:
        for dump in self._open.pop(context).values():
            dump.discard()

    async def handle(self, packet: Dump | DumpChunk, context: Context) -> Packet:
        # Out of the dictionary while it is worked on, so that any failure ends the dump.
        dump = self._open[context].pop(packet.channel, None)
        try:
            if isinstance(packet, Dump):
                if dump is not None:
                    dump.discard()  # its client gave up waiting for room
                dump = _OpenDump(packet, context)
            if dump is None:
                return packet
            if isinstance(packet, DumpChunk) or not dump.bytes_left:
                data = packet.data if isinstance(packet, DumpChunk) else memoryview(b"")
                # A thread costs an eighth of the rate, and helps only if another client waits.
                if len(data) < INLINE_BYTES or len(self._open) == 1:
                    dump.add(data)
                else:
                    await trio.to_thread.run_sync(dump.add, data)
            if dump.bytes_left:
                self._open[context][packet.channel], dump = dump, None
            else:
                dump.announce(context)
        except (NoRoomError, OSError) as error:
            context.run.warn(Loss(f"dumps were dropped: {error}"))
        finally:
            if dump is not None:
                dump.discard()
        return packet


class _OpenDump:
    """A dump that is arriving: its file, and its tensors' statistics so far."""

    def __init__(self, dump: Dump, context: Context) -> None:
        self.bytes_left = dump.size_bytes
        self._dump = dump
        self._statistics = [Statistics(tensor.dtype) for tensor in dump.tensors]
        self._sizes_left = [tensor.size_bytes for tensor in dump.tensors]
        self._current = 0
        self._file = None if dump.stats_only else _create_file(dump, context)

    def discard(self) -> None:
        if self._file is not None:
            self._file.discard()

    def add(self, data: memoryview) -> None:
        if self._file is None:
            self._measure(data)
        elif len(data) >= SIDE_BY_SIDE_BYTES:
            # Measuring is the shorter task, so it is the one that can wait for a thread to wake.
            measure = functools.partial(self._measure, data)
            side_by_side(offered=measure, own=functools.partial(self._file.write, data))
        else:
            self._file.write(data)  # first: the kernel's copy is the faster way into the cache
            self._measure(data)
        self.bytes_left -= len(data)

    def _measure(self, data: memoryview) -> None:
        while data:
            size = min(len(data), self._sizes_left[self._current])
            self._statistics[self._current].update(data[:size])
            self._sizes_left[self._current] -= size
            self._current += not self._sizes_left[self._current]
            data = data[size:]

    def announce(self, context: Context) -> None:
        dump, path = self._dump, None
        if self._file is not None:
            self._file.commit()
            path = self._file.path
        key = {"client": context.client.id, "call": dump.call}
        step = dump.step if dump.step >= 0 else None
        place = {
            "device": dump.device if dump.device >= 0 else None,
            "physical_device": dump.physical_device or None,
        }
        tensors = [
            key
            | {"tensor": tensor.name, "dtype": tensor.dtype, "shape": tensor.shape}
            | each.result()
            for tensor, each in zip(dump.tensors, self._statistics, strict=True)
        ]
        context.append("tensors", tensors)
        row = {
            "name": dump.name,
            "step": step,
            "time_ns": dump.time_ns,
            "size_bytes": dump.size_bytes,
            "path": path and str(path.relative_to(context.run.path)),
            **{
                name: getattr(dump, name) or None
                for name in ("role", "module", "node", "arguments")
            },
        }
        context.append("dumps", [key | row | place])
        context.publish(
            Event(
                kind="dump",
                run=context.run.name,
                rank=context.client.rank,
                step=step,
                name=dump.name,
                path=path,
                details={"call": dump.call, **place},
            )
        )


def _create_file(dump: Dump, context: Context) -> PendingFile:
    client = context.client
    metadata = {
        "name": dump.name,
        "module": dump.module,
        "rank": client.rank,
        "pid": client.pid,
        "step": dump.step if dump.step >= 0 else "",
        "call": dump.call,
        "device": dump.device if dump.device >= 0 else "host",
        "physical_device": dump.physical_device,
        "epoch_ns": dump.time_ns + client.epoch_offset_ns,
    }
    start = header(dump.tensors, {key: str(value) for key, value in metadata.items()})
    # Short and plain, for a shell's sake. The call number keeps it unique.
    plain = _NOT_PLAIN.sub("_", dump.name[:80])
    names = [
        "dumps",
        *call_path(client, dump.device, dump.step),
        f"{dump.call:06}-{plain}.safetensors",
    ]
    file = context.run.create_file(names, len(start) + dump.size_bytes)
    try:
        file.write(start)
    except OSError:
        file.discard()
        raise
    return file
