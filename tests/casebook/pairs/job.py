"""Runs one form of a pair, or times `both` by turns: `python -m ... MODULE.FUNCTION FORM`."""

import atexit
import importlib
import json
import os
import statistics
import sys
import time

import torch

LEAST_STEPS, LEAST_S, TURNS = 14, 0.8, 4


def timed(step, least_steps, least_s):
    """The median step, in seconds."""
    if getattr(step, "is_a_whole_job", False):
        least_steps, least_s = 1, 0
    if torch.distributed.is_initialized():  # all ranks must take as many steps
        least_s = 0
    lengths = []
    while len(lengths) < least_steps or sum(lengths) < least_s:
        began = time.perf_counter()
        step()
        lengths.append(time.perf_counter() - began)
    return statistics.median(lengths)


def main(job, form):
    module, name = job.split(".")
    make = getattr(importlib.import_module(f"tests.casebook.pairs.{module}"), name)
    torch.manual_seed(0)
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        atexit.register(torch.distributed.destroy_process_group)
    if form != "both":
        timed(make(form == "fixed"), LEAST_STEPS, LEAST_S)
        return
    steps = make(False), make(True)
    turns = [[timed(each, 4, LEAST_S / TURNS) for each in steps] for _ in range(TURNS)]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps([statistics.median(each) for each in zip(*turns, strict=True)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
