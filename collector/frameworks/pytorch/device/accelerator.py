"""Which accelerator the job uses, found without initializing one."""

from typing import Any

import torch


def accelerator_in_use() -> tuple[str, Any] | None:
    """Its name and its module, such as `torch.cuda`, which ROCm uses too."""
    for name in ("cuda", "xpu", "mtia", "npu"):
        module = torch.__dict__.get(name)
        if module is not None and getattr(module, "is_initialized", bool)():
            return name, module
    return None
