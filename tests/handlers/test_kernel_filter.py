"""One set of vectors holds every implementation of the launch rule to the same answers."""

import itertools
import json
import os
import sys

import numpy as np
import pytest
from collector.handlers.kernel_filter.launch_rule import Counters
from hypothesis import given
from hypothesis import strategies as st

import collector
from collector.capture.launch_rule import LaunchRule
from collector.capture.options import CaptureOptions
from collector.protocol.packets import Configure
from tests.launch_vectors import LAUNCHES, VECTORS
from tests.support import Service, cli, command, eventually, fates, names, rows


def play(client, launch):
    """Calls `launch` for each of LAUNCHES, in its step and its range."""
    for step, group in itertools.groupby(enumerate(LAUNCHES), lambda each: each[1].step):
        with client.step(step):
            for index, each in group:
                with client.span("inner" if each.in_range else "other"):
                    launch(index, each.name)


def as_operators(record, options):
    def work(client):
        def launch(index, name):
            with client.span(name, kind="op", attributes={"index": index}):
                pass

        play(client, launch)

    return [
        json.loads(r["attributes"])["index"] for r in rows(record(work, **options), "attributes")
    ]


def as_batches(record, options):
    def work(client):
        play(client, lambda index, name: client.add_spans(name, [index], [1]))

    return [span["start_ns"] for span in rows(record(work, **options)) if span["kind"] == "kernel"]


def as_questions(record, options):
    captured = []

    def work(client):
        def ask(index, name):
            with client.launch(name) as launch:
                assert launch.capture == (launch.output_dir is not None)
                captured.extend([index] * launch.capture)

        play(client, ask)

    record(work, **options)
    return captured


def as_dumps(record, options):
    def work(client):
        play(client, lambda index, name: client.dump(name, [np.array(index)]))

    return [int(tensor["max"]) for tensor in rows(record(work, **options), "tensors")]


@pytest.mark.parametrize("way", [as_operators, as_batches, as_questions, as_dumps])
@pytest.mark.parametrize(("options", "captured"), VECTORS, ids=str)
def test_every_way_to_launch_gets_the_same_answers(record, way, options, captured):
    assert way(record, options) == captured


@given(
    st.lists(st.lists(st.booleans(), max_size=6), max_size=6),
    st.integers(0, 5),
    st.integers(0, 5),
    st.none() | st.integers(0, 5),
)
def test_batches_of_any_size_agree_with_single_launches(batches, before, skip, count):
    options = CaptureOptions(
        kernel_name="a", launch_skip_before_match=before, launch_skip=skip, launch_count=count
    )
    one, many = LaunchRule(options), Counters()
    for batch in batches:
        singly = [one.decide("a" if wanted else "b", 0, False) for wanted in batch]
        assert many.decide(options, np.array(batch, bool)).tolist() == singly


def test_launches_are_counted_by_start_and_apart_for_each_device(record):
    def work(client):
        client.add_spans(list("abcdef"), [30, 10, 20, 31, 11, 21], 1, device=[0, 0, 0, 1, 1, 1])

    run = record(work, launch_skip=1, launch_count=1)
    assert (names(run), fates(run.spans)) == (["c", "f"], (2, 4, 0))


def test_an_outer_operator_is_counted_before_the_one_inside_it(record):
    def work(client):
        with client.span("outer", kind="op"), client.span("inner", kind="op"):
            pass

    assert names(record(work, launch_count=1)) == ["outer"]


def test_each_captured_launch_has_a_folder_and_the_last_says_stop(record):
    launches = []

    def work(client):
        for _ in range(3):
            with client.launch("../../gemm") as launch:
                launches.append(launch)

    run = record(work, launch_count=2)
    assert [each.should_stop for each in launches] == [False, True, True]
    folders = {each.output_dir.resolve() for each in launches[:2]}
    assert len(folders) == 2
    assert all(each.is_dir() and each.is_relative_to(run.path) for each in folders)


def test_with_no_service_a_launch_is_a_no():
    with collector.connect("unix:absent.sock") as client, client.launch("gemm") as launch:
        assert (launch.capture, launch.output_dir) == (False, None)


def test_a_pattern_that_matches_nothing_suggests_what_was_seen(record):
    run = record(lambda client: client.add_spans("void gemm<f>", [1], [1]), kernel_name="gemm")
    [warning] = run.warnings
    assert "'*gemm*'" in warning and "void gemm<f>" in warning


@pytest.mark.parametrize(
    "launch",
    [
        "with collector.span('a', kind='op'): pass",
        "with client.launch('a'): pass",
        "client.add_spans('a', [1], [1])",
    ],
)
def test_kill_ends_the_job_once_the_count_is_stored(launch):
    code = f"import collector\nclient = collector.connect(on_full='block')\nwhile True:\n {launch}"
    cli("run", "-o", "r", "--launch-count", 3, "--kill", sys.executable, "-c", code)
    assert names(collector.open_run("r")) == ["a"] * 3


def test_a_new_configuration_resets_the_counters(tmp_path):
    with Service(tmp_path, "--launch-count", 1) as service:
        with collector.connect(service.address, run="run") as client:
            client.add_spans(["a", "b"], [1, 2], 1)
            client.flush()
            reached = command(service.endpoint, Configure(capture={"launch_count": 2}))["clients"]
            assert [each["pid"] for each in reached] == [os.getpid()]
            eventually(lambda: client._recorder.options.launch_count == 2)
            client.add_spans(["c", "d", "e"], [3, 4, 5], 1)
        assert names(service.closed_run()) == ["a", "c", "d"]
