"""Three stores in which anything is done to two runs, and copies between them that may be cut."""

import os
import random
from contextlib import nullcontext, suppress

import numpy as np
import pytest

from runstore import Keep
from runstore.errors import ExistsError, NoFileError, NotFoundError
from runstore.history.checkpoints import results
from runstore.history.checkpoints.catalog import Catalog, assembled
from runstore.history.format.generations import Generations
from runstore.history.maintenance import deletion
from runstore.history.state.reader import RunReader
from runstore.record.checkpoints import pruner
from runstore.record.process import exits
from runstore.storage import fs, host, layout, workers
from runstore.storage.log import lease
from tests.durability.promises import check_index
from tests.remote.support import dying, new_store, opened

SEEDS = range(100 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 2)
IDS = ("a", "b")


class User:
    def __init__(self, seed, monkeypatch):
        self.draw, self._host = random.Random(seed), 0
        monkeypatch.setattr(fs, "sync", lambda fd: None)
        monkeypatch.setattr(fs, "sync_folder", lambda path: None)
        monkeypatch.setattr(host, "scope", lambda: f"boot {self._host}")
        monkeypatch.setattr(lease, "LEASE", 0)
        monkeypatch.setattr(workers, "THREADS", 1)
        monkeypatch.setattr(pruner, "PATIENCE", None)

    def train(self, store, run_id, **arguments):
        run = opened(store.path, run_id, keep=Keep(best=0), **arguments)
        run.register(state=(state := {"w": np.zeros(1)}))
        with suppress(NoFileError):  # its checkpoint was left out
            start = run.restore()
            for step in range(start + 1, start + self.draw.randrange(2, 5)):
                state["w"] += 1
                run.log({"x": self.draw.random(), "row": np.array([step, self._host])}, step=step)
                if self.draw.random() < 0.6:
                    run.checkpoint(step)
        if self.draw.random() < 0.5:
            run.finish()
        run._recorder._writer.close("it was killed")
        exits.release(run)
        self._host += 1

    def overwrite(self, store, run_id):
        self.train(store, run_id, resume="overwrite")

    def fork(self, store, run_id):
        with suppress(ExistsError, NoFileError):
            parent = store.run(IDS[run_id == "a"]).checkpoint()
            parent.load()
            self.train(store, run_id, fork=parent, resume="overwrite")

    def evaluate(self, store, run_id):
        with opened(store.path, run_id, resume="attach") as run:
            run.log({"x": self.draw.random()}, step=self.draw.randrange(5))

    def edit(self, store, run_id):
        store.run(run_id).edit(name=str(self.draw.random()))

    def delete(self, store, run_id):
        store.delete(run_id)

    def undelete(self, store, run_id):
        store.undelete(run_id, replace=True)

    def compact(self, store, run_id):
        store.compact()

    def gc(self, store, run_id):
        store.gc()


def every_log(store, run_id):
    """The next seq of each log by its token, hidden ones too."""
    found = Generations.of(layout.run_folder(store.path, run_id))
    return deletion.logs_of(store.path, run_id, [found.current, *found.hidden])


def shown_logs(store, run_id):
    current = Generations.of(layout.run_folder(store.path, run_id)).current
    return deletion.logs_of(store.path, run_id, [current]) if current else {}


def loadable(store, run_id):
    run, found = RunReader(store.path, run_id).read(), {}
    for checkpoint in Catalog(run).all if run else ():
        state = assembled(checkpoint).leader.event.state
        try:
            found[state] = checkpoint.load()["state"]["w"] == checkpoint.step
            assert found[state]
        except NoFileError:
            found[state] = False
    return found


def view(store, run_id):
    if not (run := RunReader(store.path, run_id).read()):
        return None
    curve = sorted(results.history(run, "x", rank=0)) if run.records.top_step() else []
    return curve, list(loadable(store, run_id)), run.metadata.name


def includes(logs, some):
    return all(logs.get(token, 0) >= seq for token, seq in some.items())


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_copy_adds_what_is_lacking_or_says_why_not_and_loses_nothing(
    tmp_path, monkeypatch, request, seed
):
    if seed % 2:
        request.getfixturevalue("all_stores_large")
    user = User(seed, monkeypatch)
    draw, stores = user.draw, [new_store(tmp_path / name) for name in "xyz"]
    rare = [user.overwrite, user.fork, user.evaluate, user.edit, user.delete, user.undelete]
    for run_id in IDS:
        user.train(stores[0], run_id)
    stores[0].push(stores[1].path)
    for _ in range(40):
        (one, two), run_id = draw.sample(stores, 2), draw.choice(IDS)
        if draw.random() < 0.4:
            act = draw.choice([*rare, user.compact, user.gc, user.gc, *[user.train] * 4])
            if act == user.train and not shown_logs(one, run_id):
                continue
            with suppress(NotFoundError):
                act(one, run_id)
            assert one.verify() == []
            check_index(one.path)
            continue
        named, whole, cut = draw.random() < 0.2, draw.random() < 0.85, draw.random() < 0.25
        before = {i: (every_log(two, i), shown_logs(two, i), loadable(two, i)) for i in IDS}
        conflicts, done = "", False
        with dying(draw.randrange(30)) if cut else nullcontext(), suppress(NotFoundError):
            try:
                one.push(two.path, runs=run_id if named else None, checkpoints=whole)
            except ExistsError as error:
                conflicts = str(error)
            done = True
        assert two.verify() == []
        check_index(two.path)
        for i, (every, shown, had) in before.items():
            assert includes(every_log(two, i), every)
            if not includes(shown_logs(two, i), shown):
                known = Generations.of(layout.run_folder(one.path, i)).pointer.forgotten
                assert includes(known | every_log(one, i), shown)
            now = loadable(two, i)
            assert all(now[state] for state in now if had.get(state))
            if done and f"run {i!r}" not in conflicts and i == (run_id if named else i):
                at_source, at_dest = shown_logs(one, i), shown_logs(two, i)
                if at_source.keys() & at_dest.keys():
                    assert includes(at_dest, at_source)
                    sent = loadable(one, i)
                    assert not whole or all(now[state] for state in now if sent.get(state))
                else:
                    known = Generations.of(layout.run_folder(two.path, i)).pointer.forgotten
                    assert includes(known | every_log(two, i), at_source)
                if at_source == at_dest:
                    assert view(one, i) == view(two, i)
