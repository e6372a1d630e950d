"""A made-up job on a device, run event by event and stored as a run. Times are in microseconds.

A job is a function that takes one step on a `Machine`. Each of its calls has its true line.
"""

import collections
import inspect
import json
import linecache
import uuid
from pathlib import Path

from collector.handlers.profiler import stable_hash

import collector
from collector.analysis.findings.answer import answer
from collector.analysis.model.model import Model
from collector.store import layout
from collector.store.budget import StoreLimits
from collector.store.part import Part
from collector.vocabulary.clients import ClientRecord

US, SAMPLE_NS = 1000, 10_000_000
LATENCY_US = 10  # from a device's last task to the end of a wait for it
PAGEABLE_GBPS, PINNED_GBPS = 6, 25


class Machine:
    """A host and a queue. A trace has the runtime's calls, and a live run has samples instead."""

    def __init__(self, *, is_trace=False, has_shapes=True, has_driver_calls=True, device=None):
        self.is_trace, self._has_shapes, self._has_driver_calls = (
            is_trace,
            has_shapes,
            has_driver_calls,
        )
        self.rows, self.labels, self._stacks = collections.defaultdict(list), {}, {}
        self.host_ns = self.device_ns = SAMPLE_NS
        if device:
            self.rows["facts"].append({"name": "settings", "value": json.dumps({"device": device})})
        self.step, self._open, self._ends = 0, [], []

    def take(self, job, steps):
        """Returns the time of a step, once the job has settled."""
        for self.step in range(steps):
            start_ns, low_ns = self.host_ns, self.device_ns
            job(self)
            self._span("step", "step", start_ns, self.host_ns - start_ns)
            self._ends.append(max(self.host_ns, self.device_ns))
            if not self.is_trace:
                window = {"time_ns": low_ns, "duration_ns": self.device_ns - low_ns}
                self.rows["windows"].append(window | {"step": self.step})
                traced = {"time_ns": start_ns, "duration_ns": self.host_ns - start_ns}
                self.rows["traced"].append(traced | {"tracer": "cupti"})
        return self._ends[-1] - self._ends[-2]

    def python(self, us):
        self.host_ns += round(us * US)

    def load(self, us):
        self._call("enumerate(DataLoader)#next", self.python, us, kind="range")

    def launch(self, host_us, kernel_us, name="aten::mm", mallocs_us=0, retry_us=0):
        def work():
            if retry_us:
                self._free(retry_us)
            if mallocs_us:
                self._driver("cudaMalloc", self.python, mallocs_us)
            self._api(
                "cudaLaunchKernel", lambda: (self.python(host_us), self._task("gemm", kernel_us))
            )

        self._call(name, work, shapes="64,64;64,64")

    def make(self, name, elements, us):
        """A tensor on the host."""
        self._call(name, lambda: self._call("aten::normal_", self.python, us, shapes=f"{elements}"))

    def on_host(self, name, elements, us=2):
        self._call(name, self.python, us, shapes=f"{elements}" if elements else "")

    def copy(self, elements, direction="HtoD", *, is_pinned=False):
        memory, us = ("Pinned", PINNED_GBPS) if is_pinned else ("Pageable", PAGEABLE_GBPS)
        ends = f"{memory} -> Device" if direction == "HtoD" else f"Device -> {memory}"
        shapes = f"{elements};{elements}"

        def work():
            self.python(5)
            self._task(f"Memcpy {direction} ({ends})", 2 + 4 * elements / us / US, shapes)
            if not is_pinned or direction == "DtoH":
                self._wait()

        inner = ("aten::copy_", self._api, "cudaMemcpyAsync", work)
        self._call("aten::to", lambda: self._call(*inner, shapes=shapes), shapes=f"{elements}")

    def item(self):
        def work():
            self._api("cudaMemcpyAsync", lambda: self._task("Memcpy DtoH (Device -> Pinned)", 2))
            self._api("cudaStreamSynchronize", self._wait)

        self._call("aten::item", self._call, "aten::_local_scalar_dense", work)

    def synchronize(self):
        self._sampled("synchronize", self._api, "cudaDeviceSynchronize", self._wait)

    def empty_cache(self, us):
        self._sampled("empty_cache", self._free, us)

    def _free(self, us):
        self._driver("cudaFree", lambda: (self._wait(), self.python(us)))

    def _wait(self):
        self.host_ns = max(self.host_ns, self.device_ns) + LATENCY_US * US

    def _task(self, name, us, shapes=None):
        start_ns = max(self.host_ns, self.device_ns)
        self.device_ns = start_ns + round(us * US)
        kind = "memcpy" if name.startswith("Memcpy") else "kernel"
        self._span(name, kind, start_ns, round(us * US), shapes, shapes and "aten::copy_")

    def _api(self, name, work, *arguments):
        self._call(name, work, *arguments, kind="api") if self.is_trace else work(*arguments)

    def _driver(self, name, work, *arguments):
        self._call(name, work, *arguments, kind="api") if self._has_driver_calls else work(
            *arguments
        )

    def _sampled(self, function, work, *arguments):
        """A call of Python's outside operators, which samples meet at fixed times."""
        start_ns = self.host_ns
        work(*arguments)
        first, last = start_ns // SAMPLE_NS, self.host_ns // SAMPLE_NS
        if last > first and not self.is_trace:
            since_ns = max(start_ns, first * SAMPLE_NS)
            row = {"time_ns": since_ns, "duration_ns": last * SAMPLE_NS - since_ns, "thread": 1}
            row |= {"step": self.step, "running": True, "native": True}
            stack = self._stack(
                "/lib/site-packages/torch/cuda/memory.py", 1, function, self._site()
            )
            self.rows["python_samples"].append(row | {"stack": stack})

    def _call(self, name, work, *arguments, kind="op", shapes=None):
        self._open.append(row := self._span(name, kind, self.host_ns, 0, shapes))
        work(*arguments)
        self._open.pop()
        row["duration_ns"] = row["self_ns"] = self.host_ns - row["start_ns"]

    def _span(self, name, kind, start_ns, duration_ns, shapes=None, origin=None):
        shapes = shapes if self._has_shapes else None
        label = {"name": name, "kind": kind, "shapes": shapes, "origin": origin}
        label["dtypes"] = shapes and ";".join(["float"] * len(shapes.split(";")))
        label["label"] = stable_hash(repr(label))
        self.labels[label["label"]] = label
        row = {"label": label["label"], "id": len(self.rows["spans"]), "step": self.step}
        row |= {"start_ns": start_ns, "duration_ns": duration_ns, "unfinished": False}
        row["parent"] = self._open[-1]["id"] if self._open else None
        has_site = kind != "step" and (kind != "api" or self.is_trace or self._open)
        row["site"] = self._site() if has_site else None
        row |= {"device": 0} if kind in ("kernel", "memcpy") else {"thread": 1}
        self.rows["spans"].append(row)
        return row

    def _site(self):
        frame = inspect.currentframe()
        while frame.f_code.co_filename == __file__:
            frame = frame.f_back
        return self._stack(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    def _stack(self, file, line, function, caller=None):
        if (key := (file, line, caller)) not in self._stacks:
            number = self._stacks[key] = len(self._stacks) + 1
            place, text = {"file": file, "line": line}, linecache.getline(file, line).strip()
            self.rows["python_frames"].append(place | {"frame": number, "function": function})
            self.rows["python_stacks"].append({"stack": number, "frame": number, "caller": caller})
            self.rows["span_sites"].append({"site": number, "stack": number})
            self.rows["source_lines"].append(place | {"text": text})
        return self._stacks[key]

    def stored(self):
        folder = Path(f"run-{uuid.uuid4().hex}")
        layout.create_run(folder, "run")
        part = Part(folder, StoreLimits(), None)
        part.owe("labels", part.batch("labels", list(self.labels.values())))
        record = ClientRecord(client=0, rank=0, state="closed", imported=self.is_trace)
        record.spans_recorded = record.spans_stored = len(self.rows["spans"])
        tables = {name: [{"client": 0} | row for row in rows] for name, rows in self.rows.items()}
        part.commit([(name, part.batch(name, rows)) for name, rows in tables.items()], record)
        part.close()
        return collector.open_run(folder)


def run_of(job, steps=7, **recording):
    (machine := Machine(**recording)).take(job, steps)
    return machine.stored()


def model_of(job, **recording):
    return run_of(job, **recording)._dataset.once(Model)


def findings_of(job, **recording):
    result = run_of(job, **recording)._dataset.once(answer)
    assert result.failures == {}
    return result.findings


def true_saving(job, fixed):
    return 1 - Machine().take(fixed, 4) / Machine().take(job, 4)


def text_at(where):
    file, _, line = where.rpartition(":")
    return linecache.getline(file, int(line)).strip()
