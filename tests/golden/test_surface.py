from collector.cli.main import commands
from tests.golden import surface
from tests.support import REPOSITORY


def test_the_public_surface_is_the_listed_one():
    """A line may be added, or gain an optional argument or a column. None may go."""
    assert sorted(surface.lines()) == sorted(surface.LIST.read_text().splitlines())


def test_each_command_has_an_example():
    assert [name for name, each in commands.commands.items() if "Example:" not in each.help] == []


def test_the_references_name_every_command_flag_and_key():
    pages = [(REPOSITORY / f"docs/{name}.md").read_text() for name in ("cli", "capture", "config")]
    wanted = [f"`{name}" for name in (*commands.commands, *surface.config_keys())]
    wanted += [flag.opts[0] for each in commands.commands.values() for flag in surface.flags(each)]
    assert [word for word in wanted if word not in "".join(pages)] == []
