import collector
import collector.nodes
from collector.cli.main import commands


def test_the_public_names_are_these_and_each_exists():
    assert " ".join(sorted(collector.__all__)) == (
        "Client CollectorError Event InputError Profile Run Server ServiceError SpanBatch "
        "Subscription connect dump flush load_dump open_run profile serve span step"
    )
    for module in (collector, collector.nodes):
        assert all(getattr(module, name) is not None for name in module.__all__)


def test_each_command_has_an_example():
    assert [name for name, each in commands.commands.items() if "Example:" not in each.help] == []
