"""Sees each of torch's operators: from C++, or else from a dispatch mode."""
