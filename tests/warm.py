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


class Process:
    """A command whose output goes to two files, with the methods of `Popen` that tests use."""

    def __init__(self, arguments, stdout, stderr):
        with contextlib.chdir(Path(__file__).parents[1]):  # where the server finds `tests`
            multiprocessing.forkserver.ensure_running()
        given = (arguments, dict(os.environ), stdout, stderr)
        self._fork = _CONTEXT.Process(target=_main, args=given)
        self._fork.start()
        self.pid = self._fork.pid

    def poll(self):
        return self._fork.exitcode

    def wait(self, timeout=None):
        self._fork.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("collector", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def run(arguments):
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        status = Process(arguments, out.name, err.name).wait()
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())


def _main(arguments, environment, *outputs):
    from collector.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = ["collector", *arguments]
    main()
