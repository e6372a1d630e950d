import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import trustme

import collector
from collector.protocol import codec
from collector.protocol.packets import Hello, Status
from tests.proxy import Proxy
from tests.support import (
    Service,
    cli,
    cli_json,
    eventually,
    fates,
    names,
    python,
    refused,
    rows,
    tell,
)

TOKEN = "correct-horse-battery"
JOB = "with collector.span('a'): pass\nprint('went on')"


@pytest.fixture
def tcp(tmp_path):
    with Service(tmp_path, remote="tcp:0") as service:
        yield service


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A service with a token and a certificate, and an environment that gets in."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("cert.pem")
    Path("token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    options = ["--token-file", "token", "--tls-cert", "cert.pem"]
    with Service(tmp_path, *options, remote="tls:127.0.0.1:0") as service:
        monkeypatch.setenv("COLLECTOR_TOKEN", TOKEN)
        monkeypatch.setenv("COLLECTOR_TLS_CA", "ca.pem")
        yield service


def answer(address, data):
    """What the service says to these bytes before it hangs up."""
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as sock:
        sock.sendall(data)
        return [packet for packet, _ in codec.Decoder().feed(sock.makefile("rb").read())]


def test_a_bare_port_is_loopback_and_any_other_host_needs_a_token(tcp):
    assert tcp.remote.startswith("tcp:127.0.0.1:")
    assert "needs a token" in refused("serve", "--check", "--listen", "tcp:0.0.0.0:0")
    assert "needs a certificate" in refused("serve", "--listen", "tls:0")
    assert "no tls: address" in refused("serve", "--listen", "tcp:0", "--tls-cert", "c.pem")
    assert "Address already in use" in refused("serve", "--listen", tcp.remote)
    for wrong in ("tcp:", "tcp:host", "tcp:a..b:1", "tcp:70000"):
        assert "tcp:HOST:PORT" in refused("status", "--address", wrong)


def test_a_job_and_a_trace_are_recorded_over_tls_and_the_token_is_shown_nowhere(tls):
    job = [*python(f"{JOB}\ncollector.dump('x', [[1.0]])"), f"--token={TOKEN}"]
    said = cli("run", "--address", tls.remote, "--name", "run", *job).stderr
    run = tls.closed_run()
    assert (names(run), fates(run.dumps), run.warnings) == (["a"], (1, 0, 0), [])
    assert "exists" in refused("run", "--address", tls.remote, "--name", "run", "true")
    Path("t.json").write_text('[{"ph": "X", "name": "b", "ts": 1, "dur": 1}]')
    cli("import", "t.json", "--address", tls.remote, "--name", "trace")
    assert names(tls.closed_run("trace")) == ["b"]
    cli(
        "status", "--address", tls.remote, env=os.environ | {"COLLECTOR_TOKEN": TOKEN * 2}, status=2
    )
    said += cli("status", "--address", tls.remote, "--format", "json").stdout
    assert TOKEN not in said + tls.log + str(rows(run, "clients"))
    cli("stop", "--address", tls.remote)
    assert tls.process.wait() == 0


def test_each_failure_costs_a_job_one_warning_and_the_cli_names_its_cause(tls):
    trustme.CA().cert_pem.write_to_path("other.pem")
    with (
        socket.socket() as unused,
        Service(Path(tempfile.mkdtemp(dir=".")).absolute(), remote="tcp:0") as plain,
    ):
        unused.bind(("127.0.0.1", 0))
        cases = {
            "the token is wrong": (tls.remote, {"COLLECTOR_TOKEN": "wrong"}),
            "it needs a token": (tls.remote, {"COLLECTOR_TOKEN": ""}),
            "cannot read the token": (
                tls.remote,
                {"COLLECTOR_TOKEN": "", "COLLECTOR_TOKEN_FILE": "x"},
            ),
            "is not trusted": (tls.remote, {"COLLECTOR_TLS_CA": "other.pem"}),
            "mismatch": (tls.remote.replace("127.0.0.1", "localhost"), {}),
            "must name a PEM file": (tls.remote, {"COLLECTOR_TLS_CA": "token"}),
            "use tls:": (tls.remote.replace("tls:", "tcp:"), {}),
            "does not speak TLS": (plain.remote.replace("tcp:", "tls:"), {}),
            "no service answers": (f"tcp:{unused.getsockname()[1]}", {}),
        }
        for cause, (address, variables) in cases.items():
            job = tls.job(
                f"collector = collector.connect()\n{JOB}", COLLECTOR_ADDRESS=address, **variables
            )
            assert cause in refused("status", "--address", address, env=os.environ | variables)
            out, err = job.communicate()
            assert (out, job.returncode, err.count("\n")) == ("went on\n", 0, 1) and cause in err
    assert [path.name for path in tls.output.iterdir()] == [".service-id"]


def test_nothing_but_a_small_auth_frame_is_read_before_the_token(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTOR_TOKEN", TOKEN)
    with Service(tmp_path, remote="tcp:0", config="service.greeting-timeout-s = 2") as service:
        too_long = codec.LENGTH.pack(1 << 20)
        for data in (codec.encode(Hello(client=1, run="r")), codec.encode(Status()), too_long):
            [refusal] = answer(service.remote, data)
            assert refusal.reason.startswith("it needs a token")
        assert "no greeting came" in answer(service.remote, b"")[0].reason
        assert service.status()["bad_connections"] == 4


def test_a_link_that_is_cut_again_and_again_loses_and_repeats_nothing(tls):
    noise = np.random.default_rng(0).integers(0, 255, 13 << 20, np.uint8)
    lengths = itertools.chain([3000, 6000, 20_000], itertools.count(6 << 20, 77_777))
    with (
        Proxy(tls.remote, lambda: next(lengths)) as link,
        collector.connect(link.address, run="run", on_full="block") as client,
    ):
        for batch in range(3):  # the third dump wraps around its ring
            client.add_spans("k", np.arange(batch * 5000, (batch + 1) * 5000), 1)
            with client.span("a"):
                client.dump("x", noise)
        assert fates(client.flush()) == (15_003, 0, 0)
    run = tls.closed_run()
    assert link.connections > 6 and len(list(run.path.glob("parts/*"))) == 1
    assert sorted(s["start_ns"] for s in rows(run) if s["name"] == "k") == list(range(15_000))
    assert (fates(run.dumps), run.warnings, rows(run, "faults")) == ((3, 0, 0), [], [])
    assert all(np.array_equal(run.load_dump(call)["input.0"], noise) for call in range(3))


def test_the_launch_rule_keeps_counting_across_a_cut(tcp, monkeypatch):
    monkeypatch.setenv("COLLECTOR_CAPTURE", '{"launch_count": 3}')
    with Proxy(tcp.remote) as link, collector.connect(link.address, run="run") as client:
        for _ in range(3):
            client.add_spans("k", [1, 2], 1)
            counts = client.flush()
            link.cut()
    assert fates(counts) == (3, 3, 0)


def test_a_long_outage_overflows_the_backlog_is_counted_and_is_no_crash(tcp):
    with Proxy(tcp.remote) as link, collector.connect(link.address, run="run") as client:
        client.flush()
        link.is_down = True
        link.cut()
        for _ in range((1 << 18) + 500):
            with client.span("a"):
                pass
        assert "died or was cut off" in cli("faults", tcp.closed_run().path, status=1).stdout
        link.is_down = False
        assert fates(client.flush()) == (1 << 18, 0, 500)
    assert cli("faults", tcp.closed_run().path).stdout == "No faults.\n"


def test_a_host_whose_clock_is_an_hour_off_is_put_on_the_services(tcp):
    job = "import time\nnow = time.time_ns\ntime.time_ns = lambda: now() - 3600 * 10**9\n"
    before = time.time_ns()
    tcp.run_job(job + JOB, COLLECTOR_ADDRESS=tcp.remote)
    after, run = time.time_ns(), tcp.closed_run()
    [client], [span] = rows(run, "clients"), rows(run)
    assert before < span["start_ns"] + client["epoch_offset_ns"] < after
    assert abs(client["clock_offset_ns"] - 3600 * 10**9) < after - before


def test_a_remote_client_chooses_no_path_to_read_or_write(tcp):
    fault = {"kernel": "k", "fused": False, "binary": sys.executable}
    with collector.connect(tcp.remote, run="../../out") as client:
        client.report_fault(fault | {"cores": [{"type": "cpu", "start_pc": 1, "pc": 9}]})
        client.dump("../../../x", [[1]])
        with client.launch("../k") as launch:
            assert (launch.capture, launch.output_dir) == (True, None)
    tcp.stop()
    [folder] = tcp.output.glob("%*")
    [report] = cli_json("faults", folder, status=1)
    assert "binaries are not read" in report["cores"][0]["unknown"][0]
    assert sorted(os.listdir()) == ["runs", "service.log"]


def test_a_remote_hang_and_a_remote_death_say_what_was_running(tcp):
    job = tcp.job(
        "def wait():\n with collector.step(4), collector.span('stuck'): input()\nwait()",
        COLLECTOR_ADDRESS=tcp.remote,
        COLLECTOR_CAPTURE='{"hang_timeout": 1}',
    )
    eventually(lambda: tcp.status()["events"].get("hang"))
    assert "step > stuck" in cli("top", "--address", tcp.remote).stdout
    job.send_signal(signal.SIGKILL)
    hang, death = cli_json("faults", tcp.closed_run().path, status=1)
    assert "in wait" in str(hang["stacks"]) and death["cause"] == "cause unknown"
    for report in (hang, death):
        assert (report["step"], report["threads"][0]["spans"][-1]["name"]) == (4, "stuck")


def test_a_forked_worker_sends_its_spans_before_it_exits(tcp):
    code = """
        import os
        with collector.span("a"): pass
        if not os.fork():
            with collector.span("b"): pass
            os._exit(0)
        os.wait()
    """
    tcp.run_job(code, COLLECTOR_ADDRESS=tcp.remote)
    assert names(run := tcp.closed_run()) == ["a", "b"] and run.warnings == []


@pytest.fixture
def hosts():
    """Two network namespaces joined by a link, as command prefixes."""
    own = [f"collector-test-{os.getpid()}-{side}" for side in "ab"]
    try:
        for name in own:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        link = ["ip", "-n", own[0], "link", "add", "wire", "type", "veth"]
        subprocess.run([*link, "peer", "name", "wire", "netns", own[1]], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot make network namespaces, which needs iproute2 and root: {error}")
    else:
        for number, name in enumerate(own, 1):
            for words in (
                f"addr add 10.9.0.{number}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                subprocess.run(["ip", "-n", name, *words.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in own]
    finally:
        for name in own:
            subprocess.run(f"ip netns del {name}", shell=True, capture_output=True)


def test_two_hosts_with_a_cut_link_give_one_complete_run(tmp_path, monkeypatch, hosts):
    monkeypatch.setenv("COLLECTOR_TOKEN", TOKEN)
    code = """
        import time
        from collector.protocol.transport import tcp
        tcp.SILENT_LINK_S = 1
        client = collector.connect(on_full="block")
        def work(name):
            for _ in range(20_000):
                with client.span(name): pass
        work("before"); client.flush(); print(flush=True); input()
        work("cut")
        while client._recorder.rank and client._recorder.link.lost_at is None: time.sleep(0.01)
        print(flush=True); input()
        work("after"); client.flush()
    """
    with Service(tmp_path, remote="tcp:10.9.0.1:0", prefix=hosts[0]) as service:
        jobs = [
            service.job(code, prefix=host, COLLECTOR_ADDRESS=service.remote, RANK=str(rank))
            for rank, host in enumerate(hosts)
        ]
        for state in ("down", "up"):
            assert [job.stdout.readline() for job in jobs] == ["\n", "\n"]
            subprocess.run([*hosts[1], "ip", "link", "set", "wire", state], check=True)
            for job in jobs:
                tell(job)
        assert [job.communicate() for job in jobs] == [("", "")] * 2
        run = service.closed_run()
        assert "rank 1" in next(line for line in service.log.splitlines() if "is back" in line)
    assert (fates(run.spans), run.warnings, rows(run, "faults")) == ((120_000, 0, 0), [], [])
    assert len({(span["client"], span["id"]) for span in rows(run)}) == 120_000
