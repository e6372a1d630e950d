"""Prints the score: `python -m tests.casebook.pairs [--keep FOLDER] [PART...]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.casebook.pairs.cases import (
    PAIRS,
    TIMING_ERROR,
    WIDEST,
    finding_of,
    is_placed,
    measured_saving,
)

LEAST_IN_RANGE = 0.8


def judged(pair, folder):
    """Whether the finding is there before and gone after, and whether its saving has come."""
    folder.mkdir(parents=True)
    before, after = (finding_of(pair, folder, form) for form in ("flawed", "fixed"))
    saved = measured_saving(pair)
    if before is None:
        print(f"WRONG {pair.job}: no finding, and the fix saves {saved:.0%}", flush=True)
        return False, False
    low, high = before["saving"]
    faults = {"it stays": after, "wrong line": not is_placed(pair, before)}
    faults["too wide"] = high - low > WIDEST
    is_in_range = low - TIMING_ERROR <= saved <= high + TIMING_ERROR
    words = [name for name, is_so in faults.items() if is_so]
    print(
        "WRONG" if words else "right",
        f"{pair.job}: predicted {low:.0%} to {high:.0%}, measured {saved:.0%}",
        *["(outside)"] * (not is_in_range),
        *words,
        flush=True,
    )
    return not words, is_in_range


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[""], help="of the jobs' names")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    given = parser.parse_args()
    pairs = [n for n in PAIRS if n.shows_here and any(each in n.job for each in given.parts)]
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.keep or Path(scratch)).resolve()
        results = [judged(each, root / each.job) for each in pairs]
    right, in_range = map(sum, zip(*results, strict=True))
    print(f"found and gone: {right} of {len(pairs)}\nsaving in range: {in_range} of {len(pairs)}")
    sys.exit(0 if right == len(pairs) and in_range >= LEAST_IN_RANGE * len(pairs) else 1)


if __name__ == "__main__":
    main()
