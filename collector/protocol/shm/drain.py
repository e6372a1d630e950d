"""Turns a client's memory into packets.

The service runs this on shared memory, and the client's own thread runs it where memory cannot be
shared. Nothing in the memory is trusted: a writer that scribbles gets a ProtocolError.
"""

import bisect
import mmap
from collections.abc import Iterator, Mapping

import attrs
import msgpack
import msgspec
import numpy as np

from collector.errors import ProtocolError
from collector.protocol import codec, row_frames
from collector.protocol.packets import (
    Attributes,
    Column,
    DumpChunk,
    Geometry,
    Label,
    Labels,
    Numbered,
    Packet,
    Raised,
    Spans,
    Totals,
)
from collector.protocol.shm import allocation_ring
from collector.protocol.shm.layout import (
    ATTRIBUTES,
    CHANNELS_PER_LANE,
    COUNTER_WORDS,
    DUMPS,
    FLAG_SHIFT,
    LABELS,
    PACKETS,
    RECORD_BYTES,
    RECORD_DTYPE,
    REMAINS,
    SENT_WORDS,
    SITE_MARK_SHIFT,
    SITE_SHIFT,
    SPANS,
    Lane,
    tail_word,
)
from collector.vocabulary.kinds import NONE, UNFINISHED

BATCH_SPANS = 16_384  # 1 MiB of records, which stays in the cache while it is split into columns
BATCH_BYTES = 1 << 20
_FIRST_LOOK = 256  # stamps to read before a longer scan: most polls find few spans or none

Sized = tuple[Packet, int]


class Drain:
    """Reads every lane of one client. Space stays taken until it is released.

    With `gathers_rows`, small `rows` frames come many at a time, as `RowFrames`.
    """

    def __init__(
        self,
        memory: mmap.mmap,
        geometry: Geometry,
        cursors: Mapping[int, int],
        *,
        gathers_rows: bool = False,
    ) -> None:
        self._gathers_rows = gathers_rows
        self._lanes = [
            _LaneReader(Lane(memory, geometry, index), index * CHANNELS_PER_LANE, cursors)
            for index in range(geometry.lanes)
        ]
        self._totals = Totals()
        self._allocations = None
        if geometry.allocation_slots:
            self._allocations = allocation_ring.AllocationReader(memory, geometry, cursors)

    @property
    def _readers(self) -> "list[_LaneReader | allocation_ring.AllocationReader]":
        return [*self._lanes, *filter(None, [self._allocations])]

    def has_news(self) -> bool:
        """Whether `packets` would give any. An idle client is asked often, so this is cheap."""
        return any(each.has_news() for each in self._readers) or any(
            count != getattr(self._totals, name)
            for name, count in self._sums(COUNTER_WORDS).items()
        )

    def packets(self) -> Iterator[Sized]:
        """All that was written before the call, each packet with its size."""
        # Heads first: whatever precedes these packets (labels, ranges) is then read before them.
        heads = [lane.heads() for lane in reversed(self._lanes)][::-1]
        allocated = self._allocations.head if self._allocations else 0
        for lane in self._lanes:
            yield from lane.spans()
        while self._allocations and (events := self._allocations.take(allocated)):
            yield events, len(events.data)
        for index, lane in enumerate(self._lanes):
            for sized in lane.packets(heads[index], self._gathers_rows):
                if isinstance(sized[0], Raised):
                    yield from self._catch_up(index + 1, heads)
                yield sized
        totals = Totals(**self._sums(COUNTER_WORDS))
        if totals != self._totals:
            self._totals = totals
            yield totals, 0

    def _catch_up(self, first: int, heads: list[dict[int, int]]) -> Iterator[Sized]:
        """Reads the lanes from `first` on, as an exception's report needs the kernels before it."""
        for index, lane in enumerate(self._lanes[first:], first):
            heads[index] = lane.heads()
            yield from lane.spans()
            yield from lane.packets(heads[index], self._gathers_rows)

    def remains(self, end_ns: int) -> Iterator[Sized]:
        """After `packets`, once the writer has ended: what it left half done."""
        sent = self._sums(SENT_WORDS)
        sent["spans_sent"] = min(sent["spans_sent"] + sum(n.spans_read for n in self._lanes), 2**62)
        yield attrs.evolve(self._totals, **sent), 0
        if self._allocations and (events := self._allocations.remains()):
            yield events, 0
        for index, lane in enumerate(self._lanes):
            for seq, (spans, size) in enumerate(lane.remains(end_ns), 1):
                yield (
                    attrs.evolve(spans, channel=index * CHANNELS_PER_LANE + REMAINS, seq=seq),
                    size,
                )

    def _sums(self, words: Mapping[str, int]) -> dict[str, int]:
        return {
            name: min(sum(lane.words[word] for lane in self._lanes), 2**62)
            for name, word in words.items()
        }

    def waiting_bytes(self) -> int:
        """About how much the next packet may take."""
        return min(sum(each.waiting_bytes() for each in self._readers), BATCH_BYTES)

    def open_records(self) -> bytes:
        """While the writer runs, a slot may be read as it changes. When it is stuck, none does."""
        return b"".join(lane.open_records().tobytes() for lane in self._lanes)

    def buffer_use(self) -> float:
        """The share of the fullest ring that is taken."""
        return max(each.use() for each in self._readers)

    def release(self, channel: int, seq: int) -> None:
        """Gives the writer back the space of a packet that this drain produced."""
        index, region = divmod(channel, CHANNELS_PER_LANE)
        if index < len(self._lanes) and SPANS <= region <= DUMPS and seq:
            self._lanes[index].words[tail_word(region)] = seq
        elif channel == allocation_ring.CHANNEL and self._allocations and seq:
            self._allocations.release(seq)


class _LaneReader:
    """Reads one lane, and remembers how far it has come in each region."""

    def __init__(self, lane: Lane, first_channel: int, cursors: Mapping[int, int]) -> None:
        self.words = lane.words
        self._rings = lane.rings
        self._records = np.frombuffer(lane.spans, RECORD_DTYPE)
        self._stamps = lane.spans.cast("Q")[RECORD_BYTES // 8 - 1 :: RECORD_BYTES // 8]
        self._open = np.frombuffer(lane.open, RECORD_DTYPE)
        self._first_channel = first_channel
        self._positions = {LABELS: 0}
        for region in (SPANS, ATTRIBUTES, PACKETS, DUMPS):
            # A service that was killed may have logged more than it had released.
            position = max(lane.words[tail_word(region)], cursors.get(first_channel + region, 0))
            if position >= 2**62:
                raise ProtocolError("a cursor in shared memory is damaged")
            self._positions[region] = lane.words[tail_word(region)] = position

    @property
    def spans_read(self) -> int:
        return self._positions[SPANS]

    def has_news(self) -> bool:
        positions = self._positions
        return self._is_written(positions[SPANS]) or any(
            ring.head != positions[region] for region, ring in self._rings.items()
        )

    def _is_written(self, position: int) -> bool:
        return self._stamps[position % len(self._stamps)] == position + 1

    def heads(self) -> dict[int, int]:
        return {region: self._head(region) for region in (ATTRIBUTES, PACKETS, DUMPS)}

    def spans(self) -> Iterator[Sized]:
        yield from self._labels()
        for _ in range(len(self._records) // BATCH_SPANS + 2):  # one lap at most
            if count := self._ready_spans():
                yield from self._labels()
                yield self._take_spans(count), count * RECORD_BYTES
            # Once caught up, chasing a busy writer would only make tiny batches.
            if not count or (count < BATCH_SPANS and self._positions[SPANS] % len(self._records)):
                break

    def packets(self, heads: dict[int, int], gathers_rows: bool) -> Iterator[Sized]:
        yield from self._attributes(heads[ATTRIBUTES])
        for region in (PACKETS, DUMPS):
            for packet, size in self._frames(region, heads[region], gathers_rows):
                if not isinstance(packet, Numbered):
                    raise ProtocolError(f"{type(packet).__name__} does not belong in a ring")
                yield packet, size

    def remains(self, end_ns: int) -> Iterator[tuple[Spans, int]]:
        # A thread killed in mid-write leaves a hole, with other threads' records behind it.
        position, slots = self._positions[SPANS], len(self._records)
        written = self._records[: position + BATCH_SPANS]  # reading further would allocate pages
        stamps = written["stamp"]
        behind = np.flatnonzero((stamps > position) & (stamps <= position + slots))
        behind = behind[(stamps[behind] - 1) % slots == behind]
        for at in range(0, len(behind), BATCH_SPANS):
            records = written[behind[at : at + BATCH_SPANS]]
            yield _spans(records), records.nbytes
        if len(records := self.open_records()):
            # A span is written as finished just before its open slot is cleared.
            records = records[~np.isin(records["id"], written["id"][stamps != 0])]
            yield _unfinished(records, end_ns), records.nbytes

    def waiting_bytes(self) -> int:
        streams = sum(ring.head - self._positions[region] for region, ring in self._rings.items())
        return max(streams, 0) + self._ready_spans() * RECORD_BYTES

    def use(self) -> float:
        slots = len(self._records)
        tail = self.words[tail_word(SPANS)]
        # Stamps are there up to the writer's head, which it keeps to itself.
        spans = bisect.bisect(
            range(tail, tail + slots), False, key=lambda n: not self._is_written(n)
        )
        streams = (self._rings[region] for region in (ATTRIBUTES, PACKETS, DUMPS))
        return min(max(spans / slots, *(ring.used / ring.size for ring in streams)), 1.0)

    def open_records(self) -> Column:
        records: Column = self._open[self._open["stamp"] == 1][:BATCH_SPANS]
        return records

    def _head(self, region: int) -> int:
        ring = self._rings[region]
        head = ring.head
        start = 0 if region == LABELS else self._positions[region]
        if not self._positions[region] <= head <= start + ring.size:
            raise ProtocolError("a cursor in shared memory is damaged")
        return head

    def _ready_spans(self) -> int:
        position = self._positions[SPANS]
        at = position % len(self._records)
        if not self._is_written(position):
            return 0
        for look in (_FIRST_LOOK, BATCH_SPANS):
            stamps = self._records["stamp"][at : at + look]
            whole = stamps == np.arange(position + 1, position + 1 + len(stamps), dtype=np.uint64)
            if not whole.all():
                return int(whole.argmin())
        return len(whole)

    def _take_spans(self, count: int) -> Spans:
        at = self._positions[SPANS] % len(self._records)
        self._positions[SPANS] += count
        end = self._positions[SPANS]
        records = self._records[at : at + count]
        return _spans(records, channel=self._first_channel + SPANS, seq=end)

    def _labels(self) -> Iterator[Sized]:
        labels: list[Label] = []
        tasks: list[tuple[int, int, int]] = []
        configs: list[tuple[int, int, int, int, int, int, int, int]] = []
        total = 0

        def joined() -> Labels:
            return Labels(labels=tuple(labels), tasks=tuple(tasks), configs=tuple(configs))

        for packet, size in self._frames(LABELS, self._head(LABELS)):
            if not isinstance(packet, Labels):
                raise ProtocolError(f"{type(packet).__name__} does not belong among the labels")
            labels += packet.labels
            tasks += packet.tasks
            configs += packet.configs
            total += size
            if total >= BATCH_BYTES:
                yield joined(), total
                labels, tasks, configs, total = [], [], [], 0
        if labels or tasks:
            yield joined(), total

    def _attributes(self, head: int) -> Iterator[Sized]:
        while (position := self._positions[ATTRIBUTES]) < head:
            # A quarter of a batch cannot hold more pairs than one packet takes.
            data = self._rings[ATTRIBUTES].read(position, min(head - position, BATCH_BYTES // 4))
            unpacker = msgpack.Unpacker(unicode_errors="replace", max_buffer_size=len(data))
            unpacker.feed(data)
            try:
                # The read may end inside a pair, so note where each whole one ends.
                pairs, ends = zip(*zip(unpacker, iter(unpacker.tell, None)), strict=True)  # noqa: B905
                spans, values = zip(*pairs, strict=True)
                numbers = {"channel": self._first_channel + ATTRIBUTES, "seq": position + ends[-1]}
                packet = msgspec.convert({"spans": spans, "values": values, **numbers}, Attributes)
            except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError):
                raise ProtocolError("the attributes in shared memory are damaged") from None
            self._positions[ATTRIBUTES] = packet.seq
            yield packet, ends[-1]

    def _frames(self, region: int, head: int, gathers_rows: bool = False) -> Iterator[Sized]:
        ring = self._rings[region]
        while (position := self._positions[region]) < head:
            length = codec.body_length(ring.read(position, codec.LENGTH.size))
            end = position + codec.LENGTH.size + length
            if end > head:
                raise ProtocolError("a frame in shared memory runs past its ring's head")
            if gathers_rows and region == PACKETS and (frames := self._take_rows(length, head)):
                yield frames, frames.seq - position
                continue
            self._positions[region] = end
            channel = self._first_channel + region
            if region == DUMPS:
                start = bytes(ring.read(position, min(end - position, codec.CHUNK_PREFIX_BYTES)))
                if (skip := codec.chunk_start(start, position)) is not None:
                    # In place, and so in two pieces if it wraps. Only the last frees the room.
                    *first, last = ring.views(position + skip, end - position - skip)
                    for data in first:
                        yield DumpChunk(data=data.toreadonly(), channel=channel), len(data)
                    yield DumpChunk(data=last.toreadonly(), channel=channel, seq=end), len(last)
                    continue
            body = ring.read(position + codec.LENGTH.size, length)
            if (packet := codec.decode(body, channel=channel, seq=end)) is not None:
                yield packet, end - position

    def _take_rows(self, first_length: int, head: int) -> row_frames.RowFrames | None:
        """The small `rows` frames that come next in the ring of packets, if any do."""
        ring, position = self._rings[PACKETS], self._positions[PACKETS]
        if first_length > row_frames.MAX_BYTES:
            return None
        stream = bytes(ring.read(position, min(head - position, row_frames.MAX_BYTES)))
        bodies, size = row_frames.leading_bodies(stream)
        if not bodies:
            return None
        end = self._positions[PACKETS] = position + size
        return row_frames.RowFrames(bodies=bodies, channel=self._first_channel + PACKETS, seq=end)


def open_spans(records: bytes, now_ns: int) -> Spans:
    """From `Drain.open_records`, in the order they started."""
    whole = np.frombuffer(records, RECORD_DTYPE, len(records) // RECORD_BYTES)
    return _unfinished(whole.copy(), now_ns)


def _unfinished(records: Column, end_ns: int) -> Spans:
    records["end_ns"] = np.maximum(end_ns, records["start_ns"])
    records["label"] |= UNFINISHED << FLAG_SHIFT
    return _spans(np.sort(records, order="start_ns"), finished=False)


def _spans(records: Column, *, channel: int = 0, seq: int = 0, finished: bool = True) -> Spans:
    start_ns = records["start_ns"].copy()
    duration_ns = records["end_ns"] - start_ns
    label = records["label"].copy()
    child_ns, site = _without_site(records["child_ns"].copy())
    return Spans(
        channel=channel,
        seq=seq,
        total=seq,
        label=(label & ((1 << FLAG_SHIFT) - 1)).view(np.int32),
        flags=(label >> FLAG_SHIFT).astype(np.uint8),
        start_ns=start_ns,
        duration_ns=duration_ns,
        # Children in concurrent tasks can add up to more than their parent.
        self_ns=np.maximum(duration_ns - child_ns, 0) if finished else None,
        id=records["id"].copy(),
        parent=records["parent"].copy(),
        step=records["step"].copy(),
        thread=records["thread"].astype(np.int64),
        site=site,
    )


def _without_site(words: Column) -> tuple[Column, Column | None]:
    """The children's time of each record, and its site."""
    if not words.max(initial=0) >> SITE_MARK_SHIFT:
        return words, None
    has_site = words >> SITE_MARK_SHIFT == 1
    site = (words ^ 1 << SITE_MARK_SHIFT) >> SITE_SHIFT
    child_ns = np.where(has_site, words & (1 << SITE_SHIFT) - 1, words)
    return child_ns, np.where(has_site, site, NONE).astype(np.int32)
