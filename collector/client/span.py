"""`with span(...)` and `with step()`.

A job without a service runs only the first lines of these, and imports nothing heavy.
"""

import functools
import inspect
import operator
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

from collector.client.frame import OUTSIDE, Frame, pack_open, pack_record
from collector.client.warn import warn_once

if TYPE_CHECKING:
    from collector.client.client import Client

F = TypeVar("F", bound=Callable[..., Any])


class Span(Frame):
    """A timed region of the job: a context manager, or a decorator.

    The common case is a new object for a known range, with no rule in force. For that, the object
    is its own frame, and `__enter__` and `__exit__` repeat `Recorder.begin` and `Recorder.end`
    without calling any Python code. `_compiled_span.c` does the same in C.
    """

    __slots__ = ("_client", "_details", "_entries", "_name")

    scope = OUTSIDE
    token = 0
    _client: "Client"
    _name: str
    _details: tuple[str, Mapping[str, Any] | None] | None  # kind and attributes, unless plain
    # None until it is entered; True while it is its own frame and no more; else its open frames.
    _entries: list[Frame | None] | Literal[True] | None

    def __enter__(self) -> Self:
        recorder = self._client._recorder
        if recorder is None and not (self._client._unopened and (recorder := self._client._open())):
            return self
        try:
            if self._details is None and self._entries is None:
                self.who = who = recorder.thread.plain[self._name]
                writer = recorder.writer
                self.slot = slot = writer.free_slots.pop()
                self._entries = self.is_open = True
                parent = recorder.current.get()
                while not parent.is_open:
                    parent = parent.parent
                self.parent = parent
                self.child_ns = 0
                self.recorder = recorder
                self.id = recorder.last_id = span_id = recorder.last_id + 1
                self.step = step = recorder.step
                self.start_ns = start = monotonic_ns()
                pack_open(writer.open, slot, start, span_id, parent.id, step, who, 1)
                recorder.current.set(self)
                return self
        except (AttributeError, LookupError, TypeError):  # a new thread or name, or no free slot
            pass
        if not isinstance(self._entries, list):
            self._entries = [self] if self._entries and self.is_open else []
        self._entries.append(recorder.begin(self._name, *self._details or ("range", None)))
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None and self._entries and (recorder := self._client._recorder):
            recorder.note_raised(error)
        if self._entries is not True:
            if self._entries and (frame := self._entries.pop()):
                frame.recorder.end(frame, monotonic_ns())
            return
        end = monotonic_ns()
        # The context variable keeps this frame: the next span walks up from it, which is cheaper.
        self.is_open = False
        parent, start, writer = self.parent, self.start_ns, self.recorder.writer
        parent.child_ns += end - start
        if (at := writer.at) < writer.limit:
            writer.at = at + 64
            writer.head = stamp = writer.head + 1
            pack_record(
                writer.spans, at, start, end, self.child_ns, self.id, parent.id, self.step,
                self.who, stamp,
            )  # fmt: skip
        else:
            writer.write_span(start, end, self.child_ns, self.id, parent.id, self.step, self.who)
        writer.open_stamps[self.slot] = 0
        writer.free_slots.append(self.slot)

    def __call__(self, function: F) -> F:
        """Times each call of `function`. For a generator, it times each resumption."""
        kind, attributes = self._details or ("range", None)
        fresh = functools.partial(self._client.span, self._name, kind=kind, attributes=attributes)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return function(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with fresh():
                return await function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
            inner = function(*args, **kwargs)
            resume, value = inner.send, None
            while True:
                try:
                    with fresh():
                        item = resume(value)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                try:
                    resume, value = inner.send, (yield item)
                except BaseException as error:
                    resume, value = inner.throw, error

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            inner = function(*args, **kwargs)
            resume, value = inner.asend, None
            while True:
                try:
                    with fresh():
                        item = await resume(value)
                except StopAsyncIteration:
                    return
                try:
                    resume, value = inner.asend, (yield item)
                except BaseException as error:
                    resume, value = inner.athrow, error

        wrapper: Callable[..., Any] = plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(F, functools.wraps(function)(wrapper))


class Step:
    """One iteration of the job. Every span that starts in it, on any thread, carries its number."""

    __slots__ = ("_client", "_frame", "_gate", "_number")

    def __init__(self, client: "Client", number: int | None) -> None:
        self._client = client
        self._number = number
        self._frame: Frame | None = None

    def __enter__(self) -> Self:
        recorder = self._client._active()
        if recorder is not None:
            number = recorder.steps.enter(_step_number(self._number))
            self._gate = recorder.gate
            self._frame = recorder.begin("step", "step")
            if self._frame is None:
                recorder.steps.leave(number)
            else:
                self._frame.step = number  # another thread's step may have begun since
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        frame, self._frame = self._frame, None
        if frame is not None:
            recorder = frame.recorder
            if error is not None:
                recorder.note_raised(error)
            if recorder.gate is not self._gate and not recorder.gate.admits(frame.step):
                recorder.discard(frame)  # a capture ended in it, so part of its work is unseen
            recorder.end(frame, monotonic_ns())
            recorder.steps.leave(frame.step)


class Untimed:
    """What torch.compile sees in place of a span or a step, so that its graph stays whole."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def __call__(self, function: F) -> F:
        return function


def untimed_in_graphs(method: F) -> F:
    """torch.compile traces this attribute instead of the method. It costs other calls nothing."""
    method._torchdynamo_inline = lambda *_, **__: Untimed()  # type: ignore[attr-defined]
    return method


def _step_number(given: int | None) -> int | None:
    try:
        if given is None or 0 <= (given := operator.index(given)) < 2**62:
            return given
    except TypeError:
        pass
    warn_once("step", f"a step's number must be a whole number, 0 or more; {given!r} is ignored.")
    return None
