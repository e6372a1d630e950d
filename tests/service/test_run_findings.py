"""What a service that is left running tells of its runs: findings as events, and metrics."""

import asyncio
import re
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import collector
from collector.service import finding_events
from tests.analysis.made_up import MIB, job
from tests.support import Service, eventually


def events_of(monkeypatch, *, is_left_open):
    """Up to the run's end. A run that is left open ends after its first finding."""
    monkeypatch.setattr(finding_events, "LEAST_PAUSE_S", 0.1)
    monkeypatch.setattr(finding_events, "PATIENCE_S", 600)

    async def main():
        async with collector.serve(listen="unix:c.sock", output="runs") as server:
            client, found = collector.connect(server.address, run="slow"), []
            async for event in server.events():
                found.append(event)
                if event.kind == "run_opened":
                    job(load=10)(client)
                    client.flush()
                if event.kind == ("finding" if is_left_open else "run_opened"):
                    client.close()
                if event.kind == "run_closed":
                    return found

    return asyncio.run(main())


@pytest.mark.parametrize("is_left_open", [False, True])
def test_a_finding_is_an_event_once_and_before_its_run_closes(monkeypatch, is_left_open):
    events = events_of(monkeypatch, is_left_open=is_left_open)
    assert [each.kind for each in events] == ["run_opened", "finding", "run_closed"]
    assert (events[1].run, events[1].details["kind"]) == ("slow", "data")
    assert events[1].name.startswith("50% of each step is a wait for data")


def scraped(service):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(re.search(r"http://127.0.0.1:\S+", service.log)[0]).read().decode()
    return {
        (each.name.removeprefix("collector_run_"), *sorted(each.labels.values())): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
        if "run" in each.labels
    }


def test_a_runs_figures_are_metrics_and_outlast_it(tmp_path):
    with Service(tmp_path, "--metrics", "0") as service:
        with collector.connect(service.address, run="x") as client:
            job(load=30, memory=7)(client)
            client.flush()
            live = scraped(service)
        service.run_job("import collector; collector.flush(); 1 / 0", status=1, run="y")
        eventually(lambda: not service.status()["clients"])
        ended = scraped(service)
    assert (live["open", "x"], ended["open", "x"]) == (1, 0)
    for found in (live, ended):
        assert (found["step", "x"], found["step_seconds", "x"]) == (39, pytest.approx(0.04))
        assert found["phase_seconds", "data", "x"] == pytest.approx(0.03)
        assert found["memory_bytes", "host", "x"] == 7 * MIB
    assert (ended["faults_total", "fault", "x"], ended["faults_total", "fault", "y"]) == (0, 1)


@pytest.mark.parametrize(("most", "named"), [(0, set()), (2, {"r3", "r4"})])
def test_only_the_latest_runs_have_metrics(tmp_path, most, named):
    with Service(tmp_path, "--metrics", "0", config=f"service.metrics-runs = {most}") as service:
        for number in range(5):
            with collector.connect(service.address, run=f"r{number}") as client:
                job(steps=3)(client)
            service.closed_run(f"r{number}")
        assert {key[1] for key in scraped(service) if key[0] == "open"} == named
