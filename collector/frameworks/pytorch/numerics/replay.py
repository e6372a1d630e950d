"""What it takes to run a step again: its batches, and the random state at its start."""

import array
import random
import sys

import numpy as np
import torch

from collector.frameworks.pytorch.device.accelerator import accelerator_in_use
from collector.frameworks.pytorch.operators.calls import Tensors, copies

MAX_TENSORS = 256


def random_state() -> Tensors:
    state = {
        "random.torch": torch.get_rng_state(),
        "random.python": np.frombuffer(array.array("I", random.getstate()[1]), np.uint32),
    }
    if (found := accelerator_in_use()) is not None and hasattr(found.module, "get_rng_state"):
        state[f"random.{found.name}"] = found.module.get_rng_state()
    if "numpy.random" in sys.modules:
        _, keys, position, *_ = np.random.get_state()
        state["random.numpy"] = np.append(keys, position).astype(np.uint32)
    return state


def add_batch(evidence: Tensors, batch: Tensors) -> None:
    if batch and len(evidence) + len(batch) <= MAX_TENSORS:
        number = len({key.split(".")[1] for key in evidence if key.startswith("batch.")})
        evidence |= {f"batch.{number}.{key}": each for key, each in copies(batch).items()}
