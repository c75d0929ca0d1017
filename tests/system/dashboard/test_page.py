"""The page as a whole: starting, access, errors, SQL, named views, the keyboard and Back."""

import re
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

import runstore
from tests.support import flip
from tests.system.browser import dashboard
from tests.system.dashboard.pages import (
    RESUMED,
    boxes_of,
    card,
    downloaded,
    drawn,
    press,
    serving,
    tab_to,
)

MARKUP = """<a href="x">a</a><img src=x onerror="window.ran=1"><script>window.ran=1</script>"""


def test_a_new_folder_waits_and_a_run_appears_grows_and_dies_without_a_reload(page, root, spawn):
    root.rmdir()
    with dashboard(root) as address:
        page.goto(address)
        expect(page.locator(".empty")).to_contain_text(f"There is no store at {root} yet.")
        assert not root.exists()
        process, loss = spawn(id="live"), card(page, "train/loss")
        process("for step in range(3): run.log({'train/loss': 1 / (step + 1)})")
        drawn(loss, "lines[0].x.length === 3")
        expect(page.locator(".run-list .status")).to_have_text("running")
        process("run.log({'train/loss': 9.0, 'val/acc': 0.5})")
        drawn(loss, "lines[0].value.at(-1) === 9")
        expect(card(page, "val/acc")).to_contain_text("0.5")
        process.kill()
        expect(page.locator(".run-list .status")).to_have_text("crashed")


def test_damage_is_told_in_the_page_and_the_other_runs_are_drawn(page, init, root):
    for run_id in ("sound", "rotten"):
        with init(id=run_id) as run:
            for value in (1, 2):
                run.log({"loss": value})
    (part,) = root.glob("runs/rotten/*.metrics.parquet")
    flip(part, 10)
    with dashboard(root) as address:
        page.goto(address)
        drawn(card(page, "loss"), "lines.length === 1 && lines[0].id === 'sound'")
        page.get_by_text("Some data could not be read").click()
        expect(page.get_by_text(f"{part.name} is damaged")).to_be_visible()


def test_the_sql_console_gives_all_rows_points_at_an_error_and_keeps_a_draft(page, own):
    def ask(sql):
        page.get_by_label("Query").fill(sql)
        page.keyboard.press("Control+Enter")

    page.goto(f"{own}#view=sql")
    expect(page.locator(".answer")).to_contain_text("No rows.")
    ask("select range as n, '=1' as text from range(5000)")
    expect(page.locator("main")).to_contain_text("The first 1,000 rows")
    assert len(downloaded(page, page.get_by_text("Download all")).read_text().splitlines()) == 5001
    page.get_by_role("button", name="Copy what is shown").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith("n\ttext\n0\t'=1\n")
    ask("from 'notes.csv'")
    expect(page.locator(".answer")).to_contain_text("only the views can be read")
    ask("select 1,\n 'éé' form runs")
    expect(page.locator(".answer")).to_contain_text("(line 2, column 12)")
    assert page.locator(".answer pre").text_content().endswith(f" 'éé' form runs\n{' ' * 11}^")

    page.get_by_label("Query").fill("select a draft")
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(page.locator(".empty")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Query")).to_have_value("select a draft")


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
            run.alert(MARKUP, MARKUP)
    views = {
        "": ".card[data-points] >> nth=1",
        "by=run:group": ".legend span >> nth=0",
        "view=runs": ".runs tbody",
        "view=media": "figure img >> nth=1",
        "view=sweep": ".parallel .handle >> nth=0",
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
            page.locator(".plot").first.hover()
            expect(page.get_by_role("tooltip")).to_contain_text('<a href="x">')
        expect(page.locator("main")).to_contain_text("<img src=x")
        assert not page.locator("body script, [src=x], [href=x], .plot a").count(), view
        assert page.evaluate("window.ran") is None


def test_the_token_always_leaves_the_address_and_its_cookie_keeps_to_the_prefix(page, store, run):
    for step in range(2):
        run.log({"loss": step})
    page.emulate_media(color_scheme="dark")
    with serving(store, prefix="/node/7", token="sesame") as address:
        for link in (address.replace("/?", "?"), address):
            page.goto(f"{link}#log=1")
            drawn(card(page, "loss"), "Number.isNaN(y.place(0))")
            assert page.url.endswith("/node/7/#log=1")
            assert [cookie["path"] for cookie in page.context.cookies()] == ["/node/7"]
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        page.get_by_role("button", name="Switch between light and dark").click()
        page.reload()
        expect(page.locator("html")).to_have_attribute("data-theme", "light")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_proxys_error_page_is_summed_up_and_what_is_stale_is_dimmed(page, own, run):
    page.goto(own)
    expect(page.locator(".run-list li")).to_have_count(1)
    error = {"status": 502, "content_type": "text/html", "body": "<html>Bad gateway</html>"}
    page.route("**/api/*", lambda route: route.fulfill(**error))
    expect(page.get_by_role("alert")).to_have_text(re.compile(r"^[^<]*proxy[^<]*502"))
    expect(page.locator(".run-list")).not_to_have_css("opacity", "1")
    page.unroute("**/api/*")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_named_view_opens_for_a_colleague_after_a_push(page, own, run, store, tmp_path):
    def save(name):
        page.get_by_role("button", name="Named views").click()
        page.get_by_label("Name of the view").fill(name)
        page.keyboard.press("Enter")

    run.log({"loss": 1, "acc": 1})
    page.goto(f"{own}#find=acc")
    save(MARKUP)
    expect(page.locator(".menu:popover-open")).to_contain_text("Saved, with its 1 run.")
    page.get_by_role("button", name="Copy link").click()
    link = page.evaluate("navigator.clipboard.readText()")
    store.push(copy := tmp_path / "copy")
    with serving(runstore.open(copy)) as theirs:
        page.goto(link.replace(own, theirs))
        expect(page.locator(".card h3")).to_have_text(["acc"])
        assert page.url == f"{theirs}#find=acc&show=r"
        (copy / ".cache-of").write_text("s3://bucket")  # read-only, for root too
        save("another")
        expect(page.locator(".menu:popover-open")).to_contain_text(
            re.compile("read-only.*The address still holds this view")
        )
        assert page.url == f"{theirs}#find=acc&show=r"


def test_a_named_view_that_does_not_keep_its_runs_shows_newer_ones(page, own, init):
    init(id="a").log({"loss": 1})
    page.goto(f"{own}#find=loss")
    page.get_by_role("button", name="Named views").click()
    page.get_by_label("Keep these runs").uncheck()
    page.get_by_label("Name of the view").fill("all")
    page.keyboard.press("Enter")
    expect(page.locator(".menu:popover-open")).to_contain_text("It will show newer runs too")
    init(id="b").log({"loss": 2})
    page.goto(f"{own}#named=all")
    expect(page.locator(".legend.all > span")).to_have_count(2)
    assert page.url == f"{own}#find=loss"


def test_the_keyboard_alone_ticks_reads_and_zooms_and_back_undoes_each(page, own, init):
    for run_id in "ab":
        with init(id=run_id) as run:
            for step in range(101):
                run.log({"loss": step})
    page.goto(own)
    loss = card(page, "loss")
    drawn(loss, "lines.length === 2")
    tab_to(page, page.get_by_label("Show b"))
    page.keyboard.press("Space")
    drawn(loss, "lines.length === 1")
    expect(page.get_by_label("Show b")).to_be_focused()
    tab_to(page, loss.locator(".plot"))
    press(page, "ArrowRight", "ArrowRight")
    expect(page.get_by_role("tooltip")).to_contain_text("step 52")
    page.keyboard.press("+")
    drawn(loss, "Math.round(x.range[1] - x.range[0]) === 50")
    page.go_back()
    drawn(loss, "x.range[1] === 100 && lines.length === 1")
    page.go_back()
    drawn(loss, "lines.length === 2")
    page.go_forward()
    drawn(loss, "lines.length === 1")

    press(page, "Shift+Tab", "Shift+Tab", "Enter")
    expect(page.locator(".section > summary")).to_have_text(["Pinned1"])
    page.go_back()
    expect(page.locator(".section > summary")).to_have_text(["metrics1"])


def test_the_keyboard_alone_leads_through_the_views_and_back_retraces_them(page, sweep):
    def follow(target):
        tab_to(page, target)
        press(page, "Enter")

    page.goto(f"{sweep}#view=sql")
    rows = page.locator(".runs tbody tr")
    follow(page.get_by_role("link", name="Runs", exact=True))
    expect(rows).to_have_count(18)
    tab_to(page, page.get_by_label("Search runs"))
    for typed, left in (("sgd", 9), (" baseline", 3)):
        page.keyboard.insert_text(typed)
        expect(rows).to_have_count(left)
    follow(button := page.get_by_role("button", name="Filter", exact=True))
    tab_to(page, page.get_by_label("Value", exact=True))
    page.keyboard.type("failed\n")
    expect(rows).to_have_count(1)
    expect(button).to_be_focused()
    follow(rows.get_by_role("link"))
    follow(tab := page.get_by_role("link", name="Console"))
    expect(page.locator(".line").first).to_be_visible()
    expect(tab).to_be_focused()

    page.go_back()
    expect(page.locator(".trouble")).to_contain_text("MemoryError")
    for left in (1, 3, 18):  # all that was typed into the search is one step
        page.go_back()
        expect(rows).to_have_count(left)
    expect(page.get_by_label("Search runs")).to_have_value("")
    page.go_back()
    expect(page.get_by_label("Query")).to_be_visible()


def test_a_long_name_loses_its_middle_and_not_its_end(page, own, init):
    init(name=f"{'long-' * 30}seed7").log({"loss": 1})
    page.goto(own)
    for place in (".run-list a", ".legend.all > span", ".bars > div > :first-child"):
        ((whole,), (end,)) = (
            boxes_of(page.locator(s)) for s in (place, f"{place} span:text('seed7')")
        )
        assert whole["left"] < end["left"] < end["right"] <= whole["right"] + 1 < 1440


def test_on_a_phone_titles_stay_readable_and_nothing_overflows(page, sweep):
    page.set_viewport_size({"width": 360, "height": 740})
    for view, last in (("", ".card h3"), ("view=media", ".card h3"), ("view=sweep", ".parallel")):
        page.goto(f"{sweep}#{view}&show={RESUMED}&key=samples|weights")
        assert min(box["width"] for box in boxes_of(page.locator(last))) >= 150
        assert page.evaluate("document.documentElement.scrollWidth") == 360
