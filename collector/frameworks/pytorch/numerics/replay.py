"""What it takes to run a step again: its batches, and the random state at its start."""

import random
import sys
from typing import Any

import numpy as np
import torch

from collector.frameworks.pytorch.device.accelerator import accelerator_in_use
from collector.frameworks.pytorch.numerics.step_batches import StepBatches
from collector.frameworks.pytorch.operators.calls import Tensors


class Replay:
    """One step's batches and random state, which are saved with any finding.

    Nearly every step has no finding, so states stay as their generators gave them until one does.
    """

    def __init__(self) -> None:
        self.batches = StepBatches()
        self._torch_states: Tensors = {}
        self._python_state: Any = None
        self._numpy_state: Any = None

    def begin_step(self) -> None:
        self.batches.begin_step()
        self._take_random_state()

    def resume_step(self) -> None:
        """A step that an evaluation has put off starts only now."""
        self.batches.forget_used()
        self._take_random_state()

    def _take_random_state(self) -> None:
        self._torch_states = {"random.torch": torch.get_rng_state()}
        if (found := accelerator_in_use()) is not None and hasattr(found.module, "get_rng_state"):
            self._torch_states[f"random.{found.name}"] = found.module.get_rng_state()
        self._python_state = random.getstate()
        if "numpy.random" in sys.modules:
            self._numpy_state = np.random.get_state(legacy=False)

    def tensors(self, *, is_in_a_step: bool) -> Tensors:
        return (self._random_state() if is_in_a_step else {}) | self.batches.tensors()

    def _random_state(self) -> Tensors:
        states = dict(self._torch_states)
        if self._python_state is not None:
            states["random.python"] = np.array(self._python_state[1], np.uint32)
        # A job may have given numpy another generator, whose state is no list of words.
        if self._numpy_state is not None and self._numpy_state["bit_generator"] == "MT19937":
            words = self._numpy_state["state"]
            states["random.numpy"] = np.append(words["key"], words["pos"]).astype(np.uint32)
        return states
