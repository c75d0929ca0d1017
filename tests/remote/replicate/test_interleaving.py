"""Pushes of one live run that stall before any write, while it logs and both ends compact."""

import queue
import random
import threading

import pytest

import runstore
from runstore.history.maintenance.compaction import compact
from runstore.history.state.reader import RunReader
from runstore.remote.replicate import log_replication
from tests.remote.support import history, opened


class Push(threading.Thread):
    """It stops before each commit and segment. A `blind` one has just missed the last commit."""

    def __init__(self, root, dest, blind):
        super().__init__(daemon=True)
        self._root, self._dest, self.blind = root, dest, blind
        self._stops, self._go = queue.Queue(), threading.Semaphore(0)
        self.owes = RunReader(root, "r").read().cursors[0, 1].seq
        self.start()
        self._await()

    def run(self):
        try:
            runstore.open(self._root).push(self._dest)
            self._stops.put("done")
        except Exception as error:
            self._stops.put(error)

    def stop_before(self, key):
        self._stops.put(key)
        assert self._go.acquire(timeout=120)

    def step(self):
        self._go.release()
        self._await()

    def _await(self):
        self.at = self._stops.get(timeout=120)
        assert isinstance(self.at, str), self.at


class Stage:
    """After each move, the copy is valid and has all that any push has reported as sent."""

    def __init__(self, root, dest):
        self.root, self.dest, self.run = root, dest, opened(root)
        self._watcher, self._owed, self._pushes = RunReader(dest, "r"), 0, []
        self.complete(self.push())

    @property
    def stalled(self):
        return [push for push in self._pushes if push.at != "done"]

    def log(self, count):
        for _ in range(count):
            self.run.log({"x": self.run.step})

    def push(self, blind=False):
        self._pushes.append(Push(self.root, self.dest, blind))
        return self._pushes[-1]

    def step(self, push):
        push.step()
        self.check()

    def complete(self, push):
        while push.at != "done":
            self.step(push)

    def check(self):
        owed = max((push.owes for push in self._pushes if push.at == "done"), default=0)
        for reader in (self._watcher, RunReader(self.dest, "r")):
            there = reader.read()
            assert there.damage == []
            assert there.cursors[0, 1].seq >= owed

    def end(self):
        for push in self.stalled:
            self.complete(push)
        self.complete(self.push())
        onward = self.dest.with_name("onward")
        self.complete(Push(self.dest, onward, blind=False))
        assert history(onward) == history(self.dest) == history(self.root)


@pytest.fixture
def stage(root, tmp_path, monkeypatch):
    def create(writer, key, *rest, real=log_replication.Writer._create):
        threading.current_thread().stop_before(key)
        return real(writer, key, *rest)

    def covers(*endpoints, real=log_replication.covers):
        return real(*endpoints) and not threading.current_thread().blind

    monkeypatch.setattr(log_replication.Writer, "_create", create)
    monkeypatch.setattr(log_replication, "covers", covers)
    return Stage(root, tmp_path / "dest")


def overlapping(stage):
    """A push that is about to add a short segment after its commit, and one with a longer."""
    stage.log(5)
    compact(stage.root, "r")
    stage.log(2)
    short = stage.push()
    stage.log(9)
    long = stage.push(blind=True)
    stage.step(short)
    assert (short.at[-4:], long.at[-4:]) == (".wal", ".wal")
    assert short.at != long.at
    return short, long


@pytest.mark.parametrize("compacts", [False, True])
def test_a_late_segment_hides_no_event(stage, compacts):
    short, long = overlapping(stage)
    stage.complete(long)
    stage.log(3)
    stage.complete(stage.push())
    stage.complete(short)
    if compacts:
        compact(stage.dest, "r")
    stage.end()


def test_a_commit_keeps_the_segment_that_reaches_past_it(stage):
    stage.log(5)
    compact(stage.root, "r")
    stage.log(2)
    short = stage.push()
    stage.log(2)
    compact(stage.root, "r")
    stage.log(7)
    long = stage.push(blind=True)
    stage.step(short)
    stage.complete(long)
    stage.step(short)
    stage.complete(stage.push())
    stage.end()


def test_no_push_builds_on_a_segment_that_a_commit_on_its_way_will_remove(stage):
    short, long = overlapping(stage)
    stage.complete(short)
    compact(stage.root, "r")
    committing = stage.push()
    assert committing.at.endswith(".commit")
    stage.complete(long)
    stage.log(3)
    stage.complete(stage.push(blind=True))
    stage.complete(committing)
    stage.end()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_order_leaves_the_copy_whole(stage, seed):
    draw = random.Random(seed)
    for _ in range(60):
        stage.log(draw.randrange(3))
        move = draw.choices(["push", "step", "here", "there"], [5, 9, 2, 1])[0]
        if move == "push" and len(stage.stalled) < 5:
            stage.push(blind=draw.random() < 0.4)
        elif move == "step" and stage.stalled:
            stage.step(draw.choice(stage.stalled))
        elif move in ("here", "there"):
            compact(stage.root if move == "here" else stage.dest, "r")
            stage.check()
    stage.end()
