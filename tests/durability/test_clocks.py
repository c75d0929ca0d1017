"""Wall clocks that jump, or that differ between hosts."""

import itertools
import time

import pytest

from runstore import Keep
from runstore.storage import host, layout
from tests.durability.promises import Found, Promised, check, resume, state_at, values_at
from tests.support import curve

YEAR = 365 * 86400


@pytest.fixture
def jump(monkeypatch):
    """Set this process's clock off by some seconds. The file system's stays right."""
    right, offset = time.time_ns, [0]

    def now():
        return right() + offset[0] * 10**9

    monkeypatch.setattr(time, "time_ns", now)
    monkeypatch.setattr(time, "time", lambda: now() / 1e9)
    monkeypatch.setattr("runstore.record.series.time_ns", now)
    return lambda seconds: offset.__setitem__(0, seconds)


def test_history_follows_the_log_and_not_the_clock(root, store, jump):
    offsets = itertools.cycle([YEAR, 0, -YEAR, -2 * YEAR, 3600])
    for until in (5, 9):
        jump(next(offsets))
        run, state, restored = resume(root, "r", keep=Keep())
        for step in range(restored + 1, until + 1):
            jump(next(offsets))
            state.update(state_at(step))
            run.log(values_at(step), step)
            if step % 2 == 0:
                run.checkpoint(step)
            assert store.run("r").status == "running"
            store.compact()
        run.finish()
        store.gc()
    check(Found.of(root, "r"), Promised(True, 9, 9, last=8, best=4, status="finished"))
    assert store.sql("select last_step from summary").item() == 9


def test_the_later_label_wins_though_the_clock_has_gone_back(init, store, jump):
    init(name="first").finish()
    jump(-3600)
    store.run("r").edit(name="second")
    assert store.runs()["name"].item() == "second"
    jump(-7200)
    init(name="third").finish()
    assert store.runs()["name"].item() == "third"


def test_a_host_whose_clock_is_ahead_takes_nothing_from_a_live_run(
    spawn, store, root, jump, monkeypatch
):
    writer, draft = spawn(id="r"), layout.draft_in(layout.run_folder(root, "r"))
    writer("run.log({'x': 0})")
    draft.touch()
    monkeypatch.setattr(host, "scope", lambda: "another host")
    jump(YEAR)
    store.compact()
    store.gc()
    writer("run.log({'x': 1}); run.flush()")
    assert curve("x") == [(0, 0), (1, 1)]
    assert draft.exists()
