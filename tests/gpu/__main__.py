"""python -m tests.gpu [DEVICE [WORD...]]: runs every check, and goes on after one that fails.

With words, it runs those that have one of them in their name.
"""

import contextlib
import sys
import tempfile
import time
import traceback

import torch

from tests.gpu.checks import CHECKS, SkippedError

device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
if device == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA device. Try: make gpu-check DEVICE=pretend")
if device == "pretend" and torch.__version__ < "2.13":
    sys.exit(f"the pretend device needs Kineto's plug-ins, which torch {torch.__version__} lacks.")
name = torch.cuda.get_device_name() if device == "cuda" else device
print(f"{name}, torch {torch.__version__}, Python {sys.version.split()[0]}", flush=True)
failed = 0
with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder, contextlib.chdir(folder):
    for check in CHECKS:
        if sys.argv[2:] and not any(word in check.__name__ for word in sys.argv[2:]):
            continue
        began = time.monotonic()
        try:
            outcome = f"ok      {check.__name__}: {check(device)}"
        except SkippedError as reason:
            outcome = f"skipped {check.__name__}: {reason}"
        except Exception:
            failed += 1
            outcome = f"FAILED  {check.__name__}\n{traceback.format_exc()}"
        print(f"{outcome} ({time.monotonic() - began:.0f} s)", flush=True)
sys.exit(1 if failed else 0)
