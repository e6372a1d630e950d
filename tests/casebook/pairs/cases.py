"""The pairs, and how one is run and judged. The right answers are model-labelled."""

import json
import linecache
import subprocess
import sys
from typing import NamedTuple

from collector.formats.cpuinfo import processor
from tests.gpu.checks import environment
from tests.support import cli, cli_json

WIDEST = 0.3
# Two timings of one job differ by this share of its time, so a range is missed only beyond it.
TIMING_ERROR = 0.01


class Pair(NamedTuple):
    """`job` is a module of this package and a function in it. The flaw's line ends with `mark`."""

    job: str
    kind: str
    cause: str
    mark: str = "# cause"
    needs: frozenset[str] = frozenset()  # any of these features of the CPU
    lacks: frozenset[str] = frozenset()
    ranks: int = 1

    @property
    def shows_here(self):
        features = processor().features
        return not self.lacks & features and (not self.needs or bool(self.needs & features))


_BFLOAT16 = frozenset(["avx512_bf16", "amx_bf16"])
_FLOAT16 = frozenset(["avx512_fp16", "amx_fp16", "asimdhp"])
PAIRS = [
    Pair("operators.attention_by_hand", "attention", "by hand"),
    Pair("operators.attention_by_einsum", "attention", "by hand"),
    Pair("operators.attention_with_dropout", "attention", "math kernel"),
    Pair("operators.attention_in_three_dimensions", "attention", "math kernel"),
    Pair("operators.gelu_by_hand", "fusion", "chains"),
    Pair("operators.tanh_gelu_by_hand", "fusion", "chains"),
    Pair("operators.layer_norm_by_hand", "fusion", "chains"),
    Pair("operators.adam_loops", "optimizer", "passes", "# the update"),
    Pair("operators.adamw_over_many_tensors", "optimizer", "passes", "# the update"),
    Pair("operators.dense_embedding", "optimizer", "dense embedding"),
    Pair("operators.float64_from_numpy", "precision", "float64"),
    Pair("operators.stray_float64", "precision", "float64"),
    Pair("operators.float16_on_a_cpu", "precision", "no float16", lacks=_FLOAT16),
    Pair("operators.channels_first", "layout", "channels_first", needs=_BFLOAT16),
    Pair("operators.needless_contiguous", "layout", "reordering"),
    Pair("operators.odd_vocabulary", "alignment", "odd size", needs=_BFLOAT16),
    Pair("settings.anomaly_mode", "setting", "anomaly mode"),
    Pair("settings.anomaly_block", "setting", "anomaly mode"),
    Pair("settings.too_many_threads", "setting", "threads"),
    Pair("settings.workers_on_one_core", "setting", "affinity"),
    Pair("settings.one_long_task", "setting", "long task"),
    Pair("settings.padded_ids", "padding", "fixed width"),
    Pair("settings.padded_with_a_mask", "padding", "fixed width"),
    Pair("settings.padded_labels", "padding", "fixed width"),
    Pair("settings.uneven_lengths", "padding", "uneven lengths"),
    Pair("settings.ddp_without_no_sync", "optimizer", "gradient sync", ranks=2),
    Pair("settings.fsdp_always_reduces", "optimizer", "gradient sync", ranks=2),
]


def _command(pair, *arguments):
    launcher = []
    if pair.ranks > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={pair.ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher, "-m", "tests.casebook.pairs.job", pair.job, *arguments]


def _variables():
    return environment(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")


def finding_of(pair, folder, form):
    """Records the `flawed` or the `fixed` form, and gives its finding of the pair's cause."""
    done = cli("run", "-o", form, "--", *_command(pair, form), cwd=folder, env=_variables())
    assert "a hook failed" not in done.stderr, done.stderr
    findings = cli_json("why", folder / form)["findings"]
    return next((n for n in findings if (n["kind"], n["cause"]) == (pair.kind, pair.cause)), None)


def is_placed(pair, finding):
    path, _, number = (finding["user_where"] or ":0").rpartition(":")
    return not pair.mark or linecache.getline(path, int(number)).rstrip().endswith(pair.mark)


def measured_saving(pair):
    """Without collector."""
    done = subprocess.run(_command(pair, "both"), env=_variables(), capture_output=True, check=True)
    flawed, fixed = json.loads(done.stdout)
    return 1 - fixed / flawed
