"""Compare and Sweep."""

import math
import random
import re
from xml.etree import ElementTree

from playwright.sync_api import expect

from tests.system.dashboard.pages import (
    RESUMED,
    add_filter,
    downloaded,
    drag,
    drawn,
    press,
    tab_to,
)


def rows_of(page, title):
    return page.locator(f".panel:has(h3:text-is('{title}')) tbody tr")


def test_text_is_told_from_other_values_and_only_results_that_differ_are_listed(page, own, init):
    configs = {
        "a": {"amp": "false", "bs": "32", "ckpt": "null"},
        "b": {"amp": False, "bs": 32, "ckpt": None},
    }
    for run_id, config in configs.items():
        with init(id=run_id, name="twin", config=config) as run:
            run.log({f"m{n}": n for n in range(30)} | {"nan": math.nan, "same": "x"}, step=3)
            run.log({"verdict": f"from {run_id}", "close": 1 + (run_id == "b") * 1e-9}, step=7)
    page.goto(f"{own}#view=compare&a=a&b=b")
    expect(rows_of(page, "Config")).to_have_text(['amp"false"false', 'bs"32"32', 'ckpt"null"null'])
    expect(rows_of(page, "Last values")).to_have_text(
        [re.compile(r"close1step 71\.000000001"), "verdictfrom astep 7from bstep 7"]
    )
    expect(page.locator("main")).to_contain_text("32 keys with the same last value")
    expect(page.locator(".against th").nth(2)).to_have_text("twin (b)")


def test_several_runs_are_compared_with_a_baseline_down_to_where_their_curves_part(page, own, init):
    for run_id, parts_at in (("late", 7), ("same", 99), ("base", 99), ("early", 2)):
        with init(id=run_id, config={"parts_at": parts_at, "fixed": 1}) as run:
            for step in range(10):
                run.log({"loss": 1 + (step >= parts_at)}, step=step)
    page.goto(f"{own}#view=compare")
    page.get_by_label("Baseline").select_option("base")
    expect(rows_of(page, "Config")).to_have_text(["parts_at992997"])
    expect(rows_of(page, "Where the curves part")).to_have_text(
        ["early2loss121", re.compile("^sameNowhere"), "late7loss121"]
    )
    page.get_by_label("Show early").click()
    expect(rows_of(page, "Config")).to_have_text(["parts_at99997"])


def test_many_values_come_in_pages(page, own, init):
    for sign, run_id in ((1, "a"), (-1, "b")):
        init(id=run_id).log({f"m{n:03}": sign * (n + 1) for n in range(200)})
    page.goto(f"{own}#view=compare")
    page.get_by_label("Next values").click()
    expect(rows_of(page, "Last values")).to_have_count(50)
    expect(rows_of(page, "Last values").first).to_contain_text("m150")
    page.goto(f"{own}#view=run&run=a")
    page.get_by_label("Next metrics").click()
    expect(rows_of(page, "Metrics").first).to_contain_text("m030")


def test_the_source_of_two_runs_is_compared(page, sweep):
    page.goto(f"{sweep}#view=compare&a={RESUMED}&b=sgd-lr0.001-s0")
    expect(rows_of(page, "Config").locator(".mark")).to_have_text(["adamw", "sgd", "2", "0"])
    expect(page.locator("main")).to_contain_text("The source is the same.")


def test_a_range_on_an_axis_is_held_as_values(page, sweep):
    page.goto(f"{sweep}#view=sweep")
    lines, inside = page.locator(".parallel"), "lines.filter((line) => line.inside).length"
    drawn(lines, f"{inside} === 18")
    drag(page, page.locator('[data-field="config:lr"]'), (0.5, 0.4), (0.5, 0.6))
    drawn(lines, f"{inside} === 6")
    add_filter(page, "config:lr", ">=", "0.001")
    drawn(lines, f"lines.length === 12 && {inside} === 6")
    expect(page.locator(".chip")).to_have_text(["lr ≥ 0.001", "lr = 0.001"])
    page.get_by_role("link", name="Chart 6 runs").click()
    expect(page.locator(".picked")).to_have_text("6 shown")


def test_an_axis_narrows_by_keyboard_and_by_the_brush_of_an_old_link(page, sweep):
    page.goto(f'{sweep}#view=sweep&brush=["config:lr",0.4,1]')
    chips, lines = page.locator(".chip"), page.locator(".parallel")
    expect(chips).to_have_text(["0.001 ≤ lr ≤ 0.003"])
    assert "brush" not in page.url
    tab_to(page, page.locator('[data-field="config:lr"]'))
    expect(page.get_by_text("Escape clears")).to_be_visible()
    press(page, "ArrowDown", "Shift+ArrowDown")
    expect(chips).to_have_text(["0.0003 ≤ lr ≤ 0.001"])
    drawn(lines, "lines.filter((line) => line.inside).length === 12")
    press(page, "Escape")
    expect(chips).to_have_count(0)
    for text in ("0.0003 ≤ lr ≤ 0.001", "0.001 ≤ lr ≤ 0.003"):
        page.go_back()
        expect(chips).to_have_text([text])


def test_a_sweep_shows_an_infinite_setting_as_a_value_of_its_own(page, own, init):
    for n, clip in enumerate([0.5, 1, float("inf")] * 2):
        with init(id=f"r{n}", config={"clip": clip}) as run:
            run.log({"loss": 3 - n % 3 + n / 100})
    page.goto(f"{own}#view=sweep")
    ticks = drawn(page.locator(".scatter"), "x.ticks.map((tick) => tick.label)")
    assert ticks == ["0.5", "1", "Infinity"]
    expect(page.locator(".leaders tbody tr").first.locator("td").nth(2)).to_have_text("Infinity")


def test_a_long_number_on_an_axis_is_rounded_and_says_so(page, own, init):
    for n, lr in enumerate([10**-4.75, 10**-4.25, 5.6241234567891e-5, 0.00123456]):
        with init(id=f"r{n}", config={"lr": lr}) as run:
            run.log({"loss": n})
    page.goto(f"{own}#view=sweep")
    ticks = drawn(page.locator(".scatter"), "x.ticks.map((tick) => tick.label)")
    assert ticks == ["≈1.778e-5", "≈5.623e-5", "≈5.624e-5", "0.00123456"]


def test_a_sweep_leads_with_the_setting_that_matters_and_the_best_run(page, own, init, store):
    rng, rates = random.Random(0), [0, 1e-4, 1e-2, 1]
    for n in range(24):
        config = {name: rng.randrange(3) for name in "abcdefghi"} | {"lr": rates[n % 4]}
        with init(id=f"r{n}", config=config) as run:
            run.log({"perplexity": 10 * (1 + n % 4) + rng.random()})
    page.goto(f"{own}#view=sweep")
    expect(page.locator(".ranking > div").first).to_have_text(re.compile(r"^lr9\d%$"))
    page.locator(".panel:has(.ranking)").get_by_role("button", name="Save").click()
    svg, data = (downloaded(page, page.get_by_role("button", name=k)) for k in ("SVG", "CSV"))
    texts = [text.text for text in ElementTree.parse(svg).findall("{*}text")]
    assert re.fullmatch(r"lr 9\d%", " ".join(texts[1:3]))
    assert data.read_text().splitlines()[1].startswith('"lr",4,0.9')
    page.get_by_role("button", name="Copy the call").click()
    assert eval(page.evaluate("navigator.clipboard.readText()"), {"store": store}).shape == (24, 12)
    press(page, "Escape")
    lines, dots = page.locator(".parallel"), page.locator(".scatter")
    assert drawn(lines, "axes[0].field") == "config:lr"
    assert drawn(lines, "axes[0].scale.place(1e-4) - axes[0].scale.place(0)") > 0.05
    expect(page.locator("main")).to_contain_text("4 more settings vary")
    best = page.locator(".leaders tbody tr").first.locator("td").nth(2)
    expect(best).to_have_text("0")
    page.get_by_label("Direction").select_option("max")
    expect(best).to_have_text("1")

    assert drawn(dots, "x.ticks.map((tick) => tick.label)") == ["0", "0.0001", "0.01", "1"]
    page.get_by_label("Scatter plot's X").select_option("config:i")
    drawn(dots, "x.ticks.length === 3 && dots.length === 24")
    dots.get_by_role("button", name="Save").click()
    data = downloaded(page, page.get_by_role("button", name="CSV")).read_text().splitlines()
    assert (data[0], len(data)) == ('"run_id","i","last perplexity"', 25)
    page.keyboard.press("Escape")
    x, y, run_id = drawn(dots, "[dots[0].x, dots[0].y, dots[0].run.run_id]")
    dots.locator(".plot").click(position={"x": x, "y": y})
    expect(page.locator("h1")).to_have_text(run_id)
