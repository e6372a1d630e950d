"""Writes the golden files of a new format or protocol version. Released ones never change.

unshare --user --map-root-user --uts sh -c 'hostname node; python -m tests.golden.make'
"""

import gzip
import json
import shutil
import sys
import tempfile
from pathlib import Path

import attrs
import msgspec
import numpy as np

import collector
from collector.client import shared_memory
from collector.protocol import codec, fused_kernels
from collector.protocol import packets as p
from collector.protocol.shm.drain import Drain
from collector.protocol.shm.layout import MEMORY_VERSION
from collector.store import layout
from collector.store.arrow_schemas import SCHEMAS
from tests.sample_run import fill
from tests.support import REPOSITORY, Service, eventually

HERE = Path(__file__).parent
WHOLE = f"""
    import numpy as np, sys
    sys.path.append({str(REPOSITORY)!r})
    from tests.sample_run import fill
    with collector.connect() as client:
        fill(client)
        client.dump("scale", [np.arange(6, dtype="f4").reshape(2, 3)], [np.array([np.nan, 1])])
        client.report_fault({{"kernel": "sk_entry", "cores": [{{"type": "aic", "pc": 4}}]}})
"""
FLIGHT = """
    import glob
    while not glob.glob("runs/run/parts/*/tables/folded"):
        with collector.step(), collector.span("tick", kind="op"):
            __import__("time").sleep(0.5)
"""
KILLED = """
    import os
    with collector.span("done", kind="op"): pass
    with collector.span("open", kind="op"): collector.flush(); os.kill(os.getpid(), 9)
"""


def contents(run, tables=(*SCHEMAS, "op_statistic")):
    """Each table's columns, as JSON holds them."""
    found = {name: run.table(name).to_pydict() for name in tables}
    return json.loads(json.dumps(found, default=str), parse_constant=str)


def write_run(folder, target):
    """Three parts: closed, a flight recorder's, and one whose service was killed in mid-write."""
    with Service(folder) as service:
        service.run_job(WHOLE)
        service.closed_run()
        code = f"import os; os.chdir({str(folder)!r})\nif 1:{FLIGHT}"
        service.run_job(code, RANK="1", COLLECTOR_CAPTURE='{"keep_last": 1}')
        service.closed_run()
        with collector.connect(service.address, run="run", rank=3) as client:
            service.run_job(KILLED, status=-9, RANK="2")
            eventually(lambda: len(service.status()["clients"]) == 1)
            client.flush()
            service.kill()
    with open(max(service.output.rglob("*.log")), "ab") as log:
        log.write(b"torn")
    shutil.copytree(
        service.output / "run", target / "run", ignore=shutil.ignore_patterns("ballast")
    )
    (target / "tables.json").write_text(json.dumps(contents(collector.open_run(target / "run"))))


def every_packet():
    core = fused_kernels.Core(type="aic", pc=1)
    node = {"code": [{"core_type": "aic", "size": 4, "entries": [8]}]}
    spans = {name: np.array([1, 2], dtype) for name, dtype in p.SPAN_COLUMNS.items()}
    tensors = [{"name": "t", "dtype": "int8", "shape": [3]}]
    required = {"client": 7, "run": "r", "path": "p", "reason": "why", "time_ns": 1, "name": "n"}
    required |= {"labels": [{"id": 1, "name": "n"}], "spans": [1], "values": ["{}"], "call": 0}
    required |= {"table": "marks", "columns": {}, "tensors": tensors, "data": b"abc", "text": "t"}
    required |= {"rank": 1, "kernel": "k", "cores": [attrs.asdict(core)], "channel": 1, "seq": 2}
    required |= {"capture": {}, "kinds": ["op"]}
    nested = {
        "hello": {"memory": {"version": 1}},
        "layout": {"nodes": [node], "tasks": [{"core_type": "aic", "node": 0}]},
        "fault": {"memory": [{"address": 1, "data": b"a"}]},
    }
    for name, kind in p.PACKET_TYPES.items():
        if kind is p.Spans:
            yield p.Spans(**spans, channel=1, seq=2, total=2)
        else:
            own = {
                f.name: required[f.name] for f in attrs.fields(kind) if f.default is attrs.NOTHING
            }
            yield msgspec.convert(own | nested.get(name, {}), kind)


def write_wire(folder, target):
    """One job's data twice: as its shared memory, and as what it would send in place of that."""
    sizes = dict.fromkeys(["label_bytes", "attribute_bytes", "packet_bytes", "dump_bytes"], 1 << 14)
    geometry = shared_memory.GEOMETRY = attrs.evolve(
        shared_memory.GEOMETRY, span_slots=64, open_slots=64, **sizes
    )
    client = collector.connect(f"unix:{folder}/absent")
    fill(client)
    client.dump("scale", [np.arange(3, dtype="i2")])
    image = client._recorder.shared_memory.memory
    hello = p.Hello(client=7, run="run", host="node")
    sent = [hello, *(packet for packet, _ in Drain(image, geometry, {}).packets()), p.Goodbye()]
    target.mkdir()
    (target / "packets.bin").write_bytes(b"".join(map(codec.encode, every_packet())))
    (target / "stream.bin").write_bytes(session := b"".join(map(codec.encode, sent)))
    (target / "hello.bin").write_bytes(codec.encode(attrs.evolve(hello, memory=geometry)))
    (target / "memory.gz").write_bytes(gzip.compress(image))
    with Service(folder) as service, service.socket() as sock:
        sock.sendall(session)
        while sock.recv(4096):
            pass
        tables = ("spans", "attributes", "counters", "marks", "memory", "fusions", "tensors")
        (target / "tables.json").write_text(json.dumps(contents(service.closed_run(), tables)))


if __name__ == "__main__":
    sys.argv[0] = "make"  # a run keeps each client's command line
    assert codec.VERSION == MEMORY_VERSION, "give the memory a folder of its own"
    for write, name in (
        (write_run, f"format-{layout.FORMAT}"),
        (write_wire, f"wire-{codec.VERSION}"),
    ):
        if not (HERE / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch), HERE / name)
