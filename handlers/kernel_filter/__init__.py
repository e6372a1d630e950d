"""The `kernel_filter` node, in `node.py`, and its parts."""

from .node import KernelFilter

__all__ = ["KernelFilter"]
