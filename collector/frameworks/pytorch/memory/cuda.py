"""Has CUDA's caching allocator report to the observer."""

import ctypes
from typing import Any

import torch

from collector.client.instrument import Instrument
from collector.frameworks.pytorch.hooks import safely
from collector.frameworks.pytorch.operators.build import BuildError, cuda_allocator_library

NOT_TRACKED = "the GPU's allocations are not tracked, so it has only totals"

_is_asked = False


def listen(library: Any, instrument: Instrument) -> None:
    """From CUDA's start on, which this does not bring about. It may be called again."""
    global _is_asked
    if torch.version.cuda is None:
        return
    if _is_asked:
        for device in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
            library.set_reserved(device, -1)
        return
    _is_asked, has_begun = True, torch.cuda.is_initialized()
    torch.cuda._lazy_call(lambda: safely(_attach, library, instrument, has_begun))


def _attach(library: Any, instrument: Instrument, has_begun: bool) -> None:
    try:
        # It lets go of the GIL, as it waits for the allocator's lock.
        attach = ctypes.CDLL(str(cuda_allocator_library()))["collector_listen"]
    except (BuildError, OSError) as error:
        instrument.note(f"{NOT_TRACKED}: {error}. It needs CUDA's headers: set $CUDA_HOME.")
        return
    attach.restype = ctypes.c_bool
    if not attach(ctypes.c_void_p(library.device_listener())):
        instrument.note(f"{NOT_TRACKED}: it does not use torch's own caching allocator.")
    elif has_begun:
        for device in range(torch.cuda.device_count()):
            library.set_reserved(device, torch.cuda.memory_reserved(device))
