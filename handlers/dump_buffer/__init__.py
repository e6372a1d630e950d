"""The `dump_buffer` node, in `node.py`, and its parts."""

from .node import DumpBuffer

__all__ = ["DumpBuffer"]
