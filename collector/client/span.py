"""`with span(...)` and `with step()`.

A job without a service runs only the first lines of these, and imports nothing heavy.
"""

import functools
import inspect
import operator
import struct
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from collector.client.frame import OUTER, RECORDER, STEP, Frame
from collector.client.warn import warn_once

if TYPE_CHECKING:
    from collector.client.client import Client

F = TypeVar("F", bound=Callable[..., Any])

# protocol.memory.RECORD, which cannot be imported without numpy. A test holds the two equal.
_pack_record = struct.Struct("qqqqqqIIQ").pack_into


class Span:
    """A timed region of the job: a context manager, or a decorator.

    `__enter__` and `__exit__` repeat `Recorder.begin` and `Recorder.end` for the common case, a
    known range with no rule in force, with no call to Python code and frame fields as numbers.
    """

    __slots__ = ("_attributes", "_client", "_frame", "_kind", "_name")

    _client: "Client"
    _name: str
    _kind: str
    _attributes: Mapping[str, Any] | None
    _frame: Frame | None

    def __enter__(self) -> Self:
        recorder = self._client._recorder
        if recorder is None and not (self._client._unopened and (recorder := self._client._open())):
            return self
        try:
            if self._kind == "range" and self._attributes is None:
                label = recorder.plain[self._name]
                writer = recorder.writer
                slot = writer.free_slots.pop()
                current = recorder.current
                parent = current.get()
                while not parent[0]:
                    parent = parent[1]
                parent_id = parent[2]
                span_id = recorder.next_id()
                step = recorder.step
                thread = recorder.thread.id
                start = monotonic_ns()
                _pack_record(writer.open, slot, start, 0, 0, span_id, parent_id, step, label, thread, 1)  # fmt: skip  # noqa: E501
                self._frame = frame = [
                    True, parent, span_id, 0, None, recorder, slot,
                    start, parent_id, step, label, thread, self._frame,
                ]  # fmt: skip
                current.set(frame)
                return self
        except (LookupError, TypeError):  # a new name, an unhashable one, or no free slot
            pass
        opened = recorder.begin(self._name, self._kind, self._attributes)
        if opened is not None:
            opened[OUTER] = self._frame
            self._frame = opened
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        frame = self._frame
        if frame is None:
            return
        end = monotonic_ns()
        (
            _, parent, span_id, child, scope, recorder, slot,
            start, parent_id, step, label, thread, self._frame,
        ) = frame  # fmt: skip
        if scope is not None:
            recorder.end(frame, end)
            return
        # The context variable keeps this frame: the next span walks up from it, which is cheaper.
        frame[0] = False
        parent[3] += end - start
        writer = recorder.writer
        if (head := writer.head) < writer.limit:
            writer.head = stamp = head + 1
            at = (head & writer.mask) << 6
            _pack_record(writer.spans, at, start, end, child, span_id, parent_id, step, label, thread, stamp)  # fmt: skip  # noqa: E501
        else:
            writer.write_span(start, end, child, span_id, parent_id, step, label, thread)
        writer.open_words[(slot >> 3) + 7] = 0
        writer.free_slots.append(slot)

    def __call__(self, function: F) -> F:
        """Times each call of `function`. For a generator, it times each resumption."""
        fresh = functools.partial(
            self._client.span, self._name, kind=self._kind, attributes=self._attributes
        )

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

    __slots__ = ("_client", "_frame", "_number")

    def __init__(self, client: "Client", number: int | None) -> None:
        self._client = client
        self._number = number
        self._frame: Frame | None = None

    def __enter__(self) -> Self:
        recorder = self._client._active()
        if recorder is not None:
            number = recorder.enter_step(_step_number(self._number))
            self._frame = recorder.begin("step", "step")
            if self._frame is None:
                recorder.leave_step(number)
            else:
                self._frame[STEP] = number  # another thread's step may have begun since
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        frame, self._frame = self._frame, None
        if frame is not None:
            frame[RECORDER].leave_step(frame[STEP])
            frame[RECORDER].end(frame, monotonic_ns())


def _step_number(given: int | None) -> int | None:
    try:
        if given is None or 0 <= (given := operator.index(given)) < 2**62:
            return given
    except TypeError:
        pass
    warn_once("step", f"a step's number must be a whole number, 0 or more; {given!r} is ignored.")
    return None
