"""Two hosts race in one store on NFS, in the guest of `nfs.py`.

Each has a rank of one job, with `Keep`, and one has a twin: another run that saves the same arrays.
While those train, both hosts read, compact and collect. Then all three are killed, and each host
takes over what the other had. In the end the two ranks finish at the same moment.
"""

import itertools
import os
import signal
import time
import traceback
from pathlib import Path

import numpy as np

import runstore
from runstore.history.checkpoints.catalog import Catalog
from runstore.history.checkpoints.results import history
from runstore.history.maintenance import compaction, garbage
from runstore.history.state.reader import RunReader
from runstore.storage.log import lease

SAVES = 3  # that each writer has reported before it is killed
LOGS = 10  # calls for each save, which together need several back-pointers
WRITERS = {"a": [("job", 0)], "b": [("job", 1), ("twin", 0)]}

_LEASE = lease.LEASE
_PADDING = "p" * 900


def weights(step):
    return np.random.default_rng(step).standard_normal(1 << 14, np.float32)


class Racer:
    """One host's part. Its methods are called in order, on both hosts at once."""

    def __init__(self, host):
        self.host, self.root = host, Path(f"/mnt/{host}/race")
        self.pids, self.runs = [], []

    def start(self):
        lease.LEASE = _LEASE  # which `nfs_hosts.py` has shortened
        for writer in WRITERS[self.host]:
            if pid := os.fork():
                self.pids.append(pid)
            else:
                self._train_for_ever(*writer)

    def race(self):
        """Read, compact and collect until all writers have saved often enough."""
        readers = {run_id: RunReader(self.root, run_id) for run_id in ("job", "twin")}
        while min(map(len, _reported().values())) < SAVES:
            assert not any(os.waitpid(pid, os.WNOHANG)[0] for pid in self.pids), "a writer failed"
            for run_id, reader in readers.items():
                if run := reader.read():
                    for rank in run.metadata.ranks:
                        steps = [step for step, _ in history(run, "x", rank)]
                        assert steps == list(range(1, len(steps) + 1)), steps
                    compaction.compact(self.root, run_id)
            if (self.root / "runstore.json").exists():
                garbage.collect(self.root, dry_run=False)

    def kill(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        long_ago = time.time() - 2 * lease.LEASE  # so that the other host need not wait
        for run_id, rank in WRITERS[self.host]:
            for segment in self.root.glob(f"runs/{run_id}/g1-r{rank}-*.wal"):
                os.utime(segment, (long_ago, long_ago))

    def take_over(self):
        """Resume the other host's writers. Gives the last step that each reported and restored."""
        steps = {}
        for writer in WRITERS["b" if self.host == "a" else "a"]:
            run, state = self._open(*writer)
            step = run.restore()
            assert (state["w"] == weights(step)).all()
            assert state["rank"] == writer[1]
            self.runs.append((run, state, step))
            steps[" ".join(map(str, writer))] = [_reported()[writer][-1], step]
        return steps

    def train_on(self):
        for run, state, step in self.runs:
            _train(run, state, step + LOGS)
        if self.host == "a":
            self.runs.pop()[0].finish()  # the twin

    def finish(self):
        """End this host's rank, and count the commits that it makes."""
        made, real = [], compaction.publish
        compaction.publish = lambda run, *rest: made.append(run.run_id) or real(run, *rest)
        self.runs[0][0].finish()
        compaction.publish = real
        return made.count("job")

    def outcome(self):
        garbage.collect(self.root, dry_run=False)
        found = {"logs": [path.name for path in self.root.glob("runs/*/*.wal")]}
        for run_id in ("job", "twin"):
            run = RunReader(self.root, run_id).read()
            saved = Catalog(run).all
            assert all((c.load()["state"]["w"] == weights(c.step)).all() for c in saved)
            found[run_id] = {
                "status": run.status,
                "checkpoints": [checkpoint.step for checkpoint in saved],
                "steps": [[at for at, _ in history(run, "x", rank)] for rank in run.metadata.ranks],
            }
        return found

    def problems(self):
        return list(map(str, runstore.open(self.root).verify()))

    def _open(self, run_id, rank):
        place = {"id": run_id, "rank": rank, "world_size": 2 if run_id == "job" else 1}
        keep = runstore.Keep(last=2, best=0)
        run = runstore.init(store=self.root, keep=keep, quiet=True, capture=False, **place)
        run.register(state=(state := {"w": weights(0), "rank": None}))
        if not run.resumed:
            state["rank"] = rank
        return run, state

    def _train_for_ever(self, run_id, rank):
        try:
            run, state = self._open(run_id, rank)
            for step in itertools.count(LOGS, LOGS):
                while min(map(len, _reported().values())) < step // LOGS - 1:
                    time.sleep(0.1)  # as an all-reduce would keep them in step
                _train(run, state, step)
                with _receipt(run_id, rank).open("a") as receipt:
                    print(step, file=receipt)
        except BaseException:
            traceback.print_exc()
        os._exit(1)


def _train(run, state, until):
    for step in range(until - LOGS + 1, until + 1):
        run.log({"x": step, _PADDING: 0}, step)
    state["w"] = weights(until)
    run.checkpoint(until, all_ranks=True)


def _receipt(run_id, rank):
    return Path(f"/mnt/tmp/{run_id}-{rank}")


def _reported():
    """The steps of the saves that have returned, by writer."""
    every = itertools.chain(*WRITERS.values())
    return {writer: list(map(int, _receipt(*writer).read_text().split())) for writer in every}


def play(links):
    """Take both hosts through the race, and return what came of it."""

    def both(method):
        for link in links:
            link.send("race", method)
        return [link.receive() for link in links]

    for writer in itertools.chain(*WRITERS.values()):
        _receipt(*writer).touch()
    for method in ("start", "race", "kill"):
        both(method)
    on_a, on_b = both("take_over")
    both("train_on")
    commits = sum(both("finish"))
    views, problems = both("outcome"), links[1]("race", "problems")
    return {"steps": on_a | on_b, "commits": commits, "views": views, "problems": problems}
