import collections
import sys
import tempfile
from pathlib import Path

from tests.soak.rounds import play

rounds, first = [*map(int, sys.argv[1:]), *(200, 0)[len(sys.argv) - 1 :]]
totals = collections.Counter()
for seed in range(first, first + rounds):
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        print(f"round {seed}:", end=" ", flush=True)
        outcome = play(seed, Path(folder))
        print(dict(outcome), flush=True)
        totals += outcome
print(f"{rounds} rounds passed: {dict(totals)}")
