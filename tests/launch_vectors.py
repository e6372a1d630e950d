"""Launches, and the ones that each set of options captures, worked out from the rule's text."""

from typing import NamedTuple


class Launch(NamedTuple):
    name: str
    step: int
    in_range: bool  # inside a range named "inner"


LAUNCHES = [
    Launch("add", 0, False),
    Launch("gemm_a", 0, True),
    Launch("", 0, True),
    Launch("gemm_b", 1, False),
    Launch("add", 1, True),
    Launch("gemm_a", 1, True),
    Launch("my_gemm", 2, False),
    Launch("gemm_b", 2, True),
]

VECTORS = [
    ({}, [0, 1, 2, 3, 4, 5, 6, 7]),
    ({"launch_count": 0}, []),
    ({"launch_skip": 2, "launch_count": 3}, [2, 3, 4]),
    ({"kernel_name": "gemm"}, [1, 3, 5, 7]),
    ({"kernel_name": "*"}, [0, 1, 3, 4, 5, 6, 7]),
    ({"kernel_name": "add|*_b"}, [0, 3, 4, 7]),
    ({"kernel_name": "regex:gemm$"}, [6]),
    ({"kernel_name": "gemm", "launch_skip": 2}, [5, 7]),
    ({"kernel_name": "gemm", "launch_skip_before_match": 2}, [3, 5, 7]),
    ({"range": "inner", "launch_skip": 1, "launch_count": 2}, [2, 4]),
    ({"steps": "1-2", "launch_skip_before_match": 1, "launch_count": 2}, [4, 5]),
    ({"ranks": "1"}, []),
    (
        {"kernel_name": "gemm", "range": "inner", "launch_skip_before_match": 2, "launch_skip": 1},
        [7],
    ),
]
