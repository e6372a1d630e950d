"""Python imports this at its start. It then steps aside for the job's own `sitecustomize`."""

import os
import sys

_HERE = os.path.dirname(__file__)

if sys.version_info >= (3, 8):  # noqa: UP036 - a job may start any interpreter
    import _collector_boot

    _collector_boot.start()

sys.path[:] = [folder for folder in sys.path if folder != _HERE]
_ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
