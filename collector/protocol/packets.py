"""The packets, as frozen classes. `docs/protocol.md` describes them for other languages.

A job that records only spans never loads numpy, so it is imported where a column is made.
"""

from typing import TYPE_CHECKING, Annotated, Any, Self

import attrs
from msgspec import Meta

from collector.protocol.fields import Address, Count, Index, Number, Text
from collector.protocol.fused_kernels import Core, Memory, QueuedTask, SubKernel
from collector.vocabulary.allocations import ALLOCATION_BYTES, ALLOCATION_DTYPE
from collector.vocabulary.clients import Counts
from collector.vocabulary.dtypes import DTYPES, MAX_DIMENSIONS
from collector.vocabulary.kinds import NONE

MAX_BATCH_SPANS = 65_536  # with every column present, a batch still fits one frame
MAX_LABEL_ID = (1 << 20) - 1  # label ids index arrays in the service
MAX_CHANNEL = 255  # the service keeps a cursor for each channel

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Column = NDArray[Any]
else:
    Column = Any

# The type of each span column on the wire. NONE stands for a missing value.
SPAN_COLUMNS: dict[str, str] = {
    "label": "<i4",
    "start_ns": "<i8",
    "duration_ns": "<i8",
    "self_ns": "<i8",
    "id": "<i8",
    "parent": "<i8",
    "step": "<i8",
    "thread": "<i8",
    "device": "<i4",
    "stream": "<i8",
    "task": "<i8",
    "blocks": "<i8",
    "site": "<i4",
    "launch_ns": "<i8",
    "flags": "u1",
}


@attrs.frozen(kw_only=True, eq=False)
class Packet:
    """Base of everything that travels between a client and the service."""


@attrs.frozen(kw_only=True, eq=False)
class Numbered(Packet):
    """Data that may be sent twice. `seq` only grows within a channel; 0 means unnumbered."""

    channel: Annotated[int, Meta(ge=0, le=MAX_CHANNEL)] = 0
    seq: Count = 0


@attrs.frozen(kw_only=True)
class Geometry:
    """The sizes of one lane of a client's shared memory, and how many lanes there are.

    The ring of allocations follows the lanes.
    """

    version: int
    lanes: int = 0
    span_slots: int = 0
    open_slots: int = 0
    label_bytes: int = 0
    attribute_bytes: int = 0
    packet_bytes: int = 0
    dump_bytes: int = 0
    allocation_slots: int = 0


@attrs.frozen(kw_only=True)
class Hello(Packet):
    """A client's first packet: who it is, and which run it belongs to."""

    client: Count
    run: Text
    pid: Index = 0
    host: Text = ""
    rank: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    command: Text = ""
    epoch_offset_ns: Annotated[int, Meta(ge=-(2**62), le=2**62)] = 0
    clock_offset_ns: Annotated[int, Meta(ge=-(2**62), le=2**62)] = 0  # a part of the above
    slurm_job: Text = ""
    invocation: Text = ""  # how it was started, as `vocabulary/invocations.py` has it
    imported: bool = False
    reconnect: bool = False
    acks: bool = False
    capture: dict[str, Any] = attrs.field(factory=dict)
    memory: Geometry | None = None


@attrs.frozen(kw_only=True)
class Welcome(Packet):
    """The client is accepted. `cursors` says how far each channel is stored already."""

    path: str
    shared: bool = False
    cursors: tuple[tuple[int, int], ...] = ()
    sites: bool = False  # it reads a site in a record of shared memory
    allocations: bool = False  # it knows that packet, and so acknowledges it


@attrs.frozen(kw_only=True)
class Refused(Packet):
    """The service's last word on a connection that it ends. With `retry`, a later one may do."""

    reason: str
    retry: bool = False


@attrs.frozen(kw_only=True)
class Label:
    """What many spans have in common, sent once and then named by `id`."""

    id: Annotated[int, Meta(ge=0, le=MAX_LABEL_ID)]
    name: str
    kind: str = "range"  # one of KINDS by the time that a node sees it
    op_type: str = ""
    engine: str = ""
    level: str = ""
    origin: str = ""
    shapes: str = ""
    dtypes: str = ""
    details: str = ""  # a JSON object of what else a vendor says about a task


@attrs.frozen(kw_only=True)
class Labels(Packet):
    """Labels that the client has not sent on this connection before.

    Each of `tasks` is a new id, the label with a task's name, and that of its operator or NONE.
    The service makes labels of those before any node sees them. Each of `configs` is such an id,
    and then a kernel's grid, its block and its registers.
    """

    labels: tuple[Label, ...]
    tasks: tuple[tuple[Annotated[int, Meta(ge=0, le=MAX_LABEL_ID)], int, int], ...] = ()
    configs: tuple[tuple[int, int, int, int, int, int, int, int], ...] = ()


@attrs.frozen(kw_only=True, eq=False)
class Spans(Numbered):
    """A batch of spans as columns of one length. A column that is None was not sent.

    `total` counts the spans sent on this channel so far, these included.
    """

    label: Column
    start_ns: Column
    duration_ns: Column
    self_ns: Column | None = None
    id: Column | None = None
    parent: Column | None = None
    step: Column | None = None
    thread: Column | None = None
    device: Column | None = None
    stream: Column | None = None
    task: Column | None = None
    blocks: Column | None = None
    launch_ns: Column | None = None  # when the host launched a task; for the rule, not stored
    flags: Column | None = None
    site: Column | None = None  # of the table `span_sites`
    total: int = 0

    def __attrs_post_init__(self) -> None:
        for name, column in self.columns().items():
            if column.shape != (len(self),):
                raise ValueError(f"column {name} has shape {column.shape}, for {len(self)} spans")

    def __len__(self) -> int:
        return len(self.start_ns)

    def columns(self) -> dict[str, Column]:
        """The columns that are present."""
        return {name: c for name in SPAN_COLUMNS if (c := getattr(self, name)) is not None}

    def column(self, name: str) -> Column:
        """A column, with -1 in every row (0 for flags) if it was not sent."""
        present: Column | None = getattr(self, name)
        if present is not None:
            return present
        return repeated(name, 0 if name == "flags" else NONE, len(self))

    def select(self, rows: Column | slice) -> Self:
        """The batch with only `rows`: a mask, indices or a slice."""
        chosen: dict[str, Any] = {name: column[rows] for name, column in self.columns().items()}
        return attrs.evolve(self, **chosen)


def repeated(name: str, value: int, count: int) -> Column:
    """A span column with one value in every row. It takes no room, in memory or on the wire."""
    import numpy as np

    dtype = np.dtype(SPAN_COLUMNS[name])
    return np.ndarray((count,), dtype, dtype.type(value).tobytes(), strides=(0,))


@attrs.frozen(kw_only=True, eq=False)
class Allocations(Numbered):
    """Events in tensor memory, in the order in which they happened.

    `seq` counts the records so far, these included, and `dropped` those that found no room.
    """

    data: Annotated[bytes, Meta(max_length=MAX_BATCH_SPANS * ALLOCATION_BYTES)] = b""
    dropped: Count = 0

    def __attrs_post_init__(self) -> None:
        if len(self.data) % ALLOCATION_BYTES:
            raise ValueError(f"data must be records of {ALLOCATION_BYTES} bytes")

    @property
    def records(self) -> Column:
        import numpy as np

        return np.frombuffer(self.data, ALLOCATION_DTYPE)


@attrs.frozen(kw_only=True)
class Attributes(Numbered):
    """For each span id in `spans`, a JSON object in `values`."""

    spans: list[Count]
    values: list[str]

    def __attrs_post_init__(self) -> None:
        if len(self.spans) != len(self.values):
            raise ValueError("spans and values differ in length")


@attrs.frozen(kw_only=True)
class Rows(Numbered):
    """Rows for one of ROW_TABLES, as columns of one length. The service adds the client."""

    table: str
    columns: dict[str, list[Any]]

    def __len__(self) -> int:
        return max(map(len, self.columns.values()), default=0)


@attrs.frozen(kw_only=True)
class Tensor:
    """One tensor of a dump. Its data is little-endian, in C order."""

    name: Text
    dtype: Text  # one of DTYPES by the time that a node sees it
    shape: Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]

    @property
    def size_bytes(self) -> int:
        size = DTYPES[self.dtype]
        for length in self.shape:
            size *= length
        return size


@attrs.frozen(kw_only=True)
class Dump(Numbered):
    """Opens a dump. The tensors' bytes follow in order, as chunks on the same channel."""

    name: Text
    call: Count
    time_ns: Number
    tensors: tuple[Tensor, ...]
    step: Number = NONE
    device: Index = NONE
    physical_device: Text = ""
    decided: bool = False
    stats_only: bool = False
    role: Text = "call"  # or op, module, step, weights, batch or finding
    module: Text = ""
    node: Text = ""  # of the autograd graph, for a call in a backward pass
    arguments: Text = ""  # JSON of what was not a tensor

    def __attrs_post_init__(self) -> None:
        if len({tensor.name for tensor in self.tensors}) != len(self.tensors):
            raise ValueError("two tensors have the same name")

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


@attrs.frozen(kw_only=True)
class DumpChunk(Numbered):
    """The next bytes of the dump that is open on this channel.

    `data` may lie in the client's staging buffer: copy it to keep it after `handle` returns.
    """

    data: memoryview


@attrs.frozen(kw_only=True)
class Totals(Packet):
    """Running totals of what the client recorded but did not send.

    At its end it may also say how much it did send. What the service lacks of that was dropped.
    """

    spans_filtered: Count = 0
    spans_dropped: Count = 0
    dumps_filtered: Count = 0
    dumps_dropped: Count = 0
    attributes_dropped: Count = 0
    rows_dropped: Count = 0
    spans_sent: Count = 0
    dumps_sent: Count = 0


@attrs.frozen(kw_only=True)
class Note(Numbered):
    """A warning to keep with the run. `kind` is one of `vocabulary/warnings.py`."""

    text: Text
    kind: Text = ""


@attrs.frozen(kw_only=True)
class Identity(Numbered):
    """The client has learned its rank since its greeting."""

    rank: Annotated[int, Meta(ge=0, le=2**31 - 1)]


@attrs.frozen(kw_only=True)
class Progress(Numbered):
    """The client is counting towards `num_steps` or `launch_count`, or has reached it.

    None says that it is not to be waited for after all.
    """

    done: bool | None = False


@attrs.frozen(kw_only=True)
class Raised(Numbered):
    """An exception is ending the client. `span` is the innermost one that it came out of."""

    text: Text
    traceback: Annotated[str, Meta(max_length=65_536)] = ""
    span: Number = NONE
    step: Number = NONE
    met_ns: Number = NONE  # when, if it ends nothing: the client's own wait for a device has met it


@attrs.frozen(kw_only=True)
class Layout(Numbered):
    """The sub-kernels of a fused entry. A later one of the same name and ids replaces it."""

    name: Text
    model: Number = NONE
    scope: Number = NONE
    nodes: Annotated[tuple[SubKernel, ...], Meta(max_length=16_384)] = ()
    tasks: tuple[QueuedTask, ...] = ()


@attrs.frozen(kw_only=True)
class Fault(Numbered):
    """A fault in `kernel`, which is a layout's name unless `fused` is false.

    `binary` and `offset` are those of `kernel` itself. `model` and `scope` choose among the layouts
    of that name; without them, the cores' condition registers do.
    """

    kernel: Text
    cores: Annotated[tuple[Core, ...], Meta(max_length=1024)]
    fused: bool = True
    binary: Text = ""
    offset: Address = 0
    cause: Text = ""
    step: Number = NONE
    memory: tuple[Memory, ...] = ()  # copies of arguments and workspaces, where they can be had
    model: Number = NONE
    scope: Number = NONE
    cores_left_out: Count = 0  # that the client had no room to send


@attrs.frozen(kw_only=True)
class Glimpse(Packet):
    """What the service would read for itself, if it shared the client's memory."""

    open: Annotated[bytes, Meta(max_length=1 << 15)] = b""  # the open spans' records
    stacks: Annotated[str, Meta(max_length=1 << 18)] | None = None  # None: as before
    buffer_use: Annotated[float, Meta(ge=0, le=1)] = 0.0


@attrs.frozen(kw_only=True, eq=False)
class Snapshot(Packet):
    """From the service to its nodes, several times in each `hang_timeout`.

    Without shared memory it is what the client last told, `age_s` ago.
    """

    open_spans: Spans | None
    stacks: str
    age_s: float = 0.0


@attrs.frozen(kw_only=True, eq=False)
class Ended(Packet):
    """From the service to its nodes: the process is gone without a goodbye.

    `status` is its exit status, minus the signal that ended it, or None if that is unknown.
    Without shared memory no unfinished spans come before this, and `open_spans` are the last seen.
    `killed_for_memory` is the cause in words, if the kernel has just killed for want of memory.
    """

    status: int | None
    stacks: str
    open_spans: Spans | None = None
    killed_for_memory: str = ""


@attrs.frozen(kw_only=True)
class Ack(Packet):
    """Everything up to `seq` on `channel` is in the log, or counted."""

    channel: int
    seq: int


@attrs.frozen(kw_only=True)
class Wake(Packet):
    """Asks the service to look at the shared memory now."""


@attrs.frozen(kw_only=True)
class Goodbye(Packet):
    """The client has sent everything. Once it is stored, the service says the same and hangs up.

    A process that is `exiting` waits for neither, and is watched until it has ended.
    """

    exiting: bool = False


@attrs.frozen(kw_only=True)
class Request(Packet):
    """A packet that gets exactly one `Reply` with the same `request`."""

    request: Count = 0


@attrs.frozen(kw_only=True)
class Reply(Packet):
    """The answer to a `Request`. As itself, it says that no node answered."""

    request: Count = 0


@attrs.frozen(kw_only=True)
class Auth(Request):
    """The first packet over TCP, for a service that has a token."""

    token: str = attrs.field(default="", repr=False)


@attrs.frozen(kw_only=True)
class Clock(Request):
    """Before `Hello`: asks for the service's time."""


@attrs.frozen(kw_only=True)
class ClockReply(Reply):
    """The service's time since the epoch."""

    time_ns: int


@attrs.frozen(kw_only=True)
class Launch(Request):
    """Asks whether a launch that is about to start is captured."""

    name: Text
    device: Index = NONE
    step: Number = NONE
    in_range: bool = False


@attrs.frozen(kw_only=True)
class LaunchReply(Reply):
    """Whether the launch is captured, and the folder that it may write to."""

    capture: bool = False
    output_dir: str | None = None


@attrs.frozen(kw_only=True)
class LaunchDone(Request):
    """Reports that a launch has ended."""

    device: Index = NONE


@attrs.frozen(kw_only=True)
class LaunchDoneReply(Reply):
    """Whether the launch count has been reached."""

    terminate: bool = False


@attrs.frozen(kw_only=True)
class Terminate(Packet):
    """With `kill`: spans that the service decided on have reached the launch count."""


@attrs.frozen(kw_only=True)
class Flush(Request):
    """Asks for everything sent so far to be synced to disk."""


@attrs.frozen(kw_only=True)
class Flushed(Reply):
    """The answer to `Flush`: the client's counts, and why the sync failed if it did."""

    spans: Counts = attrs.field(factory=Counts)
    error: str = ""


@attrs.frozen(kw_only=True)
class Rule(Packet):
    """The capture options by which the job decides its own launches, counting from zero."""

    capture: dict[str, Any]


@attrs.frozen(kw_only=True)
class Enable(Packet):
    """The span kinds that the job should record."""

    kinds: tuple[str, ...]


@attrs.frozen(kw_only=True)
class Configure(Request):
    """New capture options for the clients of `run`, or of every run. Resets their counters."""

    capture: dict[str, Any]
    run: str | None = None


@attrs.frozen(kw_only=True)
class Capture(Request):
    """Unpauses the clients of `run`, or of every run, with `capture` over their own options.

    One `Report` names them at once, and a second says why the capture ended: its count or its
    duration was reached, the clients left, or this connection's input ended.
    """

    capture: dict[str, Any]
    run: str | None = None
    duration_s: Annotated[float, Meta(gt=0)] | None = None


@attrs.frozen(kw_only=True)
class Status(Request):
    """Asks for a snapshot of the service; with `activity`, also of what its clients are doing.

    With `run`, it has only that run's clients, and says whether the run exists.
    """

    activity: bool = False
    run: Text | None = None


@attrs.frozen(kw_only=True)
class Reload(Request):
    """Asks the service to read its configuration again."""


@attrs.frozen(kw_only=True)
class Shutdown(Request):
    """Asks the service to stop. The reply comes once everything is on disk."""


@attrs.frozen(kw_only=True)
class Report(Reply):
    """The answer to `Status`, `Configure` or `Shutdown`."""

    body: dict[str, Any] = attrs.field(factory=dict)


PACKET_TYPES: dict[str, type[Packet]] = {
    "auth": Auth,
    "clock": Clock,
    "clock_reply": ClockReply,
    "hello": Hello,
    "welcome": Welcome,
    "refused": Refused,
    "labels": Labels,
    "spans": Spans,
    "allocations": Allocations,
    "attributes": Attributes,
    "rows": Rows,
    "dump": Dump,
    "dump_chunk": DumpChunk,
    "totals": Totals,
    "note": Note,
    "identity": Identity,
    "progress": Progress,
    "raised": Raised,
    "layout": Layout,
    "fault": Fault,
    "glimpse": Glimpse,
    "ack": Ack,
    "wake": Wake,
    "goodbye": Goodbye,
    "reply": Reply,
    "launch": Launch,
    "launch_reply": LaunchReply,
    "launch_done": LaunchDone,
    "launch_done_reply": LaunchDoneReply,
    "terminate": Terminate,
    "flush": Flush,
    "flushed": Flushed,
    "rule": Rule,
    "enable": Enable,
    "configure": Configure,
    "capture": Capture,
    "status": Status,
    "reload": Reload,
    "shutdown": Shutdown,
    "report": Report,
}
