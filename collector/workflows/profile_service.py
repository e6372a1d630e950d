"""The program that `collector.profile` starts: a private service that talks on stdin and stdout."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from collector.workflows.process_tuning import tune_process


def main() -> None:
    tune_process()
    from collector.workflows.destination import Request
    from collector.workflows.private_service import serve

    given = json.loads(sys.argv[1])
    paths: dict[str, Any] = {
        name: given[name] and Path(given[name]) for name in ("output", "config")
    }
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a node prints is no answer
    serve(Request(stem="profile", capture=given["capture"], **paths), sys.stdin, answers)
    os._exit(0)  # if the job was killed, closing `answers` would fail aloud
