"""Compiles the observer against the job's own torch, once."""

import fcntl
import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import torch

from collector.cache import CACHE_VARIABLE, cache_folder
from collector.client.instrument import (
    ignoring,
    let_through,
    warn_once,
)
from collector.errors import CollectorError

TIMEOUT_S = 600
RETRY_AFTER_S = 600  # so that the ranks and workers of one job do not each repeat a failure

_SOURCES = Path(__file__).with_name("cpp")
_RING = Path(__file__).parents[3] / "native"
_SAMPLER = Path(__file__).parents[3] / "client" / "sampler" / "c"


class BuildError(CollectorError):
    """There is no observer for this job."""


def observer_library() -> Path:
    """Raises BuildError."""
    return _library(_SOURCES / "observer.cpp", _flags())


def cuda_allocator_library() -> Path:
    """Raises BuildError."""
    # Beside torch, as pip installs them. Triton's has those that NVIDIA's runtime wheel lacks.
    packages = Path(torch.__file__).parents[1].resolve()
    folders = [
        *sorted(packages.glob("nvidia/*/include")),
        packages / "triton/backends/nvidia/include",
    ]
    for home in (os.environ.get("CUDA_HOME"), sys.prefix, "/usr/local/cuda"):
        folders += [Path(home, "include"), *Path(home).glob("targets/*/include")] if home else []
    includes = [f"-idirafter{each}" for each in folders if each.is_dir()]
    return _library(_SOURCES / "cuda_allocator.cpp", [*_flags(), *includes, "-lc10_cuda"])


def _library(source: Path, flags: list[str]) -> Path:
    if sys.platform != "linux":
        raise BuildError("the C++ observer needs Linux")
    sources = [source, *sorted(_SOURCES.glob("*.h"))]
    sources += [_RING / "ring.h", _RING / "allocation_ring.h", _RING / "callers.h"]
    sources += [_SAMPLER / "sites.h"]
    identity = [torch.__version__, torch.version.git_version, os.uname().machine, *flags]
    key = hashlib.sha256(b"".join([repr(identity).encode(), *map(Path.read_bytes, sources)]))
    name = f"{source.stem}-{key.hexdigest()[:16]}.so"
    wanted = cache_folder()
    try:
        return _cached(wanted / name, source, flags)
    except OSError as error:
        let_through(error)
        problem = f"cannot write to the cache {wanted} ({error.strerror})"
    spare = Path(f"/tmp/collector-cache-{os.getuid()}")
    with ignoring(OSError):
        spare.mkdir(mode=0o700, exist_ok=True)
        info = spare.lstat()
        # We load code from it, so no other user may be able to write there.
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o022:
            library = _cached(spare / name, source, flags)
            warn_once("cache", f"{problem}, so {spare} is used. Set ${CACHE_VARIABLE} to a folder.")
            return library
    raise BuildError(f"{problem}. Set ${CACHE_VARIABLE} to a folder")


def _flags() -> list[str]:
    # Environments that link to one torch share a build.
    home = Path(torch.__file__).parent.resolve()
    return [
        "-std=c++20" if torch.__version__ >= "2.10" else "-std=c++17",
        *("-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt"),
        # The rings are prefetched to be written, as the service has just read them.
        *(["-mprfchw"] if os.uname().machine == "x86_64" else []),
        "-DNDEBUG",  # RecordFunction has other fields without it
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        *(["-DCOLLECTOR_DISTRIBUTED"] if torch.distributed.is_available() else []),
        *("-isystem", str(home / "include"), f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"),
        "-ltorch_python",
    ]


def _cached(library: Path, source: Path, flags: list[str]) -> Path:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:
            with ignoring(OSError):  # without locks, ranks only repeat the work
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library, source, flags)
    return library


def _compile(library: Path, source: Path, flags: list[str]) -> None:
    choices = (
        [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    )
    compiler = next((c for c in map(shlex.split, choices) if shutil.which(c[0])), None)
    if compiler is None:
        raise BuildError(f"there is no C++ compiler ({choices[0]}). Install one, or set $CXX")
    log = library.with_suffix(f".{hashlib.sha256(repr(compiler).encode()).hexdigest()[:8]}.log")
    failure = BuildError(f"the observer did not compile for torch {torch.__version__}; see {log}")
    if log.exists() and time.time() - log.stat().st_mtime < RETRY_AFTER_S:
        raise failure
    warn_once("compiling", "compiling the observer for this torch. This happens once.")
    temporary = library.with_suffix(f".{os.urandom(4).hex()}")
    includes = [f"-I{_RING}", f"-I{_SAMPLER}"]
    command = [*compiler, *includes, str(source), *flags, f"-o{temporary}"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S, check=False
        )
        if done.returncode == 0 and temporary.exists():
            temporary.replace(library)
            return
        log.write_bytes(shlex.join(command).encode() + b"\n" + done.stdout + done.stderr)
    except subprocess.TimeoutExpired as error:
        log.write_text(str(error))
    finally:
        temporary.unlink(missing_ok=True)
    raise failure
