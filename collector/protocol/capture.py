"""Capture options: which spans and dumps a run keeps."""

import fnmatch
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import attrs

from collector.errors import InputError, suggest
from collector.protocol.kinds import KINDS
from collector.protocol.units import seconds

Intervals = tuple[tuple[int, int], ...]

_LARGEST = 2**62
_NOT_OF_THE_RULE = {"record", "kill", "device_kernels", "dump", "find_nan", "level"}
_NOT_OF_THE_RULE |= {"hang_timeout", "keep_last"}


@attrs.frozen(kw_only=True)
class CaptureOptions:
    """The launch rule and the enabled kinds. `docs/capture.md` defines each option."""

    kernel_name: str | None = None
    launch_skip_before_match: int = 0
    launch_skip: int = 0
    launch_count: int | None = None
    kill: bool = False
    range: str | None = None
    steps: str | None = None
    ranks: str | None = None
    record: str | None = None
    paused: bool = False
    num_steps: int | None = None
    device_kernels: str = "auto"
    dump: str | None = None
    find_nan: bool = False
    level: str = "op"
    hang_timeout: float | None = None
    keep_last: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Options from a config file, a command line or a packet. Raises InputError."""
        return cls(**checked(given))

    def given(self) -> dict[str, Any]:
        """The options that differ from the defaults, as `parse` takes them."""
        return attrs.asdict(self, filter=lambda field, value: value != field.default)

    @property
    def selects_launches(self) -> bool:
        """Whether the launch rule can say no."""
        return not _NOT_OF_THE_RULE.issuperset(self.given())

    @property
    def kinds(self) -> tuple[str, ...]:
        """The span kinds to record. Steps always are: every table refers to them."""
        return KINDS if self.record is None else (*self.record.split(","), "step")

    @property
    def step_intervals(self) -> Intervals | None:
        """The chosen steps, both ends included."""
        return None if self.steps is None else intervals("steps", self.steps)

    def has_step(self, step: int) -> bool:
        return _within(self.step_intervals, step)

    def has_rank(self, rank: int) -> bool:
        return _within(None if self.ranks is None else intervals("ranks", self.ranks), rank)

    def matches(self, name: str) -> bool:
        """Whether a launch of this name passes `kernel_name`."""
        if self.kernel_name is None:
            return True
        prefixes, expressions = _patterns(self.kernel_name)
        return bool(name) and (
            name.startswith(prefixes) or any(each.search(name) for each in expressions)
        )


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Just the options that were given, to be laid over others. Raises InputError.

    Unlike `CaptureOptions.given`, it keeps one that was given at its default value.
    """
    values = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if name not in _READERS:
            known = (name.replace("_", "-") if "_" not in key else name for name in _READERS)
            raise InputError(f"there is no capture option {key!r}. {suggest(key, known)}")
        option = name.replace("_", "-")
        if isinstance(value, int) and value.bit_length() > 64:  # it may be too long to print
            raise InputError(f"{option} is over the limit of {_LARGEST:,}. Give a smaller number.")
        if value is not None:
            values[name] = _READERS[name](option, value)
    return values


@functools.lru_cache(maxsize=64)
def intervals(option: str, text: str) -> Intervals:
    """Reads `3`, `100-110`, `100-` or a comma-separated list of those."""
    found = []
    for piece in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*(-\s*([0-9]{1,18})?\s*)?", piece)
        if match is None:
            raise InputError(f"cannot read {option} {text!r}. Write it as 5, 100-110 or 0,8-15.")
        first = int(match[1])
        last = int(match[3] or _LARGEST) if match[2] else first
        if last < first:
            raise InputError(f"{option} {piece!r} ends before it starts. Write {last}-{first}.")
        found.append((first, last))
    return tuple(found)


def _within(chosen: Intervals | None, number: int) -> bool:
    return chosen is None or any(first <= number <= last for first, last in chosen)


@functools.lru_cache(maxsize=64)
def _patterns(text: str) -> tuple[tuple[str, ...], tuple[re.Pattern[str], ...]]:
    # A regular expression has a `|` of its own, so it runs to the end of the option.
    plain, *regex = re.split(r"(?:^|\|)regex:", text, maxsplit=1)
    prefixes = tuple(piece for piece in plain.split("|") if piece)
    globs = [r"\A" + fnmatch.translate(piece) for piece in prefixes]
    return prefixes, tuple(re.compile(each) for each in (*globs, *regex))


def _text(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{option} must be a name, not {value!r}. Give one, or leave it out.")
    return value


def _names(option: str, value: object) -> str:
    text = _text(option, _joined(value, "|"))
    try:
        _patterns(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{option} {text!r} is not a valid regular expression: {error}. "
            "Correct it, or drop 'regex:' to match by prefix or glob."
        ) from None
    return text


def _count(option: str, value: object) -> int:
    if type(value) is not int or not 0 <= value <= _LARGEST:
        raise InputError(f"{option} must be a whole number, 0 or more, not {value!r}.")
    return value


def _seconds(option: str, value: object) -> float:
    if (length := seconds(value)) is None or not 0.1 <= length <= 1e8:
        raise InputError(
            f"{option} must be 0.1 seconds or more, such as 30s or 10m, not {value!r}."
        )
    return length


def _switch(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{option} must be true or false, not {value!r}.")
    return value


def _one_of(*choices: str) -> Callable[[str, object], str]:
    def read(option: str, value: object) -> str:
        if str(value).lower() not in choices:
            raise InputError(f"{option} cannot be {value!r}. {suggest(str(value), choices)}")
        return str(value).lower()

    return read


def _numbers(option: str, value: object) -> str:
    if isinstance(value, range) and value and value.step == 1:
        value = f"{value[0]}-{value[-1]}"
    text = str(_joined(value, ","))
    intervals(option, text)
    return text


def _kinds(option: str, value: object) -> str:
    kinds = [kind.strip() for kind in _text(option, _joined(value, ",")).lower().split(",")]
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"{option}: there is no span kind {kind!r}. {suggest(kind, KINDS)}")
    return ",".join(kinds)


def _joined(value: object, separator: str) -> object:
    listed = isinstance(value, list | tuple | set | frozenset | range)
    return separator.join(map(str, value)) if listed else value  # type: ignore[call-overload]


_READERS: dict[str, Any] = {
    "kernel_name": _names,
    "launch_skip_before_match": _count,
    "launch_skip": _count,
    "launch_count": _count,
    "kill": _switch,
    "range": _text,
    "steps": _numbers,
    "ranks": _numbers,
    "record": _kinds,
    "paused": _switch,
    "num_steps": _count,
    "dump": _one_of("stats", "tensors"),
    "find_nan": _switch,
    "hang_timeout": _seconds,
    "keep_last": _seconds,
    "level": _one_of("op", "module", "step"),
    "device_kernels": _one_of("auto", "on", "off"),
}
