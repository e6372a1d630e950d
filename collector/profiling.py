"""`with collector.profile()`: a private service for one block."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from collector.capture.options import checked
from collector.client.client import ambient
from collector.errors import InputError, ServiceError
from collector.frameworks.registry import frameworks_attached
from collector.protocol.transport.address import parse_address

if TYPE_CHECKING:
    from collector.analysis.run import Run

_open_block: dict[str, object] = {}  # not a lock, which an interruption could leave taken


class Profile:
    """The run that a `profile` block records. `path` is its folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def run(self) -> "Run":
        """The run as it is now: whole once the block is left."""
        from collector.analysis.run import open_run

        return open_run(self.path)

    def __repr__(self) -> str:
        return repr(self.run)


@contextlib.contextmanager
def profile(
    *,
    output: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **capture: Any,
) -> Iterator[Profile]:
    """Records the block: PyTorch's work on every thread, and `collector.span` and its kin.

    `output` is the run's folder, by default a new one in `runs`. Other keywords are capture
    options. Raises InputError for a wrong one, and ServiceError if the service cannot start.
    """
    request = {
        "output": output and os.fspath(output),
        "config": config and os.fspath(config),
        "capture": checked(capture),
    }
    block = object()
    try:
        if _open_block.setdefault("block", block) is not block:
            raise InputError("a `profile` block is open already. Leave it before starting another.")
        with (
            _service(request) as ready,
            ambient._redirected(parse_address(ready["address"]), ready["name"]),
            frameworks_attached(),
        ):
            yield Profile(Path(ready["folder"]).absolute())
    finally:
        if "block" in _open_block and _open_block["block"] is block:
            del _open_block["block"]


@contextlib.contextmanager
def _service(request: dict[str, Any]) -> Iterator[dict[str, str]]:
    """A process of its own, so that it takes none of the job's GIL and outlives its crash."""
    home = Path(__file__).parents[1]
    code = f"import sys; sys.path.append({str(home)!r}); "
    code += "from collector.workflows.profile_service import main; main()"
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", code, json.dumps(request)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # a notebook's interrupt goes to its whole group
    )
    assert process.stdin is not None and process.stdout is not None
    owner = os.getpid()
    try:
        ready = json.loads(process.stdout.readline() or "{}")
        if "error" in ready:
            raise InputError(ready["error"])
        if not ready:
            raise ServiceError("the service did not start. Check that op-collector is installed.")
        yield ready
    finally:
        if os.getpid() == owner:
            # Not just the pipe's end, which a forked worker may hold.
            process.communicate(b'{"stop": true}\n')
