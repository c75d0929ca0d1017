"""What the page asks while nobody touches it, and what it says when answers may be old."""

import re

from playwright.sync_api import expect

from runstore.dashboard import server
from runstore.query.cache import pace
from runstore.storage import host
from tests.system.dashboard.pages import card, drawn, hide, serving

NOTE_FETCHES = """() => {
  const real = fetch;
  window.fetches = [];
  window.fetch = (...all) => (fetches.push(all[0]), real(...all));
}"""


def test_a_hidden_tab_asks_nothing_and_catches_up_when_it_is_shown(page, own, run):
    for step in range(2):
        run.log({"loss": step})
    page.clock.install()
    page.goto(own)
    drawn(card(page, "loss"), "lines[0].x.length === 2")
    hide(page, True)
    page.evaluate(NOTE_FETCHES)
    run.log({"loss": 2})
    for _ in range(5):
        page.clock.run_for(10_000)
    assert page.evaluate("fetches") == []
    hide(page, False)
    drawn(card(page, "loss"), "lines[0].x.length === 3")
    assert "api/outline" in page.evaluate("fetches")


def test_a_stale_table_says_so_until_it_is_refreshed_or_reloaded(page, store, init, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(host, "is_local", lambda _: False)
    monkeypatch.setattr(pace, "monotonic", lambda: now[0])
    monkeypatch.setattr(server, "_warm_up", lambda _: None)  # which would show every run
    monkeypatch.setattr(pace, "RATE", 0)
    monkeypatch.setattr(pace, "MIN_RATE", 0)
    for run_id in "ab":
        init(id=run_id, tags=["seen"] * (run_id == "a")).finish()
    rows, bar = page.locator(".runs tbody tr"), page.locator(".staleness")
    with serving(store) as address:
        with page.expect_response(lambda response: "renew" in (response.request.post_data or "")):
            page.goto(f"{address}#view=runs&search=seen")
        expect(rows).to_have_count(1)
        expect(bar).to_be_hidden()
        store.run("b").edit(tags=["seen"])
        now[0] += 90
        expect(bar).to_contain_text(re.compile("last checked for changes 1m 30s ago"))
        expect(rows).to_have_count(1)
        bar.get_by_role("button", name="Refresh now").click()
        expect(rows).to_have_count(2)
        expect(bar).to_be_hidden()

        store.delete("a")
        page.reload()
        expect(rows).to_have_count(1)
