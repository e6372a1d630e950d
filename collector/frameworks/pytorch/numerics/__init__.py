"""Looks at the values of tensors, for `--dump` and `--find-nan`."""
