"""Warnings from inside a job."""

import sys

from collector.client.process.interrupts import ignoring

_said: set[str] = set()


def warn_once(topic: str, text: str) -> None:
    """Prints one line for each topic. Not `warnings.warn`, which a job may turn into an error."""
    if topic not in _said:
        _said.add(topic)
        with ignoring(OSError, ValueError, AttributeError):
            sys.stderr.write(f"collector: {text}\n")


def keep_quiet(*topics: str) -> None:
    """For what the user has been told already, or need not be."""
    _said.update(topics)
