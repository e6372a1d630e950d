"""Made-up runs for the rules of `why`. Times are in ms."""

import collections
import uuid
from pathlib import Path

import numpy as np
from collector.handlers.profiler import stable_hash

import collector
from collector.analysis.reading.dataset import Dataset
from collector.analysis.views.why import explain
from collector.store import layout
from collector.store.budget import StoreLimits
from collector.store.part import Part
from collector.store.reader import RunFolder
from collector.vocabulary.clients import ClientRecord

MS = 1_000_000
MIB = 1 << 20


def job(*, steps=40, work=10, load=0, wait=0, memory=500, shapes="8,8;8,8", more=None):
    """Steps of a wait for data, one operator and an all-reduce.

    Each argument is a value, or a function of the step. `more` gives other parts, each as its
    name, its kind and its length.
    """

    def run(client):
        at = 0
        for step in range(steps):

            def now(value, step=step):
                return value(step) if callable(value) else value

            parts = [("enumerate(DataLoader)#next", "range", now(load)), *(now(more) or ())]
            parts += [
                ("aten::mm", "op", now(work)),
                ("gloo:all_reduce", "communication", now(wait)),
            ]
            parts = [(name, kind, round(ms * MS)) for name, kind, ms in parts if ms]
            client.add_spans("step", [at], sum(each[2] for each in parts), kind="step", step=step)
            client.add_memory(now(memory) * MIB, time_ns=at)
            for name, kind, ns in parts:
                own = now(shapes) if name == "aten::mm" else ""
                client.add_spans(name, [at], ns, kind=kind, step=step, shapes=own)
                at += ns

    return run


def written(*processes, ranks=None):
    """A run with a process for each function, written with no service. Ranks count from 0."""
    folder = Path(f"run-{uuid.uuid4().hex}")
    layout.create_run(folder, "run")
    part = Part(folder, StoreLimits(), None)
    for at, work in enumerate(processes):
        work(rows := _Rows())
        part.owe("labels", part.batch("labels", list(rows.labels.values())))
        record = ClientRecord(
            client=stable_hash(folder.name) // 2 + at,
            rank=ranks[at] if ranks else at,
            state="closed",
            **rows.record,
        )
        record.spans_recorded = record.spans_stored = len(rows.tables["spans"])
        batches = [
            (name, part.batch(name, [{"client": record.client} | row for row in table]))
            for name, table in rows.tables.items()
            if table
        ]
        part.commit(batches, record)
    part.close()
    return collector.open_run(folder)


class _Rows:
    """Takes what a client would, and keeps it as rows."""

    def __init__(self):
        self.tables, self.labels = collections.defaultdict(list), {}
        self.record = {}  # more fields of its ClientRecord

    def add_row(self, table, **row):
        self.tables[table].append(row)

    def add_memory(self, size_bytes, time_ns):
        self.add_row("memory", size_bytes=size_bytes, time_ns=time_ns, component="process")

    def add_spans(
        self, name, starts, lengths, *, kind="kernel", shapes=None, step=None, device=None
    ):
        label = stable_hash(f"{name} {kind} {shapes}")
        self.labels[label] = {"label": label, "name": name, "kind": kind, "shapes": shapes or None}
        for start, length, number in np.broadcast(starts, lengths, step):
            where = {"step": number, "device": device, "thread": 1 if device is None else None}
            about = {"label": label, "id": len(self.tables["spans"]), "unfinished": False}
            self.add_row("spans", start_ns=start, duration_ns=length, **where, **about)


def answer_of(*runs):
    view = explain(Dataset([RunFolder(run.path) for run in runs]))
    assert view.answer.failures == {}
    return view


def findings_of(*runs):
    return answer_of(*runs).answer.findings
