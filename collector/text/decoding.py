"""The one way in which the bytes of a user's file become text.

It is the standard library's way for JSON: UTF-8, or UTF-16 as PowerShell's `>` writes it, with or
without a byte-order mark. Bytes that fit neither become REPLACEMENT.
"""

import codecs
import itertools
import json
from collections.abc import Iterator

REPLACEMENT = "\ufffd"


def decoded_blocks(blocks: Iterator[bytes]) -> Iterator[str]:
    """The text of a file that is read a block at a time. A block may end inside a character."""
    first = next(blocks, b"")
    return codecs.iterdecode(
        itertools.chain([first], blocks), json.detect_encoding(first), "replace"
    )


def decoded(data: bytes) -> str:
    return "".join(decoded_blocks(iter([data])))
