import math
import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

import runstore
from tests.support import wait_until
from tests.system.browser import WEBGL_CONTEXTS
from tests.system.dashboard.pages import (
    RESUMED,
    boxes_of,
    card,
    downloaded,
    drag,
    drawn,
)


def test_each_kind_of_value_shows_and_the_slider_picks_the_step(page, sweep):
    page.goto(f"{sweep}#view=run&run={RESUMED}&tab=media")
    picture = card(page, "samples").locator("img")
    expect(picture).to_have_attribute("src", re.compile("step=2000"))
    page.get_by_label("Step of samples").fill("2")
    expect(picture).to_have_attribute("src", re.compile("step=300"))
    assert picture.evaluate("(image) => image.naturalWidth") > 60
    drawn(card(page, "weights"), "steps.length === 20")
    expect(card(page, "tone").locator("audio")).to_have_js_property("duration", 1)
    expect(card(page, "predictions").locator("tbody tr")).to_have_count(12)
    expect(card(page, "caption")).to_contain_text("4 arms")


def test_thinned_histograms_keep_an_explosion_and_a_zoom_has_every_step(page, own, run):
    for step in range(1000):
        run.log({"w": runstore.Histogram([-1, 1e6 if step == 502 else 1], bins=2)}, step=step)
    page.goto(f"{own}#view=media")
    weights = card(page, "w")
    drawn(weights, "steps.includes(502) && steps.length < 400 && y.range[1] === 1e6")
    expect(weights).to_contain_text("of 1,000 steps, with the extremes")
    drag(page, weights.locator(".heat"), (0.2, 0.5), (0.26, 0.5))
    drawn(weights, "steps.length > 20 && steps.at(-1) - steps[0] === steps.length - 1")
    expect(weights).not_to_contain_text("with the extremes")


def test_histograms_zoom_in_value_and_show_each_step_as_logged(page, own, run):
    rng = np.random.default_rng(0)
    for step, scale in enumerate((5, 0.01, 0.01)):
        run.log({"narrow": runstore.Histogram(rng.normal(0, scale, 1000))}, step=step)
        run.log({"broken": runstore.Histogram([1] * 5 + [math.inf] * 95)}, step=step)
    run.log({"uneven": runstore.Histogram.from_bins([5, 6, 7], [0, 0.001, 1, 1000])})
    page.goto(f"{own}#view=media")
    narrow = card(page, "narrow")
    drawn(narrow.locator(".value"), "x.range[1] < 0.1")
    drawn(narrow, "y.range[1] > 10")
    drag(page, narrow.locator(".heat"), (0.5, 0.35), (0.5, 0.6))
    drawn(narrow, "y.range[1] < 10")
    expect(narrow).to_contain_text("some values lie beyond the zoom")
    narrow.locator(".heat").click(position={"x": 60, "y": 100})
    drawn(narrow.locator(".value"), "x.range[1] > 10")

    expect(card(page, "broken")).to_contain_text("285 values NaN or infinite")
    expect(card(page, "broken")).to_contain_text("100 values, 95 NaN or infinite (95%)")
    uneven = card(page, "uneven").locator(".value")
    assert np.ptp(np.diff(drawn(uneven, "xs"))) < 1
    assert drawn(uneven, "x.ticks.map((tick) => tick.label)") == ["0", "0.001", "1", "1000"]
    expect(uneven).to_contain_text("uneven bins")
    uneven.get_by_role("button", name="Save").click()
    assert "uneven bins" in downloaded(page, page.get_by_role("button", name="SVG")).read_text()
    assert "[5, 6, 7]" in downloaded(page, page.get_by_role("button", name="CSV")).read_text()


def test_all_values_of_one_step_show_and_a_superseded_one_goes(page, own, init):
    reds = """(all) => all.map((image) => {
        const pen = new OffscreenCanvas(1, 1).getContext('2d');
        return (pen.drawImage(image, 0, 0), pen.getImageData(0, 0, 1, 1).data[0]);
    })"""

    def wait_for(key, expected):
        wait_until(lambda: card(page, key).locator("img").evaluate_all(reds) == expected)

    with init() as run:
        run.checkpoint(2)
        for step in (4, 6):
            for red in (10, 20, 30):
                run.log({"image": Image.new("L", (1, 1), red), "text": str(red)}, step=step)
        run.log({"depth": Image.fromarray(np.array([[900, 100]], np.uint16))}, step=1)
    page.goto(f'{own}#view=media&step=["image",4]')
    wait_for("image", [10, 20, 30])
    expect(card(page, "text").locator("pre")).to_have_text(["10", "20", "30"])
    wait_for("depth", [255])
    expect(card(page, "depth")).to_contain_text("Black is 100, and white 900.")
    with init() as run:
        run.restore()
        for step in (4, 6):
            for red in (40, 50, 60):
                run.log({"image": Image.new("L", (1, 1), red + step)}, step=step)
    wait_for("image", [44, 54, 64])


def test_more_shapes_than_a_page_has_webgl_contexts_all_draw_and_save(page, own, init, store):
    for n in range(2):
        with init(id=f"r{n}") as run:
            mesh = runstore.Mesh(np.eye(3), [[0, 1, 2]], [255, 0, 0])
            run.log({"a": mesh, "b": mesh})
    page.goto(f"{own}#view=media")
    shapes = page.locator(".scene")
    expect(shapes).to_have_count(WEBGL_CONTEXTS + 1, timeout=300_000)
    is_red = """(image) => {
        const pen = new OffscreenCanvas(48, 26).getContext('2d');
        pen.drawImage(image, 0, 0, 48, 26);
        const all = pen.getImageData(0, 0, 48, 26).data;
        return all.some((red, at) => at % 4 === 0 && red > all[at + 1] + 80);
    }"""
    assert shapes.locator("img").evaluate_all(f"(all) => all.map({is_red})") == [True] * 4

    still = shapes.first.locator("> img")
    before = still.get_attribute("src")
    shapes.first.hover()
    expect(shapes.first.locator("canvas")).to_be_visible()
    drag(page, shapes.first, (0.5, 0.5), (0.7, 0.5))
    shapes.last.hover()
    expect(shapes.last.locator("canvas")).to_be_visible()
    expect(page.locator("canvas")).to_have_count(1)
    wait_until(lambda: still.get_attribute("src") != before)

    page.get_by_role("button", name="Save a picture").first.click()
    png, data = (downloaded(page, page.get_by_role("button", name=k)) for k in ("PNG", "CSV"))
    picture = Image.open(png).convert("RGB")
    assert (picture.width, picture.getpixel((0, 0))) == (2240, (255, 255, 255))
    assert np.ptp(np.asarray(picture), axis=2).max() > 80
    assert data.read_text().splitlines()[:2] == [
        '"x","y","z","red","green","blue"',
        "1.0,0.0,0.0,255,0,0",
    ]
    page.get_by_role("button", name="Copy the call").click()
    called = eval(page.evaluate("navigator.clipboard.readText()"), {"store": store})
    assert called.vertices.tolist() == np.eye(3).tolist()

    are_too_many = """(count) => Array.from({ length: count }, () =>
        document.createElement('canvas').getContext('webgl')).some((gl) => gl.isContextLost())"""
    assert page.evaluate(are_too_many, shapes.count())


def test_tables_show_whole_values_and_all_rows_side_by_side(page, own, init):
    essay = "Once upon a time, " * 20 + "\nThe end."
    for run_id in ("b", "a"):
        with init(id=run_id) as run:
            for step in (1, 2):
                rows = [[f"q{n}", f"{run_id}{step} {essay}", (n * 7) % 600] for n in range(600)]
                rows = rows[: 595 if run_id == "a" else None]
                table = runstore.Table(rows, ["prompt", "completion", "reward"])
                run.log({"samples": table}, step=step)
            run.log({"ids": runstore.Table({"n": [1234567890123456789, 1700000000.25]})})
    page.goto(f"{own}#view=media")
    cells = card(page, "ids").locator("td:last-child")
    expect(cells).to_have_text(["1234567890123456789", "1700000000.25"])
    samples = card(page, "samples")
    first = samples.locator("tbody tr").first.locator("td")
    expect(first).to_have_text(["0", "q0", f"a2 {essay}", f"b2 {essay}", "0"])
    expect(samples).to_contain_text("The tables have from 595 to 600 rows.")
    assert boxes_of(samples)[0]["width"] > 1000
    samples.get_by_role("button", name="reward").click()
    expect(first.last).to_have_text("599")
    samples.get_by_label("Next rows").click()
    expect(first.last).to_have_text("574")
    samples.get_by_label("Search rows").fill("^q59[89]$ upon")
    expect(samples.locator("tbody td:nth-child(2)")).to_have_text(["q599", "q598"])
    samples.get_by_role("button", name="Keep this step").click()
    samples.get_by_label("Step of samples").fill("0")
    page.reload()
    columns = [f"{name} · step {step}completion" for name in "ab" for step in (2, 1)]
    expect(samples.locator("th")).to_have_text(["#", "prompt", *columns, "reward"])
