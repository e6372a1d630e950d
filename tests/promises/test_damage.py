"""A damaged run never reads as whole, and no command damages one."""

import os
import random
import shutil
from pathlib import Path

import pytest

import collector
from tests.support import cli, names, python, refused

JOB = python("""
    with collector.step(), collector.span(__import__("sys").argv[1], attributes={"a": 1}):
        collector.dump("x", [1.0])
""")


@pytest.fixture(scope="module")
def whole(tmp_path_factory, private_environment):
    """A run of two parts."""
    folder = tmp_path_factory.mktemp("damage") / "r"
    cli("run", "-o", folder, *JOB, "first")
    cli("run", "-o", folder, "--append", *JOB, "second")
    return folder


@pytest.fixture
def part(whole):
    """The first part of a copy of that run."""
    shutil.copytree(whole, "r")
    return min(Path("r/parts").iterdir())


def warned():
    return [each for each in collector.open_run("r").warnings if "launches" not in each]


def test_any_flipped_bit_of_any_sealed_file_is_named(part):
    bits = random.Random(0)
    files = [*part.glob("tables/*/*.parquet"), *part.glob("checksums/*")]
    assert len(files) > 6 and not warned()
    for path in files:
        before = path.read_bytes()
        for at in (0, len(before) - 5, *(bits.randrange(len(before)) for _ in range(3))):
            path.write_bytes(before[:at] + bytes([before[at] ^ 0x40]) + before[at + 1 :])
            assert any(f"{path} is damaged" in each for each in warned()), (path, at)
            assert "second" in names(collector.open_run("r"))
        path.write_bytes(before)


@pytest.mark.parametrize(
    "pattern",
    [
        "tables/spans/*",
        "tables/labels/*",
        "tables/clients/*",
        "tables/attributes/*",
        "checksums/*",
        "part.json",
        "files/**/*.safetensors",
    ],
)
def test_a_missing_file_is_named_and_the_rest_is_read(part, pattern):
    [path] = part.glob(pattern)
    path.unlink()
    assert any(str(path) in each and "missing" in each for each in warned())
    assert "second" in names(collector.open_run("r"))


def test_a_missing_part_is_named(part):
    shutil.rmtree(part)
    assert warned() == [f"{part} is missing, with all that its service stored."]


def test_a_cut_dump_is_named(part):
    [path] = part.glob("files/**/*.safetensors")
    os.truncate(path, path.stat().st_size - 1)
    assert warned() == [f"1 dump files are cut or damaged, such as {path}."]


def test_the_emptied_or_missing_log_of_a_killed_service_is_named(service):
    with collector.connect(service.address, run="run") as client:
        client.add_spans("k", [1], [1])
        client.flush()
        service.kill()
    [log] = service.output.rglob("*.log")
    os.truncate(log, 0)
    assert "all that it wrote is missing" in collector.open_run(service.output / "run").warnings[0]
    log.unlink()
    assert f"{log} is missing" in "".join(collector.open_run(service.output / "run").warnings)


@pytest.mark.parametrize(
    "command",
    [
        "summary r",
        "summary r --table api_statistic --format csv",
        "faults r",
        "dumps r",
        "nan r",
        "diff r r",
        "report r -o r.html",
        "export r --to perfetto -o r.json",
    ],
)
def test_every_reader_warns(part, command):
    [path] = part.glob("tables/spans/*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    done = cli(*command.split(), status=None)
    assert "spans that were stored" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize("command", ["summary r", "report r", "export r --to perfetto", "run"])
def test_no_output_option_writes_over_a_runs_own_files(part, command):
    def contents():
        return {path: path.read_bytes() for path in Path("r").rglob("*") if path.is_file()}

    before = contents()
    Path("link").symlink_to("r/manifest.json")
    for target in ("r/manifest.json", "link", *part.glob("tables/spans/*"), part / "tables"):
        assert "the run" in refused(*command.split(), "-o", target, *["true"] * (command == "run"))
    assert contents() == before
