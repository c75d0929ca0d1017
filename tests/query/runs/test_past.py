from datetime import UTC, datetime, timedelta, timezone

import pytest

import runstore
from tests.support import wait_until, weights


def moment():
    """A time after every event so far, and before the next."""
    now = datetime.now(UTC)
    wait_until(lambda: datetime.now(UTC) > now)
    return now


def observed(run):
    return run.status, run.tags, dict(run.config), run.results(), run.metrics().rows()


def test_a_run_is_shown_as_a_reader_saw_it_then(spawn, init, store, maybe_compact):
    seen = {}

    def look():
        seen[moment()] = observed(store.run("r"))

    first = spawn(id="r", config={"lr": 1}, maximize="acc")
    first("run.log({'acc': 0.5, 'note': 'a'}, step=1); run.checkpoint()")
    look()
    first("run.log({'acc': 0.999}, step=2); run.log({'acc': 0.9, 'loss': 1}, step=3)")
    first.kill()
    look()
    crashed = max(seen)
    with init() as run:
        run.restore()
        look()
        run.config["lr"] = 2
        run.log({"acc": 0.6, "note": "b"}, step=2)
        store.run("r").edit(tags=["t"])
        look()
    look()
    assert [status for status, *_ in seen.values()][:3] == ["running", "crashed", "running"]
    for time, then in seen.items():
        assert observed(maybe_compact().run("r", at=time)) == then
    past = store.run("r", at=crashed.astimezone(timezone(timedelta(hours=9))).isoformat())
    assert past.metrics("acc")["value"].to_list() == [0.5, 0.999, 0.9]
    assert store.run("r").metrics().equals(store.metrics())


def test_a_checkpoint_of_the_past_loads_unless_it_was_freed(init, store):
    with init(keep=runstore.Keep(last=2, best=0)) as run:
        run.register(state=(state := {}))
        times = []
        for step in (1, 2, 3):
            state["w"] = weights(step)
            run.checkpoint(step)
            times.append(moment())
    assert (store.run("r", at=times[1]).checkpoint().load()["state"]["w"] == weights(2)).all()
    with pytest.raises(KeyError, match="is gone"):
        store.run("r", at=times[0]).checkpoint().load()


def test_a_fork_has_its_inheritance_in_the_past_too(init, store):
    with init() as run:
        run.log({"x": 1}, step=1)
        run.checkpoint()
    with init(id="fork", fork=store.run("r").checkpoint()) as run:
        then = moment()
        run.log({"x": 2}, step=2)
    assert store.run("fork", at=then).metrics()["value"].to_list() == [1]


def test_bad_times_and_edits_are_refused(run, store):
    with pytest.raises(KeyError, match="had not started by 2001-02-03 04:05"):
        store.run("r", at="2001-02-03 04:05")
    with pytest.raises(ValueError, match="at must be a datetime"):
        store.run("r", at=100)
    with pytest.raises(ValueError, match="out of range"):
        store.run("r", at="0001-01-01T00:00+09:00")
    with pytest.raises(RuntimeError, match="past cannot be edited"):
        store.run("r", at=moment()).edit(name="n")
