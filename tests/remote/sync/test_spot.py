"""A job on machines that are lost at any point of a sync, and whose disks may come back."""

import os
import random
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import runstore
from runstore import Keep
from runstore.errors import NoFileError
from runstore.history.checkpoints import results
from runstore.history.checkpoints.catalog import Catalog
from runstore.history.state.reader import RunReader
from runstore.record.attempt.remote_sync import RemoteSync
from runstore.record.checkpoints import pruner
from runstore.record.process import exits
from runstore.remote.backends.endpoints import endpoint_at
from runstore.remote.replicate import log_replication
from runstore.remote.sync import worker
from runstore.storage import fs, host, workers
from runstore.storage.log import lease
from runstore.storage.run_files import Log
from tests.remote.support import dying, opened

SEEDS = range(100 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 2)


class Job:
    """Its state is the sum of all that it has logged, so a curve that is not its own shows."""

    def __init__(self, cloud, disk):
        self.disk, self._cloud, self._draw = disk, cloud, cloud.draw
        self._host = cloud.host = f"host {len(cloud.jobs)}"
        self._run = opened(disk, remote=cloud.remote, keep=cloud.keep, maximize="x")
        self._state = {"sum": np.zeros(1)}
        self._run.register(state=self._state)
        self.step = self._run.restore()
        self._start_its_sync()

    def train(self):
        self.step += 1
        self._state["sum"] += (x := self._draw.randrange(1 << 30))
        self._run.log({"x": x, "row": np.full(1000, x)}, step=self.step)

    def save(self):
        self.train()
        self._run.checkpoint(self.step)

    def store_a_file(self):
        (path := self.disk.parent / "file").write_text(str(self._draw.random()))
        self._run.save(path)

    def sync(self, final=False):
        now, self._cloud.host = self._cloud.host, self._host
        self._pusher.push(final)
        self._cloud.host = now

    def end(self):
        if self._draw.random() < 0.3:
            self._run.finish()
        self._run._recorder._writer.close("it was killed")
        exits.release(self._run)
        with dying(self._draw.randrange(30)):
            self.sync(final=True)
        self._start_its_sync()

    def _start_its_sync(self):
        endpoints = map(
            self._cloud.stack.enter_context, map(endpoint_at, (self.disk, self._cloud.remote))
        )
        self._pusher = worker.Pusher(*endpoints, "r", Log(0, self._run._recorder.attempt))


class Cloud:
    """One process plays every host, and syncs when the test says."""

    def __init__(self, seed, remote, stack, monkeypatch):
        self.draw = draw = random.Random(seed)
        self.remote, self.stack, self.host, self.jobs = remote, stack, "", []
        self.keep = Keep(last=draw.choice([1, 2]), best=draw.choice([0, 1]))
        for module, name, value in [
            (fs, "sync", lambda fd: None),
            (fs, "sync_folder", lambda path: None),
            (host, "scope", lambda: self.host),
            (lease, "LEASE", 0),
            (workers, "THREADS", 1),
            (pruner, "PATIENCE", None),
            (worker, "say", lambda **news: None),
            (worker, "MAX_SEGMENTS", draw.choice([2, 200])),
            (log_replication, "SEGMENT_BYTES", draw.choice([300, 1 << 20])),
            (RemoteSync, "start", lambda *_: True),
            (RemoteSync, "fetch", lambda remote_sync: self.fetch(remote_sync._request.root)),
        ]:
            monkeypatch.setattr(module, name, value)

    def fetch(self, disk):
        with endpoint_at(disk) as local, endpoint_at(self.remote) as remote:
            worker.fetch(local, remote, "r", 0, "allow")


def checked(root):
    """The curve and the checkpoints, of which each that is here must fit the curve."""
    if not (run := RunReader(root, "r").read()):
        return [], [0]
    curve = sorted(results.history(run, "x", rank=0)) if run.records.top_step() else []
    assert [step for step, _ in curve] == list(range(1, len(curve) + 1))
    for found in Catalog(run).all:
        with suppress(NoFileError):
            assert found.load()["state"]["sum"] == sum(x for _, x in curve[: found.step])
    return curve, [0, *(found.step for found in Catalog(run).all)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_each_start_resumes_exactly_from_what_was_sent(dest, tmp_path, monkeypatch, seed):
    far = tmp_path / "bucket" if isinstance(dest, str) else dest
    with ExitStack() as stack:
        cloud = Cloud(seed, dest, stack, monkeypatch)
        draw, jobs = cloud.draw, cloud.jobs
        for number in range(6):
            disk = draw.choice([tmp_path / f"disk{number}", *(job.disk for job in jobs[-2:])])
            others = [job for job in {job.disk: job for job in jobs}.values() if job.disk != disk]
            if draw.random() < 0.3:
                with dying(draw.randrange(30)):
                    cloud.fetch(disk)
            sent = checked(far)[1][-1]
            jobs.append(job := Job(cloud, disk))
            assert sent <= job.step == checked(disk)[1][-1]
            if others and draw.random() < 0.3:
                draw.choice(others).sync(final=True)
            job.sync()
            for _ in range(draw.randrange(10)):
                store = runstore.open(draw.choice([disk, dest if far is dest else disk]))
                acts = [job.train, job.store_a_file, store.compact, store.gc, *[job.save] * 3]
                act = draw.choice([*acts, job.sync, job.sync, draw.choice([job, *others]).sync])
                act()
                if act == job.sync:
                    assert checked(far) == checked(disk)
            job.end()
            assert runstore.open(disk).verify() == runstore.open(far).verify() == []
        for job in jobs:
            job.sync(final=True)
    runstore.open(far).gc()
    for disk in {job.disk for job in jobs}:
        runstore.open(disk).pull(dest)
        assert checked(disk) == checked(far)
        assert runstore.open(disk).verify() == []
