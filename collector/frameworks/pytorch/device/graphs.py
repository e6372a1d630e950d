"""The graphs of kernels that the job is capturing, as with `torch.cuda.graph`.

While any thread captures one, waiting for the device or reading a tensor's value breaks it.
"""

import weakref
from typing import Any

# By id, as a graph's class may compare as it likes. One that is freed captures no more.
_capturing: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def graph_classes(backend: Any) -> list[type]:
    """Those of a module such as `torch.cuda`."""
    classes = (each for each in vars(backend).values() if isinstance(each, type))
    return [each for each in classes if {"capture_begin", "capture_end"} <= vars(each).keys()]


def begin_capture(graph: object) -> None:
    _capturing[id(graph)] = graph


def end_capture(graph: object) -> None:
    _capturing.pop(id(graph), None)


def is_any_capturing() -> bool:
    return bool(_capturing)
