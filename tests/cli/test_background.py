import os
import signal
import socket
import subprocess

import collector
from tests.support import COLLECTOR, Service, cli, cli_json, fates, python, refused


def test_start_is_ready_at_once_and_stop_has_stored_everything():
    cli("start", "-o", "out")
    pid = cli_json("status")["pid"]
    try:
        assert "already running" in refused("start")
        subprocess.run(python("with collector.span('a'): pass"), check=True)
        assert f"pid: {pid}" in cli("status").stdout
        cli("stop")
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    [folder] = (name for name in os.listdir("out") if not name.startswith("."))
    run = collector.open_run(f"out/{folder}")
    assert (fates(run.spans), run.warnings) == ((1, 0, 0), [])
    assert "collector start" in refused("status")


def test_start_reports_a_wrong_config(tmp_path):
    (tmp_path / "c.toml").write_text("stor = 1")
    assert "Did you mean 'store'" in refused("start", "--config", "c.toml")


def test_a_stale_socket_is_replaced_and_another_file_is_not(service, tmp_path):
    service.kill()
    assert os.path.exists(service.path)
    service.start()
    (tmp_path / "notes").write_text("mine")
    assert "is not a socket" in refused("serve", "--listen", "unix:notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_sigterm_stores_what_a_running_job_has_recorded(service):
    with collector.connect(service.address, run="run") as client:
        client.add_spans("k", range(1000), 1)
        service.stop()
    assert fates(collector.open_run(service.output / "run").spans) == (1000, 0, 0)
    assert not os.path.exists(service.path)


def test_a_socket_path_may_be_longer_than_the_kernel_takes(tmp_path):
    (deep := tmp_path / ("d" * 150)).mkdir()
    with Service(deep) as service:
        assert service.status()["addresses"] == [service.address]


def test_systemd_is_told_when_the_service_is_ready():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("notify")
        command = [*COLLECTOR, "serve", "--listen", "unix:c.sock"]
        with subprocess.Popen(command, env=os.environ | {"NOTIFY_SOCKET": "notify"}) as process:
            try:
                assert manager.recv(100) == b"READY=1"
            finally:
                process.terminate()
    assert process.returncode == 0
