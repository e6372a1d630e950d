"""The entry point. Only this turns errors into text and an exit status."""

import contextlib
import importlib
import os
import pkgutil
import sys
from typing import Any, NoReturn

import click

from collector.cli import commands as command_files
from collector.errors import CollectorError, InputError, NoServiceError, RefusedError
from collector.text.messages import discard, say

_BY_TASK = {
    "Record": ("run", "capture", "import"),
    "Get an answer": ("why", "memory", "nan", "faults", "diff"),
    "Look closer": ("report", "summary", "top", "dumps", "query", "export"),
    "Keep a service running": ("start", "status", "reload", "stop", "serve"),
    "Set up": ("completion", "header"),
}


class _Commands(click.Group):
    """All commands, listed by task."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, names in _BY_TASK.items():
            with formatter.section(task):
                # Given room for the whole sentence, click wraps it instead of cutting it.
                helps = (self.commands[name].get_short_help_str(sys.maxsize) for name in names)
                padded = (name.ljust(width) for name in names)
                formatter.write_dl(list(zip(padded, helps, strict=True)))

    def invoke(self, ctx: click.Context) -> Any:
        """click ends with status 1 at a closed pipe, which here would say that a check failed."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            return _leave_closed_pipe()


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="op-collector", prog_name="collector")
def commands() -> None:
    """Profile and debug machine-learning jobs from outside their process.

    \b
    Example:
      collector run -o runs/first -- python train.py
      collector why runs/first
    """


# Each file in `commands/` has one command, as a function of the file's name.
for _file in pkgutil.iter_modules(command_files.__path__):
    _module = importlib.import_module(f"{command_files.__name__}.{_file.name}")
    commands.add_command(getattr(_module, _file.name))


def main() -> NoReturn:
    sys.exit(_status())


def _leave_closed_pipe() -> int:
    """`| head` has seen enough. Returns the exit status."""
    discard(sys.stdout)
    return 0


def _status() -> int:
    if sys.stdout is None:  # it was closed, as by `>&-`
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    with contextlib.suppress(AttributeError):  # a name that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = commands.main(prog_name="collector", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "collector"
        message = error.format_message().replace("\n\t", " ")  # click lists choices one a line
        full_stop = "" if message.endswith((".", "?", ")")) else "."
        say(f"{message}{full_stop} See `{command} --help`.")
        return 2
    except CollectorError as error:
        say(str(error))
        return 2 if isinstance(error, InputError | NoServiceError | RefusedError) else 3
    except (click.Abort, KeyboardInterrupt):
        return 130
    except MemoryError:
        say("there is not enough memory. Choose less of the run, with --steps or --ranks.")
        return 3
    except BrokenPipeError:
        return _leave_closed_pipe()
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        say(f"{where}{error.strerror or error}. Check the path, its permissions and the disk.")
        return 3
