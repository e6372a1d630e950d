"""Looks at the values of tensors, for `--dump` and `--find-nan`.

The tracker tells `tensor_checker.py` what the job does, and that drives the rest:

- `module_checks.py` takes modules' tensors, and `dumper.py` sends dumps;
- `tracer.py` gives each tensor with a NaN or an Inf an origin, from `origins.py`;
- `nan_search.py` and `updates.py` look at the tensors that matter;
- `blame.py` picks the origin of a bad value in one, and `reports.py` stores that;
- `history.py` keeps each step's loss and gradient norms.
"""
