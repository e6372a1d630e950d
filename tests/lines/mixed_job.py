"""Five ways to spend time, each under a timer of its own: `mixed_job.py SECONDS [torch]`."""

import collections
import json
import sys
import time

import numpy as np

matrix = np.ones((350, 350))


def python_loop():
    total = 0
    for i in range(300_000):
        total += i * i


def sleep():
    time.sleep(0.017)


def releases_the_gil():
    for _ in range(5):
        matrix @ matrix


def holds_the_gil():
    sum(range(900_000))


def operators():
    for _ in range(12):
        torch.mm(tensor, tensor).relu_()


parts = [python_loop, sleep, releases_the_gil, holds_the_gil]
if "torch" in sys.argv:
    import torch

    tensor = torch.ones(300, 300)
    parts.append(operators)
spent = collections.Counter()
while spent.total() < float(sys.argv[1]):
    for part in parts:
        began = time.perf_counter()
        part()
        spent[part.__name__] += time.perf_counter() - began
print(json.dumps(spent))
