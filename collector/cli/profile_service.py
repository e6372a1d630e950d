"""The service behind `collector.profile`. It stops at a line on its input, or at its end."""

import json
import sys
from pathlib import Path
from typing import Any

from collector.cli.tuning import tune_process
from collector.errors import CollectorError


def main() -> None:
    tune_process()
    from collector.cli.destination import Request, open_destination

    given = json.loads(sys.argv[1])
    paths: dict[str, Any] = {
        name: given[name] and Path(given[name]) for name in ("output", "config")
    }
    try:
        with open_destination(Request(stem="profile", capture=given["capture"], **paths)) as to:
            ready = {
                "address": str(to.address),
                "name": to.name,
                "folder": str(to.folder.absolute()),
            }
            print(json.dumps(ready), flush=True)
            sys.stdin.readline()
    except CollectorError as error:
        print(json.dumps({"error": str(error)}))
