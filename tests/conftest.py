import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import types
import uuid

import hypothesis
import pytest

import collector
from collector.workflows import cpu_speeds
from tests import warm
from tests.support import REPOSITORY, SHARED, Service

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported, here and in jobs
# torch.compile would spend half a minute on finding the processor's instruction sets.
os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}

# A shell's `&` ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

_frozen_modules = 0


@pytest.fixture(scope="session", autouse=True)
def private_environment():
    """No test may find the user's own service, or take a rank from the shell that runs it."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as runtime:
        for name in list(os.environ):
            if name.startswith(("COLLECTOR_", "SLURM_")) or name.endswith("RANK"):
                patch.delenv(name)
        # Every folder of default sockets. Each of pytest's workers has its own.
        patch.setenv("XDG_RUNTIME_DIR", runtime)
        patch.setenv("COLLECTOR_TMPDIR", runtime)
        patch.setenv("PYTHONPATH", str(REPOSITORY / "tests/site"))
        patch.setenv("COLLECTOR_CACHE", str(REPOSITORY / ".pytest_cache/observer"))
        cpu_speeds.measure_once()  # or a test's runs would have them only after some other test
        yield


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def frozen_libraries():
    """Hides what large imports have made from the collections and searches of later tests."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 200:
        _frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def warm_profile_service(request, monkeypatch):
    """`collector.profile` gets its service from a warm process, unless the test is marked cold."""
    if not request.node.get_closest_marker("cold"):
        stand_in = types.SimpleNamespace(Popen=warm.ProfileService, PIPE=subprocess.PIPE)
        monkeypatch.setattr("collector.profiling.subprocess", stand_in)


@pytest.fixture
def service(tmp_path):
    """A service of the test's own, which it may stop or kill."""
    with Service(tmp_path) as started:
        yield started


@pytest.fixture
def cold_service(tmp_path):
    with Service(tmp_path, cold=True) as started:
        yield started


@pytest.fixture(scope="session")
def lasting_service(tmp_path_factory, private_environment):
    with Service(tmp_path_factory.mktemp("service")) as started:
        yield started


@pytest.fixture
def record(lasting_service, monkeypatch):
    """Calls a function with a client, and returns the run. Keywords are capture options."""

    def run(work, rank=None, **capture):
        name = uuid.uuid4().hex
        with monkeypatch.context() as patch:
            patch.setenv("COLLECTOR_CAPTURE", json.dumps(capture))
            address = lasting_service.address
            with collector.connect(address, run=name, rank=rank, on_full="block") as client:
                work(client)
        return lasting_service.closed_run(name)

    return run


@pytest.fixture(scope="session")
def data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the real traces are not beside this checkout, in ../shared/data")
    return SHARED / "data"
