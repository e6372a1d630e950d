"""Options that several commands share."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from collector.protocol.units import seconds

Command = Callable[..., Any]

PATH = click.Path(path_type=Path, readable=False)

address = click.option(
    "--address",
    metavar="ADDRESS",
    help="The service. Default: $COLLECTOR_ADDRESS, else a private socket of this user.",
)
any_address = click.option(
    "--address",
    metavar="ADDRESS",
    help="The service. Default: $COLLECTOR_ADDRESS, else all of this user's on this host.",
)
config = click.option(
    "--config", type=PATH, metavar="FILE", help="A TOML file of settings and nodes."
)
cluster = click.option(
    "--cluster", metavar="ADDRESS", help="Work on this Dask scheduler's cluster, or a `local` one."
)
output_format = click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "csv", "json"]),
    default="text",
    help="Default: text.",
)


class Duration(click.ParamType):  # type: ignore[type-arg]
    """Seconds, from text such as 30, 500ms, 1.5s, 10m or 2h."""

    name = "duration"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        if (length := seconds(value)) is None:
            self.fail(f"{value!r} is not a length of time. Write it as 500ms, 30s or 10m.")
        return length


class Amount(click.ParamType):  # type: ignore[type-arg]
    """A number, 0 or more. Unlike FloatRange it refuses NaN, which every check would pass."""

    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        text = str(value).removesuffix("%" if param.metavar == "PERCENT" else "")
        with contextlib.suppress(ValueError):
            if float(text) >= 0:
                return float(text)
        self.fail(f"{value!r} is not a number, 0 or more.")


def _words(*words: str) -> dict[str, Any]:
    """Shown and completed here, but checked with the other capture options."""
    return {
        "metavar": "|".join(words),
        "shell_complete": lambda _, __, start: [each for each in words if each.startswith(start)],
    }


_CAPTURE: dict[str, dict[str, Any]] = {
    "kernel_name": {"metavar": "PATTERNS", "help": "Prefixes or globs joined by |, or regex:EXPR."},
    "launch_skip_before_match": {
        "type": int,
        "metavar": "N",
        "help": "Skip N launches of any name.",
    },
    "launch_skip": {"type": int, "metavar": "N", "help": "Skip the first N launches that match."},
    "launch_count": {"type": int, "metavar": "N", "help": "Capture N launches on each device."},
    "kill": {"is_flag": True, "default": None, "help": "End the job when that count is reached."},
    "range": {"metavar": "NAME", "help": "Only launches inside a range or module of this name."},
    "steps": {"metavar": "100-110", "help": "Only these steps, from 0, both ends included."},
    "ranks": {"metavar": "0,8-15", "help": "Only these ranks."},
    "record": {"metavar": "KINDS", "help": "Only these span kinds, such as op,kernel."},
    "paused": {"is_flag": True, "default": None, "help": "Record nothing until `capture` asks."},
    "device_kernels": {
        **_words("auto", "on", "off"),
        "help": "Sample an accelerator's kernels (the default), take all, or take none.",
    },
    "dump": {
        **_words("stats", "tensors"),
        "help": "Record the chosen operators' inputs and outputs.",
    },
    "find_nan": {"is_flag": True, "default": None, "help": "Name what makes the first NaN or Inf."},
    "level": {**_words("op", "module", "step"), "help": "Where those two look. Default: op."},
    "keep_last": {"type": Duration(), "help": "Fold detail older than this into statistics."},
    "hang_timeout": {"type": Duration(), "help": "Report a job that makes no progress this long."},
}


def _grouped(keyword: str, options: dict[str, dict[str, Any]]) -> Callable[[Command], Command]:
    """Adds the options, and passes the command those that were given as one dictionary."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**given: Any) -> Any:
            values = {name: given.pop(name) for name in options}
            return command(**given, **{keyword: {k: v for k, v in values.items() if v is not None}})

        decorated: Command = gather
        for name, settings in reversed(options.items()):
            decorated = click.option(f"--{name.replace('_', '-')}", **settings)(decorated)
        return decorated

    return decorate


capture = _grouped("capture", _CAPTURE)
capture_now = _grouped(
    "capture", {k: v for k, v in _CAPTURE.items() if k not in ("paused", "keep_last")}
)


network = _grouped(
    "network",
    {
        "token_file": {"metavar": "FILE", "help": "What TCP clients must know."},
        "tls_cert": {"metavar": "FILE", "help": "The certificate for tls: addresses, in PEM."},
        "tls_key": {"metavar": "FILE", "help": "Its key, unless that is in the same file."},
        "metrics": {"metavar": "[HOST:]PORT", "help": "Serve Prometheus metrics here."},
    },
)


def destination(command: Command) -> Command:
    for option in (
        capture,
        config,
        click.option("--append", is_flag=True, help="Add to a run that exists."),
        click.option("--name", help="The run's name."),
        click.option("--address", metavar="ADDRESS", help="Record through a running service."),
        click.option(
            "-o",
            "--output",
            type=PATH,
            metavar="RUN",
            help="The run's folder. Default: a new one in runs/.",
        ),
    ):
        command = option(command)
    return command


narrowing = _grouped(
    "narrowing",
    {
        "steps": _CAPTURE["steps"],
        "ranks": _CAPTURE["ranks"],
        "since": {"type": Duration(), "help": "Only from this long after the run's start."},
        "until": {"type": Duration(), "help": "Only until this long after it, such as 90s."},
    },
)
