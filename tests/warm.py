"""Runs `collector` in a fork of a process that has imported it, which saves a second a command."""

import contextlib
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.warm_imports"])


def run(arguments):
    with contextlib.chdir(Path(__file__).parents[1]):  # where the server finds `tests`
        multiprocessing.forkserver.ensure_running()
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        given = (arguments, dict(os.environ), out.name, err.name)
        process = _CONTEXT.Process(target=_main, args=given)
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, out.read(), err.read())


def _main(arguments, environment, *outputs):
    from collector.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = ["collector", *arguments]
    main()
