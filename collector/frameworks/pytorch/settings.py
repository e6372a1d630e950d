"""The few facts about a job that often explain why it got slower.

Only what is listed here is read. The rest of an environment may hold secrets.
"""

import json
import os
import platform
import sys

import torch

from collector.client.instrument import Instrument, ignoring
from collector.formats.cpuinfo import processor
from collector.frameworks.pytorch.device.accelerator import accelerator_in_use
from collector.vocabulary.names import (
    ANOMALY_MODE,
    CPU_SPEEDS,
    CUDNN_BENCHMARK,
    DEVICE_NAME,
    FOREACH,
    FUSED,
    SETTINGS,
    THREADS,
)

PACKAGES = (
    *("torch", "numpy", "triton", "torchvision", "transformers", "tokenizers", "accelerate"),
    *("datasets", "lightning", "pytorch_lightning", "deepspeed", "peft", "timm", "diffusers"),
    *("flash_attn", "xformers", "vllm", "torch_npu", "PIL"),
)
VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUBLAS_WORKSPACE_CONFIG"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "TORCH_DISTRIBUTED_DEBUG"),
    *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "WORLD_SIZE"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"),
)
_FLAGS = {
    THREADS: torch.get_num_threads,
    "float32 matmul precision": torch.get_float32_matmul_precision,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    ANOMALY_MODE: torch.is_anomaly_enabled,
    CUDNN_BENCHMARK: lambda: torch.backends.cudnn.benchmark,
    "mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
}
MAX_CHARS = 200


class Settings:
    """Tells them after the first step, by when a job has made its choices, or else at its end."""

    def __init__(self, instrument: Instrument) -> None:
        self._instrument = instrument
        self.is_told = False
        self._of_optimizers: dict[str, object] = {}

    def add_optimizer(self, optimizer: object) -> None:
        """Keeps how it was told to update, where the job has chosen that."""
        options = vars(optimizer).get("defaults", {})
        for option, name in (("foreach", FOREACH), ("fused", FUSED)):
            if isinstance(options.get(option), bool):
                self._of_optimizers[name] = options[option]

    def tell(self) -> None:
        """On one of the job's threads: torch sets up any other that asks for its thread count."""
        if not self.is_told and not self._instrument.process.is_helper:
            self.is_told = True
            told = _read() | self._of_optimizers
            found = {name: str(value)[:MAX_CHARS] for name, value in told.items()}
            self._instrument.add_fact(SETTINGS, json.dumps(found))
            with ignoring(OSError, ValueError):  # `collector run` has not measured them here
                self._instrument.add_fact(CPU_SPEEDS, processor().speeds_file.read_text())


def _read() -> dict[str, object]:
    found: dict[str, object] = {"python": platform.python_version()}
    for name in PACKAGES:
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            found[name] = version
    for name, read in _FLAGS.items():
        with ignoring(RuntimeError):  # torch refuses where its old and new flags are mixed
            found[name] = read()
    found |= {name: os.environ[name] for name in VARIABLES if name in os.environ}
    with ignoring(OSError, AttributeError):
        found["cores"] = len(os.sched_getaffinity(0))
        found["processor"] = processor().name
    if (used := accelerator_in_use()) is not None:
        found[DEVICE_NAME] = getattr(used.module, "get_device_name", lambda: used.name)()
    return found
