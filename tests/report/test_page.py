"""Reports in a real browser."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import collector
from tests import job_with_lines
from tests.analysis.device_job import run_of
from tests.analysis.made_up import job
from tests.sample_run import fill
from tests.support import REPOSITORY, cli, python, refused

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


def three_operators(client):
    lengths = [200_000, 9_000, 80_000]
    for step in range(30):
        client.add_spans("step", [step * 800_000], 800_000, kind="step", step=step)
        starts = [step * 800_000 + at for at in (0, 300_000, 400_000)]
        client.add_spans(["b", "a", "c"], starts, lengths, kind="op", step=step)


def drag(page, figure, *shares):
    """Over a chart, from one share of its width to another."""
    figure.locator(".plot").scroll_into_view_if_needed()
    box = figure.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * shares[0], box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * shares[1], box["y"] + 5, steps=4)
    page.mouse.up()


def click(page, figure, text):
    """On the bar that has this text."""
    label = figure.locator(".bartext").get_by_text(text, exact=True).first
    label.scroll_into_view_if_needed()
    box = label.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def detail(figure, name):
    return figure.locator(f'dt:text-is("{name}") + dd')


def test_a_table_sorts_and_searches(record, opened):
    page = opened(record(three_operators).path)
    assert sections(page) == ["Findings", "Steps", "Timelines", "Flame view", "Operators"]
    table = page.locator("#by-name")
    names = table.locator("tbody tr:visible td:first-child")
    expect(names).to_have_text(["b", "c", "a"])
    table.get_by_role("button", name="Operator").click()
    expect(names).to_have_text(["a", "b", "c"])
    for order in (["b", "c", "a"], ["a", "c", "b"]):  # by value, not by text
        table.get_by_role("button", name="Median").press("Enter")
        expect(names).to_have_text(order)
    table.get_by_role("searchbox").fill("C ")
    expect(names).to_have_text(["c"])


def test_the_roofline_tells_of_an_operator_as_text_and_a_finding_has_its_saving(opened):
    def job(machine):
        machine.launch(100, 2000)
        machine.launch(100, 500, name="aten::add")

    page = opened(run_of(job, device=f"NVIDIA H200 {HOSTILE[1]}").path)
    expect(page.locator(".findings .saving").first).to_contain_text("Saves")
    page.locator(".findings").get_by_role("link", name="Roofline plot").first.click()
    figure = page.locator("#roofline-plot")
    expect(figure.locator(".scope")).to_contain_text(HOSTILE[1])
    box = figure.locator(".scatterlayer .point").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(figure.locator(".hovertext")).to_contain_text("line: test_page.py:")
    for name in ("aten::mm", "aten::add"):
        figure.locator(".plot").press("ArrowRight")
        expect(detail(figure, "operator")).to_have_text(name)


def test_a_timeline_zooms_by_mouse_and_by_keyboard(record, opened):
    page = opened(record(three_operators).path)
    timeline = page.locator("#timeline-typical")
    in_view = timeline.locator(".in-view")
    expect(in_view).to_have_text("800 us in view")
    expect(timeline.locator(".bars .point")).to_have_count(4)
    for key in ("+", "Shift+ArrowRight", "Shift+ArrowRight"):
        timeline.locator(".plot").press(key)
        expect(in_view).to_have_text("400 us in view")
    expect(timeline.locator(".bartext")).to_have_text(["step", "c"])
    timeline.get_by_role("button", name="Reset").click()
    expect(in_view).to_have_text("800 us in view")
    drag(page, timeline, 1 / 32, 1 / 8)
    expect(timeline.locator(".bartext")).to_have_text(["step", "b"])


@pytest.mark.parametrize("key", ["timeline-typical", "flame-host"])
def test_a_bar_is_selected_by_mouse_or_keyboard_and_found_by_a_search(lasting_service, opened, key):
    page = opened(job_with_lines.send(lasting_service, key, job_with_lines.packets()).path)
    figure = page.locator(f"#{key}")
    click(page, figure, "Net")
    expect(detail(figure, "Name")).to_have_text("Net")
    page.keyboard.press("ArrowDown")  # the click has given the chart the focus
    expect(detail(figure, "Shapes")).to_have_text("[100, 100] × [100, 100]")
    expect(detail(figure, "Module")).to_have_text("Net")
    expect(detail(figure, "Line")).to_have_text("/job/train.py:3 in f: out = model(batch)")
    page.keyboard.press("Escape")
    expect(figure.locator(".details")).to_be_hidden()

    count = 4 if key.startswith("timeline") else 1
    figure.get_by_role("searchbox").press_sequentially("MM train.py:3 ")
    expect(figure.locator(".matches")).to_have_text(f"{count} found, 4 ms")
    expect(figure.locator(".bartext")).to_have_text(["aten::mm"] * count)
    figure.get_by_role("searchbox").press("Enter")
    expect(detail(figure, "Name")).to_have_text("aten::mm")


def test_a_kernel_leads_to_its_operator_and_back_and_has_its_whole_name(record, opened):
    kernels = [f"void gemm<{'float, ' * 60}{each}>" for each in (16, 32)]

    def work(client):
        with client.span("aten::mm", kind="op"), client.span("cudaLaunchKernel", kind="api"):
            client.add_spans(kernels, time.monotonic_ns() + np.array([0, 10**9]), 10**9, device=0)

    page = opened(record(work).path)
    timeline = page.locator("#timeline-typical")
    timeline.get_by_role("searchbox").fill("32>")
    timeline.get_by_role("searchbox").press("Enter")
    expect(detail(timeline, "Name")).to_have_text(kernels[1])
    detail(timeline, "Launched by").get_by_role("button").press("Enter")
    expect(detail(timeline, "Name")).to_have_text("aten::mm")
    expect(timeline.locator(".plot")).to_be_focused()
    detail(timeline, "Launches").get_by_role("button").first.click()
    expect(detail(timeline, "Name")).to_have_text(kernels[0])

    page.set_viewport_size({"width": 800, "height": 720})
    name = page.locator("#by-kernel td.long div").first
    is_cut = "each => each.scrollHeight > each.clientHeight"
    assert name.text_content() in kernels and name.evaluate(is_cut)
    page.locator("#by-kernel").get_by_role("button", name="Show all").first.click()
    assert not name.evaluate(is_cut)


def test_left_out_spans_are_hatched_and_counted(record, opened):
    starts = np.arange(9000) * 1000
    lengths = np.where(starts < 8_000_000, 1000, 999)
    page = opened(record(lambda client: client.add_spans("k", starts, lengths, device=0)).path)
    timeline = page.locator("#timeline-typical")
    expect(timeline.locator(".scope")).to_contain_text("1,000 of 9,000 spans are left out")
    [hatched] = timeline.locator('.point path[style*="url("]').all()
    whole = timeline.locator(".nsewdrag").bounding_box()["width"]
    assert hatched.bounding_box()["width"] == pytest.approx(whole / 9, rel=0.05)


def test_a_step_chart_tells_its_values_without_a_tooltip_and_resets_its_zoom(record, opened):
    page = opened(record(job(load=lambda step: step)).path)
    chart, phases = page.locator("#step-time"), page.locator("#phases")
    shown = "plot => plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0]"
    reset = chart.get_by_role("button", name="Reset")
    drag(page, chart, 0.4, 0.6)
    expect(reset).to_be_enabled()
    assert chart.locator(".plot").evaluate(shown) < 15
    reset.click()
    expect(reset).to_be_disabled()
    assert chart.locator(".plot").evaluate(shown) >= 39
    phases.locator(".plot").press("End")
    page.keyboard.press("ArrowLeft")
    expect(phases.locator("dd")).to_have_text(["38", "38 ms", "10 ms", "48 ms"])


def test_each_link_of_a_finding_shows_its_target_below_the_menu(lasting_service, opened):
    page = opened(job_with_lines.send(lasting_service, "links", job_with_lines.packets()).path)
    assert "NaNs. Record with --find-nan." in page.locator(".notes div").first.inner_text()
    page.set_viewport_size({"width": 360, "height": 640})
    page.wait_for_function("() => document.querySelector('.main-svg').clientWidth < 360")
    links = page.locator(".findings a, nav a").all()
    assert len(links) > 10
    for link in links:
        link.click()
        target, menu = page.locator(link.get_attribute("href")), page.locator("nav").bounding_box()
        assert menu["y"] + menu["height"] <= target.bounding_box()["y"] < 640
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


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
    assert sorted(page.locator("#by-name td:first-child").all_inner_texts()) == sorted(shown)
    assert HOSTILE[1] in page.locator("#memory .legendtext").text_content()
    assert HOSTILE[0] in page.locator("#findings").inner_text()
    assert "still being recorded" in page.locator("header").inner_text()
    page.locator("#timeline .nsewdrag").hover()
    expect(page.locator("#timeline .hovertext")).to_contain_text(HOSTILE[1])
    page.locator("#timeline .plot").press("ArrowRight")
    expect(detail(page.locator("#timeline"), "Name")).to_have_text(shown[0])
    assert page.locator("img, b").count() == 0


def test_source_stays_text(lasting_service, opened):
    source = [HOSTILE[0], "", *HOSTILE[1:]]
    sent = job_with_lines.packets(file=f"/{HOSTILE[1]}.py", source=source)
    page = opened(job_with_lines.send(lasting_service, "source", sent).path)
    shown = [name.replace("\x1b", "\\x1b") for name in HOSTILE]
    assert page.locator("#source code").all_text_contents() == shown
    click(page, page.locator("#timeline-typical"), "Net")
    expect(detail(page.locator("#timeline-typical"), "Line")).to_contain_text(HOSTILE[1])
    assert page.locator("img, b").count() == 0


def test_an_empty_run_says_so_and_has_no_other_section(opened):
    cli("run", "-o", "r", "true")
    page = opened("r")
    assert sections(page) == ["Findings"] and "the run is empty" in page.inner_text("main")


def test_a_crashed_run_starts_with_its_fault_and_shows_that_step(opened):
    doomed = python("""
        import os
        with collector.step(7), collector.span("doomed", kind="op"): os.kill(os.getpid(), 9)
    """)
    cli("run", "-o", "r", *doomed, status=128 + signal.SIGKILL)
    page = opened("r")
    assert "died in step 7: SIGKILL" in page.locator("#findings li").first.inner_text()
    assert page.locator("#timeline .bartext").all_text_contents() == ["step", "doomed"]


def test_the_step_of_a_nan_has_a_timeline_and_the_loss_a_chart(opened):
    cli("run", "-o", "r", "--find-nan", sys.executable, REPOSITORY / "examples/tutorial/nan.py")
    page = opened("r")
    links = page.locator(".findings li").first.locator("a")
    expect(links).to_have_text(
        ["The step of the NaN (17)", "Loss", "Norm of the gradients", "nan.py:13"]
    )
    timeline = page.locator(links.first.get_attribute("href"))
    expect(detail(timeline, "Line")).to_contain_text("target = torch.log(price)")
    expect(detail(timeline, "Name")).to_have_text("aten::log")
    expect(page.locator("#loss .shape-label-text")).to_have_text("first NaN or Inf")
    page.set_viewport_size({"width": 400, "height": 720})
    links.last.click()
    expect(page.locator("tr:target code")).to_be_in_viewport(ratio=0.5)


def test_the_theme_follows_the_system_until_chosen_and_charts_keep_their_size(record, opened):
    page = opened(record(fill).path, color_scheme="light")
    chart, grid = page.locator("#resident .main-svg").first, page.locator("#resident .ygrid").first
    expect(chart).to_have_css("background-color", "rgb(255, 255, 255)")
    heights = "() => [...document.querySelectorAll('.plot > div')].map((n) => n.clientHeight)"
    before = page.evaluate(heights)
    page.get_by_role("button", name="Light or dark").press("Enter")
    expect(chart).to_have_css("background-color", "rgb(20, 23, 28)")
    expect(grid).to_have_css("stroke", "rgb(52, 59, 69)")
    page.set_viewport_size({"width": 900, "height": 720})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 900")
    expect(chart).to_have_attribute(
        "width", str(page.locator("main").evaluate("n => n.clientWidth"))
    )
    assert page.evaluate(heights) == before and min(before) > 50
    page.reload()
    expect(chart).to_have_css("background-color", "rgb(20, 23, 28)")
    other = opened(record(fill).path, color_scheme="dark")
    expect(other.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")


@pytest.mark.parametrize("trace", ["kineto/two_ranks", "ascend/overlapping_hccl"])
def test_a_real_trace_opens(data, opened, trace):
    page = opened(data / trace)
    assert "exposed communication" in page.inner_text("#findings")
    assert page.locator("#timeline .bars .point").count() > 100


def test_a_report_never_replaces_its_source_or_a_folder():
    Path("t.json").write_text("[]")
    assert "one of the sources" in refused("report", "t.json", "-o", "t.json")
    assert "is a folder" in refused("report", "t.json", "-o", ".")
    assert "does not exist" in refused("report", "absent", "-o", "r.html")
    assert os.listdir() == ["t.json"]
