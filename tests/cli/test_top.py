import os
import pty
import subprocess
import termios

from tests.support import COLLECTOR, cli, cli_json, refused

JOB = """
    import time
    client = collector.connect()
    client.add_memory(3 << 20), client.add_memory(5 << 30, device=1)
    for step in range(3): client.add_spans("step", [step * 250_000_000], 250_000_000, kind="step")
    with client.step(9), client.span("outer"), client.span("wait\\x1b[2J[red]", kind="op"):
        while True:
            client.add_spans(["cold", "hot"], [0, 0], [1000, 9000])
            client.flush(); print(flush=True); time.sleep(0.05)
"""


def test_without_a_terminal_it_prints_one_snapshot(service):
    assert "No job is connected" in cli("top", "--address", service.address).stdout
    service.job(JOB, RANK="3").stdout.readline()
    [report] = cli_json("top", "--address", service.address)
    [client] = report["clients"]
    assert (client["rank"], client["step"]) == (3, 9) and client["steps_per_s"] in (4, 0)
    assert [each["name"] for each in report["hottest"]] == ["hot", "cold"]
    text = cli("top", "--address", service.address).stdout
    assert "3.00 MiB  5.00 GiB" in text
    assert "step > outer > wait\\x1b[2J[red]" in text and "\x1b" not in text


def test_on_a_terminal_it_outlasts_the_service_and_q_restores_the_terminal(service):
    service.job(JOB).stdout.readline()
    ours, theirs = pty.openpty()
    settings = termios.tcgetattr(theirs)
    command = [*COLLECTOR, "top", "--address", service.address, "--interval", "100ms"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "30"}

    def see(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 65536)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as top:
        try:
            see(b"wait\\x1b[2J[red]")
            service.kill()
            see(b"no service answers")
        finally:
            os.write(ours, b"q")
        see(b"\x1b[?1049l")  # back from the alternate screen
    assert top.returncode == 0 and termios.tcgetattr(theirs) == settings
    os.close(ours), os.close(theirs)


def test_with_no_service_it_says_how_to_start_one():
    assert "collector start" in refused("top")
