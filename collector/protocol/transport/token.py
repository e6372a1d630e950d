"""The token: the secret that a client must know to be let in over TCP."""

import os

from collector.errors import InputError
from collector.text.decoding import REPLACEMENT, decoded

TOKEN_VARIABLE = "COLLECTOR_TOKEN"
TOKEN_FILE_VARIABLE = "COLLECTOR_TOKEN_FILE"
MAX_TOKEN_BYTES = 1024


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
    token = decoded(data).strip()
    if not token or len(data) > MAX_TOKEN_BYTES or not token.isprintable() or REPLACEMENT in token:
        raise InputError(
            f"{source} must hold one line of text, up to {MAX_TOKEN_BYTES:,} bytes. "
            "Make one with: openssl rand -hex 32"
        )
    return token
