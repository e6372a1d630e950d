"""The accelerator: which one is in use, and its kernels."""
