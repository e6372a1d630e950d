"""Where in the model and in the user's code an operator runs, or a backward one came from."""

import bisect
import functools
import os
import sys
import threading
from typing import Any, NamedTuple

import torch

MAX_FORWARD_CALLS = 200_000  # for each thread

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<",
)


class Place(NamedTuple):
    module: str = ""
    file: str = ""
    line: int = 0
    node: str = ""  # in a backward pass. The rest is then the forward operator's place
    forward_operator: str = ""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[str] = []


class Places:
    def __init__(self) -> None:
        self.thread = _Thread()
        self._forward: dict[int, tuple[list[int], list[Place]]] = {}

    def here(self) -> Place:
        node = torch._C._current_autograd_node()
        if node is None or (self.thread.modules and torch.is_grad_enabled()):  # a checkpoint reruns
            return self._in_python()
        number = node._sequence_nr()
        for numbers, places in reversed(list(self._forward.values())):
            # A parameter's own node has the largest number there is.
            if number < 2**63 and (at := bisect.bisect_right(numbers, number)):
                return places[at - 1]._replace(node=node.name())
        return Place(node=node.name())

    def note_forward(self, name: str, sequence_number: int) -> None:
        """Each thread numbers its own nodes, and a node does not say whose it is: latest first."""
        thread = threading.get_ident()
        numbers, places = self._forward[thread] = self._forward.pop(thread, ([], []))
        if numbers and numbers[-1] >= sequence_number:  # the last one made no node
            at = bisect.bisect_left(numbers, sequence_number)
            del numbers[at:], places[at:]
        elif len(numbers) >= MAX_FORWARD_CALLS:
            del numbers[: len(numbers) // 2], places[: len(places) // 2]
        numbers.append(sequence_number)
        places.append(self._in_python(name))

    def _in_python(self, operator: str = "") -> Place:
        module = self.thread.modules[-1] if self.thread.modules else ""
        frame: Any = sys._getframe()
        while frame is not None and not _is_users(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is None:
            return Place(module, forward_operator=operator)
        return Place(module, frame.f_code.co_filename, frame.f_lineno, "", operator)


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    is_typed = file.startswith(("<string>", "<stdin>", "<ipython"))
    return is_typed or not (file.startswith(_LIBRARIES) or "torchinductor" in file)
