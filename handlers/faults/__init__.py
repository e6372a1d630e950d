"""The `faults` node, in `node.py`, and its parts."""

from .node import Faults

__all__ = ["Faults"]
