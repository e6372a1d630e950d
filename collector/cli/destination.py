"""Where `run` and `import` record to: a private service, or one that is running."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from collector.client.connection import command
from collector.errors import InputError
from collector.protocol.address import private_service_path, socket_path
from collector.protocol.capture import CaptureOptions
from collector.protocol.packets import Status
from collector.service.config import load_config
from collector.service.core import Service
from collector.service.thread import ServiceThread
from collector.store import layout

DEFAULT_ROOT = Path("runs")


@attrs.frozen(kw_only=True)
class Request:
    """What the command line asked for. `stem` starts the run's name if it gave none."""

    stem: str
    output: Path | None = None
    address: str | None = None
    name: str | None = None
    append: bool = False
    is_temporary: bool = False
    config: Path | None = None
    capture: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Destination:
    socket: str
    name: str
    folder: Path
    capture: dict[str, Any]  # for clients to bring along


@contextlib.contextmanager
def open_destination(request: Request) -> Iterator[Destination]:
    """A private service has stored everything once the block is left."""
    capture = CaptureOptions.parse(request.capture).given()
    if request.name == "":
        raise InputError("--name is empty. Give a name, or leave the option out.")
    if request.address is not None:
        if request.output is not None or request.config is not None:
            raise InputError(
                "a running service has its own output folder and config. "
                "Give --address, or -o and --config, but not both."
            )
        socket = socket_path(request.address)
        root = Path(command(socket, Status())["output"])
        name = request.name or _new_name(root, request.stem)
        folder = root / layout.safe_name(name)
        _check_free(folder, request.append)
        yield Destination(socket=socket, name=name, folder=folder, capture=capture)
        return
    config = load_config(request.config, capture=capture)
    config = attrs.evolve(
        config, store=attrs.evolve(config.store, is_temporary=request.is_temporary)
    )
    name = request.name or (request.output and request.output.resolve().name) or ""
    name = name or _new_name(DEFAULT_ROOT, request.stem)
    folder = request.output or DEFAULT_ROOT / layout.safe_name(name)
    _check_free(folder, request.append)
    socket = private_service_path()
    with ServiceThread(Service([socket], folder, config, single_run=name)):
        yield Destination(socket=socket, name=name, folder=folder, capture={})


def _new_name(root: Path, stem: str) -> str:
    base = f"{stem[:40]}-{time.strftime('%Y%m%d-%H%M%S')}"
    for name in itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2))):
        try:
            (root / layout.safe_name(name)).mkdir(parents=True)  # so that a twin picks another
        except FileExistsError:
            if root.is_dir():
                continue
        except OSError:
            pass  # the service will say why it cannot write there
        break
    return name


def _check_free(folder: Path, append: bool) -> None:
    if append or not (folder / layout.MANIFEST).exists():
        return
    job = os.environ.get("SLURM_JOB_ID")
    if not job or layout.read_manifest(folder).get("slurm_job") != job:
        raise InputError(
            f"the run {folder} exists. Choose another name, or add to it with --append."
        )
