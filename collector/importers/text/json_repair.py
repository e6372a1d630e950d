"""Rewrites one damaged JSON value as valid JSON.

Profilers write their traces with string formatting, so names arrive with raw quotes, backslashes
and control characters in them. Only an event that failed to decode comes here.
"""

import json
import re

from collector.importers.text.text_file import BAD_UTF8

MAX_DEPTH = 100

CONTROL = "raw control characters were kept in a name"
BACKSLASHES = "unescaped backslashes were kept as typed"
QUOTES = "unescaped quotes were kept as typed"
PLACEHOLDER = "a value that is not JSON was read as missing"
COMMAS = "a missing or extra comma was passed over"

_SPACE = re.compile(rb"\s*")
_KEY = re.compile(rb'"((?:[^"\\]|\\.)*)"\s*:', re.DOTALL)
_STRICT_STRING = re.compile(rb'"((?:[^"\\\n]|\\.)*+)"')
# What may follow the quote that really ends a string: the next key or item, or a closing bracket.
_CLOSERS = rb"(?:\s*,?\s*[}\]])+\s*(?:,\s*[\"{\[]|,?\s*\Z|\{)"
_AFTER = {
    b"{": re.compile(rb'"(?=\s*,\s*"[^"\n]*"\s*:|' + _CLOSERS + rb"|\s*,?\s*\Z)"),
    b"[": re.compile(rb'"(?=\s*,\s*["{\[\w-]|' + _CLOSERS + rb"|\s*,?\s*\Z)"),
}
_BARE = re.compile(rb'[^,{}\[\]"\n]*')
_LITERAL = re.compile(rb"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


class IncompleteError(Exception):
    """The text ends before the value does."""


class HopelessError(Exception):
    """The text is not a damaged value that can be told apart from its neighbours."""


class TooDeepError(Exception):
    """The value nests deeper than MAX_DEPTH."""


def repair(text: bytes, at: int) -> tuple[bytes, int, set[str]]:
    """The object at `at` as valid JSON, where it ends, and what was wrong with it."""
    mender = _Mender(text, at)
    return mender.value(b"[", 0), mender.at, mender.defects


class _Mender:
    """Reads one damaged value, and notes each kind of damage that it mends."""

    def __init__(self, text: bytes, at: int) -> None:
        self.at = at
        self.defects: set[str] = set()
        self._text = text

    def _next(self) -> bytes:
        self.at = _SPACE.match(self._text, self.at).end()  # type: ignore[union-attr]
        if self.at >= len(self._text):
            raise IncompleteError
        return self._text[self.at : self.at + 1]

    def value(self, inside: bytes, depth: int) -> bytes:
        first = self._next()
        if first in b"{[":
            return self._container(first, depth + 1)
        if first == b'"':
            return self._string(inside)
        bare = _BARE.match(self._text, self.at)
        assert bare is not None  # it may be empty
        self.at = bare.end()
        self._next()
        if _LITERAL.fullmatch(word := bare[0].strip()):
            return word
        if not word and inside == b"[":
            raise HopelessError
        self.defects.add(PLACEHOLDER)
        return b"null"

    def _container(self, opener: bytes, depth: int) -> bytes:
        if depth > MAX_DEPTH:
            raise TooDeepError
        closer = b"}" if opener == b"{" else b"]"
        self.at += 1
        items: list[bytes] = []
        commas = 0
        while (first := self._next()) != closer:
            if first == b",":
                self.at += 1
                commas += 1
                continue
            key = self._key() if opener == b"{" else b""
            items.append(key + self.value(opener, depth))
        if commas != max(0, len(items) - 1):
            self.defects.add(COMMAS)
        self.at += 1
        return opener + b",".join(items) + closer

    def _key(self) -> bytes:
        key = _KEY.match(self._text, self.at)
        if key is None:
            is_cut = re.fullmatch(rb'"[^"]*"?\s*', self._text[self.at : self.at + 4096])
            raise IncompleteError if is_cut else HopelessError
        self.at = key.end()
        return self._encoded(key[1]) + b":"

    def _string(self, inside: bytes) -> bytes:
        start = self.at + 1
        strict = _STRICT_STRING.match(self._text, self.at)
        end = _AFTER[inside].match(self._text, strict.end() - 1) if strict else None
        end = end or _AFTER[inside].search(self._text, start)
        if end is None:
            raise IncompleteError
        self.at = end.end()
        return self._encoded(self._text[start : end.start()])

    def _encoded(self, raw: bytes) -> bytes:
        text = given = raw.decode()
        if re.search(r"[\x00-\x1f]", text):
            self.defects.add(CONTROL)
        escaped = re.sub(r'(\\.)|"', lambda match: match[1] or '\\"', text, flags=re.DOTALL)
        try:
            text = json.loads(f'"{escaped}"', strict=False)
        except ValueError:
            # One bad escape shows that none was meant: C:\temp\utils has no tab in it.
            self.defects.add(BACKSLASHES)
        else:
            if len(escaped) > len(given):
                self.defects.add(QUOTES)
        whole = re.sub("[\ud800-\udfff]", "\ufffd", text)
        if whole != text:
            self.defects.add(BAD_UTF8)
        return json.dumps(whole).encode()
