"""Options that several commands share."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from collector.capture.options import OPTIONS, Option, as_flag
from collector.text.units import seconds

Command = Callable[..., Any]

PATH = click.Path(path_type=Path, readable=False)

sources = click.argument("sources", nargs=-1, required=True, type=PATH)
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

    def __init__(self, *, is_positive: bool = False) -> None:
        self._is_positive = is_positive

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        text = str(value).removesuffix("%" if param.metavar == "PERCENT" else "")
        with contextlib.suppress(ValueError):
            if 1e-9 < float(text) < 1e9 if self._is_positive else float(text) >= 0:
                return float(text)
        self.fail(f"{value!r} is not a number{' above 0' if self._is_positive else ', 0 or more'}.")


class JobNumber(click.ParamType):  # type: ignore[type-arg]
    """A job's number, or `all`."""

    name = "job"

    def convert(self, value: Any, param: Any, ctx: Any) -> int | str:
        if value == "all":
            return "all"
        if not (str(value).isdecimal() and len(str(value)) < 10):
            self.fail(f"{value!r} is not a job. Give its number, or `all`.")
        return int(value)


peak_tflops = click.option(
    "--peak-tflops",
    type=Amount(is_positive=True),
    help="One device's peak, for utilisation. Default: a known device's dense 16-bit peak.",
)


def _flag_of(option: Option) -> dict[str, Any]:
    """Click's settings for a capture option. Its value is checked later, with the others."""
    settings: dict[str, Any] = {"help": option.help, "metavar": option.metavar}
    typed_as, choices = option.value.typed_as, option.value.choices
    if typed_as is bool:
        return settings | {"is_flag": True, "default": None}
    if choices:
        settings["metavar"] = "|".join(choices)
        settings["shell_complete"] = lambda _, __, start: [
            c for c in choices if c.startswith(start)
        ]
    return settings | {"type": Duration() if typed_as is float else typed_as}


_CAPTURE = {name: _flag_of(option) for name, option in OPTIONS.items() if option.help}


def _grouped(keyword: str, options: dict[str, dict[str, Any]]) -> Callable[[Command], Command]:
    """Adds the options, and passes the command those that were given as one dictionary."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**given: Any) -> Any:
            values = {name: given.pop(name) for name in options}
            return command(**given, **{keyword: {k: v for k, v in values.items() if v is not None}})

        decorated: Command = gather
        for name, settings in reversed(options.items()):
            decorated = click.option(f"--{as_flag(name)}", **settings)(decorated)
        return decorated

    return decorate


capture = _grouped("capture", _CAPTURE)
capture_now = _grouped(
    "capture", {name: flag for name, flag in _CAPTURE.items() if not OPTIONS[name].is_for_starts}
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


def service(command: Command) -> Command:
    """The options of `serve` and `start`."""
    for option in (
        capture,
        network,
        config,
        click.option(
            "-o",
            "--output",
            type=PATH,
            default="runs",
            metavar="ROOT",
            show_default=True,
            help="Each run is ROOT/<run name>.",
        ),
        click.option(
            "--listen",
            multiple=True,
            metavar="ADDRESS",
            help="unix:PATH, tcp:[HOST:]PORT or tls:HOST:PORT; repeatable. "
            "Default: $COLLECTOR_ADDRESS, else a private socket of this user.",
        ),
    ):
        command = option(command)
    return command


def destination(command: Command) -> Command:
    """The options of `run` and `import`, which say where to record and what."""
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
        "job": {"type": JobNumber(), "metavar": "N|all", "help": "Of a run that holds several."},
    },
)
