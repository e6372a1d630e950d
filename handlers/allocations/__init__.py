"""The `allocations` node, in `node.py`, and its parts."""

from .node import LiveMemory

__all__ = ["LiveMemory"]
