"""The client's public face, and the process-wide client behind `collector.span` and its kin.

Until there is a service to talk to, this imports only the standard library.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from collector.client import identity
from collector.client.span import Span, Step, untimed_in_graphs
from collector.client.warn import warn_once
from collector.errors import CollectorError, InputError, ServiceError
from collector.protocol.address import ADDRESS_VARIABLE, Address, parse_address
from collector.protocol.kinds import NONE

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from collector.client.launch import Launch
    from collector.client.recorder import Recorder
    from collector.protocol.packets import Counts

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """Records into one run. Make one with `collector.connect`; any thread may use it."""

    _dump: Callable[..., None]

    def __init__(
        self,
        *,
        address: Address | None = None,
        run: str | None = None,
        rank: int | None = None,
        on_full: Literal["drop", "block"] = "drop",
    ) -> None:
        self._address = address  # None for the process-wide client, which looks it up at first use
        self._run = run
        self._rank = rank
        self._on_full = on_full
        self._recorder: Recorder | None = None  # set while recording
        self._started: Recorder | None = None  # set while recording or waiting for a service
        self._unopened = True
        self._lock = threading.RLock()
        _clients.add(self)

    @untimed_in_graphs
    def step(self, number: int | None = None) -> Step:
        """Marks one iteration. Without a number, it takes the one after the last, from 0."""
        return Step(self, number)

    @untimed_in_graphs
    def span(
        self, name: str, kind: str = "range", attributes: Mapping[str, Any] | None = None
    ) -> Span:
        """Times a block or a function. `attributes` hold what varies, such as a request id."""
        # Set here, with no keyword-only options: an __init__ or a `*` each cost a few percent.
        span = Span()
        span._client = self
        span._name = name
        span._details = None if kind == "range" and attributes is None else (kind, attributes)
        span._entries = None
        return span

    def dump(
        self,
        name: str,
        inputs: Any = (),
        outputs: Any = (),
        *,
        device: int | None = None,
        physical_device: int | str | None = None,
    ) -> None:
        """Saves an operator's tensors. The caller may overwrite them as soon as this returns."""
        _prepare_dump(self)
        if recorder := self._recorder:
            self._dump(recorder, name, inputs, outputs, device, physical_device)

    def add_spans(
        self,
        names: str | Sequence[str],
        start_ns: "ArrayLike",
        duration_ns: "ArrayLike",
        *,
        kind: str = "kernel",
        device: "ArrayLike | None" = None,
        stream: "ArrayLike | None" = None,
        step: "ArrayLike | None" = None,
        task: "ArrayLike | None" = None,
        blocks: "ArrayLike | None" = None,
        op_type: str | Sequence[str] = "",
        engine: str | Sequence[str] = "",
        origin: str | Sequence[str] = "",
        shapes: str | Sequence[str] = "",
        dtypes: str | Sequence[str] = "",
        counters: "Mapping[str, ArrayLike] | None" = None,
        attributes: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Records spans timed on the monotonic clock. Give one value, or one for each span.

        Raises InputError for arguments that do not fit together.
        """
        from collector.client.batches import add_spans

        texts = {
            "names": names,
            "op_type": op_type,
            "engine": engine,
            "level": "",
            "origin": origin,
            "shapes": shapes,
            "dtypes": dtypes,
        }
        numbers = {
            "start_ns": start_ns,
            "duration_ns": duration_ns,
            "device": device,
            "stream": stream,
            "step": step,
            "task": task,
            "blocks": blocks,
        }
        add_spans(self._active(), kind, texts, numbers, counters or {}, attributes)

    def mark(
        self,
        name: str,
        *,
        time_ns: int | None = None,
        step: int | None = None,
        device: int | None = None,
        model: int | None = None,
    ) -> None:
        """Marks a point of a step for `step_trace`, such as `forward_start`. Raises InputError."""
        from collector.client.rows import mark

        mark(self._active(), name, time_ns, {"step": step, "device": device, "model": model})

    def add_memory(
        self,
        size_bytes: int,
        *,
        device: int | None = None,
        component: str = "process",
        time_ns: int | None = None,
    ) -> None:
        """Records the memory that this `process`, the whole `device` or a named part holds."""
        from collector.client.rows import add_memory

        add_memory(self._active(), size_bytes, device, component, time_ns)

    def add_fusion(
        self,
        name: str,
        originals: Sequence[str],
        *,
        device: int | None = 0,
        model_name: str = "",
        model: int | None = None,
        input_bytes: int | None = None,
        output_bytes: int | None = None,
        weight_bytes: int | None = None,
        workspace_bytes: int | None = None,
    ) -> None:
        """Records that a compiler fused the operators `originals` into the kernel `name`."""
        from collector.client.rows import add_fusion

        numbers = {
            "device": device,
            "model": model,
            "input_bytes": input_bytes,
            "output_bytes": output_bytes,
            "weight_bytes": weight_bytes,
            "workspace_bytes": workspace_bytes,
        }
        add_fusion(self._active(), name, originals, model_name, numbers)

    def register_layout(self, layout: Mapping[str, Any]) -> None:
        """Describes a fused kernel once, as `docs/faults.md` lays out. Raises InputError."""
        from collector.client.faults import send_checked
        from collector.protocol.packets import Layout

        send_checked(self._active(), Layout, layout)

    def report_fault(self, fault: Mapping[str, Any]) -> None:
        """Reports the cores that faulted in a kernel, as `docs/faults.md` lays out."""
        from collector.client.faults import send_checked
        from collector.protocol.packets import Fault

        recorder = self._active()
        send_checked(recorder, Fault, {"step": recorder.step if recorder else NONE, **fault})

    def launch(self, name: str, *, device: int | None = 0) -> "Launch":
        """Asks the kernel filter about a launch. With no answer, it is a no."""
        from collector.client.launch import Launch

        if device is not None and device not in range(2**31):
            raise InputError(f"device must be a number from 0, or None for the host: {device!r}")
        return Launch(self._active(), str(name), NONE if device is None else int(device))

    def flush(self, *, timeout_s: float = 30.0) -> "Counts":
        """Returns once all so far is synced to disk, with what became of this client's spans.

        Raises ServiceError if there is no service, it is silent for `timeout_s`, or it cannot sync.
        """
        recorder = self._active()
        if recorder is None:
            raise ServiceError("the client is closed. Flush inside the `with` block.")
        return recorder.flush(timeout_s)

    def close(self) -> None:
        """Leaves the run. It waits a few seconds at most for the service, and never raises."""
        self._close(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception | KeyboardInterrupt) and self._recorder is not None:
            from collector.client.faults import report_exception

            report_exception(self._recorder, error)
        self.close()

    def _active(self) -> "Recorder | None":
        return self._open() if self._unopened else self._recorder

    def _open(self) -> "Recorder | None":
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return None  # tracing what follows would make the job's function run eagerly
        with self._lock:
            # `_started` is set already if a signal handler has interrupted the opening.
            if self._unopened and self._started is None:
                try:
                    self._start()
                except (CollectorError, OSError, RuntimeError) as error:
                    warn_once("open", f"nothing is recorded: {error}")
                self._unopened = False
            return self._recorder

    def _start(self) -> None:
        address = self._address or parse_address(None)
        is_named = self._address is not None or bool(os.environ.get(ADDRESS_VARIABLE))
        if not is_named and not os.path.exists(address.place):
            return
        from collector.client.recorder import Recorder

        recorder = self._started = Recorder(
            address,
            run=self._run or identity.run_name(),
            rank=identity.rank() if self._rank is None else self._rank,
            on_full=self._on_full,
            capture=identity.capture(),
        )

        def activate() -> None:
            if self._started is recorder:
                self._recorder = recorder

        _say_goodbye_at_exit()
        if self._address is None and identity.is_under_run():
            recorder.stacks.report_crashes()
        recorder.start(activate)
        if self._address is not None or recorder.link.lost_at is None:
            activate()  # the memory keeps what it can until the service answers
        if is_named and recorder.link.lost_at is not None and not recorder.link.is_refused:
            warn_once(f"absent {address}", f"{recorder.link.failure} The job goes on.")

    def _close(self, *, wait: bool) -> None:
        recorder, self._recorder, self._started, self._unopened = self._started, None, None, False
        if recorder is not None:
            recorder.close(wait=wait)

    @contextlib.contextmanager
    def _redirected(self, address: Address, run: str) -> Iterator[None]:
        """Records elsewhere for the block, and then carries on as before."""
        before = (self._address, self._run, self._recorder, self._started, self._unopened)
        pid = os.getpid()
        self._address, self._run, self._recorder, self._started = address, run, None, None
        self._unopened = True
        try:
            self._open()
            yield
        finally:
            self._close(wait=True)
            if pid == os.getpid():
                self._address, self._run, self._recorder, self._started, self._unopened = before

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._started is not None:
            self._started.abandon()
            self._recorder, self._started, self._unopened = None, None, True


def _prepare_dump(client: Client) -> None:
    """torch.compile calls this as it traces, so a graph breaks for a dump only under a service."""
    if client._active():
        from collector.client.dumps import dump, untraced_dump

        client._dump = untraced_dump() if "torch._dynamo" in sys.modules else dump


_prepare_dump._dynamo_marked_constant = True  # type: ignore[attr-defined]


def connect(
    address: str | None = None,
    *,
    run: str | None = None,
    rank: int | None = None,
    on_full: Literal["drop", "block"] = "drop",
) -> Client:
    """A client of the service at `address`, which the caller closes.

    A service that is absent is no error: the client warns once and keeps trying. When its buffer
    is full it drops and counts new spans, or with `on_full="block"` waits for room.
    Raises InputError for a wrong argument.
    """
    if on_full not in ("drop", "block"):
        raise InputError(f"on_full must be 'drop' or 'block', not {on_full!r}.")
    if rank is not None and rank not in range(2**31):
        raise InputError(f"rank must be a whole number, 0 or more, not {rank!r}.")
    if run is not None and not (isinstance(run, str) and 0 < len(run) <= 4096):
        raise InputError(f"run must be a name of 1 to 4,096 characters, not {run!r:.80}.")
    rank = None if rank is None else int(rank)
    client = Client(address=parse_address(address), run=run, rank=rank, on_full=on_full)
    client._open()
    return client


ambient = Client()


def flush(*, timeout_s: float = 30.0) -> "Counts | None":
    """`Client.flush` for the spans of `collector.span`. Without a service it does nothing."""
    return ambient.flush(timeout_s=timeout_s) if ambient._active() else None


@functools.cache
def _say_goodbye_at_exit() -> None:
    """Forked workers end with `os._exit`, which would look like a crash of unknown cause."""
    end_now = os._exit

    @functools.wraps(end_now)
    def _exit(status: int) -> NoReturn:
        for client in list(_clients):
            client._close(wait=False)
        end_now(status)

    os._exit = _exit


def _leave() -> None:
    for client in list(_clients):
        if client._recorder is not None and hasattr(sys, "last_value"):
            from collector.client.faults import report_exception, uncaught

            if (error := uncaught()) is not None:
                report_exception(client._recorder, error)
        client._close(wait=False)


def _after_fork() -> None:
    for client in list(_clients):
        client._after_fork()


atexit.register(_leave)
os.register_at_fork(after_in_child=_after_fork)
