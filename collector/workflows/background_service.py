"""Starts `collector serve` as a process that outlives its starter."""

import subprocess
import sys
from pathlib import Path

from collector.errors import ServiceError
from collector.store.layout import SERVICE_LOG
from collector.text.messages import say

READY = b"\0"  # the last that the service writes before its output moves to its log


def start_in_background(arguments: list[str], output: Path) -> int:
    """Returns 0 once it is ready, or the status with which it has refused to start."""
    service = subprocess.Popen(
        [sys.executable, "-P", "-m", "collector", "serve", "--detach", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert service.stdout is not None
    with service.stdout:
        said = service.stdout.read()
    sys.stderr.write(said.removesuffix(READY).decode(errors="replace"))
    if said.endswith(READY):
        say(f"its pid is {service.pid}, and its log is {output / SERVICE_LOG}")
        return 0
    if (status := service.wait()) not in (2, 3):
        raise ServiceError(f"the service ended with status {status}. Try `collector serve`.")
    return status
