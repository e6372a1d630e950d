"""A made-up run of any length, whose device runs kernels faster than its host launches them."""

import numpy as np

from collector.protocol.packets import Goodbye, Label, Labels, Spans
from collector.vocabulary.kinds import NONE

PERIOD_NS, KERNEL_NS = 20_000, 5_000
LABELS = OPERATOR, LAUNCH, KERNEL, STEP = (
    Label(id=0, name="aten::mm", kind="op", shapes="8,8;8,8", dtypes="float;float"),
    Label(id=1, name="cudaLaunchKernel", kind="api"),
    Label(id=2, name="gemm", kind="kernel"),
    Label(id=3, name="step", kind="step"),
)


def record(service, name, rounds, calls, *, has_steps):
    """Each round has so many calls. A call is an operator, its launch and its kernel."""
    with service.raw_client(name) as client:
        client.send(Labels(labels=LABELS))
        for number in range(rounds):
            for spans in spans_of_round(number, calls, number if has_steps else NONE):
                client.send(spans)
        client.send(Goodbye())
        client.wait_closed(600)
        return client.welcome.path


def spans_of_round(number, calls, step):
    call = number * calls + np.arange(calls)
    start, ids = call * PERIOD_NS, len(LABELS) * call

    def spans(label, start_ns, duration_ns, parent, device=NONE):
        columns = {"label": label.id, "start_ns": start_ns, "duration_ns": duration_ns}
        columns |= {"id": ids[: len(start_ns)] + label.id, "parent": parent, "device": device}
        columns |= {"step": step, "thread": 1 if device == NONE else NONE}
        return Spans(**{key: np.full(len(start_ns), each) for key, each in columns.items()})

    yield spans(LAUNCH, start + 9_000, 4_000, ids + OPERATOR.id)
    yield spans(OPERATOR, start, 19_000, NONE)
    yield spans(KERNEL, start + 13_000, KERNEL_NS, ids + LAUNCH.id, device=0)
    if step != NONE:
        yield spans(STEP, start[:1], calls * PERIOD_NS, NONE)
