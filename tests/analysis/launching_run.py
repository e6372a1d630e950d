"""A made-up run of any length, whose device runs kernels faster than its host launches them."""

import uuid

import numpy as np

from collector.protocol.packets import Goodbye, Label, Labels, Spans
from collector.vocabulary.kinds import NONE

PERIOD_NS, KERNEL_NS = 20_000, 5_000
LABELS = OPERATOR, LAUNCH, KERNEL, STEP, DATA = (
    Label(id=0, name="aten::mm", kind="op", shapes="8,8;8,8", dtypes="float;float"),
    Label(id=1, name="cudaLaunchKernel", kind="api"),
    Label(id=2, name="gemm", kind="kernel"),
    Label(id=3, name="step", kind="step"),
    Label(id=4, name="enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", kind="range"),
)


def record(service, rounds, calls, *, has_steps, wait_ns=lambda _: 0):
    """Each round may wait for data, and has calls: an operator, its launch and its kernel."""
    with service.raw_client(f"launching-{uuid.uuid4()}") as client:
        client.send(Labels(labels=LABELS))
        at_ns = 0
        for number in range(rounds):
            step = number if has_steps else NONE
            for spans in spans_of_round(number, calls, step, at_ns, wait_ns(number)):
                client.send(spans)
            at_ns += wait_ns(number) + calls * PERIOD_NS
        client.send(Goodbye())
        client.wait_closed(600)
        return client.welcome.path


def spans_of_round(number, calls, step, at_ns, wait_ns):
    start = at_ns + wait_ns + np.arange(calls) * PERIOD_NS
    ids = len(LABELS) * (number * calls + np.arange(calls))

    def spans(label, start_ns, duration_ns, parent, device=NONE):
        columns = {"label": label.id, "start_ns": start_ns, "duration_ns": duration_ns}
        columns |= {"id": ids[: len(start_ns)] + label.id, "parent": parent, "device": device}
        columns |= {"step": step, "thread": 1 if device == NONE else NONE}
        return Spans(**{key: np.full(len(start_ns), each) for key, each in columns.items()})

    if wait_ns:
        yield spans(DATA, [at_ns], wait_ns, NONE)
    yield spans(LAUNCH, start + 9_000, 4_000, ids + OPERATOR.id)
    yield spans(OPERATOR, start, 19_000, NONE)
    yield spans(KERNEL, start + 13_000, KERNEL_NS, ids + LAUNCH.id, device=0)
    if step != NONE:
        yield spans(STEP, [at_ns], wait_ns + calls * PERIOD_NS, NONE)
