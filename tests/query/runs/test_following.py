import json
import math
import os
import threading

import pytest

from runstore.query.runs import following
from tests.support import HANG, wait_until


def steps(events):
    return [event.step for event in events if event.type == "metrics"]


def test_history_is_the_events_view(init, maybe_compact):
    for attempt in range(2):
        run = init(config={"lr": 0.1})
        run.log({"b": math.inf, "a": 0.1 + 1e-12, "note": "text"}, step=1)
        run.checkpoint()
        if not attempt:
            run.finish()
    store = maybe_compact()
    rows = store.sql("from events order by attempt, seq").rows()
    expected = [(*row[:-1], json.loads(row[-1])) for row in rows]
    assert list(store.follow(history=True, timeout=0)) == expected


def test_each_new_event_comes_once_whatever_is_compacted_meanwhile(run, store):
    run.log({"x": 0}, step=0)
    followed = (event for event in store.follow("r", timeout=HANG) if event.type == "metrics")
    for step, compacts in enumerate([False, True, True, False, False, True], start=1):
        run.log({"x": step}, step=10 * step)
        if compacts:
            store.compact()
        run.log({"x": -step}, step=10 * step + 1)
        assert [next(followed).payload["values"]["x"] for _ in range(2)] == [step, -step]


@pytest.mark.slow
def test_a_writer_in_another_process_is_followed_to_its_end(spawn, store):
    writer = spawn(id="r")
    followed = store.follow("r", until_done=True)
    writer.start(
        """
        for step in range(3000):
            run.log({"x": step}, step=step)
            if step % 1000 == 500:
                runstore.open(root).compact()
        run.finish()
        """
    )
    events = list(followed)
    assert (steps(events), events[-1].type) == (list(range(3000)), "ended")
    writer.result()


def test_later_runs_and_overwritten_ones_are_followed(init, store):
    with init() as run:
        run.log({"x": 1}, step=1)
    followed = store.follow(timeout=0)
    with init(resume="overwrite") as run:
        run.log({"x": 1}, step=2)
    init(id="s").log({"x": 1}, step=3)
    assert steps(followed) == [2, 3]


def test_a_run_that_was_left_alone_is_picked_up_when_it_resumes(init, store, monkeypatch):
    monkeypatch.setattr(following, "_COARSE", -1)
    init().finish()
    os.utime(store.path / "runs/r", (0, 0))
    followed = store.follow(timeout=0)
    init().log({"x": 1}, step=4)
    assert steps(followed) == [4]


@pytest.mark.parametrize("way", ["file events", "polling"])
def test_either_way_of_waking_is_enough(run, store, monkeypatch, way):
    def refuse(self):
        raise OSError("inotify watch limit reached")

    if way == "polling":
        monkeypatch.setattr(following.Observer, "start", refuse)
    monkeypatch.setattr(following, "POLL", 0.01 if way == "polling" else 3600)
    followed, heard = store.follow(), []
    run.log({"x": 1}, step=0)
    assert next(followed).step == 0
    listener = threading.Thread(target=lambda: heard.append(next(followed)), daemon=True)
    listener.start()
    run.log({"x": 1}, step=1)
    wait_until(lambda: heard)
    assert steps(heard) == [1]


def test_silence_and_a_crash_end_it_if_asked(spawn, store):
    writer = spawn(id="r")
    assert list(store.follow(timeout=0.01)) == []
    followed = store.follow(until_done=True)
    writer("run.log({'x': 1}, step=3)")
    writer.kill()
    assert steps(followed) == [3]


def test_bad_arguments_are_refused_at_the_call(run, store):
    with pytest.raises(KeyError, match="did you mean 'r'"):
        store.follow("rr")
    with pytest.raises(ValueError, match="timeout"):
        store.follow(timeout=-1)
