"""Attaches each framework of `boot/_collector_frameworks.py`, once the job imports its library."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, cast

from collector.client.process.loading import load
from collector.frameworks.boot._collector_frameworks import FRAMEWORKS
from collector.frameworks.boot._collector_imports import when_imported

if TYPE_CHECKING:
    from collector.client.instrument import Instrument


class Framework(Protocol):
    """A module that records one library's work. It is imported after that library."""

    def is_launcher(self) -> bool:
        """Whether this process is one of the library's own tools, and no part of the job."""

    def attach(self, instrument: "Instrument", *, is_late: bool) -> Callable[[], None]:
        """Starts recording, and returns the function that stops it.

        It is late for `collector.profile`, as the job may have used the library already. Else the
        library has just been imported, and the recording lasts until the process ends.
        """


def attach_to_job(library: str) -> None:
    """Under `collector run`, as soon as `library` is imported."""
    if library in FRAMEWORKS and load():  # if it cannot load, it has said why
        framework = _framework(library)
        if framework.is_launcher():
            from collector.client.instrument import withdraw_file

            withdraw_file(for_children_too=True)
        elif instrument := _instrument():
            framework.attach(instrument, is_late=False)


@contextlib.contextmanager
def frameworks_attached() -> Iterator[None]:
    """For `collector.profile`: each whose library is imported before the block or inside it."""
    is_open = True
    with contextlib.ExitStack() as stack:

        def start(library: str, _: object) -> None:
            if is_open and load() and (instrument := _instrument()):
                stack.callback(_framework(library).attach(instrument, is_late=True))

        for library in FRAMEWORKS:
            when_imported(library, functools.partial(start, library))
        try:
            yield
        finally:
            is_open = False


def _framework(library: str) -> Framework:
    _, module = FRAMEWORKS[library]
    return cast(Framework, importlib.import_module(module))


def _instrument() -> "Instrument | None":
    """Only after `load`, which imports numpy where that can do the job no harm."""
    from collector.client.instrument import current_instrument

    return current_instrument()
