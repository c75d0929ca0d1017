"""What the processes of a storm do until they are killed, and the receipts that writers leave."""

import itertools
import os
import signal
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace

import runstore
from runstore.errors import NotFoundError
from runstore.history.checkpoints.catalog import Catalog
from runstore.history.maintenance import compaction, garbage, reference_index
from runstore.history.state.reader import RunReader
from runstore.record.attempt.compactor import Compactor
from runstore.storage import fs, layout
from runstore.storage.log import background_sync, wal
from tests.durability.promises import Found, Promised, check, resume, state_at, values_at

STEPS = 24  # of each run
PAUSE = 0.02  # seconds between rounds, which leaves the writers some CPU


def prepare(fuse):
    """With a `fuse`, the process kills itself just before that many changes to the store."""
    warnings.simplefilter("error", runstore.RunstoreWarning)
    wal.SEGMENT_BYTES, background_sync.SYNC_INTERVAL = 20_000, 0.02
    Compactor.start = lambda compactor: None  # there is a process for that, which gets killed
    reference_index.MIN_RUNS, reference_index.STALE_RUNS = 3, 1  # so it is made in mid-storm
    changes = itertools.count(1)

    def fused(real):
        def call(*arguments):
            if next(changes) == fuse:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)

        return call

    for name in ("create", "write", "rename", "link", "unlink", "sync", "sync_folder"):
        setattr(fs, name, fused(getattr(fs, name)))


@dataclass
class Receipts:
    """What the calls of a run's writers had returned from."""

    promised: Promised = field(default_factory=Promised)
    logged: set[tuple[int, int]] = field(default_factory=set)  # attempt, step
    checkpoints: int = 0

    @classmethod
    def of(cls, root, run_id):
        found, path = cls(), receipts_of(root, run_id)
        for line in path.read_text().split("\n")[:-1] if path.exists() else ():
            found._add(*line.split())
        return found

    def _add(self, what, attempt, step):
        step, last = int(step), self.promised.last
        match what:
            case "opening":  # restore() is about to supersede all after the last checkpoint
                changes = {"steps": last, "at_most": max(step, self.promised.at_most)}
            case "restored":
                assert step >= last, f"step {step} was restored, though {last} had been saved"
                changes = {"exists": True, "steps": step, "at_most": step + 1, "last": step}
            case "logged":
                self.logged.add((int(attempt), step))
                changes = {"steps": step, "at_most": step + 1}
            case "saved":
                self.checkpoints += 1
                changes = {"last": step}
            case "finished":
                changes = {"status": "finished", "best": 4}
        self.promised = replace(self.promised, **changes)


def receipts_of(root, run_id):
    return root.with_name("receipts") / run_id


def write(root, series, first):
    """Runs one after another, of which every second is a fork of the one before."""
    for number in itertools.count(first):
        train(root, series, number)


def train(root, series, number):
    run_id, fork = f"{series}-{number}", None
    if number % 2:
        fork = Catalog(RunReader(root, f"{series}-{number - 1}").read()).find("best")
    with receipts_of(root, run_id).open("ab", buffering=0) as receipts:

        def receipt(what, step, attempt=0):
            receipts.write(f"{what} {attempt} {step}\n".encode())

        receipt("opening", fork.step if fork else 0)
        run, state, restored = resume(root, run_id, fork=fork, keep=runstore.Keep(last=2))
        receipt("restored", restored)
        for step in range(restored + 1, STEPS + 1):
            state.update(state_at(step))
            run.log(values_at(step), step)
            receipt("logged", step, run._recorder.attempt)
            if step % 4 == 0:
                run.checkpoint(step, background=step % 8 == 0)
                if step % 8:
                    receipt("saved", step)
        run.finish()
        receipt("saved", STEPS)
        receipt("finished", STEPS)


def compact(root):
    while True:
        for run_id in layout.run_ids(root):
            compaction.compact(root, run_id)
        time.sleep(PAUSE)


def collect(root):
    while True:
        garbage.collect(root, dry_run=False)
        time.sleep(PAUSE)


def read(root, current):
    """Check the runs that the file `current` names, until it is gone. Returns how many times."""
    warnings.simplefilter("error", runstore.RunstoreWarning)
    store, reads = runstore.open(root), 0
    while True:
        try:
            run_ids = current.read_text().split()
        except FileNotFoundError:
            return reads
        for run_id in run_ids:
            last = Receipts.of(root, run_id).promised.last
            with suppress(NotFoundError):  # Keep has freed a checkpoint, or the run is deleted
                _check_beside_writers(root, run_id, Promised(steps=last, at_most=STEPS, last=last))
                reads += 1
        query = "select count(*), count(distinct step), max(step) from metrics group by run_id"
        assert all(rows == steps == top for rows, steps, top in store.sql(query).rows())
        time.sleep(10 * PAUSE)


def _check_beside_writers(root, run_id, promised):
    try:
        check(Found.of(root, run_id), promised)
    except (runstore.Error, runstore.RunstoreWarning):
        runstore.open(root).run(run_id)  # raises if it is no longer meant to be there
        raise
