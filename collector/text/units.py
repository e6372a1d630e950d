"""Lengths of time and sizes, as people write and read them."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
_SECONDS["d"] = 86_400
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_BYTES |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}


def seconds(value: object) -> float | None:
    """From 30, 500ms, 1.5s, 10m, 2h or 7d. None for anything else."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) *([a-z]*)", str(value).strip())
    return float(match[1]) * _SECONDS[match[2]] if match and match[2] in _SECONDS else None


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(nanoseconds) >= size:
            value = nanoseconds / size
            return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f} {unit}"
    return f"{nanoseconds:.0f} ns"


def size_bytes(value: object) -> int | None:
    """From 4096, 500MB or 20GiB. None for anything else."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *([kmgt]i?|)b?", str(value).strip().lower())
    return None if match is None else int(float(match[1]) * _BYTES[match[2]])


def size(count: float) -> str:
    """Bytes, in powers of 1,024 as torch's own messages have them."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(value := count / 1024**power) >= 1:
            return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f} {unit}"
    return f"{count:,.0f} B"


def rate(value: float) -> str:
    """To three figures or so, and never with an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.3f}"


def percent_range(low: float, high: float) -> str:
    """For two shares, such as `28-37%`."""
    first, last = round(100 * low), round(100 * high)
    return f"{last}%" if first == last else f"{first}-{last}%" if first else f"up to {last}%"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def flop_rate(tflops: float) -> str:
    if tflops >= 1:
        return f"{tflops:,.4g} TFLOP/s"
    return f"{1e3 * tflops:.3g} GFLOP/s" if tflops >= 1e-3 else f"{1e6 * tflops:.3g} MFLOP/s"
