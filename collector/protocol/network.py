"""What both ends of a TCP connection share: the token, and how a dead link is noticed."""

import codecs
import contextlib
import os
import socket

from collector.errors import InputError

TOKEN_VARIABLE = "COLLECTOR_TOKEN"
TOKEN_FILE_VARIABLE = "COLLECTOR_TOKEN_FILE"
MAX_TOKEN_BYTES = 1024
SILENT_LINK_S = 20


def read_token(path: str | None = None) -> str:
    """From the file, else from the environment, else empty. No error shows any of it."""
    if not path and (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return _checked(os.fsencode(token), f"${TOKEN_VARIABLE}")
    if not (path := path or os.environ.get(TOKEN_FILE_VARIABLE)):
        return ""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _checked(file.read(MAX_TOKEN_BYTES + 1), f"the token file {path}")
    except OSError as error:
        # Not its name, which may be the token itself, given in the wrong place.
        raise InputError(f"cannot read the token file: {error.strerror}. Check its path.") from None


def _checked(data: bytes, source: str) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    token = data.decode("utf-16" if is_wide else "utf-8-sig", "replace").strip()
    if not token or len(data) > MAX_TOKEN_BYTES or not token.isprintable() or "\ufffd" in token:
        raise InputError(
            f"{source} must hold one line of text, up to {MAX_TOKEN_BYTES:,} bytes. "
            "Make one with: openssl rand -hex 32"
        )
    return token


def tune(sock: socket.socket) -> None:
    """A link that is silent for SILENT_LINK_S then fails, whether or not data is waiting."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 5, "USER_TIMEOUT": SILENT_LINK_S * 1000}
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):  # not every system has each
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
