"""Looks at the values of tensors, for `--dump` and `--find-nan`.

The tracker tells `tensor_checker.py` what the job does, and that drives the rest:

- `dumper.py` sends dumps;
- `tracer.py` gives each tensor with a NaN or an Inf an origin, from `origins.py`;
- `nan_search.py` looks at the tensors that matter, and `reports.py` stores what it finds;
- `history.py` keeps each step's loss and gradient norms.
"""
