"""Warnings from inside a job."""

import contextlib
import sys

_said: set[str] = set()


def warn_once(topic: str, text: str) -> None:
    """Prints one line for each topic. Not `warnings.warn`, which a job may turn into an error."""
    if topic not in _said:
        _said.add(topic)
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(f"collector: {text}\n")
