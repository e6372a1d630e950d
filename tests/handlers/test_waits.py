"""A wait for work that goes on is no hang, and becomes one when that work stops."""

import textwrap

import pytest
from collector.handlers.faults import stack_text
from collector.handlers.faults.streaks import Streaks

from tests.handlers.test_faults import reports
from tests.support import Service, eventually, tell

WORK = """
import ctypes, http.server, multiprocessing, os, select, signal, sys, threading, time
def work():
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        with collector.span("work"): pass
    signal.pause()
def fork():
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
        work()
    return child
def collective(seq):
    attributes = {"group": "0", "seq": seq, "group_size": 2}
    return collector.span("c10d::barrier", kind="op", attributes=attributes)
collector.flush()
with collector.step(): pass
"""
WAITS = {
    "waitpid": "os.waitpid(fork(), 0)",
    "queue": "fork(); multiprocessing.SimpleQueue().get()",
    "barrier": "with collective(1): pass\nwork()",
    "server": """
        server = http.server.HTTPServer(("127.0.0.1", 0), None)
        threading.Thread(target=lambda: (input(), server.shutdown())).start()
        print(flush=True)
        server.serve_forever(0.05)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        signal.pause()
    """,
}


def test_a_wait_is_a_hang_only_once_the_work_has_stopped(tmp_path):
    with Service(tmp_path, "--hang-timeout", 2) as service:
        jobs = [service.job(WORK + textwrap.dedent(code), run=name) for name, code in WAITS.items()]
        in_barrier = "with collective(1): pass\nwith collective(2): print(flush=True); input()"
        waiting = service.job(WORK + in_barrier, run="barrier", RANK="1")
        polling = service.job(WORK + "fork()\nwhile True: time.sleep(0.1)", run="poll")
        for job in (*jobs, waiting, polling):
            job.stdout.readline()
        service.job(WORK + "input()", run="stuck")
        eventually(lambda: reports(service.output / "stuck"))  # all others have waited for longer
        assert [each for name in WAITS for each in reports(service.output / name)] == []
        assert eventually(lambda: reports(service.output / "poll"))[0]["may_be_slow"]
        for job in jobs:
            tell(job)
        [parent], [_], [_] = (
            eventually(lambda n=n: reports(service.output / n))
            for n in ("waitpid", "queue", "server")
        )
        assert "It waits for its child" in parent["causes"][0]
        [held] = eventually(lambda: [n for n in reports(service.output / "barrier") if n["rank"]])
        assert held["collectives"][0]["ranks"] == [0]


BESIDE_A_HEARTBEAT = """
import select, subprocess, threading
def work():
    while not select.select([0], [], [], 0.05)[0]:  # until the test closes it
        with collector.span("work"): pass
def rest():
    select.select([0], [], [])
def start(target):
    (started := threading.Thread(target=target, daemon=True)).start()
    return started
collector.flush()
with collector.step(): pass
"""
STUCK = {
    "thread": "start(work); start(rest).join()",
    "child": "start(work); subprocess.run(['cat'])",
}


def test_a_heartbeat_does_not_excuse_a_wait_for_something_else(tmp_path):
    with Service(tmp_path, "--hang-timeout", 0.5) as service:
        for name, code in STUCK.items():
            service.job(BESIDE_A_HEARTBEAT + code, run=name)
        for name in STUCK:
            [report] = eventually(lambda n=name: reports(service.output / n))
            assert report["kind"] == "hang" and not report["may_be_slow"]


def test_work_is_new_to_a_wait_if_it_began_with_it_or_after_a_rest():
    streaks, heartbeat, evaluator = Streaks(), 1, 2
    for second in range(21):
        latest_s = {heartbeat: second, evaluator: second if second >= 19 else min(second, 5)}
        streaks.update({who: s * 10**9 for who, s in latest_s.items()}, timeout_s=4)
    assert [streaks.is_new(who, 20 * 10**9) for who in (heartbeat, evaluator)] == [False, True]


def frames(*places):
    return ["/job.py:1 in <module>", *("/lib/" + each.replace(" ", ":9 in ") for each in places)]


SELECT = "asyncio/base_events.py _run_once", "selectors.py select"
GET = "multiprocessing/queues.py get", "multiprocessing/synchronize.py __enter__"


@pytest.mark.parametrize(
    ("stack", "is_idle"),
    [
        (frames("uvicorn/server.py run", "asyncio/runners.py run", *SELECT), True),
        (frames("uvicorn/server.py run", "asyncio/runners.py run"), True),
        (frames("asyncio/runners.py run", *SELECT), False),
        (frames("uvicorn/server.py run", SELECT[0], "app.py run"), False),
        (frames("socketserver.py serve_forever", "app.py do_GET", "selectors.py select"), False),
        (frames("multiprocessing/pool.py worker", *GET), True),
        (frames("multiprocessing/pool.py worker", "app.py task", *GET), False),
    ],
)
def test_only_a_wait_for_a_request_or_a_task_is_idle(stack, is_idle):
    assert stack_text.is_idle(stack) == is_idle


def test_joblib_may_wait_for_threads_or_for_processes():
    stack = frames("joblib/parallel.py __call__", "joblib/parallel.py _retrieve")
    assert stack_text.waits_for_threads(stack) and stack_text.waits_for_processes(stack)
