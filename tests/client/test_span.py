import asyncio
import json
import subprocess
import threading

import pytest
import trio

from tests.support import by_name, fates, names, python, rows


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


def test_a_forked_child_is_a_new_client_and_repeats_nothing(service):
    service.run_job("""
        import os
        with collector.span("before"): pass
        with collector.span("across"):
            child = os.fork()
        if not child:
            with collector.span("child"): pass
            os._exit(0)
        os.wait()
    """)
    run = service.closed_run()
    spans = by_name(run)
    assert fates(run.spans) == (3, 0, 0)
    assert spans["before"]["client"] == spans["across"]["client"] != spans["child"]["client"]


def test_without_shared_memory_the_socket_carries_everything(service):
    service.run_job("""
        import numpy as np
        from collector.client import segment
        segment.ORDERED_STORES = False  # as on Arm
        with collector.connect(on_full="block") as client:
            for _ in range(300_000):
                with client.span("a"): pass
            client.dump("big", [np.ones(10_000_000, np.float32)])
            client.add_spans("k", [1], [1])
            assert not client._recorder.link.shared
    """)
    run = service.closed_run()
    assert (fates(run.spans), fates(run.dumps)) == ((300_001, 0, 0), (1, 0, 0))
    assert rows(run, "tensors")[0]["mean"] == 1


USES_EVERYTHING = """
    import sys
    with collector.step(), collector.span("a"):
        collector.dump("a", [1])
    collector.flush()
    print(*(name for name in ("numpy", "trio", "pyarrow", "rich") if name in sys.modules))
"""


def test_without_a_service_nothing_is_loaded_or_said():
    done = subprocess.run(python(USES_EVERYTHING), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "\n", "")


def test_a_recording_job_loads_no_heavy_library(lasting_service):
    assert lasting_service.run_job(USES_EVERYTHING) == "numpy\n"
