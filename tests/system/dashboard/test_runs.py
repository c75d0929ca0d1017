"""The list and the table of runs, and one run's page."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

from tests.support import wait_until
from tests.system.dashboard.pages import RESUMED, add_filter, boxes_of, card, downloaded, drawn


def test_the_table_sorts_filters_and_leads_to_a_run(page, sweep):
    page.goto(f"{sweep}#view=runs")
    rows = page.locator(".runs tbody tr")
    page.get_by_role("button", name="val/accuracy").first.click()
    expect(rows.first).to_contain_text("adamw-lr0.001-s0")
    expect(page.locator("footer")).to_contain_text("Under Columns: 2 more")
    add_filter(page, "config:optimizer", "=", "sgd")
    expect(rows).to_have_count(9)
    page.get_by_label("Search runs").fill("baseline s2")
    expect(rows).to_have_text([re.compile("failed")])
    rows.get_by_role("link").click()
    expect(page.locator("main")).to_contain_text("MemoryError: the device is out of memory")
    page.go_back()
    expect(rows).to_have_count(1)


def test_filters_take_pythons_spellings_suggest_values_and_refuse_a_false_number(page, own, init):
    init(id="a", config={"augment": True, "sched": "cosine", "lr": 0.01})
    init(id="b", config={"augment": False, "sched": None, "lr": 0.0001})
    page.goto(f"{own}#view=runs")
    names = page.locator(".runs tbody a")
    for field, value, found in (("augment", "True", "a"), ("sched", "None", "b")):
        expect(names).to_have_count(2)
        add_filter(page, f"config:{field}", "=", value)
        expect(names).to_have_text([found])
        page.go_back()
    add_filter(page, "config:lr", ">", "0,001")
    expect(page.locator(".filter-form")).to_contain_text("'0,001' is not")
    expect(page.locator("datalist option")).to_have_count(2)
    expect(page.locator("datalist option").last).to_have_attribute("value", "0.01")
    expect(page.locator(".chip")).to_have_count(0)


def test_ticked_runs_that_are_filtered_out_or_unknown_are_told_and_can_be_unticked(page, sweep):
    page.goto(f"{sweep}#show={RESUMED}&show=sgd-lr0.001-s0&show=nobody&search=sgd")
    expect(page.locator(".picked")).to_have_text("2 shown")
    expect(page.locator(".legend.all > span")).to_have_text([RESUMED, "sgd-lr0.001-s0"])
    for remark in ("1 ticked run outside the filters", "1 ticked run deleted, or not in"):
        page.locator(".stray", has_text=remark).get_by_role("button", name="Untick").click()
    expect(page.locator(".stray")).to_have_count(0)
    drawn(card(page, "train/loss"), "String(lines.map((line) => line.id)) === 'sgd-lr0.001-s0'")


def test_a_remark_goes_when_its_run_is_unticked_while_the_list_is_loading(page, sweep):
    page.goto(f"{sweep}#show={RESUMED}&show=sgd-lr0.001-s0&show=nobody&search=sgd")
    expect(page.locator(".stray")).to_have_count(2)
    held = []

    def hold(route):
        asked = route.request.post_data or ""
        held.append(route) if "nobody" in asked and RESUMED not in asked else route.continue_()

    page.route("**/api/*", hold)
    page.locator(".stray", has_text="outside the filters").get_by_role("button").click()
    wait_until(lambda: page.wait_for_timeout(20) or held)
    page.locator(".stray", has_text="deleted").get_by_role("button").click()
    for route in held:
        route.continue_()
    expect(page.locator(".stray")).to_have_count(0)


def test_a_runs_page_has_its_output_readings_and_downloads(page, sweep):
    page.goto(f"{sweep}#view=run&run={RESUMED}&tab=console")
    expect(page.locator(".divider")).to_have_text("attempt 2")
    assert "step 2000" in downloaded(page, page.get_by_text("Download all")).read_text()
    page.get_by_role("link", name="System").click()
    drawn(card(page, "process/memory_bytes"), "lines[0].value[0] > 1e6")
    page.get_by_role("link", name="Checkpoints and files").click()
    weights = downloaded(page, page.get_by_role("link", name=".safetensors").first)
    assert safetensors.numpy.load_file(weights)["model.weights"].shape == (50_000,)

    page.get_by_role("link", name="Console").click()
    page.get_by_label("Search the output").fill(r"loss ^step\s1[89]00")
    expect(page.locator(".line")).to_have_count(2)
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name="sgd-lr0.001-s0").click()
    page.get_by_role("link", name="Console").click()
    expect(page.locator(".line")).to_have_count(21)


def test_each_attempt_has_its_own_traceback_and_a_command_that_can_be_pasted(page, own):
    Path("project").mkdir()
    Path("project/train.py").write_text(
        "import runstore, sys\nwith runstore.init(id='r'):\n    assert sys.argv[2] == 'mended'\n"
    )
    for note in ("two 'words'", "mended"):
        subprocess.run([sys.executable, "train.py", "--note", note], cwd="project")
    page.goto(f"{own}#view=run&run=r")
    panel = page.locator(".panel", has_text="Provenance of attempt")
    expect(panel).to_contain_text(re.compile("attempt 2.*--note mended"))
    expect(page.locator("main")).not_to_contain_text("Traceback")
    page.get_by_label("Attempt").select_option("1")
    expect(panel).to_contain_text("Traceback of attempt 1")
    panel.get_by_role("button", name="Copy").click()
    words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert words[-2:] == ["--note", "two 'words'"]


def test_the_reason_for_a_runs_death_comes_first(page, own, init, spawn):
    def fail():
        with init(id="failed") as run:
            run.log({f"m{n}": n for n in range(61)})
            raise MemoryError("no room")

    with pytest.raises(MemoryError):
        fail()
    spawn(id="killed").kill()
    for run_id, reason in (("failed", "raise MemoryError"), ("killed", "when it is killed")):
        page.goto(f"{own}#view=run&run={run_id}")
        expect(page.locator(".panel").first).to_contain_text(reason)
        assert boxes_of(page.locator(".panel"))[0]["top"] < 200


@pytest.mark.usefixtures("checking")
def test_a_runs_page_has_its_verdicts_alerts_aliases_and_lineage(page, own, init, store):
    Path("data.csv").write_text("1")
    for _ in range(2):
        with init(id="base") as run:
            run.use("data.csv")
            run.register(model={"w": np.ones(1)})
            if not run.restore():
                run.checkpoint(1)
                run.alert("Loss spiked", "to 9")
            run.log({"loss": 9}, step=2)
    store.run("base").checkpoint().alias("shapes/release")
    init(id="child", fork=store.run("base").checkpoint()).finish()
    page.goto(f"{own}#view=run&run=base")
    for title, text in {
        "Resumes": "identical",
        "Alerts": "Loss spikedto 9",
        "Aliases": "shapes/releasecurrent",
        "Lineage": "Used the filedata.csv",
    }.items():
        expect(page.locator(f".panel:has(h3:text-is('{title}'))")).to_contain_text(text)
    page.get_by_role("link", name="child").click()
    expect(page.locator("main")).to_contain_text("Forked frombase at step 1")


def test_a_run_that_is_deleted_on_screen_says_so(page, own, init, store):
    with init() as run:
        run.register(model={"w": np.ones(1)})
        run.checkpoint(1)
    page.goto(address := f"{own}#view=run&run=r&tab=files")
    link = page.get_by_role("link", name=".safetensors")
    expect(link).to_be_visible()
    held = []
    page.route("**/api/run", lambda route: held.append(route))
    wait_until(lambda: page.wait_for_timeout(20) or held)
    store.delete("r")
    with page.expect_download() as download:
        link.click()
    assert (bool(download.value.failure()), page.url) == (True, address)
    page.unroute("**/api/run")
    expect(page.locator("main")).to_contain_text("The run r was deleted")
    expect(page.locator("main")).not_to_contain_text("finished")
    store.undelete("r")
    expect(link).to_be_visible()
