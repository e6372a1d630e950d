"""Which NaN is reported, whom it is blamed on, and why it arose. Each job runs in this process."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from collector.analysis.numerics.nans import search_of
from collector.analysis.reading.dataset import Dataset
from collector.store.reader import RunFolder
from tests.support import cli, refused, rows

LEVELS = ["op", "module", "step"]


@pytest.fixture
def searched(recorded):
    def search(job, **options):
        return search_of(Dataset([RunFolder(recorded(job, find_nan=True, **options).path)]))

    return search


@pytest.fixture
def first(searched):
    return lambda job, **options: searched(job, **options).found[0]


class Net(nn.Module):
    """`middle` is given the hidden values and the number of the call."""

    def __init__(self, middle):
        super().__init__()
        self.a, self.b, self.middle, self.calls = nn.Linear(4, 4), nn.Linear(4, 4), middle, -1

    def forward(self, x):
        self.calls += 1
        return self.b(self.middle(self.a(x), self.calls))


def training(middle=lambda x, _: x, *, loss=lambda y, _: y.square().mean(), steps=4, rate=0.01):
    def job():
        net = Net(middle)
        optimizer = torch.optim.SGD(net.parameters(), rate)
        for step in range(steps):
            loss(net(torch.randn(8, 4)), step).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1e30)
            optimizer.step()
            optimizer.zero_grad()

    return job


class Accuracy(nn.Module):
    def forward(self, y):
        return torch.zeros(2) / torch.zeros(2)


@pytest.mark.parametrize("level", LEVELS)
def test_a_harmless_nan_is_a_footnote_and_the_search_goes_on(searched, level):
    def loss(y, step):
        Accuracy()(y).nansum()
        return (y.abs() * (1 if step < 2 else -1)).sqrt().mean()

    search = searched(training(loss=loss), level=level)
    [found], [footnote] = search.found, search.footnotes
    assert (found.step, found.reached) == (2, "loss")
    assert found.operator == ("aten::sqrt" if level == "op" else "loss")
    assert (footnote.step, footnote.module) == (0, "Accuracy")


def test_a_run_with_only_footnotes_is_clean_and_shows_them(recorded):
    run = recorded(training(lambda x, _: x + (x.detach() / 0).clamp(-1, 1)), find_nan=True)
    said = cli("nan", run.path).stdout
    assert "No NaN or Inf that matters" in said and "aten::div made an Inf" in said
    assert [each for each in run.findings if each.kind == "nan"] == []


def test_a_new_nan_is_not_blamed_on_a_missing_value_beside_it(first):
    def loss(y, step):
        target = torch.ones(8, 4)
        target[0, 0] = float("nan")
        target[1, 1] = -1 if step == 2 else 1
        return y.mean() + target.log()[1:].sum()

    found = first(training(loss=loss))
    assert (found.operator, found.step, found.cause) == ("aten::log", 2, "made")


def test_a_masked_nan_that_comes_back_in_the_gradients_is_explained(first):
    found = first(training(lambda x, _: torch.where(x > 0, x.sqrt(), 0)))
    assert (found.operator, found.reached) == ("aten::sqrt", "gradients")
    assert "The loss was finite" in found.detail


def test_a_loss_that_the_job_itself_rejects_is_reported(first):
    def job():
        net = nn.Linear(4, 4)
        for sign in (1, -1, 1):
            loss = (net(torch.ones(4)).abs() * sign).log().mean()
            if loss.isfinite():
                loss.backward()

    found = first(job)
    assert found.operator == "aten::log" and "no backward pass followed" in found.detail


def test_a_term_that_the_job_leaves_out_of_its_loss_is_not(searched):
    def loss(y, _):
        term = y[y > 1e9].mean()
        return y.square().mean() + (0 if term.isnan() else term)

    assert searched(training(loss=loss)).found == []


@pytest.mark.parametrize("level", LEVELS)
def test_a_buffer_that_overflows_is_found(first, level):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).half()
    found = first(lambda: model((torch.randn(16, 8) * 5000).half()), level=level)
    assert (found.tensor, found.module) == ("1.running_var", "1")
    assert "overflowed float16" in found.reason


def test_a_module_that_gets_its_parameters_later_is_a_model_from_then_on(first):
    model = nn.Sequential()

    def job():
        model(torch.ones(2))
        model.append(nn.Linear(8, 8).half()).append(nn.BatchNorm1d(8).half())
        model((torch.randn(16, 8) * 5000).half())

    assert first(job, level="step").tensor == "1.running_var"


@pytest.mark.parametrize("level", LEVELS)
def test_what_a_model_starts_with_and_never_spreads_is_no_alarm(searched, level):
    def job():
        net = Net(lambda x, _: (x + net.mask + net.moves).softmax(-1))
        net.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        net.register_buffer("least_so_far", torch.tensor(torch.inf))
        net.moves = nn.Parameter(torch.tensor([-torch.inf, 0, 0, 0]))
        net.unused = nn.Parameter(torch.full((2,), torch.nan))
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(2):
            net(torch.ones(2, 4)).sum().backward()
            optimizer.step()

    search = searched(job, level=level)
    assert search.found == [] and "the buffers" in search.checked and "state" in search.checked


@pytest.mark.parametrize("level", LEVELS)
def test_a_nan_in_the_weights_is_not_blamed_on_the_data(first, level):
    net = Net(lambda x, _: x)
    net.b.weight.data[1, 2] = torch.nan
    found = first(lambda: net(torch.ones(2, 4)), level=level)
    assert found.cause == "weights" and "b.weight" in found.detail


@pytest.mark.parametrize("level", ["op", "step"])
@pytest.mark.parametrize("foreach", [False, True])
def test_an_eps_that_float16_cannot_hold_is_named_with_its_parameter(first, level, foreach):
    def job():
        model = nn.ModuleDict({"scale": nn.Linear(4, 4), "embed": nn.Embedding(10, 4)}).half()
        optimizer = torch.optim.AdamW(model["embed"].parameters(), foreach=foreach)
        model["embed"](torch.tensor([1])).sum().backward()
        optimizer.step()

    found = first(job, level=level)
    assert (found.tensor, found.optimizer) == ("embed.weight", "AdamW")
    assert "`eps` is 1e-08, and that is 0 in float16" in found.reason
    assert found.history is None  # weights that are Inf have not grown


def test_an_optimizers_state_that_overflows_is_found(first):
    def job():
        model = nn.Linear(2, 1).half()
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
        model(torch.full((2,), 1e4).half()).backward()
        optimizer.step()

    found = first(job)
    assert found.tensor == "exp_avg_sq of Linear.weight" and "overflowed float16" in found.reason


class Root(torch.autograd.Function):
    """Like an extension's kernel, it writes to fresh memory where no operator sees it."""

    @staticmethod
    def forward(ctx, x):
        ctx.root = torch.empty_like(x)
        with np.errstate(all="ignore"):
            np.sqrt(x.detach().numpy(), out=ctx.root.numpy())
        return ctx.root.clone()

    @staticmethod
    def backward(ctx, gradient):
        with np.errstate(all="ignore"):
            return torch.from_numpy(gradient.numpy() / (2 * ctx.root.numpy()))


root = Root.apply  # bound before anything is recorded


@pytest.mark.parametrize(("factor", "operator"), [(-1, "Root"), (0, "RootBackward")])
def test_a_custom_function_is_named(first, factor, operator):
    found = first(training(lambda x, _: root(x.abs() * factor)))
    assert (found.operator, found.cause, found.module) == (operator, "made", "Net")
    assert "root(x.abs()" in found.source


def test_what_no_operator_wrote_is_called_neither_data_nor_unwritten(first):
    def middle(x, _):
        out = torch.zeros_like(x)
        out.numpy()[0, 0] = np.nan
        return x + out

    found = first(training(middle))
    assert (found.cause, found.operator) == ("own code", "Net") and "aten::add" in found.detail


class Kernel(nn.Module):
    """Computes as an extension does: into a tensor, with no operator."""

    def __init__(self, then):
        super().__init__()
        self.then, self.part = then, nn.Linear(4, 4)

    def forward(self, x):
        out = torch.zeros_like(x)
        with np.errstate(invalid="ignore"):
            np.sqrt(x.detach().numpy(), out=out.numpy())
        return self.then(self, out)


@pytest.mark.parametrize(
    ("then", "line"),
    [
        (lambda _, out: out, "def forward(self, x)"),
        (lambda kernel, out: kernel.part(out), "kernel.part(out)"),
        (lambda _, out: out * 2, "out * 2"),
    ],
    ids=["returns it", "hands it on", "reads it"],
)
def test_the_module_whose_own_kernel_wrote_a_nan_is_named(first, then, line):
    net = nn.Sequential(nn.Identity(), Kernel(then), nn.Identity(), nn.Linear(4, 1))
    found = first(lambda: net(-torch.ones(2, 4)))
    assert (found.cause, found.operator, found.module) == ("own code", "1", "1")
    assert line in found.source and "module 1 wrote a NaN" in found.headline()


def test_a_kernel_that_only_passes_a_nan_on_is_not_blamed(first):
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    net = nn.Sequential(Root(), Kernel(lambda _, out: out), nn.Linear(4, 1))
    assert first(lambda: net(-torch.ones(2, 4))).operator == "aten::sqrt"
    assert first(lambda: net[1:](torch.full((2, 4), np.nan))).cause == "data"


class Batch:
    def __init__(self, x):
        self.x = x

    @property
    def size(self):
        raise AssertionError("the job's code must not run")


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.part = read, nn.Linear(4, 1)

    def forward(self, given):
        return self.part(self.read(self, given) * 2)


@pytest.mark.parametrize(
    ("way", "cause"),
    [("object", "data"), ("slots", "unseen"), ("attribute", "unseen"), ("closure", "unseen")],
)
def test_a_module_is_not_blamed_for_a_nan_that_reached_it_some_other_way(first, way, cause):
    bad, good = torch.full((4,), np.nan), torch.ones(4)
    net, given = {
        "object": (Reads(lambda _, batch: batch.x), Batch(bad)),
        "slots": (Reads(lambda _, batch: batch.x), Slotted(bad)),
        "attribute": (Reads(lambda net, _: net.scale), good),
        "closure": (Reads(lambda *_: bad), good),
    }[way]
    net.scale = bad if way == "attribute" else good
    assert first(lambda: net(given)).cause == cause


def test_outside_every_module_a_nan_that_no_operator_wrote_is_unseen(first):
    def loss(y, _):
        return (y + torch.from_numpy(np.full(4, np.nan, np.float32))).sum()

    assert first(training(loss=loss)).cause == "unseen"


@pytest.mark.parametrize("transform", ["grad", "vmap of grad"])
def test_it_is_followed_through_torch_func(first, transform):
    gradient = torch.func.grad(lambda x: (x * 0).sqrt().sum())
    function = gradient if transform == "grad" else torch.func.vmap(gradient)
    found = first(lambda: function(torch.ones(3, 2)))
    assert (found.operator, found.node, found.reached) == (
        "aten::div",
        "SqrtBackward0",
        "gradients",
    )


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_backward_pass_on_another_thread_finds_its_forward_operator(first, is_reentrant):
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def middle(x, _):
        return checkpoint(block, x + torch.sqrt(x * 0), use_reentrant=is_reentrant)

    def job():
        net = Net(middle)
        thread = threading.Thread(target=net(torch.ones(2, 4)).sum().backward)
        thread.start()
        thread.join()

    found = first(job)
    assert (found.module, found.forward_operator) == ("Net", "aten::sqrt")


def test_a_library_line_comes_with_the_users_own(first, tmp_path):
    library = {}
    code = compile("def scale(x): return x / 0", tmp_path / "site-packages/layers.py", "exec")
    exec(code, library)
    found = first(training(lambda x, _: library["scale"](x)))
    assert "layers.py:1" in found.source and 'library["scale"](x)' in found.own_source


HALF = torch.full((2, 2), 300.0).half()
MASKED = torch.tensor([[0.0, 1.0], [-torch.inf, -torch.inf]])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2) / torch.tensor([1.0, 0.0]), "The denominator is zero at [1]."),
        (lambda: torch.tensor([1.0, -2.0]).log(), "log of a negative number: -2 at [1]"),
        (lambda: torch.tensor([-8.0]) ** (1 / 3), "root of a negative number: -8"),
        (lambda: torch.tensor([1.0000001]).acos(), "acos was given 1.00000012"),
        (lambda: MASKED.softmax(-1), "row at [1, :] of the softmax's input is all -inf"),
        (lambda: MASKED * 0, "It computed -inf * 0 at [1, 0]"),
        (lambda: F.cross_entropy(torch.ones(2, 3), torch.full((2,), -100)), "Every label is ignor"),
        (lambda: HALF @ HALF, "overflowed float16, whose largest value is 65,504"),
        (lambda: torch.tensor([7e4]).half(), "The value 70,000 at [0] overflowed float16"),
        (lambda: torch.tensor([100.0]).bfloat16().exp(), "overflowed bfloat16"),
        (lambda: F.normalize(HALF * 0), "`eps` is 1e-12, and that is 0 in float16"),
        (lambda: torch.ones(0, 3).mean(), "the mean of no values"),
        (lambda: torch.ones(3, 1).std(1), "the variance of a single value"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_the_reason_is_given_in_words(first, make, words):
    found = first(make)
    assert words in found.reason and "Whether it matters is not known" in found.detail


def test_an_eps_is_not_blamed_for_other_zeros(first):
    def job():
        return HALF + 1e-8, HALF / (HALF * 0)

    assert first(job).reason == "The denominator is zero at [0, 0]."


@pytest.mark.parametrize("level", LEVELS)
def test_growing_gradients_are_kept_before_they_are_clipped_and_their_module_is_named(first, level):
    def job():
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        optimizer, batch = torch.optim.SGD(model.parameters(), 1e-4), torch.randn(8, 4)
        for each in model[1].parameters():
            each.register_hook(
                lambda grad: grad * (10.0 ** max(step - 9, 0) if step < 13 else np.inf)
            )
        for step in range(14):  # noqa: B007
            model(batch).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

    found = first(job, level=level)
    assert (found.step, found.history) == (13, "Gradients of `1` grew 1,000-fold from step 10.")


def test_a_learning_rate_that_is_too_high_is_named(first):
    assert (
        "learning rate that is too high. It was 30." in first(training(steps=30, rate=30)).history
    )


def test_a_spike_is_a_finding_though_nothing_became_nan(recorded):
    job = training(lambda x, call: x * (30 if call == 12 else 1), steps=16, rate=1e-5)
    run = recorded(job, find_nan=True, level="step")
    [spike] = [each for each in run.findings if each.kind == "loss spike"]
    assert spike.steps == (12,) and spike.text in cli("nan", run.path).stdout
    assert [row["step"] for row in rows(run, "step_losses")] == list(range(16))


@pytest.mark.parametrize("level", LEVELS)
def test_a_job_with_nothing_to_check_says_so(recorded, level):
    run = recorded(lambda: torch.arange(5) * 2, find_nan=True, level=level)
    said = refused("nan", run.path)
    assert "floating-point" in said and "--find-nan" not in said


def test_a_division_by_zero_is_no_overflow_for_a_scaler_to_skip(first):
    def job():
        net, scaler = Net(lambda x, _: x + (x * 0).sqrt()), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        scaler.scale(net(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)

    assert first(job).node == "SqrtBackward0"


@pytest.mark.parametrize("level", ["op", "step"])
def test_weights_that_go_bad_after_the_last_update_are_found(first, level):
    net = nn.Linear(4, 4)

    def job():
        net(torch.ones(4)).sum().backward()
        net.weight.data.div_(0)

    assert first(job, level=level).tensor == "Linear.weight"


def test_a_nan_that_was_cleaned_away_is_not_blamed(first):
    def middle(x, _):
        cleaned = torch.tensor([1.0, -1, 1, 1]).log().nan_to_num_()
        cleaned.numpy()[0] = np.nan
        return x + cleaned

    assert first(training(middle)).cause == "own code"


def test_a_nan_that_was_a_python_number_points_to_the_scalar_before_it(first):
    found = first(training(lambda x, _: x * (torch.zeros(()) / 0).item()))
    assert found.cause == "constant" and "the one that aten::div made" in found.detail
