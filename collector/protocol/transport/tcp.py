"""The settings of a TCP socket, by which both ends notice a dead link."""

import contextlib
import socket

SILENT_LINK_S = 20


def tune(sock: socket.socket) -> None:
    """A link that is silent for SILENT_LINK_S then fails, whether or not data is waiting."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 5, "USER_TIMEOUT": SILENT_LINK_S * 1000}
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):  # not every system has each
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
