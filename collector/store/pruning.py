"""Deletes a service's old runs. A run is its own only if it wrote every part."""

import contextlib
import json
import os
import shutil
import time
from pathlib import Path

import attrs

from collector.errors import InputError
from collector.store import layout, seal
from collector.store.budget import StoreLimits

OWNER_FILE = ".service-id"
_TRASH = ".deleting-"


@attrs.frozen
class OwnRun:
    """A run of which this service wrote every part."""

    name: str
    folder: Path
    changed_at: float
    is_live: bool


def owner_of(output: Path) -> str:
    """The id of the service that writes to this folder, which its restarts share."""
    path = output / OWNER_FILE
    if not path.exists():
        layout.write_json(path, {"id": os.urandom(8).hex()})
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return str(json.loads(path.read_bytes())["id"])
    return os.urandom(8).hex()  # with it damaged, no earlier run is known to be ours


def expired(output: Path, owner: str, limits: StoreLimits) -> list[OwnRun]:
    """The newest run is never too large to keep."""
    after_s, above = limits.delete_after_s, limits.delete_above_bytes
    if after_s is None and above is None:
        return []
    for trash in output.glob(f"{_TRASH}*"):  # of a deletion that was cut off
        shutil.rmtree(trash, ignore_errors=True)
    runs = filter(None, (_own(folder, owner) for folder in output.iterdir()))
    found, total = [], 0
    for at, run in enumerate(sorted(runs, key=lambda each: (not each.is_live, -each.changed_at))):
        total += layout.size_bytes(run.folder / layout.PARTS) if above is not None else 0
        is_old = after_s is not None and time.time() - run.changed_at > after_s
        if not run.is_live and (is_old or (above is not None and at and total > above)):
            found.append(run)
    return found


def delete(run: OwnRun, owner: str) -> bool:
    """Unless it has changed since. What a user has put beside its manifest stays."""
    if _own(run.folder, owner) != run:
        return False
    trash = (run.folder / layout.PARTS).rename(run.folder.with_name(_TRASH + os.urandom(8).hex()))
    (run.folder / layout.MANIFEST).unlink()
    shutil.rmtree(run.folder / layout.JOURNAL, ignore_errors=True)
    shutil.rmtree(trash)
    with contextlib.suppress(OSError):
        run.folder.rmdir()
    return True


def _own(folder: Path, owner: str) -> OwnRun | None:
    with contextlib.suppress(InputError, OSError):
        name, parts = str(layout.read_manifest(folder).get("name")), layout.part_folders(folder)
        is_moved = folder.name != layout.safe_name(name)  # renaming a run is how to keep it
        if folder.is_symlink() or (folder / layout.PARTS).is_symlink() or is_moved:
            return None
        if {layout.part_info(part).get("owner") for part in parts} == {owner}:
            files = (part / each for part in parts for each in (layout.PART_INFO, layout.LOCK))
            is_live = any(seal.part_state(part) == "live" for part in parts)
            return OwnRun(name, folder, max(path.stat().st_mtime for path in files), is_live)
    return None
