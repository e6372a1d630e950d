"""Users' text, made safe for a terminal or a spreadsheet."""

import re
from itertools import zip_longest

# Control characters, line and direction marks, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def spreadsheet_text(text: str) -> str:
    """Also safe in a spreadsheet, which would run some texts as formulas."""
    return printable(f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text)


def shortened(text: str, most: int) -> str:
    """A name that is printable, and has at most that many characters."""
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")


def shortened_apart(texts: list[str], most: int) -> list[str]:
    """As `shortened`. Those that would then be alike show where they first differ."""
    short, apart = [shortened(each, most) for each in texts], []
    for text, own in zip(texts, short, strict=True):
        alike = [each for each, its in zip(texts, short, strict=True) if its == own]
        if len(set(alike)) > 1:
            differs = (at for at, own in enumerate(zip_longest(*alike)) if len(set(own)) > 1)
            start = next(differs) - most // 6
            own = shortened(f"{text[: most // 3]}…{text[start:]}", most)
        apart.append(own)
    return apart
