"""At `--level op`, finds the module whose own code wrote a bad value outside torch's operators.

An extension's kernel, a Triton kernel or a numpy view writes to a tensor unseen. The value then has
no origin, and the next operator to read it would be named. So modules' inputs and outputs are
checked: what is bad there and has no origin was written by the module that ran until then.
That holds only if all that it was given could be checked, and nothing else in its reach is bad.
"""

import inspect
import threading
from typing import Any

import attrs

from collector.frameworks.pytorch.numerics.contents import Contents, contents_of
from collector.frameworks.pytorch.numerics.module_checks import Ends
from collector.frameworks.pytorch.numerics.origins import Origin, likeliest
from collector.frameworks.pytorch.numerics.source_location import Location
from collector.frameworks.pytorch.numerics.tracer import Tracer
from collector.frameworks.pytorch.numerics.values import Bad, Reader
from collector.frameworks.pytorch.operators.calls import Call, Tensors
from collector.vocabulary import nans


@attrs.define
class _Running:
    """One call of a module."""

    module: Any
    location: Location
    given: Tensors
    bad_inputs: list[Origin | None]  # as they were before it could write to them


class _Thread(threading.local):
    """The modules that one thread is inside, the innermost last."""

    def __init__(self) -> None:
        self.running: list[_Running] = []


class OwnCode:
    """Gives an origin to the bad values that have none at a module's edge."""

    def __init__(self, reader: Reader, tracer: Tracer) -> None:
        self._reader = reader
        self._tracer = tracer
        self._thread = _Thread()

    def enter(self, module: Any, location: Location, arguments: Any) -> Ends:
        """Call it, and what it returns, inside an `Unseen` block."""
        running, depth = self._thread.running, len(self._thread.running)
        contents = contents_of(dict(enumerate(arguments[:-1])) | arguments[-1])
        given = self._reader.parts_of(contents.tensors)
        caller = running[-1] if running else None
        bad_inputs = [self._origin(caller, *each, location) for each in self._bad_in(given)]
        if not _is_all_read(contents, given):
            bad_inputs.append(None)  # what is not checked may bring one in
        call = _Running(module, location, given, bad_inputs)

        def leave(result: Any) -> None:
            del running[depth:]
            for tensor, bad in self._bad_in(self._reader.values_in(result)):
                self._origin(call, tensor, bad, location)

        running.append(call)
        return [leave]

    def _bad_in(self, tensors: Tensors) -> list[tuple[Any, Bad]]:
        found = self._reader.bad_values(tensors)
        return [(tensor, bad) for _, tensor, bad in found if not bad.is_mask]

    def _origin(self, call: _Running | None, tensor: Any, bad: Bad, at: Location) -> Origin | None:
        """Of a bad tensor that `call` returns, or hands to another module."""
        origins = self._tracer.origins
        origin = origins.of(tensor)
        if call is None or not (origin is None or _was_only_met(origin, call)):
            return origin
        held = self._reader.values_in([call.module._parameters, call.module._buffers])
        earlier = [*call.bad_inputs, *(origins.of(each) for each, _ in self._bad_in(held))]
        path = call.location.module
        if earlier:  # its kernel may only have passed that on
            if origin is None and (origin := likeliest(earlier)):
                origins.trace(tensor, origin)
        elif self._can_reach_a_bad_value(call.module):
            return origin
        elif origin is None:
            is_handed_on = at.module != path
            where = at._replace(module=path) if is_handed_on else _at_forward(call)
            origin = self._tracer.new_origin(nans.OWN_CODE, path, where, bad)
            place = f"what that line hands to {at.module}" if is_handed_on else "what it returns"
            origin.notes["seen"] = f"It is in {place}."
            origin.hold(Call(path, call.given, {"0": tensor}))
            origins.trace(tensor, origin)
        else:
            origin.notes["seen"] = f"On that line {origin.operator} was the first to read it."
            origin.cause, origin.operator = nans.OWN_CODE, path
        return origin

    def _can_reach_a_bad_value(self, module: Any) -> bool:
        """In an attribute, a part or a global, where it may have been before the call."""
        contents = contents_of(module, through_code=True)
        if contents.is_cut_short or contents.has_bad_number or not contents.arrays_are_finite():
            return True
        return bool(self._bad_in(self._reader.parts_of(contents.tensors)))


def _is_all_read(contents: Contents, read: Tensors) -> bool:
    """Whether `read` is all that could hold a bad value."""
    unread = (each for key, each in contents.tensors.items() if key not in read)
    has_more = contents.has_opaque or contents.is_cut_short or contents.has_bad_number
    return not (has_more or contents.arrays or any(n.dtype.is_floating_point for n in unread))


def _at_forward(call: _Running) -> Location:
    """Which of its lines has written is not known. The line that calls it comes second."""
    forward, at = inspect.getattr_static(call.module, "forward", None), call.location
    if not inspect.isfunction(forward) or hasattr(forward, "__wrapped__"):
        return at
    caller = (at.own_file, at.own_line) if at.own_file else (at.file, at.line)
    code = forward.__code__
    return at._replace(
        file=code.co_filename, line=code.co_firstlineno, own_file=caller[0], own_line=caller[1]
    )


def _was_only_met(origin: Origin, call: _Running) -> bool:
    """Whether one of the module's own operators was given it, from nowhere."""
    is_here = origin.location.module == call.location.module and not origin.location.node
    return origin.cause == nans.UNSEEN and is_here and origin not in call.bad_inputs
