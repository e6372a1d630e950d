"""The rules for settings, padding and gradient accumulation, on made-up runs. Times are in ms."""

import json

import pytest

import collector
from collector.analysis.model.roofline.replay import KNOCK_ON
from tests.analysis.made_up import MS, answer_of, written

FETCH = "enumerate(DataLoader)#next"
NODE = "autograd::engine::evaluate_function: "
ACCUMULATES = f"{NODE}torch::autograd::AccumulateGrad"
SPEEDS = {"processor": "CPU", "tflops": {"float32": 0.1}, "gbps": {"1": 10}}
PRODUCT = "1000,500;500,1000"  # which takes one such core 10 ms


class Job:
    """Writes one process's rows, along a clock of its own."""

    def __init__(self, rows):
        self.rows, self.now, self.step = rows, 0, None

    def span(self, name, kind, ms, *, at=None, parent=None, shapes=None, site=None, device=None):
        """One with neither a start nor a parent moves the clock on. Returns its id."""
        start, length = self.now if at is None else at, round(ms * MS)
        given = {"kind": kind, "shapes": shapes, "step": self.step, "device": device}
        self.rows.add_spans(name, [round(start * MS)], length, **given)
        row = self.rows.tables["spans"][-1]
        row |= {"parent": parent, "self_ns": length, "site": site}
        if shapes:
            self.rows.labels[row["label"]]["dtypes"] = ";".join("float" for _ in shapes.split(";"))
        if parent is not None and device is None:
            self.rows.tables["spans"][parent]["self_ns"] -= length
        self.now += ms * (at is None and parent is None)
        return row["id"]

    def steps(self, count=12):
        for self.step in range(count):
            began = self.now
            yield self.step
            self.span("step", "step", self.now - began, at=began)

    def fact(self, name, value):
        self.rows.add_row("facts", name=name, value=json.dumps(value))

    def stack(self, number, *frames):
        """Also a site of that number. Frames are a file, a line and a function, outermost first."""
        caller = None
        for depth, (file, line, function) in enumerate(frames, 1 - len(frames)):
            own = number + depth
            self.rows.add_row("python_frames", frame=own, file=file, line=line, function=function)
            self.rows.add_row("source_lines", file=file, line=line, text="work()")
            self.rows.add_row("python_stacks", stack=own, caller=caller, frame=own)
            caller = own
        self.rows.add_row("span_sites", site=number, stack=number, backward=False)

    def sample(self, stack, start, end, *, running=True):
        times = {"time_ns": round(start * MS), "duration_ns": round((end - start) * MS)}
        self.rows.add_row("python_samples", thread=1, stack=stack, running=running, **times)

    def machine(self, end, cores, *, first_core=0, quota=0, **shares):
        for start in range(0, round(end), 100):
            row = {f"{name}_ns": round(share * 100 * MS) for name, share in shares.items()}
            row |= {"cores": cores, "first_core": first_core, "quota_millicores": quota}
            self.rows.add_row("machine", time_ns=start * MS, duration_ns=100 * MS, **row)


def findings(*processes, ranks=None):
    run = written(*(lambda rows, work=n: work(Job(rows)) for n in processes), ranks=ranks)
    return answer_of(run).answer.findings


def only(every, cause):
    [finding] = [each for each in every if each.cause == cause]
    low, high = finding.saving
    assert 0 < high - low <= 0.3 or low == high
    return finding


def causes(every):
    return [each.cause for each in every]


def on_a_gpu(job, **settings):
    job.rows.add_row("facts", name="accelerator", value="cuda")
    job.fact("settings", settings)


def launch(job, kernel_ms, *, blocks, free_at, host_ms=1):
    """An operator whose last act is to launch a kernel. Returns when the device is free again."""
    began, start = job.now, max(job.now + host_ms, free_at)
    length = start + kernel_ms - began if blocks else host_ms
    operator = job.span("aten::mm", "op", length, shapes="8,8;8,8")
    at = began + host_ms - 0.01
    call = job.span("cudaLaunchKernel", "api", job.now - at, at=at, parent=operator)
    job.span("gemm", "kernel", kernel_ms, at=start, parent=call, device=0)
    return start + kernel_ms


def test_anomaly_mode_is_measured_and_has_its_line():
    def train(job):
        place = {"file": "/job/train.py", "line": 9, "function": "<module>"}
        job.fact("set at", {"setting": "anomaly detection", **place})
        for _ in job.steps():
            product = job.span("aten::mm", "op", 80, shapes=PRODUCT)
            job.span("anomaly mode: taking a stack", "range", 30, at=job.now - 80, parent=product)
            node = job.span(f"{NODE}MmBackward0", "op", 20)
            job.span("aten::isnan", "op", 6, at=job.now - 10, parent=node)
            job.span("aten::_is_any_true", "op", 4, at=job.now - 4, parent=node)

    finding = only(findings(train), "anomaly mode")
    assert (finding.kind, finding.user_where, finding.share) == ("setting", "/job/train.py:9", 0.4)
    assert finding.saving[0] == pytest.approx(1.15 * 0.4, abs=0.01)


def test_a_jobs_own_check_for_nans_is_no_anomaly_mode():
    def train(job):
        for _ in job.steps():
            node = job.span(f"{NODE}MmBackward0", "op", 50, shapes="8")
            job.span("aten::isnan", "op", 40, at=job.now - 50, parent=node)
            job.span("aten::_is_any_true", "op", 40)

    assert "anomaly mode" not in causes(findings(train))


@pytest.mark.parametrize("variable", [{"CUDA_LAUNCH_BLOCKING": "1"}, {}])
@pytest.mark.parametrize(("blocks", "kernel_ms", "saved"), [(1, 3, 0.25), (1, 1, 0.5), (0, 1, 0)])
def test_blocking_launches_cost_the_overlap(variable, blocks, kernel_ms, saved):
    def train(job):
        on_a_gpu(job, **variable)
        free_at = 0
        for _ in job.steps():
            for _ in range(10):
                free_at = launch(job, kernel_ms, blocks=blocks, free_at=free_at)

    every = findings(train)
    if saved:
        assert only(every, "blocking launches").saving == pytest.approx((saved, saved), abs=0.01)
        assert "launches" not in causes(every)
    else:
        assert "blocking launches" not in causes(every)


@pytest.mark.parametrize(
    ("is_on", "sizes", "is_found"), [(True, 99, True), (True, 6, False), (False, 99, False)]
)
def test_the_tuner_is_blamed_only_while_new_shapes_keep_coming(is_on, sizes, is_found):
    def train(job):
        on_a_gpu(job, **{"cudnn.benchmark": str(is_on)})
        for step in job.steps(20):
            shapes = f"8,3,{64 + step % sizes},64;8,3,3,3"
            job.span("aten::cudnn_convolution", "op", 40 if step < sizes else 0.1, shapes=shapes)
            job.span("aten::relu", "op", 60)

    every = findings(train)
    assert ("cudnn benchmark" in causes(every)) == is_found
    if is_found:
        assert only(every, "cudnn benchmark").saving == pytest.approx((0.24, 0.4), abs=0.01)


def threaded(threads, product_ms=100, **machine):
    def train(job):
        job.fact("settings", {"threads": threads, "cores": machine["cores"]})
        job.fact("cpu speeds", SPEEDS)
        for _ in job.steps():
            job.span("aten::mm", "op", product_ms, shapes=PRODUCT)
        job.machine(job.now, **machine)

    return train


@pytest.mark.parametrize(
    ("ranks", "text", "fitting"),
    [
        ([threaded(32, cores=2, used=2, queued=0.9)], "32 intra-op threads, on 2 cores", 2),
        ([threaded(8, cores=8, used=4, queued=0.6, others=4)] * 2, "2 ranks on one host", 4),
        ([threaded(64, cores=64, quota=4000, used=4, throttled=0.8)], "CPU limit is 4", 4),
    ],
)
def test_more_threads_than_cores_take_the_place_of_the_machine(ranks, text, fitting):
    every = findings(*ranks)
    finding = only(every, "threads")
    assert text in finding.text and f"OMP_NUM_THREADS={fitting}," in finding.advice
    assert "machine" not in causes(every)


@pytest.mark.parametrize(
    "ranks",
    [
        [threaded(2, cores=2, used=1, queued=0.5, others=1)],  # a neighbour's doing
        [threaded(4, product_ms=6, cores=2, used=2, queued=0.5)],  # near its bound all the same
        [threaded(4, cores=4, first_core=n, used=2, queued=0.5, others=2) for n in (0, 4)],
    ],
)
def test_threads_are_not_blamed_where_fewer_would_not_help(ranks):
    assert "threads" not in causes(findings(*ranks))


def test_a_run_from_before_the_cores_numbers_were_recorded_is_judged(data):
    answer = answer_of(collector.open_run(data / "h200" / "gpt")).answer
    assert [each for each in answer.findings if each.kind in ("setting", "padding")] == []


def loading(*workers, wait=lambda _: 45, fetcher="_MapDatasetFetcher"):
    """Each worker is what the machine says of it. The first loads all the time, as do busy ones."""
    end = sum(wait(step) + 5 for step in range(40))

    def train(job):
        job.fact("settings", {"cores": 4})
        for step in job.steps(40):
            job.span(FETCH, "range", wait(step))
            job.span("aten::mm", "op", 5)
        job.machine(end, 4, used=0.1)

    def work(job, machine):
        job.rows.add_row("facts", name="role", value="data worker")
        fetch = ("/lib/site-packages/torch/fetch.py", 1, f"{fetcher}.fetch")
        job.stack(10, fetch, ("/job/data.py", 21, "load"))
        job.stack(20, ("/usr/lib/python3.11/selectors.py", 1, "select"))
        job.sample(10 if machine else 20, 0, end, running=bool(machine))
        if machine:
            job.machine(end, **machine)

    every = [lambda job, own=each: work(job, own) for each in workers]
    return findings(train, *every, ranks=[0] * (1 + len(workers)))


def test_workers_on_one_core_are_told_to_leave_it():
    [finding] = loading(*[{"cores": 1, "used": 0.5, "queued": 0.5}] * 2)
    assert (finding.kind, finding.cause) == ("setting", "affinity")
    assert finding.user_where == "/job/data.py:21" and "sched_setaffinity" in finding.advice
    assert finding.saving == pytest.approx((0.35, 0.5), abs=0.01)


BUSY = {"cores": 4, "used": 1}


@pytest.mark.parametrize(
    ("workers", "options", "advice"),
    [
        ([BUSY] * 2, {}, "Add workers, or"),
        ([{"cores": 1, "first_core": n, "used": 1} for n in (0, 1)], {}, "Add workers, or"),
        ([BUSY] * 4, {}, "Make loading cheaper"),
        ([BUSY | {"quota": 2000}] * 2, {}, "Make loading cheaper"),
        ([BUSY, None, None], {"wait": lambda step: 400 * (step % 10 == 5)}, "Make the slow items"),
        ([BUSY] * 2, {"fetcher": "_IterableDatasetFetcher"}, "get_worker_info"),
    ],
)
def test_more_workers_are_advised_only_where_they_can_help(workers, options, advice):
    told = [each for each in loading(*workers, **options) if each.cause in ("data", "affinity")]
    assert told and all(advice in each.advice for each in told)
    assert advice.startswith(("Add", "get")) == ("Add workers" in told[0].advice)


def pool_worker(busy_ms, end=3000, start=0):
    def work(job):
        takes_tasks = ("/usr/lib/python3.11/multiprocessing/pool.py", 125, "worker")
        job.stack(10, takes_tasks, ("/job/clean.py", 10, "clean"))
        job.stack(20, takes_tasks, ("/usr/lib/python3.11/multiprocessing/queues.py", 1, "get"))
        job.sample(10, start, start + busy_ms)
        if start + busy_ms < end:
            job.sample(20, start + busy_ms, end, running=False)

    return work


def test_a_pool_with_one_long_task_names_that_task():
    [finding] = findings(pool_worker(3000), pool_worker(1000), ranks=[0, 0])
    assert (finding.cause, finding.user_where) == ("long task", "/job/clean.py:10")
    assert finding.saving[1] == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize(
    "workers",
    [[pool_worker(3000), pool_worker(2800)], [pool_worker(3000), pool_worker(2000, 6000, 4000)]],
    ids=["even", "two pools of one"],
)
def test_other_pools_have_no_long_task(workers):
    assert "long task" not in causes(findings(*workers, ranks=[0, 0]))


def padded(longest, tokens, shapes="8,128,256;8,128,256"):
    def train(job):
        for _ in job.steps():
            counts = {"sequences": 8, "width": 128, "longest": longest, "tokens": tokens}
            job.rows.add_row("padding", time_ns=round(job.now * MS), source="labels", **counts)
            job.span("aten::mul", "op", 40, shapes=shapes)
            job.span("aten::_softmax", "op", 40, shapes=shapes.replace("128,256", "4,128,128"))
            job.span("aten::mul", "op", 20, shapes="128,256;128,256")  # weights

    return [each for each in findings(train) if each.kind == "padding"]


def test_padding_to_the_longest_saves_attention_by_the_square():
    finding = only(padded(64, 400), "fixed width")
    saved = 0.4 * (1 - 1 / 2) + 0.4 * (1 - 1 / 4)
    assert finding.saving == pytest.approx((0.8 * saved, saved + KNOCK_ON * saved * (1 - saved)))
    assert finding.text.startswith("61% of the tokens are padding")


def test_padding_that_the_longest_needs_or_that_no_operator_gets():
    assert causes(padded(128, 300)) == ["uneven lengths"]
    assert padded(128, 800) == []
    assert padded(32, 200, shapes="200,256;200,256") == []


def accumulating(reduces, *, hook=ACCUMULATES, sites=(10,) * 4, has_a_gpu=False):
    def train(job):
        job.stack(10, ("/job/train.py", 15, "train"))
        job.stack(20, ("/job/train.py", 16, "train"))
        if has_a_gpu:
            on_a_gpu(job)
        for _ in job.steps():
            for is_reduced, site in zip(reduces, sites, strict=False):
                job.span("DistributedDataParallel.forward", "range", 0.01, site=site)
                product = job.span("aten::mm", "op", 10, shapes=PRODUCT)
                if has_a_gpu:
                    job.span("gemm", "kernel", 9.9, at=job.now - 9.9, parent=product, device=0)
                if not is_reduced:
                    continue
                node = job.span(hook, "op", 0.02)
                call = job.span("c10d::allreduce_", "op", 0.01, at=job.now - 0.01, parent=node)
                if has_a_gpu:
                    job.span("ncclAllReduce", "communication", 15, parent=call, device=0)
                    job.span("cudaStreamSynchronize", "api", 15)
                else:
                    job.span("gloo:all_reduce", "communication", 15)
            job.span("Optimizer.step#SGD.step", "range", 0.01)

    return findings(train, train)


@pytest.mark.parametrize("has_a_gpu", [False, True])
def test_gradients_that_are_reduced_in_every_micro_batch(has_a_gpu):
    every = accumulating([True] * 4, has_a_gpu=has_a_gpu)
    finding = only(every, "gradient sync")
    assert (finding.kind, finding.user_where) == ("optimizer", "/job/train.py:15")
    assert finding.share == pytest.approx(0.45, abs=0.01) and "no_sync" in finding.advice
    assert finding.saving[0] < 0.44 < finding.saving[1] and "communication" not in causes(every)


@pytest.mark.parametrize(
    ("reduces", "options"),
    [
        ([False, False, False, True], {}),
        ([True] * 4, {"hook": f"{NODE}_CopyToModelParallelRegionBackward"}),
        ([True] * 2, {"sites": (10, 20)}),
    ],
    ids=["no_sync", "tensor parallelism", "two models"],
)
def test_reductions_that_are_needed(reduces, options):
    assert "gradient sync" not in causes(accumulating(reduces, **options))


@pytest.mark.parametrize("hit_at", [0, None])
def test_a_function_that_runs_uncompiled_after_the_recompile_limit(hit_at):
    def train(job):
        job.stack(10, ("/job/model.py", 12, "Net.attend"))
        if hit_at is not None:
            place = {"file": "/job/model.py", "line": 11, "function": "attend"}
            job.rows.add_row("torch_compiles", time_ns=hit_at, event="recompile limit", **place)
        for _ in job.steps():
            job.span("aten::_softmax", "op", 60, shapes="512,512", site=10)
            job.span("aten::_softmax", "op", 40, shapes="512,512")

    told = [(n.user_where, n.share) for n in findings(train) if n.cause == "recompile limit"]
    assert told == [("/job/model.py:11", 0.6)] * (hit_at is not None)


@pytest.mark.parametrize("do_hooks_grow", [True, False])
def test_hooks_that_pile_up_are_traced_to_a_collective(do_hooks_grow):
    def train(job):
        job.stack(10, ("/job/train.py", 22, "train"))
        for step in job.steps(40):
            job.span("aten::mm", "op", 5)
            job.sample(10, job.now - 0.01, job.now)
            whole = job.span("backward", "range", 2 + step)
            hooks_ms = 0.1 + step / 4 * do_hooks_grow
            job.span(ACCUMULATES, "op", hooks_ms, at=job.now - 2 - step, parent=whole)
            job.span("c10d::broadcast_", "op", 0.1, site=10)

    told = [(n.kind, n.user_where) for n in findings(train) if "Hooks pile up" in n.text]
    assert told == [("slowdown", "/job/train.py:22")] * do_hooks_grow
