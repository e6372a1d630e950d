"""Where in the model and in the user's code an operator runs, or a backward one came from."""

import bisect
import functools
import os
import sys
import threading
from typing import Any, NamedTuple

import torch

from collector.client.instrument import (
    is_ours,
)

MAX_FORWARD_CALLS = 200_000  # for each thread

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<",
)


class Location(NamedTuple):
    """A module of the model, and a line of the user's code."""

    module: str = ""
    file: str = ""
    line: int = 0
    node: str = ""  # in a backward pass. The rest is then the forward operator's place
    forward_operator: str = ""


class _Thread(threading.local):
    """The paths of the modules that one thread is inside."""

    def __init__(self) -> None:
        self.modules: list[str] = []


class Locations:
    """Tells where the job is now, and remembers that for the backward pass."""

    def __init__(self) -> None:
        self.thread = _Thread()
        self._forward: dict[int, tuple[list[int], list[Location]]] = {}

    def here(self) -> Location:
        node = torch._C._current_autograd_node()
        if node is None or (self.thread.modules and torch.is_grad_enabled()):  # a checkpoint reruns
            return self._in_python()
        number = node._sequence_nr()
        for numbers, locations in reversed(list(self._forward.values())):
            # A parameter's own node has the largest number there is.
            if number < 2**63 and (at := bisect.bisect_right(numbers, number)):
                return locations[at - 1]._replace(node=node.name())
        return Location(node=node.name())

    def note_forward(self, name: str, sequence_number: int) -> None:
        """Each thread numbers its own nodes, and a node does not say whose it is: latest first."""
        thread = threading.get_ident()
        numbers, locations = self._forward[thread] = self._forward.pop(thread, ([], []))
        if numbers and numbers[-1] >= sequence_number:  # the last one made no node
            at = bisect.bisect_left(numbers, sequence_number)
            del numbers[at:], locations[at:]
        elif len(numbers) >= MAX_FORWARD_CALLS:
            del numbers[: len(numbers) // 2], locations[: len(locations) // 2]
        numbers.append(sequence_number)
        locations.append(self._in_python(name))

    def _in_python(self, operator: str = "") -> Location:
        module = self.thread.modules[-1] if self.thread.modules else ""
        stack_frame: Any = sys._getframe()
        while stack_frame is not None and not _is_users(stack_frame.f_code.co_filename):
            stack_frame = stack_frame.f_back
        if stack_frame is None:
            return Location(module, forward_operator=operator)
        return Location(module, stack_frame.f_code.co_filename, stack_frame.f_lineno, "", operator)


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    is_typed = file.startswith(("<string>", "<stdin>", "<ipython"))
    return is_typed or not (file.startswith(_LIBRARIES) or is_ours(file) or "torchinductor" in file)
