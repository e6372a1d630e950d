"""python -m tests.benchmarks [NAME...]"""

import importlib
import sys

NAMES = ("span_cost", "span_rate", "dumps", "pytorch", "traces", "numbers")

missed = 0
for name in sys.argv[1:] or NAMES:
    for figure in importlib.import_module(f"tests.benchmarks.{name}").figures():
        print(figure, flush=True)
        missed += not figure.is_met
sys.exit(1 if missed else 0)
