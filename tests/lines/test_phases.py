"""Phases, steps, compilations and generations that are found with no marks.

A sleep is the only work whose least length is known, so the planted costs are sleeps.
"""

import queue
import threading
import time

import pytest
import torch

import collector
from tests.support import cli, cli_json, rows, script

NAP_S = 0.05


class Slow(torch.nn.Linear):
    """A model that naps whenever it is called without gradients."""

    def forward(self, x):
        time.sleep(0 if torch.is_grad_enabled() else NAP_S)
        return super().forward(x)


def trainer():
    model = Slow(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    return model, step


def seconds(run):
    return {row["Phase"]: row["Time(us)"] / 1e6 for row in rows(run, "phases")}


def named(run, *names):
    return [span for span in rows(run) if span["name"] in names]


def overlap(run, name):
    """How many spans of this name share time with a step."""
    bounds = [(n["start_ns"], n["start_ns"] + n["duration_ns"]) for n in named(run, "step")]
    return sum(
        any(low < n["start_ns"] + n["duration_ns"] and n["start_ns"] < high for low, high in bounds)
        for n in named(run, name)
    )


def test_evaluation_and_saving_are_in_no_step_and_count_after_the_last():
    with collector.profile() as profile:
        model, step = trainer()
        for _ in range(2):
            model.train()
            step(), step()
            model.eval()
            with torch.no_grad():
                model(torch.ones(2))
                time.sleep(NAP_S)  # metrics
                model(torch.ones(2))
            torch.save(model.state_dict(), "saved.pt")
    run = profile.run
    assert [span["step"] for span in named(run, "step")] == [0, 1, 2, 3]
    assert seconds(run)["evaluation"] >= 6 * NAP_S and seconds(run)["checkpoint"] > 0
    assert len(named(run, "checkpoint")) == 2
    assert overlap(run, "evaluation") == overlap(run, "checkpoint") == 0
    assert [span["step"] for span in named(run, "Slow")] == [0, 1, None, None, 2, 3, None, None]


def test_a_save_that_fails_is_no_checkpoint():
    with collector.profile() as profile, pytest.raises(RuntimeError):
        torch.save({}, "absent/saved.pt")
    assert named(profile.run, "checkpoint") == []


def test_an_evaluation_with_no_eval_mode_is_found_and_a_teacher_is_none():
    with collector.profile() as profile:
        (model, step), teacher = trainer(), Slow(2, 2).eval()
        for number in range(6):
            with torch.no_grad():
                for _ in range(2 * (number % 2 == 0)):
                    teacher(torch.ones(2))
            step()
            if number == 3:
                with torch.no_grad():
                    model(torch.ones(2))
    assert len(named(profile.run, "evaluation")) == 1
    assert seconds(profile.run)["forward"] >= 6 * NAP_S


def test_an_optimizer_that_is_given_a_closure_is_not_charged_for_it():
    with collector.profile() as profile:
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(2))
        optimizer.step(lambda: (time.sleep(NAP_S), model(torch.ones(2)).sum().backward()))
    assert seconds(profile.run)["other"] >= NAP_S


def test_only_the_stepping_threads_wait_is_for_data_and_a_fed_queue_counts():
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            time.sleep(NAP_S)
            return torch.ones(2)

    batches, others = queue.Queue(), queue.Queue()
    with collector.profile() as profile:
        _, step = trainer()
        loader = torch.utils.data.DataLoader(Data())
        feeder = threading.Thread(target=lambda: [batches.put(each) for each in loader])
        feeder.start()
        feeder.join()
        for _ in range(6):
            others.put(1), others.get()
            batches.get()
            step()
    waits = named(profile.run, "waiting for a loader's queue")
    assert len(waits) == 6
    assert seconds(profile.run)["data"] == sum(n["duration_ns"] for n in waits) / 1000 / 1e6


def test_an_optimizer_that_steps_now_and_then_loses_no_step():
    with collector.profile() as profile:
        (_, often), (_, seldom) = trainer(), trainer()
        for number in range(10):
            often()
            if number % 5 == 4:
                seldom()
    assert [span["step"] for span in named(profile.run, "step")] == list(range(10))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch keeps no reasons")
def test_each_compilation_has_its_function_line_and_reason():
    job = script("""
        import collector, torch
        torch._dynamo.config.cache_size_limit = 2
        def double(x):
            y = x.cos()
            print(end="")
            return y
        compiled = torch.compile(double, backend="aot_eager", dynamic=False)
        for size in (2, 2, 3, 4):
            with collector.step(): compiled(torch.ones(size))
    """)
    assert "1 graph break" in cli("run", "-o", "r", *job).stderr
    run = collector.open_run("r")
    found = [row for row in rows(run, "compilations") if row["Function"] == "double"]
    assert [(row["Event"], row["Step"], row["Line"]) for row in found] == [
        ("compile", 0, 4),
        ("graph break", 0, 6),
        ("recompile", 2, 4),
        ("recompile limit", 3, 4),
    ]
    assert "expected 2, actual 3" in found[2]["Reason"] and found[2]["Duration(us)"] > 0
    assert len(named(run, "aten::cos")) == 4  # and none on the compiler's fake tensors


class Writer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(2, 2)

    def forward(self, nap_s):
        time.sleep(nap_s)

    def generate(self, tokens):
        self.encoder(torch.ones(2))
        for number in range(tokens):
            self(NAP_S if number else 4 * NAP_S)


def test_the_first_call_stands_apart_in_each_generation_and_in_a_plain_loop():
    model = Writer()
    with collector.profile() as profile:
        model.generate(3), model.generate(1)
        model(2 * NAP_S), model(0)
    three, one, loop = rows(profile.run, "generations")
    assert [(n["Kind"], n["Calls"]) for n in (three, one, loop)] == [
        ("generate", 3),
        ("generate", 1),
        ("loop", 2),
    ]
    first, later = three["Time To First Token(us)"], three["Time Per Token(us)"]
    assert first >= 4e6 * NAP_S and later >= 1e6 * NAP_S
    assert abs(first + 2 * later - three["Time(us)"]) < 1
    assert one["Time Per Token(us)"] is None and loop["Time To First Token(us)"] >= 2e6 * NAP_S


def test_a_wait_in_backward_has_its_line_and_a_chosen_step_has_all_of_its_time():
    job = script("""
        import functools, time, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        engine, wait = torch.autograd.Variable._execution_engine, functools.partial(time.sleep, 0.3)
        model.bias.register_hook(lambda _: engine.queue_callback(wait))  # as DDP waits
        for step in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if step == 1:
                with torch.no_grad(): model(torch.ones(2))
                time.sleep(0.4)
    """)
    cli("run", "-o", "r", *job)
    found = cli_json("summary", "r", "--steps", 2, "--table", "lines")
    waits = {row["Text"]: row["Waiting(us)"] for row in found}
    assert waits["time.sleep(0.4)"] > 2e5 and waits["model(torch.ones(2)).sum().backward()"] > 1e5


def test_a_kernels_wait_for_the_next_cell_is_in_no_step():
    job = script("""
        import collector, time
        def in_file(name, code): exec(compile(code, name, "exec"), globals())
        def cell():
            for _ in range(5):
                with collector.step(): time.sleep(0.01)
        in_file("/IPython/core/interactiveshell.py", "def run_cell(): cell()")
        in_file("/ipykernel/kernelapp.py", "run_cell(); time.sleep(2); run_cell()")
    """)
    cli("run", "-o", "r", *job)
    steps = rows(collector.open_run("r"), "steps")
    gap_us = float(steps[5]["Start(us)"] - steps[4]["Start(us)"]) - steps[4]["Time(us)"]
    assert len(steps) == 10 and gap_us > 1e6


def test_evaluation_has_its_own_line_though_a_trainers_work_cuts_it_in_pieces():
    job = script("""
        import gc, time, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def loss(nap_s): time.sleep(nap_s); return model(torch.ones(2)).sum()
        def validation_step(): loss(0), loss(0.2)
        for step in range(6):
            loss(0).backward()
            optimizer.step()
            with torch.no_grad():
                model.eval(), validation_step()
                for _ in range(20): gc.collect(0)
                model.train()
    """)
    cli("run", "-o", "r", *job)
    texts = {each.kind: each.text for each in collector.open_run("r").findings}
    assert "in validation_step" in texts["evaluation"]


@pytest.mark.parametrize("options", [(), ("--steps", "2-9")])
def test_evaluation_and_saving_have_their_own_lines_whichever_steps_are_recorded(options):
    job = script("""
        import time, torch
        class Slow:
            def __reduce__(self): time.sleep(0.1); return int, ()
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def score(): time.sleep(0.1)
        def validate():
            model(torch.ones(2))
            score()
        for step in range(12):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            with torch.no_grad(): model.eval(), validate(), model.train()
            torch.save(Slow(), "saved.pt")
    """)
    cli("run", "-o", "r", *options, *job)
    run = collector.open_run("r")
    texts = {each.kind: each.text for each in run.findings}
    assert "in score" in texts["evaluation"] and "__reduce__" in texts["checkpoint"]
    assert sum(row["Share(%)"] for row in rows(run, "lines") if row["Thread"] == "main") > 80


def test_training_without_gradients_is_no_evaluation_but_other_data_is():
    with collector.profile() as profile:
        model = torch.nn.Linear(2, 2).eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        training, held_out = (torch.utils.data.DataLoader(torch.ones(3, 2)) for _ in range(2))
        with torch.no_grad():
            for _ in range(2):
                for batch in training:
                    model.bias.grad = model(batch + 1)[0] - model(batch - 1)[0]
                    optimizer.step()
                for batch in held_out:
                    model(batch)
    steps = [span["step"] for span in named(profile.run, "Linear")]
    assert steps[4:] == [2, 2, *[None] * 3, 3, 3, 4, 4, 5, 5, *[None] * 3]
