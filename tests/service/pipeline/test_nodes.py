"""A node that is not ours has the same powers, and cannot harm the others."""

import asyncio
import importlib.metadata
import pathlib
import sys

import attrs
import pytest
import trio

import collector
from collector.nodes import Launch, LaunchReply, Node, Spans
from collector.service.config import load_config
from tests.support import REPOSITORY, cli, fates, names, rows


def through(
    *handlers, work=lambda client: client.add_spans(["a", "b"], [1, 2], [5, 50]), **options
):
    async def main():
        async with collector.serve(listen="unix:c.sock", handlers=handlers, **options):
            with collector.connect("unix:c.sock", run="r") as client:
                work(client)

    trio.run(main)
    return collector.open_run("runs/r")


def node(handle, takes=(Spans,)):
    return type("Mine", (Node,), {"takes": takes, "handle": staticmethod(handle)})()


def test_a_node_changes_and_drops_spans_and_those_count_as_filtered():
    async def handle(spans, context):
        long = spans.select(spans.duration_ns > 10)
        return attrs.evolve(long, duration_ns=long.duration_ns * 2)

    run = through(node(handle))
    assert ([s["duration_ns"] for s in rows(run)], fates(run.spans)) == ([100], (1, 1, 0))


def test_a_node_replies_in_place_of_ours():
    async def handle(launch, context):
        context.reply(LaunchReply(request=launch.request, capture=launch.name == "mine"))

    def work(client):
        for name in ("mine", "other"):
            with client.launch(name):
                pass

    assert names(through(node(handle, (Launch,)), work=work)) == ["mine"]


def test_a_node_hears_of_clients_and_runs_and_writes_tables_and_files():
    class Mine(Node):
        async def run_opened(self, run):
            run.append("calls", {"call": ["run_opened"]})

        async def client_opened(self, context):
            context.append("calls", [{"call": "client_opened"}])

        async def client_closed(self, context):
            context.append("calls", [{"call": "client_closed"}])

        async def run_closed(self, run):
            run.append("calls", {"call": ["run_closed"]})
            file = run.create_file(["..", "tally.txt"], 100)
            file.write(b"done")
            file.commit()

    run = through(Mine())
    calls = [row["call"] for row in rows(run, "calls")]
    assert calls == ["run_opened", "client_opened", "client_closed", "run_closed"]
    assert [path.read_text() for path in run.path.glob("parts/*/files/*/tally.txt")] == ["done"]


async def raises(spans, context):
    raise SystemExit


async def is_cancelled(spans, context):
    raise asyncio.CancelledError


async def hangs(spans, context):
    await trio.sleep_forever()


async def returns_nonsense(spans, context):
    return 7


async def appends_nonsense(spans, context):
    context.append("../table", {"a": [object()]})


@pytest.mark.parametrize(
    "handle", [raises, is_cancelled, hangs, returns_nonsense, appends_nonsense]
)
def test_a_bad_node_is_named_and_loses_nothing(handle, tmp_path):
    (tmp_path / "c.toml").write_text("service.node-timeout-s = 1")
    run = through(node(handle), config="c.toml")
    assert names(run) == ["a", "b"]
    assert "the node Mine" in run.warnings[0]


@pytest.mark.parametrize("entry", importlib.metadata.entry_points(group="collector.nodes"), ids=str)
def test_each_built_in_node_works_alone_and_keeps_no_state_afterwards(entry, tmp_path):
    def work(client):
        with client.step(), client.launch("a"), client.span("b", attributes={"c": 1}):
            client.dump("d", [1])

    (tmp_path / "c.toml").write_text("node = []")
    built = entry.load()()
    run = through(built, work=work, config="c.toml")
    assert "the node" not in "".join(run.warnings)
    assert sum(fates(run.spans)) == 3 and sum(fates(run.dumps)) == 1
    state = attrs.asdict(built, recurse=False) if attrs.has(type(built)) else vars(built)
    assert not any(value for value in state.values() if isinstance(value, dict))


def test_the_example_node_is_loaded_from_its_config():
    examples = REPOSITORY / "examples"
    job = "import collector, time\nwith collector.span('slow'): time.sleep(0.002)"
    cli("run", "-o", "r", "--config", examples / "slow_spans.toml", sys.executable, "-c", job)
    assert [row["name"] for row in rows(collector.open_run("r"), "slow_spans")] == ["slow"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[store]\nmax-run-byte = 1", "Did you mean 'max-run-bytes'"),
        ("launch-count = 1", r"Put it under \[capture\]"),
        ("store.max-run-bytes = 'lots'", "must be a size"),
        ("[[node]]\nuse = 'profilr'", "Did you mean 'profiler'"),
        ("[[node]]\nuse = 'profiler'\nfast = true", "has no option 'fast'"),
        ("[[node]]\nuse = 'os:getcwd'", "must be a subclass"),
        ("[[node]]\nuse = 'absent:Node'", "cannot load the node"),
        ("[store", "not valid TOML"),
        pytest.param(f"capture.launch-count = {'9' * 5000}", "over 64 bits", id="5,000 digits"),
        pytest.param(f"service.max-clients = 0x{'f' * 5000}", "over 64 bits", id="in hexadecimal"),
    ],
)
def test_a_wrong_config_names_its_cause(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(collector.InputError, match=message):
        load_config("c.toml")


def test_a_config_saved_on_windows_works_and_flags_outrank_it(tmp_path):
    (tmp_path / "c.toml").write_bytes(b"\xef\xbb\xbf[capture]\r\nsteps = 3\r\nlaunch_skip = 1\r\n")
    capture = load_config("c.toml", capture={"launch_skip": 2}).capture
    assert capture.given() == {"steps": "3", "launch_skip": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_nodes_options_get_the_types_of_its_fields(encoding, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import attrs, pathlib\nfrom collector.nodes import Node\n"
        "@attrs.frozen\nclass Mine(Node):\n"
        "    count: int\n    name: str\n    folder: pathlib.Path\n    sizes: tuple[float, ...]\n"
    )
    start = "[[node]]\nuse = 'mine.py:Mine'\nname = 5\nfolder = 'é'\nsizes = [1]\n"
    (tmp_path / "c.toml").write_text(f"{start}count = '3'", encoding)
    [built] = load_config("c.toml").nodes
    assert attrs.astuple(built) == (3, "5", pathlib.Path("é"), (1.0,))
    (tmp_path / "c.toml").write_text(f"{start}count = 'many'", encoding)
    with pytest.raises(collector.InputError, match="wrong options: for count"):
        load_config("c.toml")
    (tmp_path / "c.toml").write_text(f"{start}count = 3", "latin-1")
    with pytest.raises(collector.InputError, match="Save it as UTF-8"):
        load_config("c.toml")
