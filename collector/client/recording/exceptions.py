"""Remembers where exceptions came from, in case one of them ends the job.

Keeping an exception would keep its frames' tensors alive, and Python gives a dead one's `id` to the
next. So each is known by its id together with the path that it has taken through the code.
"""

import opcode
import os
import traceback
from typing import NamedTuple

MAX_REMEMBERED = 32

_OUR_FOLDER = __file__.rpartition(f"client{os.sep}recording")[0]
_RAISE = opcode.opmap["RAISE_VARARGS"]
_FROM_TORCH = (RuntimeError, IndexError, ValueError, TypeError)

Path = tuple[tuple[int, int], ...]  # each frame's code and instruction, the innermost first


class Origin(NamedTuple):
    """The innermost span and the step that an exception came out of."""

    span: int
    step: int


class Origins:
    """The origins of the latest exceptions that have left a span."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[type, Path, Origin]] = {}

    def of(self, error: BaseException) -> Origin | None:
        kind, path, origin = self._known.get(id(error), (None, (), None))
        return origin if kind is type(error) and _path(error)[: len(path)] == path else None

    def note(self, error: BaseException, origin: Origin) -> None:
        if path := _path(error):  # else it has met none of the job's code yet
            self._known.pop(id(error), None)
            self._known[id(error)] = type(error), path, origin
        for key in list(self._known)[:-MAX_REMEMBERED]:
            self._known.pop(key, None)


def is_ours(file: str) -> bool:
    """Whether a source file is the collector's."""
    return file.startswith(_OUR_FOLDER)


def may_be_from_an_operator(error: BaseException) -> bool:
    """False for what Python code raised by itself, whatever operator failed before it."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    if entry is None or not isinstance(error, _FROM_TORCH):
        return False
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] != _RAISE


def report_text(error: BaseException) -> str:
    """The traceback as Python prints it, without the collector's frames."""
    whole = traceback.TracebackException.from_exception(error)
    parts: list[traceback.TracebackException | None] = [whole]
    while parts:
        if (part := parts.pop()) is not None:
            part.stack[:] = [
                stack_frame for stack_frame in part.stack if not is_ours(stack_frame.filename)
            ]
            parts += [part.__cause__, part.__context__, *(part.exceptions or ())]
    return "".join(whole.format())


def _path(error: BaseException) -> Path:
    found = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if not is_ours(code.co_filename):
            found.append((id(code), entry.tb_lasti))
        entry = entry.tb_next
    return tuple(reversed(found))
