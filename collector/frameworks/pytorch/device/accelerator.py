"""The accelerator that the job uses, found without initializing one."""

from typing import Any

import attrs
import torch

_BUILT_IN = ("cuda", "xpu", "mtia", "hpu", "npu")  # ROCm goes by the name cuda


@attrs.frozen
class Accelerator:
    """One of torch's backends. `module` is its `torch.cuda`, or the like."""

    name: str
    module: Any

    def wait(self) -> None:
        """Returns once every device that is in use has finished its work. Raises their errors."""
        if not hasattr(self.module, "synchronize"):
            return
        count = getattr(self.module, "device_count", lambda: 1)()
        if count <= 1:
            self.module.synchronize()
            return
        for device in filter(self._is_in_use, range(count)):
            self.module.synchronize(device)

    def _is_in_use(self, device: int) -> bool:
        """Waiting for one that is not would make a context on it, which takes its memory."""
        if self.name == "cuda":
            return bool(torch._C._cuda_hasPrimaryContext(device))
        if not hasattr(self.module, "memory_reserved"):
            return True
        return bool(device == self.module.current_device() or self.module.memory_reserved(device))

    @property
    def is_capturing(self) -> bool:
        """Whether this thread's stream captures a graph, also one that C++ code has begun."""
        return bool(getattr(self.module, "is_current_stream_capturing", bool)())


def backend_modules() -> dict[str, Any]:
    """Each backend that torch has or has been given, by name, whether it is in use or not."""
    names = (*_BUILT_IN, torch._C._get_privateuse1_backend_name())
    return {name: torch.__dict__[name] for name in names if name in torch.__dict__}


def accelerator_in_use() -> Accelerator | None:
    for name, module in backend_modules().items():
        if getattr(module, "is_initialized", bool)():
            return Accelerator(name, module)
    return None
