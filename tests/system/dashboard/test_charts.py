import csv
import math
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.system.dashboard.pages import (
    RESUMED,
    boxes_of,
    card,
    downloaded,
    drag,
    drawn,
)


def test_the_lines_on_the_canvas_are_the_logged_ones(page, own, run):
    for value in (10, 30, math.nan, 20, 10):
        run.log({"loss": value})
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(own)
    assert drawn(card(page, "loss"), "lines[0].value") == [10, 30, None, 20, 10]
    assert drawn(card(page, "loss"), "marks.map((mark) => mark.kind)") == ["gap"]
    is_inked = """((step, value) => plot.firstChild.getContext('2d')
        .getImageData(x.place(step) - 1, y.place(value) - 1, 3, 3).data
        .some((_, at, all) => at % 4 === 3 && Math.abs(all[at - 3] - all[at - 1]) > 30))"""
    points = "[[0.5, 20], [3.5, 15], [2, 25], [0.5, 15]]"
    inked = drawn(card(page, "loss"), f"{points}.map((point) => {is_inked}(...point))")
    assert inked == [True, True, False, False]
    assert not any("plotly" in url for url in asked)


def test_odd_values_are_explained_and_never_drawn_as_something_else(page, own, init):
    for run_id, reward in (("loser", -3), ("winner", 1)):
        with init(id=run_id) as run:
            for sign in (1, -1):
                run.log({"nan": math.nan, "huge": sign * 1e308, "zero": 0, "损失": 5})
            run.log({"reward": reward})
    page.goto(f"{own}#log=1&flip=huge")
    expect(card(page, "nan")).to_contain_text("Every value is NaN or infinite.")
    expect(card(page, "zero")).to_contain_text("No value is above zero")
    drawn(card(page, "huge"), "lines[0].ys[0] < 30 && lines[0].ys[1] > 200")
    labels = drawn(card(page, "损失"), "[x, y].map((axis) => axis.ticks.map((t) => t.label))")
    assert labels[0] == ["0", "1"]
    assert "5" in labels[1]
    up, down = boxes_of(card(page, "reward").locator(".bar"))
    assert down["x"] + down["width"] == pytest.approx(up["x"], abs=1)
    assert down["width"] == pytest.approx(3 * up["width"], abs=1)


def test_a_zoom_is_shared_fetches_detail_and_survives_a_reload(page, sweep):
    page.goto(f"{sweep}#show={RESUMED}")
    loss = card(page, "train/loss")
    dense = "lines[0].x.every((x, at, all) => !at || x === all[at - 1] + 1)"
    expect(loss).to_contain_text("of 2,000 points")
    drag(page, loss.locator(".plot"), (0.3, 0.5), (0.45, 0.5))
    zoom = drawn(loss, f"{dense} && x.range")
    drawn(card(page, "val/loss"), f"x.range[0] === {zoom[0]} && x.range[1] === {zoom[1]}")
    expect(loss).not_to_contain_text("thinned")
    page.get_by_role("button", name="Log scale").click()
    page.get_by_label("Smoothing").fill("0.9")
    smoothed = f"lines[0].raw && Number.isNaN(y.place(0)) && {dense}"
    drawn(loss, smoothed)

    page.reload()
    drawn(loss, smoothed)
    loss.locator(".plot").dblclick()
    drawn(loss, "lines[0].x.at(-1) === 2000")
    loss.locator(".plot").hover()
    expect(page.get_by_role("tooltip")).to_contain_text(RESUMED)
    page.evaluate("location.hash = 'view=sql'")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_marks_tails_bands_and_other_axes(page, sweep):
    page.goto(f"{sweep}#show={RESUMED}&find=val/loss")
    loss = card(page, "val/loss")
    drawn(loss, "['checkpoint', 'best', 'resume'].every((k) => marks.some((m) => m.kind === k))")
    x, y = drawn(loss, "marks.find((mark) => mark.kind === 'resume' && mark.isOpen).at")
    expect(loss).not_to_contain_text("being checked")
    loss.locator(".plot").hover(position={"x": x, "y": y})
    expect(page.get_by_role("tooltip")).to_contain_text("resumed at 500: differs")
    page.get_by_role("button", name="Superseded").click()
    drawn(loss, "lines.find((line) => line.tail === 1).x[0] === 550")

    page.get_by_label("Show all runs of this page").click()
    drawn(loss, "lines.length > 18")
    page.get_by_label("Bands").select_option("seeds")
    expect(page.locator(".legend.all > span")).to_have_count(6)
    expect(page.locator(".legend.all")).to_contain_text("Left out: 1 run that crashed or failed.")
    drawn(loss, "lines.filter((line) => line.std).length === 6")
    page.get_by_label("Bands").select_option("")
    page.get_by_label("X axis").select_option("time")
    first, last = drawn(loss, "x.range[0] > 1e12 && lines.length > 17 && x.range")
    drag(page, loss.locator(".plot"), (0.4, 0.5), (0.6, 0.5))
    start, end = drawn(loss, "lines.length < 18 && x.range")
    assert first < start < end < last


def test_resumes_hide_neither_each_other_nor_the_star_of_any_run(page, own, init, store):
    for _ in range(2):
        with init(minimize="loss") as run:
            if not run.restore():
                run.log({"loss": 1}, step=1)
                run.checkpoint(1)
            run.log({"loss": 2}, step=2)
    page.goto(own)
    star, resume = drawn(card(page, "loss"), "marks.length === 2 && marks.map((mark) => mark.at)")
    assert math.dist(star, resume) >= 15
    with init(id="fork", fork=store.run("r").checkpoint(1)) as run:
        run.log({"loss": 3}, step=run.restore() + 1)
    resumes = "marks.filter((mark) => mark.kind === 'resume').map((mark) => mark.at)"
    star = "marks.find((mark) => mark.kind === 'best').at"
    places = drawn(card(page, "loss"), f"{resumes}.length === 2 && [{star}, ...{resumes}]")
    assert min(math.dist(*pair) for pair in combinations(places, 2)) >= 15


def test_a_chart_and_its_picture_say_what_they_leave_out(page, own, init):
    for n in range(4):
        with init(id=f"r{n}", group="g") as run:
            for step in range(0, 8, 2):
                run.log({"loss": step}, step=step)
                run.log({"val": step} if step else {"other": 0}, step=step + (n == 1))
            run.finish(exit_code=int(n == 3))
    page.goto(f'{own}#find=loss&chart=["chart:1","gap",[],["val - loss"]]')
    gap, loss = card(page, "gap"), card(page, "loss")
    expect(gap.locator(".remarks")).to_have_text("no step has all the metrics of val - loss in r1")
    expect(gap.get_by_role("img", name="gap. Arrow keys")).to_be_visible()
    page.get_by_label("X axis").select_option("val")
    expect(loss).to_contain_text("5 points before the first val")
    page.get_by_label("Bands").select_option("run:group")
    expect(loss).to_contain_text("4 points before the first val")
    expect(gap).to_contain_text("not every run counts: 2 of 3 in run_group=g")
    gap.hover()
    gap.get_by_role("button", name="Save", exact=True).click()
    svg = downloaded(page, page.get_by_role("button", name="SVG")).read_text()
    assert "2 of 3 in run_group=g" in svg
    assert "Left out: 1 run that crashed or failed." in svg


def test_values_that_are_not_finite_or_repeat_at_a_step_always_show(page, own, init):
    curves = {"late": [math.nan] * 2 + [1] * 9, "blown": [2, 1.5, 1, 1e6, math.inf, math.nan]}
    for run_id, values in curves.items():
        with init(id=run_id) as run:
            for value in values:
                run.log({"loss": value})
    with init(id="repeats") as run:
        for value in (1, 5, 3):
            run.log({"again": value}, step=2)
    loss, crosses = card(page, "loss"), "marks.map((m) => [m.line.id, m.at[0], m.at[1] - box[1]])"
    page.goto(f"{own}#typical=1")
    expect(loss).to_contain_text("NaN or infinite values in late, blown")
    at = drawn(loss, "[0, 3].map(x.place)")
    assert drawn(loss, crosses) == [["late", at[0], 0], ["blown", at[1], 0]]
    card(page, "again").locator(".plot").hover()
    expect(page.get_by_role("tooltip")).to_contain_text("3 values: 1, 5, 3")
    page.goto(f"{own}#span=[3.5,10]")
    expect(loss.locator(".remarks")).to_have_text("NaN or infinite values in blown")
    assert drawn(loss, crosses) == [["blown", drawn(loss, "x.place(4)"), 0]]


def test_a_sparse_line_crosses_a_zoom_between_two_of_its_points(page, own, run):
    for step in range(3000):
        run.log({"long": step} | ({"short": step} if step < 2 else {}), step=step * 1000)
    page.goto(f"{own}#span=[400,600]")
    for key in ("short", "long"):
        drawn(card(page, key), "String([lines[0].x, x.range]) === '0,1000,400,600'")
        assert drawn(card(page, key), "y.range") == pytest.approx([0.39, 0.61])


def test_the_x_menu_tells_a_metric_named_time_from_the_clock_and_admits_one_that_is_lacking(
    page, own, run
):
    for time in (70, 90):
        run.log({"time": time, "loss": 1})
    page.goto(own)
    page.get_by_label("X axis").select_option(label="time (metric)")
    drawn(card(page, "loss"), "String(lines[0].x) === '70,90'")
    page.goto(f"{own}#x=epoch")
    chosen = page.get_by_label("X axis").locator(":checked")
    expect(chosen).to_have_text("epoch (not in these runs)")
    expect(card(page, "loss")).to_contain_text("These runs have no metric epoch")


def test_bands_of_single_values_are_bars_and_pass_over_what_differs_in_every_run(page, own, init):
    for n in range(4):
        with init(id=f"r{n}", config={"lr": n // 2, "seed": n % 2, "output_dir": f"/{n}"}) as run:
            run.log({"test": 1 + n})
    page.goto(f"{own}#by=seeds")
    rows = card(page, "test").locator(".bars > div")
    expect(rows).to_have_text(["lr=01.5 ± 0.71, 2 runs", "lr=13.5 ± 0.71, 2 runs"])
    assert len(boxes_of(rows.locator(".error-mark"))) == 2
    expect(page.locator(".legend.all")).to_contain_text("Averaged over output_dir, seed.")


def test_a_run_keeps_its_colour_and_stands_out_everywhere(page, sweep):
    loss, colors = card(page, "val/loss"), "Object.fromEntries(lines.map((l) => [l.id, l.color]))"
    page.goto(f"{sweep}#find=^val/ loss|acc")
    expect(page.locator(".card")).to_have_count(2)
    drawn(loss, "lines.length === 10")
    page.locator(".run-list input").first.click()
    drawn(loss, "lines.length === 9")
    page.locator(".run-list input").last.click()
    before = drawn(loss, f"lines.length === 10 && {colors}")
    assert len(set(before.values())) == 10
    page.reload()
    assert drawn(loss, colors) == before

    page.locator(".legend.all").get_by_text(RESUMED).hover()
    for key in ("val/loss", "val/accuracy"):
        drawn(card(page, key), f"plot.lit[0] && plot.lit.every((s) => s.owners[0] === '{RESUMED}')")
    expect(page.locator(".run-list .stressed")).to_have_text(RESUMED)
    page.get_by_label("Colour").select_option("config:optimizer")
    expect(page.locator(".legend.all > span")).to_have_text(["optimizer=adamw", "optimizer=sgd"])
    drawn(loss, "new Set(lines.map((line) => line.color)).size === 2")


def test_outliers_can_be_ignored_and_the_chart_then_counts_them(page, own, run):
    for step in range(50):
        run.log({"loss": 1e6 if step == 20 else step})
    page.goto(own)
    drawn(card(page, "loss"), "y.range[1] > 1e6")
    page.get_by_role("button", name="Ignore outliers").click()
    drawn(card(page, "loss"), "y.range[1] < 60")
    expect(card(page, "loss")).to_contain_text("1 point beyond the y range")


def test_charts_of_ones_own_are_made_pinned_ordered_and_resized(page, own, run):
    for step in range(3):
        run.log({"train/loss": step, "val/loss": 3 * step, "lr": 1})
    page.goto(f"{own}#find=l")
    drawn(card(page, "lr"), "lines")
    page.get_by_role("button", name="New chart").click()
    expect(page.get_by_role("dialog")).to_contain_text("3 metrics")
    page.get_by_label("Metrics: a name").fill("loss")
    expect(page.get_by_role("dialog")).to_contain_text("write .*loss")
    page.get_by_label("Title").fill("gap")
    page.get_by_label("Metrics: a name").fill("/loss$")
    page.get_by_label("Expressions").fill("val/loss - 1")
    page.get_by_role("button", name="Add").click()
    expect(page.get_by_role("dialog")).to_contain_text("Put each key in quotes.")
    page.get_by_label("Expressions").fill('"val/los"')
    page.get_by_role("button", name="Add").click()
    expect(page.locator("dialog .error")).to_have_text('These runs have no metric "val/los".')
    page.get_by_label("Expressions").fill('"val/loss" - "train/loss"')
    page.get_by_role("button", name="Add").click()
    gap = card(page, "gap")
    assert drawn(gap, "lines.map((line) => line.value)") == [[0, 1, 2], [0, 3, 6], [0, 2, 4]]

    card(page, "lr").hover()
    card(page, "lr").get_by_role("button", name="Pin").click()
    pinned = page.locator(".section").first.locator("h3")
    expect(pinned).to_have_text(["gap", "lr"])
    gap.hover()
    gap.get_by_role("button", name="Arrange").click()
    page.get_by_role("button", name="Move later").click()
    expect(pinned).to_have_text(["lr", "gap"])
    drag(page, gap.get_by_label("Resize"), (0.5, 0.5), (0.5, 10.5))
    page.reload()
    expect(pinned).to_have_text(["lr", "gap"])
    expect(gap).to_have_css("height", "420px")


def test_a_chart_saves_as_a_picture_as_data_and_as_a_call(page, own, run, store):
    for step in range(3000):
        run.log({"loss <1>": step}, step=step)
    page.emulate_media(color_scheme="dark")
    page.goto(own)
    drawn(card(page, "loss <1>"), "lines")
    card(page, "loss <1>").hover()
    page.get_by_role("button", name="Save", exact=True).click()
    svg, png, data = (
        downloaded(page, page.get_by_role("button", name=kind)) for kind in ("SVG", "PNG", "CSV")
    )
    texts = [text.text for text in ElementTree.parse(svg).findall(".//{*}text")]
    assert {"step", "loss <1>", "r", "1,000"} <= set(texts)
    assert any(text.startswith("thinned") for text in texts)
    picture = Image.open(png).convert("RGB")
    assert (picture.width, picture.getpixel((0, 0))) == (2240, (255, 255, 255))
    assert np.ptp(np.asarray(picture), axis=2).max() > 30  # the line's colour
    values = [float(row["value"]) for row in csv.DictReader(data.read_text().splitlines())]
    page.get_by_role("button", name="Copy the call").click()
    called = eval(page.evaluate("navigator.clipboard.readText()"), {"store": store})
    assert called["value"].to_list() == values == list(range(3000))


def test_of_thousands_of_metrics_only_some_are_made_and_a_search_finds_any(page, own, run):
    for _ in range(2):
        run.log({f"layer{n // 10}/w{n}": n for n in range(2000)})
    page.goto(own)
    drawn(card(page, "layer0/w0"), "lines")
    expect(page.locator(".content")).to_contain_text("more charts will come as you scroll")
    assert page.locator(".card").count() < 200
    assert page.locator("option").count() < 200
    page.get_by_label("Search metrics").fill("199 w1999")
    drawn(card(page, "layer199/w1999"), "lines[0].value[0] === 1999")
