"""What torch.compile sees in place of a span or a step, so that its graph stays whole."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

if TYPE_CHECKING:
    pass


class Untimed:
    """A context manager and a decorator that does nothing."""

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
