"""Time between operators, in jobs with and without torch."""

import os
import sys
import textwrap
from pathlib import Path

import pytest

import collector
from collector.workflows.sample_folder import SampleFolder
from tests.lines.shares import record_mixed, worst_error
from tests.support import Service, cli, cli_json, rows, script

# It burns the processor's own time, so that a busy machine gives it no less.
BURN = """
import time
def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
"""


def record(code, *options, status=0):
    done = cli("run", "-o", "r", *options, *script(BURN + textwrap.dedent(code)), status=status)
    return done, collector.open_run("r")


def by_text(run):
    return {row["Text"]: row for row in reversed(rows(run, "lines"))}


@pytest.mark.parametrize("more", [[], ["torch"]], ids=["plain", "torch"])
def test_shares_follow_the_jobs_own_timers(more):
    timers, ours = record_mixed(Path("r"), 4, *more)
    assert worst_error(timers, ours) < 8  # on a crowded machine; `make bench` holds it to 3
    mostly = {
        name: max(["Operators(us)", "Python(us)", "Waiting(us)"], key=each.__getitem__)
        for name, each in ours.items()
    }
    expected = dict.fromkeys(timers, "Python(us)") | {"sleep": "Waiting(us)"}
    assert mostly == expected | ({"operators": "Operators(us)"} if more else {})


def test_a_plain_job_imports_nothing_of_ours_and_its_summary_names_its_line():
    done, run = record("""
        import sys, threading
        burn(0.5)
        assert not {"collector", "numpy", "attrs"} & set(sys.modules)
        assert threading.active_count() == 1
    """)
    assert "job.py:5 burn" in done.stderr and "while time.thread_time()" in done.stderr
    assert run.warnings == [] and cli("faults", "r").stdout == "No faults.\n"


def test_a_launcher_and_its_short_helpers_are_left_out():
    Path("work.py").write_text(BURN + "burn(1)")
    _, run = record("""
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import time; time.sleep(0.15)"])
        subprocess.run([sys.executable, "work.py"])
    """)
    [client] = rows(run, "clients")
    assert client["command"].endswith("work.py")


def test_threads_and_forked_workers_have_their_own_lines():
    _, run = record("""
        import multiprocessing, threading
        def in_thread(): sum(range(40_000_000))
        def in_worker(): sum(range(80_000_000))
        worker = multiprocessing.get_context("fork").Process(target=in_worker)
        worker.start()
        thread = threading.Thread(target=in_thread)
        thread.start(); burn(0.6); thread.join(); worker.join()
    """)
    found = {row["Function"]: row for row in rows(run, "lines")}
    assert found["in_thread"]["Thread"] == "other thread" and found["in_worker"]["Python(us)"]
    assert by_text(run).get("worker.start()", {"Time(us)": 0})["Time(us)"] < 200_000


@pytest.mark.parametrize("first", ["", "import collector; collector.span('a').__enter__()"])
def test_samples_survive_a_kill(first):
    _, run = record(f"import os\n{first}\nburn(1.5)\nos.kill(os.getpid(), 9)", status=137)
    assert sum(row["Time(us)"] for row in rows(run, "lines") if row["Function"] == "burn") > 1e6
    [fault] = cli_json("faults", "r", status=1)
    assert fault["cause"].startswith("SIGKILL")


def test_with_lines_off_a_plain_job_has_no_thread_of_ours():
    code = "import os; assert len(os.listdir('/proc/self/task')) == 1"
    assert "recorded nothing" in cli("run", "--lines", "off", *script(code)).stderr


def test_a_fork_finds_no_thread_of_ours_to_warn_of_and_sampling_goes_on():
    done, run = record("""
        import os
        burn(0.2)
        if not os.fork(): os._exit(0)
        os.wait()
        sum(range(30_000_000))
    """)
    assert "Warning" not in done.stderr and "sum(range(30_000_000))" in by_text(run)


def test_a_plain_job_reaches_a_service_over_tcp(tmp_path):
    with Service(tmp_path, remote="tcp:0") as service:
        cli("run", "--address", service.remote, "--name", "run", *script(BURN + "burn(0.6)"))
        run = service.closed_run()
    assert rows(run, "lines")[0]["Function"] == "burn"


def test_code_with_no_file_is_shown_with_the_line_that_ran_it():
    _, run = record("exec('sum(range(40_000_000))')")
    top = rows(run, "lines")[0]
    assert (top["File"], top["Text"], top["Note"]) == ("<string>", None, "it has no file")
    assert top["Called From"].endswith("job.py:6")


def test_a_file_that_is_edited_during_the_run_gives_no_text_and_a_later_edit_changes_none():
    Path("other.py").write_text("def work():\n    sum(range(30_000_000))\n")
    _, run = record("""
        import other, pathlib
        time.sleep(0.1)
        pathlib.Path("other.py").write_text("# edited\\n# twice\\n")
        other.work(); burn(0.4)
    """)
    os.remove("job.py")
    found = {row["Function"]: row for row in reversed(rows(run, "lines"))}
    assert (found["work"]["Line"], found["work"]["Text"]) == (2, None)
    assert "changed" in found["work"]["Note"] and found["burn"]["Text"].startswith("while")


def test_deep_recursion_and_odd_names_keep_their_lines():
    source = "# coding: latin-1\ndef r\xe9p\xe8te(n):\n    if n: return r\xe9p\xe8te(n - 1)\n"
    Path("模型.py").write_bytes(f"{source}    sum(range(40_000_000))  # \xe9\n".encode("latin-1"))
    _, run = record("import sys, 模型; sys.setrecursionlimit(10**6); 模型.répète(50_000)")
    top = rows(run, "lines")[0]
    assert top["File"].endswith("模型.py") and (top["Line"], top["Function"]) == (4, "répète")
    assert top["Text"].endswith("# é")


def test_code_that_takes_a_dead_ones_address_is_not_taken_for_it():
    _, run = record("""
        for number in range(300):
            exec(compile("\\n" * number + "sum(range(200_000))", f"<{number}>", "exec"))
    """)
    made = [row for row in rows(run, "lines") if (row["File"] or "").strip("<>").isdecimal()]
    long = [row for row in made if row["Line"] > 1]  # a frame that has not begun is at line 1
    assert len(long) > 20 and all(row["File"] == f"<{row['Line'] - 1}>" for row in long)


def test_a_python_whose_frames_cannot_be_read_gives_a_note():
    code = "import sys; sys.modules['collector.client.sampler._native'] = None\n"
    code += "import torch; torch.nn.Linear(2, 2)(torch.ones(2))"
    cli("run", "-o", "r", "env", "COLLECTOR_SAMPLES=", sys.executable, "-c", code)
    run = collector.open_run("r")
    assert "not tied to lines" in " ".join(run.warnings) and rows(run, "lines") == []
    assert rows(run, "modules")[0]["Backward(us)"] is None


def test_the_sampler_does_not_crash_a_job_whose_threads_frames_and_code_come_and_go():
    _, run = record("""
        import asyncio, gc, os, threading
        def nested(depth):
            yield from nested(depth - 1) if depth else range(50)
        async def task(depth):
            await (task(depth - 1) if depth else asyncio.sleep(0))
        def churn():
            for number in range(30):
                exec(f"def f(n): return n and f(n - 1)\\nf({number * 20})", {})
                list(nested(40)), asyncio.run(task(30))
        end = time.process_time() + 3
        while time.process_time() < end:
            threads = [threading.Thread(target=churn) for _ in range(6)]
            for each in threads: each.start()
            for each in threads: each.join()
            if not (child := os.fork()): churn(); os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            gc.collect()
    """)
    lines = {row["Line"] for row in rows(run, "lines") if row["Function"] == "nested"}
    assert lines <= {8, 9} and run.warnings == []
    assert sum(row["duration_ns"] for row in rows(run, "python_samples")) > 2e9


def test_short_workers_that_together_do_much_are_taken():
    _, run = record("""
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            pool.map(burn, [0.25] * 8, chunksize=1)
    """)
    # On a busy machine some last long enough to join by themselves. The rest are then taken only
    # if they have run for 0.5 s together, which two need not have.
    assert len(rows(run, "clients")) >= 6


def test_a_folder_that_a_killed_run_has_left_goes_and_a_living_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    living, left = SampleFolder(), tmp_path / "collector-samples-left"
    left.mkdir()
    for each in (living.path, left):
        os.utime(each, (0, 0))
    SampleFolder().remove()
    assert list(tmp_path.glob("collector-samples-*")) == [living.path]
    living.remove()


def test_a_wait_for_another_program_is_the_hottest_line_of_a_job_without_steps():
    _, run = record("""
        import subprocess
        burn(0.05)
        subprocess.run(["sleep", "1.5"])
    """)
    assert 'subprocess.run(["sleep"' in cli_json("why", run.path)["time"][0]
