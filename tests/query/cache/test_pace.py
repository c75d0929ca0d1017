"""A reader that polls a network file system keeps to a budget, and says how stale it is."""

import shutil
import warnings

import pytest

import runstore
from runstore.dashboard import listing
from runstore.dashboard.store import DashboardStore
from runstore.query.cache import pace
from runstore.storage import host
from runstore.store import PolledStore
from runstore.watch.runs import outlines
from tests.metadata_calls import metadata_calls

FOLDERS = 400  # empty ones, which cost a look what an idle run does
TICK = 0.45  # seconds between a page's refreshes


class Clock:
    now = 1000.0


@pytest.fixture(autouse=True)
def clock(monkeypatch, root, init):
    monkeypatch.setattr(host, "is_local", lambda _: False)
    monkeypatch.setattr(pace, "monotonic", lambda: clock.now)
    with init(id="old") as run:
        run.log({"loss": 1})
    for number in range(FOLDERS):
        (root / f"runs/idle{number}").mkdir()
    return (clock := Clock())


@pytest.fixture
def tick(clock):
    """Let some time pass, and return a column of the runs, as a dashboard's table has it."""

    def tick(column="name", seconds=TICK):
        clock.now += seconds
        runs = tick.store._run_cache.gather({"runs": None})["runs"]
        return dict(zip(runs["run_id"].to_pylist(), runs[column].to_pylist(), strict=True))

    tick.store = DashboardStore()
    tick()
    return tick


@pytest.mark.parametrize(("tabs", "live"), [(1, 0), (4, 0), (1, 8), (4, 8)])
def test_all_tabs_together_keep_under_100_calls_a_second(tabs, live, tick, init, root):
    runs = [init(id=f"live{number}") for number in range(live)]
    shown = ["old", *(run.id for run in runs), *(f"idle{number}" for number in range(40))]
    tick(seconds=1)
    with metadata_calls(root) as calls:
        for _ in range(30 * tabs):
            tick.store.show(shown)
            tick(seconds=TICK / tabs)
    assert 50 < len(calls) / (30 * TICK) <= 100


def test_running_runs_on_screen_never_wait_and_do_not_stop_the_rotation(tick, init, clock):
    runs = [init(id=f"live{number:02}") for number in range(20)]
    runstore.open().run("old").edit(name="renamed")
    tick(seconds=1)
    listing.runs(tick.store, listing.Page(search="live"))
    for step in range(3):
        for run in runs:
            run.log({"loss": 1}, step)
        steps = tick("step", pace.FRESH + 0.01)
        assert [steps[run.id] for run in runs] == [step] * 20
    for _ in range(int(2 * FOLDERS / pace.MIN_RATE)):
        tick.store.show([run.id for run in runs])
        if tick(seconds=1)["old"] == "renamed":
            return
    pytest.fail("the rotation never came to it")


def test_a_new_run_shows_soon_even_if_its_folder_was_first_seen_empty(tick, init, root):
    init(id="new")
    (root / "runs/slow").mkdir()
    assert list(tick(seconds=1)) == ["old", "new"]
    init(id="slow")
    assert "slow" in (tick(seconds=1) | tick(seconds=1.1))


def test_a_change_is_never_hidden_for_longer_than_the_staleness_says(tick, clock):
    runstore.open().run("old").edit(name="renamed")
    changed_at = clock.now
    assert runstore.open().runs()["name"].to_list() == ["renamed"]
    while tick()["old"] != "renamed":
        assert tick.store.staleness() >= clock.now - changed_at
        assert clock.now - changed_at < FOLDERS / pace.RATE + 3
    assert clock.now - changed_at > 2


@pytest.mark.parametrize(
    "look",
    [
        lambda store: store.staleness(renew=True),
        lambda store: store.sql("from runs where run_id = 'old'"),
        lambda store: listing.runs(store, listing.Page()),
    ],
    ids=["refresh now", "a query names it", "it is in the table"],
)
def test_an_idle_run_is_looked_at_when_asked_for(look, tick):
    runstore.open().run("old").edit(name="renamed")
    assert tick(seconds=1)["old"] == "old"
    look(tick.store)
    assert tick(seconds=0)["old"] == "renamed"


def test_a_run_that_has_gone_is_no_damage_and_costs_no_look_at_the_others(tick, root):
    assert len(tick.store.sql("from metrics")) == 1
    (other := runstore.open()).delete("old")
    with metadata_calls(root) as calls:
        assert listing.fields(tick.store, listing.InProject())["objective"] is None
    assert (tick(seconds=0), len(calls) < 30) == ({}, True)
    other.undelete("old")
    tick.store.staleness(renew=True)
    shutil.rmtree(root / "runs/old")
    with warnings.catch_warnings(action="error"):
        assert tick.store.sql("from metrics").is_empty()


def test_a_watcher_saves_up_for_its_pause(clock, root, init):
    store = PolledStore(root, 3)
    outlines(store)
    clock.now += 3
    outlines(store)  # which pays for the first look
    init(id="old")
    with metadata_calls(root) as calls:
        clock.now += 3
        assert not outlines(store)["old"].is_running
    assert 200 < len(calls) <= 300
    clock.now += 3
    assert outlines(store)["old"].is_running


def test_a_local_disk_is_never_stale(monkeypatch, init):
    monkeypatch.setattr(host, "is_local", lambda _: True)
    store = DashboardStore()
    assert (len(store.runs()), store.staleness()) == (1, None)
    init(id="new")
    assert len(store.runs()) == 2
