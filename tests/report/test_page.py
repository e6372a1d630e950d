"""Reports in a real browser."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import collector
from tests.sample_run import fill
from tests.support import cli, python, refused

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(1)>", "<b>&amp;\x1b[2J"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as tools:
        launched = tools.chromium.launch(executable_path=chromium, args=QUIET)
        with contextlib.closing(launched):
            yield launched


@pytest.fixture
def opened(browser):
    """Gives a function from sources to their report's page, which must stay quiet and offline."""
    complaints = []

    def open_report(*sources, **options):
        cli("report", *sources, "-o", "report.html")
        address = Path("report.html").absolute().as_uri()
        page = browser.new_page(viewport={"width": 1280, "height": 720}, **options)
        page.set_default_timeout(60_000)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: complaints.append(str(each)))
        page.on("request", lambda each: each.url == address or complaints.append(each.url))
        page.goto(address)
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert complaints == []


def sections(page):
    return page.locator("h2").all_inner_texts()


def test_a_table_sorts_and_searches_and_a_timeline_zooms_by_mouse_and_by_keyboard(record, opened):
    def work(client):
        lengths = [200_000, 9_000, 80_000]
        for step in range(3):
            client.add_spans("step", [step * 10**6], 800_000, kind="step", step=step)
            starts = [step * 10**6 + at for at in (0, 300_000, 400_000)]
            client.add_spans(["b", "a", "c"], starts, lengths, kind="op", step=step)

    page = opened(record(work).path)
    assert sections(page) == [
        "Findings",
        "Step time",
        "Breakdown",
        "Flame view",
        "Timeline",
        "Tables",
    ]
    table = page.locator("figure.table").first
    names = table.locator("tbody tr:visible td:first-child")
    expect(names).to_have_text(["b", "c", "a"])
    table.get_by_role("button", name="Operator").click()
    expect(names).to_have_text(["a", "b", "c"])
    for order in (["b", "c", "a"], ["a", "c", "b"]):  # by value, not by text
        table.get_by_role("button", name="Median").press("Enter")
        expect(names).to_have_text(order)
    table.get_by_role("searchbox").fill("C")
    expect(names).to_have_text(["c"])

    timeline = page.locator("#timeline figure").first
    in_view, bars = timeline.locator("output"), timeline.locator(".bars .point")
    expect(in_view).to_have_text("800 µs in view")
    expect(bars).to_have_count(4)
    for key in ("+", "ArrowRight", "ArrowRight"):
        timeline.locator(".plot").press(key)
        expect(in_view).to_have_text("400 µs in view")
    expect(timeline.locator(".bartext")).to_have_text(["step", "c"])
    timeline.get_by_role("button", name="Reset").click()
    expect(in_view).to_have_text("800 µs in view")
    timeline.scroll_into_view_if_needed()
    box = timeline.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 32, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 8, box["y"] + 5, steps=4)
    page.mouse.up()
    expect(timeline.locator(".bartext")).to_have_text(["step", "b"])


def test_names_stay_text_everywhere(lasting_service, opened):
    with collector.connect(lasting_service.address, run=HOSTILE[0]) as client:
        client.add_spans(HOSTILE, [0, 1000, 2000], 1000, kind="op", shapes=HOSTILE)
        for at in range(2):
            client.add_memory(1, component=HOSTILE[1], time_ns=at)
        client.report_fault({"kernel": HOSTILE[0], "cores": []})
        client.flush()
        [run] = [each for each in lasting_service.status()["runs"] if each["name"] == HOSTILE[0]]
        page = opened(run["path"])
    shown = [name.replace("\x1b", "\\x1b") for name in HOSTILE]
    assert page.locator("h1").inner_text() == HOSTILE[0]
    assert page.locator("#timeline .bartext").all_text_contents() == shown
    assert sorted(page.locator("td:first-child").all_inner_texts()) == sorted(shown)
    assert HOSTILE[1] in page.locator("#memory .legendtext").text_content()
    assert HOSTILE[0] in page.locator("#findings").inner_text()
    assert "still being recorded" in page.locator("header").inner_text()
    page.locator("#timeline .nsewdrag").hover()
    expect(page.locator("#timeline .hovertext")).to_contain_text(HOSTILE[1])
    assert page.locator("img, b").count() == 0


def test_an_empty_run_says_so_and_has_no_other_section(opened):
    cli("run", "-o", "r", "true")
    page = opened("r")
    assert sections(page) == ["Findings"] and "the run is empty" in page.inner_text("main")


def test_a_crashed_run_starts_with_its_fault_and_shows_that_step(opened):
    job = python("""
        import os
        with collector.step(7), collector.span("doomed", kind="op"): os.kill(os.getpid(), 9)
    """)
    cli("run", "-o", "r", *job, status=128 + signal.SIGKILL)
    page = opened("r")
    assert "died in step 7: SIGKILL" in page.locator("#findings li").first.inner_text()
    assert page.locator("#timeline .bartext").all_text_contents() == ["step", "doomed"]


def test_it_follows_the_dark_scheme_and_the_button_switches_the_charts_too(record, opened):
    page = opened(record(fill).path, color_scheme="dark")
    chart = page.locator("#memory .main-svg").first
    expect(chart).to_have_css("background-color", "rgb(20, 23, 28)")
    page.get_by_role("button", name="Light or dark").press("Enter")
    expect(chart).to_have_css("background-color", "rgb(255, 255, 255)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


@pytest.mark.parametrize("trace", ["kineto/two_ranks", "ascend/overlapping_hccl"])
def test_a_real_trace_opens(data, opened, trace):
    page = opened(data / trace)
    assert "not overlapped" in page.inner_text("#findings")
    assert page.locator("#timeline .bars .point").count() > 100


def test_a_report_never_replaces_its_source_or_a_folder():
    Path("t.json").write_text("[]")
    assert "one of the sources" in refused("report", "t.json", "-o", "t.json")
    assert "is a folder" in refused("report", "t.json", "-o", ".")
    assert "does not exist" in refused("report", "absent", "-o", "r.html")
    assert os.listdir() == ["t.json"]
