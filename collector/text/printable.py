"""Users' text, made safe for a terminal or a spreadsheet."""

import re

# Control characters, line and direction marks, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def spreadsheet_text(text: str) -> str:
    """Also safe in a spreadsheet, which would run some texts as formulas."""
    return printable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)


MAX_SHOWN_CHARS = 160


def shortened(text: str) -> str:
    """A name that is printable, and short enough for a chart."""
    return printable(text if len(text) <= MAX_SHOWN_CHARS else f"{text[: MAX_SHOWN_CHARS - 1]}…")
