import asyncio
import collections
import itertools
import os
import threading
import time

import pytest
import torch

import collector
from collector.client.instrument import Instrument
from tests.launch_vectors import LAUNCHES, VECTORS
from tests.support import by_name, fates, names, rows


def test_counts_shapes_and_loss_equal_those_under_torch_profiler():
    def prepare():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 32, 128)

        def train():
            for _ in range(3):
                optimizer.zero_grad()
                with torch.profiler.record_function("mine"):
                    loss = model(batch).pow(2).mean()
                loss.backward()
                optimizer.step()
            return loss.item()

        return train

    bare, with_peer, with_ours = prepare(), prepare(), prepare()
    with torch.profiler.profile(record_shapes=True) as peer:
        with_peer()
    with collector.profile() as profile:
        loss = with_ours()
    assert loss == bare()
    events = peer.profiler.kineto_results.events()
    added = ("step", "backward", "garbage collection")
    spans = [s for s in rows(profile.run) if s["kind"] != "module" and s["name"] not in added]
    assert collections.Counter(s["name"] for s in spans) == (
        collections.Counter(event.name() for event in events)
    )
    assert {(s["shapes"], s["dtypes"]) for s in spans if s["name"] == "aten::addmm"} == {
        (";".join(",".join(map(str, each)) for each in e.shapes()), ";".join(e.dtypes()))
        for e in events
        if e.name() == "aten::addmm"
    }
    assert {row["name"]: row["value"] for row in rows(profile.run, "facts")}["hook"] == "native"


def test_operators_and_python_spans_nest_in_each_other_with_exact_self_times():
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    with collector.profile() as profile:
        for _ in range(2):  # the second time, inner modules are recorded natively
            with collector.span("outer"), torch.profiler.record_function("range"):  # noqa: SIM117
                with collector.span("inner"):
                    model(torch.ones(2))
    spans = {span["id"]: span for span in rows(profile.run)}
    linears = [span for span in spans.values() if span["name"] == "aten::linear"]
    for span in linears:
        path = []
        while span := spans.get(span["parent"]):
            path.append(span["name"])
        assert path == ["0.0", "0", "Sequential", "inner", "range", "outer"]
    assert len(linears) == 2
    for span in spans.values():
        inside = sum(each["duration_ns"] for each in spans.values() if each["parent"] == span["id"])
        assert span["self_ns"] == span["duration_ns"] - inside


def test_operators_times_agree_with_pythons_clock():
    """For long enough that the observer goes over to the processor's counter."""
    tensor, readings = torch.ones(2), []
    with collector.profile() as profile:
        for _ in range(20_000):
            before_ns = time.monotonic_ns()
            tensor.neg_()
            readings.append((before_ns, time.monotonic_ns()))
    calls = sorted(
        (span["start_ns"], span["duration_ns"])
        for span in rows(profile.run)
        if span["name"] == "aten::neg_"
    )
    pairs = list(zip(calls, readings, strict=True))
    # The stored times are shifted to the wall clock. One shift must fit every call.
    least_shift = max(start + duration - after for (start, duration), (_, after) in pairs)
    most_shift = min(start - before for (start, _), (before, _) in pairs)
    assert least_shift <= most_shift


def test_each_thread_and_each_task_has_its_own_operators():
    ones = torch.ones(1)

    def in_thread():
        with collector.span("thread"):
            ones.exp()

    async def task(name):
        with collector.span(name):
            await asyncio.sleep(0)
            getattr(ones, name)()
            await asyncio.sleep(0)

    async def main():
        await asyncio.gather(task("sin"), task("cos"))

    with collector.profile() as profile:
        asyncio.run(main())
        thread = threading.Thread(target=in_thread)
        thread.start()
        thread.join()
    spans = by_name(profile.run)
    for op, parent in (("sin", "sin"), ("cos", "cos"), ("exp", "thread")):
        assert spans[f"aten::{op}"]["parent"] == spans[parent]["id"]
    assert spans["aten::exp"]["thread"] == thread.native_id


def test_a_range_may_end_on_another_thread():
    with collector.profile() as profile:
        scope = torch.profiler.record_function("moved").__enter__()
        thread = threading.Thread(target=scope.__exit__, args=(None, None, None))
        thread.start()
        thread.join()
        torch.ones(1)
    spans = by_name(profile.run)
    assert (spans["moved"]["unfinished"], spans["aten::ones"]["parent"]) == (False, None)


@pytest.mark.parametrize(("options", "captured"), VECTORS, ids=str)
def test_the_native_rule_gives_the_shared_answers(record, options, captured):
    from collector.frameworks.pytorch import attach

    library = torch.library.Library("vectors", "FRAGMENT")
    for name in {each.name or "unnamed" for each in LAUNCHES}:
        library.define(f"{name}(Tensor x) -> ()")
        library.impl(name, lambda x: None, "CompositeImplicitAutograd")
    if patterns := options.get("kernel_name"):
        spelled = [p if ":" in p else f"vectors::{p}" for p in patterns.split("|")]
        options = options | {"kernel_name": "|".join(spelled)}
    tensors = [torch.empty(index) for index in range(len(LAUNCHES))]

    def work(client):
        detach = attach.attach(Instrument(client._recorder), is_late=True)
        for step, group in itertools.groupby(enumerate(LAUNCHES), lambda each: each[1].step):
            with client.step(step):
                for index, each in group:
                    with torch.profiler.record_function("inner" if each.in_range else "other"):
                        if each.name:
                            getattr(torch.ops.vectors, each.name)(tensors[index])
                        else:  # Python's own operators count with torch's
                            with client.span("", kind="op"):
                                pass
        detach()

    spans = [span for span in rows(record(work, **options)) if span["kind"] == "op"]
    library._destroy()
    assert sorted(int(span["shapes"] or 2) for span in spans) == captured


def test_a_range_may_be_a_module():
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU(), torch.nn.Tanh())
    with collector.profile(range="1", kernel_name="aten::relu|aten::tanh") as profile:
        model(model(torch.ones(1)))
    assert names(profile.run, "op") == ["aten::relu"] * 2


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_do_not_disturb_the_job():
    with collector.profile() as profile:
        torch.eye(2).to_sparse().neg()
        torch.empty(3, device="meta").neg()
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).neg()
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged).neg()
        torch.vmap(torch.neg)(torch.ones(2, 3))
        torch.cat([torch.ones(2, 3), torch.ones(1, 3)])
        with pytest.raises(RuntimeError):
            torch.ones(2) @ torch.ones(3)
    spans = by_name(profile.run)
    assert spans["aten::cat"]["shapes"] == "[2,3],[1,3];"
    assert not spans["aten::matmul"]["unfinished"]


@pytest.mark.cold
def test_blocks_repeat_without_mixing_or_leaking():
    def open_files():
        import gc

        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    ones, counts, runs = torch.ones(1), [], []
    for name in ("sin", "cos", "tan"):
        with collector.profile() as profile:
            getattr(ones, name)()
            with pytest.raises(collector.InputError, match="open already"), collector.profile():
                pass
        ones.exp()
        counts.append(open_files())
        runs.append(profile.run)
    assert [names(run, "op") for run in runs] == [["aten::sin"], ["aten::cos"], ["aten::tan"]]
    assert counts[1] == counts[2]
    assert "aten::tan" in repr(profile) and fates(runs[0].spans)[2] == 0


@pytest.mark.cold
def test_a_wrong_option_or_a_taken_folder_is_refused():
    with pytest.raises(collector.InputError, match="Did you mean"), collector.profile(step=1):
        pass
    with collector.profile(output="r"):
        pass
    with pytest.raises(collector.InputError, match="exists"), collector.profile(output="r"):
        pass
