"""The fallback for the C++ observer: a dispatch mode. It sees one thread's outermost operators."""

import ctypes
import sys
import threading
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from collector.client.instrument import (
    Instrument,
    OpenSpan,
    always_starts,
    complete,
    warn_once,
)
from collector.formats import kineto
from collector.frameworks.pytorch.hooks import safely, untraced
from collector.frameworks.pytorch.operators import calls
from collector.frameworks.pytorch.operators.calls import Call, Listener, copies, tensors_in
from collector.frameworks.pytorch.operators.collectives import Collectives
from collector.frameworks.pytorch.operators.observer import Observer
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning
from collector.vocabulary.torch_operators import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    FACTORS_AT,
    OVERWRITING,
    WITH_TELLING_VALUES,
)

MAX_LISTED = 30
MAX_SHAPED_LABELS = 80_000
_BEGIN_RANGE, _END_RANGE = "profiler::_record_function_enter", "profiler::_record_function_exit"
_ASYNCHRONOUS = "_c10d_functional"  # their outputs are not written until the job waits for them
# Kineto's words, where they are not torch's own.
_DTYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.int64: "long int",
    torch.int32: "int",
    torch.int16: "short int",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
}


class FallbackObserver(Observer):
    """The observer in Python. It sees operators below autograd: `addmm`, and not `linear`."""

    name = "python"
    sees_all_threads = False
    active: ClassVar["FallbackObserver | None"] = None

    def __init__(self, instrument: Instrument) -> None:
        super().__init__(instrument)
        self._has_shed_shapes = False
        self._is_blind = False  # it has left the operators, for the sake of torch.compile
        self._in_graph = ctypes.c_int32()
        self._unrecorded = self._recorded = 0
        self._mode = _Mode()
        self._collectives = Collectives()
        self.ranges: list[tuple[object, OpenSpan]] = []  # that are open, by torch's handle

    def resume(self) -> None:
        FallbackObserver.active = self
        if self._is_blind:
            return
        if not any(isinstance(mode, _Mode) for mode in _modes()):  # a fork inherits its parent's
            self._mode.__enter__()

    def suspend(self) -> None:
        FallbackObserver.active = None
        if _modes()[-1:] == [self._mode]:
            self._mode.__exit__(None, None, None)

    def make_way_for_the_compiler(self) -> None:
        if hasattr(TorchDispatchMode, "ignore_compile_internals") or self._is_blind:
            return
        self._is_blind = True
        if _modes() and isinstance(_modes()[-1], _Mode):
            _modes()[-1].__exit__(None, None, None)
        text = (
            f"no operators are recorded once torch.compile is used: on torch {torch.__version__} "
            "the Python hook would turn it off. Install a C++ compiler, or torch 2.8 or later."
        )
        self.instrument.note(text)
        warn_once("compile", text)

    @property
    def has_shed_shapes(self) -> bool:
        return self._has_shed_shapes

    def busy_depth(self) -> ctypes.c_int32:
        return ctypes.c_int32()  # unread: the listener turns dispatch modes off for its own work

    def graph_depth(self) -> ctypes.c_int32:
        return self._in_graph

    def count_unrecorded(self) -> int:
        return self._unrecorded

    def count_spans(self) -> int:
        return self._recorded

    def call(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        instrument, name = self.instrument, operator._schema.name
        if name.startswith("profiler::"):
            return self._follow_range(name, operator, arguments, options)
        is_wanted = self.has_detail or name.startswith(("c10d::", _ASYNCHRONOUS))
        if not (is_wanted and instrument.is_recording):
            self._unrecorded += 1
            return operator(*arguments, **options)
        self._recorded += 1
        self._has_shed_shapes |= instrument.spans.label_count >= MAX_SHAPED_LABELS
        described = () if self._has_shed_shapes else _all_arguments(operator, arguments, options)
        shapes, dtypes = _describe(described)
        details = _details(name, described)
        attributes = self._collectives.describe(name, arguments)
        span = instrument.spans.new()
        meaning = Meaning(name, "op", shapes=shapes, dtypes=dtypes, details=details)
        try:
            instrument.spans.begin(span, meaning, attributes)
            if on_operator := self.on_operator:
                on_operator(span.id, meaning)
            wants = 0 if self.listener is None or self._in_graph.value else self.listener.wants
            if instrument.spans.is_in_a_skipped_launch:
                wants &= ~calls.DUMPS
            if self.listener is None or not wants & (
                calls.DUMPS | calls.NOT_FINITE | calls.COLLECTIVES
            ):
                return operator(*arguments, **options)
            return _checked(self.listener, wants, operator, arguments, options)
        except BaseException as error:
            complete(instrument.spans.end, span, error)
            raise
        finally:
            complete(instrument.spans.end, span)
            if on_operator := self.on_operator:
                on_operator(NONE, None)

    def _follow_range(
        self, name: str, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """`record_function` begins and ends its range with operators of its own."""
        if name == _END_RANGE:
            self._end_range(arguments[0])
        result = operator(*arguments, **options)
        if name.startswith(_BEGIN_RANGE):
            span = self.instrument.spans.new()
            self.ranges += [(result, span)]
            self.instrument.spans.begin(span, Meaning(arguments[0], "range"))
        return result

    def _end_range(self, handle: Any) -> None:
        for at in reversed(range(len(self.ranges))):
            if hash(self.ranges[at][0]) == hash(handle):  # a new wrapper of the same object
                self.instrument.spans.end(self.ranges[at][1])
                del self.ranges[at]
                return

    def end_broken_range(self, operator: Any, arguments: tuple[Any, ...], were_open: int) -> None:
        """After a call that was cut short: torch will not ask again for its range to end."""
        name = operator._schema.name
        if name == _END_RANGE:
            self._end_range(arguments[0])
        elif name.startswith(_BEGIN_RANGE) and len(self.ranges) > were_open:
            self._end_range(self.ranges[-1][0])


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    """The dispatch mode, which hands each operator to the active observer."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # else torch.compile would run eagerly, and give other results

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `untraced` does that without importing dynamo

    @untraced
    @always_starts
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        observer, were_open = FallbackObserver.active, sys.maxsize
        try:
            if observer is None or not hasattr(func, "_schema"):
                return func(*args, **kwargs or {})
            were_open = len(observer.ranges)
            return observer.call(func, args, kwargs or {})
        except BaseException:
            if observer is not None and hasattr(func, "_schema"):
                complete(observer.end_broken_range, func, args, were_open)
            raise


def _checked(
    listener: Listener,
    wants: int,
    operator: Any,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """What cpp/checks.h does."""
    schema = operator._schema
    if schema.name.startswith("c10d::"):
        if wants & calls.COLLECTIVES:
            safely(listener.take_call, Call(schema.name, tensors_in(arguments)), calls.COLLECTIVES)
        return operator(*arguments, **options)
    if schema.name.startswith(_ASYNCHRONOUS):
        result = operator(*arguments, **options)
        if wants & calls.COLLECTIVES and not schema.is_mutable and "wait" not in schema.name:
            call = Call(schema.name, tensors_in(arguments), tensors_in(result))
            safely(listener.take_call, call, calls.COLLECTIVES)
        return result
    if not (reasons := wants & (calls.DUMPS | calls.NOT_FINITE)):
        return operator(*arguments, **options)
    call, written = Call(schema.name), []
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(arguments).values()):
        # Autograd is above us, and has made this operator's node already.
        number = torch.autograd._get_sequence_nr() - 1
        safely(listener.note_forward, schema.name, number, threading.get_ident())
        call.tracks_gradients = True
    for index, argument in enumerate(schema.arguments):
        value = arguments[index] if index < len(arguments) else options.get(argument.name)
        found = tensors_in(value, str(index))
        if type(value) in (int, float):
            call.scalars[str(index)] = float(value)  # type: ignore[arg-type]
        if is_written := argument.alias_info is not None and argument.alias_info.is_write:
            written.append(value)
        if not (argument.is_out or (index == 0 and OVERWRITING.match(schema.name))):
            call.inputs |= copies(found) if is_written else found
            call.originals |= found
    result = operator(*arguments, **options)
    call.outputs = tensors_in(result if schema.returns else written)
    is_view = not written and all(each.alias_info is not None for each in schema.returns)
    if call.outputs and (not is_view or wants & calls.VIEWS):
        safely(listener.take_call, call, reasons & calls.DUMPS if is_view else reasons)
    return result


def _modes() -> list[Any]:
    return list(torch.utils._python_dispatch._get_current_dispatch_mode_stack())


def _is_plain(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested  # type: ignore[attr-defined]


def _all_arguments(
    operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, ...]:
    """With keywords and defaults in their places, as the C++ observer sees them."""
    rest = operator._schema.arguments[len(arguments) :]
    return (*arguments, *(options.get(each.name, each.default_value) for each in rest))


def _describe(arguments: tuple[Any, ...]) -> tuple[str, str]:
    shapes, dtypes = [], []
    for each in arguments:
        shape, dtype = "", "Scalar" if isinstance(each, int | float) else ""
        if _is_plain(each):
            shape = ",".join(map(str, each.shape))
            dtype = _DTYPES.get(each.dtype) or str(each.dtype).removeprefix("torch.")
        elif isinstance(each, list) and each and _is_plain(each[0]):
            listed = filter(_is_plain, each[:MAX_LISTED])
            shape, dtype = ",".join(f"[{_describe((t,))[0]}]" for t in listed), "TensorList"
        elif isinstance(each, list) and each and isinstance(each[0], int | float):
            dtype = "ScalarList"
        shapes.append(shape)
        dtypes.append(dtype)
    return ";".join(shapes) if any(shapes) else "", ";".join(dtypes) if any(dtypes) else ""


def _details(name: str, arguments: tuple[Any, ...]) -> str:
    has_values, is_product = WITH_TELLING_VALUES.match(name), name in FACTORS_AT
    return kineto.details_text(
        values=[n if isinstance(n, int | list) else "" for n in arguments] if has_values else [],
        layouts=list(map(_layout, arguments)) if name == "aten::convolution" else [],
        nonzeros=list(map(_nonzeros, arguments)) if is_product else [],
        device=["meta"] * any(_is_plain(each) and each.is_meta for each in arguments),
    )


def _layout(value: Any) -> str:
    if not _is_plain(value) or value.dim() < 4:
        return ""
    is_last = value.layout == torch.strided and value.stride(1) == 1
    return CHANNELS_LAST if is_last else CHANNELS_FIRST


def _nonzeros(value: Any) -> str:
    if not _is_plain(value) or "sparse" not in str(value.layout):
        return ""
    with torch.no_grad():
        return str((value._values() if value.is_sparse else value.values()).numel())
