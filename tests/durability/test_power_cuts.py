"""Cut the power at every step of a workload, reopen what is left, and check the promises."""

import os
import random
import shutil
import time
import warnings
from bisect import bisect_left, bisect_right

import pytest

import runstore
from runstore.history.format.generations import Generations
from runstore.storage import fs, host, layout
from runstore.storage.log import lease
from tests.durability.disk import SECTOR, Cuts, Luck, Sync, Write, is_traced, lay_out
from tests.durability.promises import (
    Found,
    Promised,
    check,
    check_index,
    resume,
    state_at,
    values_at,
)
from tests.durability.workloads import STORE, WORKLOADS, Bench

KEPT = Luck(names=1, data="kept")
INDEXED = "a_store_with_a_reference_index"  # its syncs back each other up, but for that of a flag

# Syncs that no power cut can show to be needed, and why they are there.
SPARE = {
    ("root.create", "folder 1"): "init() syncs it again as it makes runs/, but push does not",
    ("root.create", "folder 2"): "the same",
    ("claim.claim", "folder 1"): "make_folder cannot know that root.create has just synced it",
    ("claim._fence_previous_attempt", "folder 4"): "the claim that follows syncs the same folder",
    ("pruner._drop", "file"): "the sweep syncs every log too; this one reports a failure",
    ("trash._put_back", "folder 3"): "make_folder cannot know that a writer has synced it",
}


class Trial:
    """The trace of one workload, and the machine that boots after the cut."""

    def __init__(self, name, scratch, monkeypatch):
        self.name, self._top = name, scratch / f"{name}-cut"
        (traced := scratch / name).mkdir()
        with monkeypatch.context() as patch:
            bench = Bench(traced, patch)
            WORKLOADS[name](bench)
            bench.kill()
        self.disk, self._promises, self.cuts = bench.disk, bench.promises, Cuts(bench.disk)
        self.end = len(self.disk.trace)
        left = filter(is_traced, traced.rglob("*"))
        self.left = {path.relative_to(traced).as_posix() for path in left}
        self._found, self.images, self.resumes = {}, 0, 0

    def cut(self, cuts, cut, luck, go_on=False):
        """Raises if a promise is broken. With `go_on`, the store is also used again."""
        image = cuts.image(cut, luck)
        seen = frozenset(item for item in image.items() if item[1] is not None and is_read(item[0]))
        in_order = luck.data != "holes" and not any(passes_for_damage(*item) for item in seen)
        try:
            if go_on or seen not in self._found:
                self._found[seen] = self._reopen(image)
            for promises in self._in_force(cut):
                for run_id in promises.keys() | self._found[seen].keys():
                    found = self._found[seen].get(run_id)
                    check(found, promises.get(run_id, Promised()), in_order=in_order)
            if go_on:
                self._go_on(self._found[seen])
        except Exception as error:
            error.add_note(f"after {cut} steps of {self.name}, with {luck}")
            raise

    def _in_force(self, cut):
        """Calls may begin and return between two steps of the trace."""
        since = [since for since, _ in self._promises]
        first = max(bisect_left(since, cut) - 1, 0)
        return [promises for _, promises in self._promises[first : bisect_right(since, cut)]]

    def _reopen(self, image):
        shutil.rmtree(self._top, ignore_errors=True)
        lay_out(image, self._top)
        self.images += 1
        root, before_the_boot = self._top / STORE, time.time() - 2 * lease.LEASE
        for segment in root.glob("runs/*/*.wal"):
            os.utime(segment, (before_the_boot, before_the_boot))
        if root.exists():
            runstore.open(root)
            check_index(root)
        for run_id in layout.run_ids(root):
            for generation in Generations.of(layout.run_folder(root, run_id)).hidden:
                check(Found.of(root, run_id, generation), Promised(at_most=1000))  # for undelete
        return {run_id: Found.of(root, run_id) for run_id in layout.run_ids(root)}

    def _go_on(self, runs):
        root = self._top / STORE
        self.resumes += 1
        with warnings.catch_warnings():
            if any(found and found.damage for found in runs.values()):
                warnings.filterwarnings("ignore", ".*damaged")
            for run_id in runs or ["a"]:
                self._train_on(root, run_id, runs.get(run_id))

    def _train_on(self, root, run_id, before):
        ranks = range(2 if "ranks" in self.name else 1)
        jobs = [resume(root, run_id, rank=rank, world_size=len(ranks)) for rank in ranks]
        step = before.last + 1 if before else 1
        for run, state, restored in jobs:
            assert restored == step - 1
            state.update(state_at(step))
            run.log(values_at(step), step)
            run.checkpoint(step, all_ranks=True)
            run.finish()
        runstore.open(root).gc()
        promised = Promised(True, step, step, step, status="finished")
        check(Found.of(root, run_id), promised, in_order=not (before and before.damage))
        assert runstore.open(root).metrics("loss", run_id, wide=True).height == step


def is_read(path):
    """Images that differ only in files that no reader opens are read once."""
    return not (layout.is_temp_file(path.rpartition("/")[2]) or path.endswith(".pin"))


def passes_for_damage(path, content):
    """So few zeros at a log's end may be its last event's own, so the reader reports the loss."""
    last_sector = content[len(content) // SECTOR * SECTOR :]
    return path.endswith(".wal") and 0 < len(last_sector) < 16 and not any(last_sector)


def lucks(unsynced):
    """All is lost or kept; all is kept but one file's bytes, or one name; and some by chance."""
    yield from (Luck(), KEPT, Luck(names=1), Luck(data="kept"))
    writes = {at: change.node for at, change in unsynced.items() if isinstance(change, Write)}
    for node in dict.fromkeys(writes.values()):
        yield KEPT._replace(but=tuple(at for at in writes if writes[at] is node))
    for at, change in unsynced.items():
        if at not in writes and any(is_read(name) for _, name, _ in change.changes):
            yield KEPT._replace(but=(at,))
    yield from (Luck(1, "torn"), Luck(1, "holes"), Luck(0.5, "mixed"))


@pytest.fixture
def trial(scratch, monkeypatch):
    def make(name):
        with monkeypatch.context() as patch:
            patch.setattr(host, "scope", lambda: "an earlier boot")
            return Trial(name, scratch, patch)

    monkeypatch.setattr(fs, "sync", lambda fd: None)
    monkeypatch.setattr(fs, "sync_folder", lambda path: None)
    return make


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_promises_hold_after_a_sample_of_power_cuts(trial, name):
    trial, rng = trial(name), random.Random(name)
    untraced = trial.left ^ trial.cuts.image(trial.end, KEPT).keys()
    assert not untraced, "a change has gone round storage.fs"
    trial.cut(trial.cuts, trial.end, Luck())
    for number, cut in enumerate(rng.sample(range(trial.end), trial.end // 30)):
        trial.cut(trial.cuts, cut, Luck(0.5, "mixed"), go_on=not number)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_promises_hold_after_every_power_cut(trial, name):
    trial, count = trial(name), 0
    for cut in range(trial.end + 1):
        for luck in lucks(trial.cuts.unsynced(cut)):
            count += 1
            trial.cut(trial.cuts, cut, luck, go_on=count % 211 == 0)
    print(f"\n{trial.end + 1} cuts, {count} images, {trial.images} read, {trial.resumes} resumed")


def breaks_without(trial, site):
    """Whether some promise is broken if that site syncs nothing."""
    cuts = Cuts(trial.disk, without=site)
    for cut in range(trial.end + 1):
        unsynced, anyway = cuts.unsynced(cut), trial.cuts.unsynced(cut)
        exposed = {at: change for at, change in unsynced.items() if at not in anyway}
        for luck in lucks(exposed) if exposed else ():
            try:
                trial.cut(cuts, cut, luck)
            except (AssertionError, runstore.Error, runstore.RunstoreWarning):
                trial.cut(trial.cuts, cut, luck)  # which, with that sync, does no harm
                return True
    return False


@pytest.mark.slow
def test_each_sync_is_missed_when_it_is_taken_out(trial):
    trials = sorted(
        (trial(name) for name in WORKLOADS if name != INDEXED), key=lambda trial: trial.end
    )
    sites = {t: {step.site for step in t.disk.trace if isinstance(step, Sync)} for t in trials}
    every = {site for own in sites.values() for site in own if "workloads" not in site.function}
    spare = {s for s in every if not any(breaks_without(t, s) for t in trials if s in sites[t])}
    print(f"\n{len(every)} syncs, of which {len(spare)} were not missed")
    assert sorted(site[:2] for site in spare) == sorted(SPARE)


@pytest.mark.slow
def test_the_sync_of_a_change_flag_is_missed_when_it_is_taken_out(trial):
    trial = trial(INDEXED)
    sites = {step.site for step in trial.disk.trace if isinstance(step, Sync)}
    (site,) = (site for site in sites if site.function == "pins.flag_change")
    assert breaks_without(trial, site)
