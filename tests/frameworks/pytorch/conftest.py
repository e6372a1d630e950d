import gc
import json
import uuid

import pytest

from collector.client.client import ambient
from collector.frameworks.registry import frameworks_attached


@pytest.fixture
def recorded(lasting_service, monkeypatch):
    """Calls a job as `collector.profile` would, with no service to start, and returns the run."""

    def run(job, **capture):
        import torch

        name = uuid.uuid4().hex
        monkeypatch.setenv("COLLECTOR_CAPTURE", json.dumps(capture))
        gc.collect()  # an earlier job's optimizer would be waited for, to end a step
        torch.manual_seed(0)
        with ambient._redirected(lasting_service.endpoint, name), frameworks_attached():
            job()
        return lasting_service.closed_run(name)

    return run
