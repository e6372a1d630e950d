"""A folder of traces as PyTorch's profiler writes them, one for each rank.

HolisticTraceAnalysis loads such a folder, and msprof-analyze takes a file of it as a GPU's trace.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from collector.analysis.reading.dataset import Dataset
from collector.exporters.event_text import microseconds
from collector.exporters.ranks import ranks_with_spans, reserved_memory, sampling_notes
from collector.exporters.vendor_timeline import Span, Style, VendorTimeline
from collector.formats.kineto import LAUNCH_KEYS
from collector.formats.launch_config import LaunchConfig
from collector.vocabulary.kinds import NONE
from collector.vocabulary.labels import Meaning

# Kineto counts from the start of a quarter of a year. Tools that read times as floats then round
# an export as they round its original.
_QUARTER_NS = 7_889_238 * 10**9
_DRIVER_CALL = re.compile(r"cu[A-Z]")

# The tools tell what a task does by its name alone. By kind: the category, the names that they
# know, and what is put before any other name.
_TASKS = {
    "kernel": ("kernel", re.compile(""), ""),
    "communication": ("kernel", re.compile("nccl.*Kernel"), "ncclKernel "),
    "memcpy": ("gpu_memcpy", re.compile("Memcpy"), "Memcpy "),
    "memset": ("gpu_memset", re.compile("Memset"), "Memset "),
}


def write_kineto(dataset: Dataset, folder: Path) -> list[str]:
    """Writes a file for each rank. Returns warnings."""
    ranks, notes = ranks_with_spans(dataset)
    # HolisticTraceAnalysis ignores each file's base, so all ranks must have the same.
    base_ns = dataset.first_ns // _QUARTER_NS * _QUARTER_NS
    for rank, own in ranks:
        # It finds the rank by a pattern that needs the space after the colon.
        header = {"schemaVersion": 1, "distributedInfo": {"rank": rank}}
        header |= {"baseTimeNanoseconds": base_ns}
        with open(folder / f"rank{rank}.pt.trace.json", "w", encoding="utf-8") as file:
            file.write(f'{json.dumps(header)[:-1]},\n"traceEvents": ')
            _KinetoTimeline(own, base_ns).write(file)
            file.write("}\n")
    return notes + sampling_notes(dataset)


class _KinetoTimeline(VendorTimeline):
    """One rank's events, with Kineto's categories and correlation numbers."""

    host_process = "Host"
    device_process = "Device"
    device_label = "GPU"
    stream_title = "stream"

    def time(self, nanoseconds: int) -> str:
        return microseconds(nanoseconds - self.base_ns)

    def host_style(self, label: Meaning) -> Style:
        if label.kind == "module":
            return Style(self.host_process, "python_function", f"nn.Module: {label.name}")
        if label.level == "python":
            category = "python_function"
        elif label.kind == "api":
            category = "cuda_driver" if _DRIVER_CALL.match(label.name) else "cuda_runtime"
        else:
            category = "cpu_op" if label.kind == "op" else "user_annotation"
        return Style(self.host_process, category, label.name, _inputs(label))

    def device_style(self, label: Meaning) -> Style:
        if label.kind not in _TASKS:
            return Style(self.device_process, "gpu_user_annotation", label.name)
        category, known, prefix = _TASKS[label.kind]
        name = label.name if known.match(label.name) else prefix + label.name
        config = zip(LAUNCH_KEYS, LaunchConfig.parse(label.details), strict=True)
        return Style(self.device_process, category, name, {key: n for key, n in config if n})

    def arguments(self, span: Span, label: Meaning) -> str:
        correlation = f'"correlation":{span.correlation},'
        if span.device == NONE:
            return "" if span.correlation == NONE else correlation
        if label.kind not in _TASKS:
            return ""  # with a stream, it would count as work
        return f'"device":{span.device},"stream":{self.stream_of(span)},{correlation}'

    def arrow(self, launch: Style) -> tuple[str, str]:
        return "ac2g", "ac2g"

    def derived_events(self) -> Iterator[str]:
        """The samples from which msprof-analyze takes the peak of memory."""
        for row in reserved_memory(self.dataset).to_pylist():
            pid = self.pid(self.host_process, client=row["process"])
            sample = {"Device Id": row["device"], "Total Reserved": row["size_bytes"]}
            yield (
                f'{{"ph":"i","s":"t","cat":"cpu_instant_event","name":"[memory]","pid":{pid},'
                f'"tid":0,"ts":{self.time(row["time_ns"])},"args":{json.dumps(sample)}}}'
            )


def _inputs(label: Meaning) -> dict[str, Any]:
    """`32,1024;;1024` as `[[32, 1024], [], [1024]]`, and the types as a list."""
    inputs: dict[str, Any] = {"Input type": label.dtypes.split(";")} if label.dtypes else {}
    # A client's shapes may be any text.
    if re.fullmatch(r"[-0-9,;\[\] ]+", label.shapes):
        try:
            inputs["Input Dims"] = [json.loads(f"[{each}]") for each in label.shapes.split(";")]
        except (ValueError, RecursionError):
            return inputs
    return inputs
