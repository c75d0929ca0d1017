import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

import runstore
from runstore.dashboard.server import Server
from runstore.dashboard.store import DashboardStore
from tests.support import flip, wait_until
from tests.system.browser import chromium, dashboard

EXAMPLE = Path(__file__).parents[2] / "examples/dashboard_store.py"
RESUMED = "adamw-lr0.001-s2"
MARKUP = """<a href="x">a</a><img src=x onerror="window.ran=1"><script>window.ran=1</script>"""
PATIENCE = 60_000  # milliseconds

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The address of a dashboard on the example's store."""
    project = tmp_path_factory.mktemp("project")
    command = [sys.executable, shutil.copy(EXAMPLE, project), project / "store"]
    subprocess.run(command, check=True, capture_output=True, cwd=project)
    with dashboard(project / "store") as address:
        yield address


@contextmanager
def serving(store, **options):
    server = Server(DashboardStore(store.path), port=0, **options)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


@pytest.fixture
def own(store):
    """The address of a dashboard on the test's own store."""
    with serving(store) as address:
        yield address


@pytest.fixture
def page(browser):
    """It must raise nothing, ask no other host, and break no policy but with Plotly's styles."""
    context = browser.new_context(
        viewport={"width": 1440, "height": 1100}, timezone_id="Asia/Tokyo"
    )
    context.set_default_timeout(PATIENCE)
    page, faults, hosts = context.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    page.expose_function("refused", lambda what: what == "style-src-elem" or faults.append(what))
    page.add_init_script(
        "addEventListener('securitypolicyviolation', (e) => refused(e.effectiveDirective))"
    )
    yield page
    context.close()
    assert not faults
    assert hosts - {None} == {"127.0.0.1"}


def card(page, key):
    return page.locator(f'.card[data-key="{key}"]')


def wait_for_traces(page, key, test):
    """Until `test`, which is JavaScript, holds for the `traces` that are drawn."""
    script = f"(plot) => {{ const traces = plot.data; try {{ return {test} }} catch {{}} }}"
    plot = card(page, key).locator(".plot")
    for _ in range(PATIENCE // 50):
        if plot.evaluate(script):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"never true: {test}")


def boxes_of(target):
    """All at one moment. An element that a redraw has just replaced has none."""
    boxes, script = [], "(all) => all.map((one) => one.getBoundingClientRect().toJSON())"

    def are_shown():
        boxes[:] = target.evaluate_all(script)
        return boxes and all(box["width"] for box in boxes)

    wait_until(are_shown)
    return boxes


def drag(page, target, start, end):
    """Between two points, given as shares of the target's width and height."""
    (box,) = boxes_of(target)
    for (across, down), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=4)
        action()


def test_an_empty_store_helps_and_a_run_appears_grows_and_dies_without_a_reload(page, own, spawn):
    page.goto(own)
    expect(page.locator(".empty")).to_contain_text("runstore.init(")
    process = spawn(id="live")
    process("for step in range(3): run.log({'train/loss': 1 / (step + 1)})")
    wait_for_traces(page, "train/loss", "traces[0].x.length === 3")
    expect(page.locator(".run-list .status")).to_have_text("running")
    process("run.log({'train/loss': 9.0, 'val/acc': 0.5})")
    wait_for_traces(page, "train/loss", "traces[0].y.at(-1) === 9")
    expect(card(page, "val/acc")).to_contain_text("0.5")
    process.kill()
    expect(page.locator(".run-list .status")).to_have_text("crashed")


def test_the_real_lines_show_before_plotly_has_loaded_and_it_then_takes_over(page, own, run):
    for value in (10, 30, float("nan"), 20, 10):
        run.log({"loss": value})
    held = []
    page.route("**/plotly.min.js", lambda route: held.append(route))
    with page.expect_request("**/plotly.min.js"):
        page.goto(own, wait_until="commit")
    curve = card(page, "loss").locator(".sketch .curve")
    expect(curve).to_have_attribute("d", re.compile("^M[^ML]+L[^ML]+M[^ML]+L[^ML]+$"))
    points = np.array(re.findall(r"([\d.]+),([\d.]+)", curve.get_attribute("d")), float)
    shares = (points - points.min(0)) / np.ptp(points, axis=0)
    assert shares == pytest.approx(np.array([[0, 1], [0.25, 0], [0.75, 0.5], [1, 1]]), abs=0.01)
    label = card(page, "loss").locator(".label", has_text="20")
    assert float(label.get_attribute("y")) == pytest.approx(points[2, 1], abs=0.1)

    run.log({"loss": 15})
    expect(card(page, "loss")).to_have_attribute("data-points", "6")
    held[0].continue_()
    wait_for_traces(page, "loss", "traces[0].y.at(-1) === 15")
    expect(page.locator(".sketch")).to_have_count(0)


def test_odd_values_are_explained_and_never_drawn_as_something_else(page, own, init):
    for run_id, reward in (("loser", -3), ("winner", 1)):
        with init(id=run_id) as run:
            for _ in range(2):
                run.log({"nan": float("nan"), "huge": 1e308, "zero": 0, "损失": 5})
            run.log({"reward": reward})
    page.goto(f"{own}#log=1")
    expect(card(page, "nan")).to_contain_text("Every value is NaN or infinite.")
    expect(card(page, "huge")).to_contain_text("too large")
    expect(card(page, "zero")).to_contain_text("No value is above zero")
    expect(card(page, "损失").locator(".xtick")).to_have_text(["0", "1"])
    expect(card(page, "损失").locator(".ytick")).to_have_text(
        ["0.5", "1", "2", "5", "10", "20", "50"]
    )
    up, down = boxes_of(card(page, "reward").locator(".bar"))
    assert down["x"] + down["width"] == pytest.approx(up["x"], abs=1)
    assert down["width"] == pytest.approx(3 * up["width"], abs=1)


def test_damage_is_told_in_the_page_and_the_other_runs_are_drawn(page, init, root):
    for run_id in ("sound", "rotten"):
        with init(id=run_id) as run:
            for value in (1, 2):
                run.log({"loss": value})
    (part,) = root.glob("runs/rotten/*.metrics.parquet")
    flip(part, 10)
    with dashboard(root) as address:
        page.goto(address)
        wait_for_traces(page, "loss", "traces.length === 1 && traces[0].meta === 'sound'")
        page.get_by_text("Some data could not be read").click()
        expect(page.get_by_text(f"{part.name} is damaged")).to_be_visible()


def test_a_zoom_fetches_detail_and_the_view_survives_a_reload(page, sweep):
    page.goto(f"{sweep}#show={RESUMED}")
    loss = card(page, "train/loss")
    dense = "traces.at(-2).x.every((x, at, all) => !at || x === all[at - 1] + 1)"
    wait_for_traces(page, "train/loss", f"!({dense})")
    drag(page, loss.locator(".nsewdrag"), (0.2, 0.5), (0.35, 0.5))
    wait_for_traces(page, "train/loss", dense)
    page.get_by_role("button", name="Log scale").click()
    page.get_by_label("Smoothing").fill("0.9")
    smoothed = f"traces.length === 3 && plot.layout.yaxis.type === 'log' && {dense}"
    wait_for_traces(page, "train/loss", smoothed)

    page.reload()
    wait_for_traces(page, "train/loss", smoothed)
    expect(loss.get_by_role("button", name="Reset zoom")).to_be_visible()
    loss.locator(".nsewdrag").evaluate(
        "(area) => (area.closest('.plot')._context.doubleClickDelay = 6e4)"
    )
    loss.locator(".nsewdrag").dblclick()
    wait_for_traces(page, "train/loss", "traces[0].x.at(-1) === 2000")
    loss.locator(".nsewdrag").hover()
    expect(page.get_by_role("tooltip")).to_contain_text(RESUMED)


def test_marks_tails_bands_and_other_axes(page, sweep):
    page.goto(f"{sweep}#show={RESUMED}&find=val/loss")
    symbols = "['diamond', 'star', 'triangle-right']"
    wait_for_traces(
        page, "val/loss", f"{symbols}.every((s) => traces[1]?.marker.symbol.includes(s))"
    )
    page.get_by_role("button", name="Superseded").click()
    wait_for_traces(page, "val/loss", "traces[1].line?.dash === 'dot' && traces[1].x[0] === 550")

    page.get_by_label("Show all runs of this page").click()
    wait_for_traces(page, "val/loss", "traces.length > 18")
    page.locator(".run-list").get_by_text("sgd-lr0.001-s0").hover()
    expect(page.locator(".scatterlayer .trace:not(.faded)")).to_have_count(1)
    page.get_by_label("Bands").select_option("seeds")
    expect(page.locator(".legend > span")).to_have_count(6)
    wait_for_traces(page, "val/loss", "traces.filter((t) => t.fill === 'tonexty').length === 6")
    page.get_by_label("Bands").select_option("")
    page.get_by_label("X axis").select_option("time")
    wait_for_traces(page, "val/loss", "plot.layout.xaxis.type === 'date' && traces.length > 17")
    plot = card(page, "val/loss").locator(".plot")
    first, last = plot.evaluate("(plot) => plot.layout.xaxis.range")
    drag(page, plot.locator(".nsewdrag"), (0.4, 0.5), (0.6, 0.5))
    wait_for_traces(page, "val/loss", "traces.length < 18")
    start, end = plot.evaluate("(plot) => plot.layout.xaxis.range")
    assert first < start < end < last


def test_the_table_sorts_filters_and_leads_to_a_run(page, sweep):
    page.goto(f"{sweep}#view=runs")
    rows = page.locator(".runs tbody tr")
    page.get_by_role("button", name="val/accuracy").first.click()
    expect(rows.first).to_contain_text("adamw-lr0.001-s0")
    page.get_by_role("button", name="Filter").click()
    page.get_by_label("Field").select_option("config:optimizer")
    page.get_by_label("Value").fill("sgd")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(9)
    page.get_by_label("Search runs").fill("baseline s2")
    expect(rows).to_have_text([re.compile("failed")])
    rows.get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("MemoryError: the device is out of memory")
    page.go_back()
    expect(rows).to_have_count(1)


def test_a_brush_narrows_the_sweep_and_two_runs_are_compared(page, sweep):
    page.goto(f"{sweep}#view=sweep")
    expect(page.locator(".parallel path.inside")).to_have_count(18)
    drag(page, page.locator('[data-field="config:optimizer"]'), (0.5, 0.6), (0.5, 0.9))
    expect(page.locator(".parallel path.inside")).to_have_count(9)
    page.get_by_role("link", name="Chart 9 runs").click()
    expect(page.locator(".picked")).to_have_text("9 shown")

    page.goto(f"{sweep}#view=compare&a={RESUMED}&b=sgd-lr0.001-s0")
    expect(page.locator(".mark")).to_have_text(["adamw", "sgd", "2", "0"])
    expect(page.locator("main")).to_contain_text("The source is the same.")


def test_a_runs_page_shows_its_media_output_and_downloads(page, sweep):
    page.goto(f"{sweep}#view=run&run={RESUMED}&tab=media")
    picture = card(page, "samples").locator("img")
    expect(picture).to_have_attribute("src", re.compile("step=2000"))
    page.get_by_label("Step of samples").fill("2")
    expect(picture).to_have_attribute("src", re.compile("step=300"))
    expect(picture).to_have_js_property("complete", True)
    assert picture.evaluate("(image) => image.naturalWidth") > 60
    wait_for_traces(page, "weights", "traces[0].z.length === 20")
    wait_for_traces(page, "surface", "traces[0].i.length === 1922")
    expect(card(page, "surface").locator("canvas")).to_be_visible()
    expect(card(page, "tone").locator("audio")).to_have_js_property("duration", 1)
    expect(card(page, "predictions").locator("tbody tr")).to_have_count(12)
    expect(card(page, "caption")).to_contain_text("4 arms")

    page.get_by_role("link", name="Console").click()
    expect(page.locator(".divider")).to_have_text("attempt 2")
    page.get_by_role("link", name="System").click()
    wait_for_traces(page, "process/memory_bytes", "traces[0].y[0] > 1e6")
    page.get_by_role("link", name="Checkpoints and files").click()
    with page.expect_download() as download:
        page.get_by_role("link", name=".safetensors").first.click()
    assert safetensors.numpy.load_file(download.value.path())["model.weights"].shape == (50_000,)


def test_the_sql_console_answers_and_explains_a_refusal(page, sweep):
    page.goto(f"{sweep}#view=sql")
    expect(page.locator(".answer tbody tr")).to_have_text(["shapesfailed1", "shapesfinished17"])
    page.get_by_label("Query").fill("from 'notes.csv'")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".answer")).to_contain_text("only the views can be read")


def test_logged_markup_stays_text_in_every_view(page, own, init):
    Path("<img src=x>.html").write_text(MARKUP)
    for seed in (0, 1):
        labels = {"name": MARKUP, "tags": [MARKUP], "group": MARKUP, "notes": MARKUP}
        config = {MARKUP: f"{MARKUP}{seed}", "__proto__": seed}
        with init(id=f"r{seed}", config=config, capture=["console"], **labels) as run:
            print(MARKUP)
            for step in (0, 1):
                run.log({MARKUP: step, "constructor": step}, step=step)
            picture = runstore.Image(np.zeros((2, 2)), caption=MARKUP)
            run.log({"text": MARKUP, "table": runstore.Table({MARKUP: [MARKUP]}), "image": picture})
            run.checkpoint(name=MARKUP)
            run.save("<img src=x>.html")
    views = {
        "": ".card[data-points] >> nth=1",
        "by=run:group": ".legend span >> nth=0",
        "view=runs": ".runs tbody",
        "view=media": "figure img >> nth=1",
        "view=sweep": ".parallel",
        "view=compare": ".mark >> nth=0",
        "view=sql&sql=from+texts": ".answer tbody",
        "view=run&run=r0": "dl >> nth=0",
        "view=run&run=r0&tab=console": ".line",
        "view=run&run=r0&tab=files": "a[href*='download/file']",
    }
    for view, last in views.items():
        page.goto(f"{own}#{view}")
        expect(page.locator(last)).to_be_visible()
        if not view:
            page.locator(".nsewdrag").first.hover()
            expect(page.get_by_role("tooltip")).to_contain_text('<a href="x">')
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert not page.locator("body script, [src=x], [href=x], .plot a").count(), view
        assert page.evaluate("window.ran") is None


def test_it_works_under_a_prefix_with_a_token_and_in_the_dark(page, store, run):
    for step in range(2):
        run.log({"loss": step})
    page.emulate_media(color_scheme="dark")
    with serving(store, prefix="/node/7", token="sesame") as address:
        page.goto(f"{address}#log=1")
        wait_for_traces(page, "loss", "plot.layout.yaxis.type === 'log'")
        assert page.url.endswith("/node/7/#log=1")
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        page.get_by_role("button", name="Switch between light and dark").click()
        page.reload()
        expect(page.locator("html")).to_have_attribute("data-theme", "light")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
