import asyncio
import contextlib
import inspect
import json
import sys
import threading

import pytest
import trio

from collector.client import compiled_span
from collector.client.recording.recorder import Recorder
from collector.client.recording.writer import Writer
from collector.client.span import Span
from tests.support import by_name, fates, names, rows


@pytest.fixture(autouse=True, params=["C", "Python"])
def methods(request, monkeypatch):
    """Each test runs on both versions of the methods, whatever an earlier one left in place."""
    for name, method in zip(compiled_span._NAMES, compiled_span._PYTHON, strict=True):
        monkeypatch.setattr(Span, name, method)
    if request.param == "Python":
        monkeypatch.setitem(sys.modules, "collector.client._compiled_span", None)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "torch", raising=False)  # which other tests have loaded
        compiled_span.use_compiled(Recorder, Writer)
    assert inspect.isfunction(Span.__enter__) == (request.param == "Python")


def test_a_known_range_leaks_no_object_and_wraps_around_the_ring(record):
    def work(client):
        def loop(count):
            for _ in range(count):
                with client.span("outer"), client.span("inner"):
                    pass
            return sys.getallocatedblocks()

        assert -loop(1000) + loop(149_000) < 10_000

    assert fates(record(work).spans) == (300_000, 0, 0)


def test_spans_nest_deeper_than_there_are_open_slots(record):
    def work(client):
        with contextlib.ExitStack() as stack:
            for _ in range(10_000):
                stack.enter_context(client.span("a"))

    spans = sorted(rows(record(work)), key=lambda span: span["id"])
    assert [span["parent"] for span in spans] == [None, *(span["id"] for span in spans[:-1])]
    assert len(spans) == 10_000


def test_self_time_is_the_duration_less_the_children(record):
    def work(client):
        for _ in range(2):  # the second time takes the fast path
            with client.span("outer"):
                with client.span("a"), client.span("deep", kind="op"):
                    pass
                with client.span("b"):
                    pass

    spans = rows(record(work))
    assert len(spans) == 8
    for span in spans:
        inside = sum(each["duration_ns"] for each in spans if each["parent"] == span["id"])
        assert span["self_ns"] == span["duration_ns"] - inside
        assert bool(inside) == (span["name"] in ("outer", "a"))


def test_self_time_is_measured_before_filtering(record):
    def work(client):
        with client.span("kept", kind="op"), client.span("hidden", kind="op"):
            sum(range(100_000))

    [span] = rows(record(work, kernel_name="kept"))
    assert span["self_ns"] < span["duration_ns"]


def test_one_span_object_can_be_entered_again_and_inside_itself(record):
    def work(client):
        with client.span("a"):
            pass
        with (span := client.span("a")), span:
            pass
        with span:
            pass

    spans = sorted(rows(record(work)), key=lambda span: span["id"])
    assert [span["parent"] for span in spans] == [None, None, spans[1]["id"], None]


def assert_own_parents(run, count):
    spans = by_name(run)
    for each in range(count):
        assert spans[f"inner{each}"]["parent"] == spans[f"outer{each}"]["id"]


def test_threads_nest_apart(record):
    barrier = threading.Barrier(4)

    def work(client):
        def one(number):
            with client.span(f"outer{number}"):
                barrier.wait()
                with client.span(f"inner{number}"):
                    barrier.wait()
                    for _ in range(5000):
                        with client.span("busy"):
                            pass

        threads = [threading.Thread(target=one, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    run = record(work)
    assert_own_parents(run, 4)
    assert len({span["id"] for span in rows(run)}) == 20_008


@pytest.mark.parametrize("library", [asyncio, trio])
def test_tasks_nest_apart(record, library):
    def work(client):
        async def one(number):
            with client.span(f"outer{number}"):
                await library.sleep(0)
                with client.span(f"inner{number}"):
                    await library.sleep(0)

        async def with_asyncio():
            await asyncio.gather(*map(one, range(3)))

        async def with_trio():
            async with trio.open_nursery() as nursery:
                for number in range(3):
                    nursery.start_soon(one, number)

        asyncio.run(with_asyncio()) if library is asyncio else trio.run(with_trio)

    assert_own_parents(record(work), 3)


def test_a_decorator_times_calls_and_resumptions_and_keeps_results(record):
    def work(client):
        @client.span("plain")
        def plain(depth):
            return depth and plain(depth - 1) + 1

        @client.span("coroutine")
        async def coroutine():
            return plain(1)

        @client.span("generator")
        def generator():
            yield 1

        assert (asyncio.run(coroutine()), list(generator())) == (1, [1])

    assert names(record(work)) == ["coroutine", "plain", "plain", "generator", "generator"]


def test_steps_count_from_zero_or_follow_the_jobs_numbers(record):
    def work(client):
        for number in (None, None, 40_000, None):
            with client.step(number), client.span("work"):
                pass
        with client.span("work"):
            pass

    steps = [span["step"] for span in rows(record(work)) if span["name"] == "work"]
    assert steps == [0, 1, 40_000, 40_001, None]


def test_attributes_are_kept_and_an_exception_still_closes_the_span(record):
    def work(client):
        with pytest.raises(KeyError), client.span("request", attributes={"id": "r-1", 2: {3}}):
            raise KeyError

    run = record(work)
    [span], [attributes] = rows(run), rows(run, "attributes")
    assert attributes["id"] == span["id"]
    assert json.loads(attributes["attributes"]) == {"id": "r-1", "2": "{3}"}
