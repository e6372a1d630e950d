"""Pairs of a flaw and its fix. `python -m tests.casebook.pairs` prints their score."""
