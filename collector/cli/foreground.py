"""The service as a process of its own: signals, logging, and telling its starter it is ready."""

import contextlib
import logging
import os
import resource
import signal
import socket
import sys
from pathlib import Path

from collector.cli.output import say
from collector.service.core import Service
from collector.service.thread import ServiceThread

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_service(service: Service, log: Path | None) -> None:
    """Returns once the service has stopped. With a `log`, output moves there when it is ready."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with contextlib.suppress(ValueError, OSError):  # each client takes five descriptors
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    thread = ServiceThread(service)
    thread.start()
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: thread.ask_to_stop())
    addresses = ", ".join(f"unix:{path}" for path in service.paths)
    say(f"listening at {addresses}; runs go to {service.output}")
    _notify_systemd()
    if log is not None:
        with open(log, "ab") as file:
            os.write(sys.stdout.fileno(), b"\0")  # what `start` waits for
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
    thread.wait()


def _notify_systemd() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
