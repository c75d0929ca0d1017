"""What is done to a store while the disk is traced, and what each call has promised by then."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import runstore
from runstore import Keep
from runstore.history.maintenance import compaction, reference_index
from runstore.history.maintenance.reachability import Reachability
from runstore.history.maintenance.reference_index import IndexFolder, ReferenceIndex
from runstore.record.attempt.compactor import Compactor
from runstore.record.process import exits
from runstore.storage import fs, host, layout, trash, workers
from runstore.storage.blobs import Blobs
from runstore.storage.log import background_sync, lease
from tests.durability.disk import Disk
from tests.durability.promises import Promised, state_at, values_at

STORE = "results/store"

WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


class Bench:
    """One machine. All that would run in the background runs when the workload says."""

    def __init__(self, top, monkeypatch):
        self.disk, self.root = Disk(top, monkeypatch), top / STORE
        self.promises = [(0, {})]  # from how many steps of the trace on, and by run id
        self._monkeypatch, self._jobs, self._start_times = monkeypatch, [], itertools.count(1)
        self.tend = background_sync._loop
        monkeypatch.setattr(background_sync, "_loop", lambda writer, lease: None)
        monkeypatch.setattr(workers, "THREADS", 1)
        monkeypatch.setattr(Compactor, "start", lambda compactor: None)
        monkeypatch.setattr(threading, "excepthook", lambda killed: None)
        self.kill()

    @property
    def store(self):
        return runstore.open(self.root)

    def promised(self, run_id):
        return self.promises[-1][1].get(run_id, Promised())

    def promise(self, run_id, **changes):
        now = self.promises[-1][1] | {run_id: replace(self.promised(run_id), **changes)}
        self.promises.append((len(self.disk.trace), now))

    def open(self, run_id, **arguments):
        self.promise(run_id, status=None, exists=self.promised(run_id).exists or None)
        self._jobs.append(Job(self, run_id, arguments))
        self.promise(run_id, exists=True)
        return self._jobs[-1]

    def kill(self):
        """End every process. Those that start later have its pid and another start time."""
        for job in self._jobs:
            job.writer.close("it was killed")
            exits.release(job.run)
        start_time = next(self._start_times)
        self._monkeypatch.setattr(host, "start_time", lambda pid: start_time)

    @contextmanager
    def killed_at(self, *where, **when):
        with self.disk.dying(*where, **when):
            yield
        self.kill()

    def index_references(self):
        """Let the store count as large."""
        self._monkeypatch.setattr(reference_index, "MIN_RUNS", 0)
        self._monkeypatch.setattr(reference_index, "STALE_RUNS", 1)

    def compact(self, run_id):
        compaction.compact(self.root, run_id)

    def delete(self, run_id):
        self.promise(run_id, exists=None)
        self.store.delete(run_id)
        self.promise(run_id, exists=False)


class Job:
    def __init__(self, bench, run_id, arguments):
        arguments = {"minimize": "loss", "quiet": True, "capture": False, **arguments}
        self.run = runstore.init(id=run_id, store=bench.root, **arguments)
        self.writer, self.state, self.step = self.run._recorder._writer, state_at(0), self.run.step
        self.run.register(state=self.state)
        self._bench, self._leads = bench, not arguments.get("rank")

    def promise(self, **changes):
        if self._leads:
            self._bench.promise(self.run.id, **changes)

    def train(self, until):
        self.promise(at_most=max(until, self._bench.promised(self.run.id).at_most))
        while self.step < until:
            self.step += 1
            self.state.update(state_at(self.step))
            self.run.log(values_at(self.step), self.step)
        return self

    def checkpoint(self, **arguments):
        self.run.checkpoint(self.step, **arguments)
        if not arguments:
            self.promise(steps=self.step, last=self.step)

    def restore(self, rewind_to=None):
        if rewind_to:
            self.promise(steps=rewind_to, last=rewind_to)
        self.step = self.run.restore(rewind_to=rewind_to)
        self.promise(at_most=self.step)
        return self

    def flush(self):
        self.run.flush()
        self.promise(steps=self.step)

    def wait_a_second(self):
        """One round of the thread that syncs."""
        answers, stop = iter([False, True]), self.writer._stop
        self.writer._stop = SimpleNamespace(wait=lambda _: next(answers), is_set=stop.is_set)
        self._bench.tend(self.writer, lease.Lease(self.writer, lambda first: True))
        self.writer._stop = stop
        self.promise(steps=self.step)

    def roll_over(self):
        self.writer._replace(self.writer.segment)

    def save(self, name):
        Path(name).write_text(name)
        self.run.save(name)
        self.run.flush()
        self.promise(steps=self.step, files=(name,))

    def finish(self):
        self.run.finish()
        self.promise(steps=self.step, status="finished")


@workload
def a_whole_life(bench):
    job = bench.open("a", keep=Keep(last=1, best=1), config={"lr": 0.1}).restore()
    job.train(2).checkpoint()
    job.train(4).checkpoint()
    job.promise(best=4)
    job.train(5).flush()
    job.train(7).wait_a_second()
    job.roll_over()
    job.train(8)
    bench.compact("a")
    job.checkpoint(background=True)
    job.flush()
    job.promise(last=8)
    job.save("notes.txt")
    job.train(10).checkpoint()
    job.train(11).finish()

    parent = bench.store.run("a").checkpoint("best")
    bench.promise("b", at_most=4)
    fork = bench.open("b", fork=parent, keep=Keep(last=1, best=0))
    fork.promise(steps=4, last=4)
    fork.restore().train(6).checkpoint()
    bench.delete("a")
    bench.store.gc()
    fork.train(7).finish()


@workload
def resumes_and_rewinds(bench):
    job = bench.open("a").restore()
    job.train(1).checkpoint()
    job.train(2).checkpoint()
    job.train(5)
    bench.kill()
    job = bench.open("a")  # goes on from steps that are only in the kernel
    job.train(7).flush()
    job.promise(steps=2)
    job.restore().train(4).flush()
    job.restore(rewind_to=1).train(2).finish()
    bench.store.run("a").edit(name="renamed")
    bench.promise("a", name="renamed")
    bench.store.gc()


@workload
def overwriting_and_undeleting(bench):
    job = bench.open("a").train(3)
    job.checkpoint()
    job.finish()
    bench.delete("a")
    bench.promise("a", exists=None)
    bench.store.undelete("a")
    bench.promise("a", exists=True, steps=0, last=0)
    job = bench.open("a", resume="overwrite")
    job.promise(at_most=0)
    job.train(1).checkpoint()
    bench.store.gc()
    job.finish()


@workload
def a_sync_that_fails(bench):
    job = bench.open("a").train(1)
    job.flush()
    job.train(2)
    bench.disk.fail_sync("run.flush")
    job.flush()
    job.roll_over()
    job.train(4).train(5)
    bench.compact("a")
    bench.disk.fail_sync("background_sync._loop")
    job.wait_a_second()
    job.checkpoint()
    job.finish()


@workload
def a_writer_killed_before_its_syncs(bench):
    with bench.killed_at("root.create", "folder 0"):
        bench.open("a")
    with bench.killed_at("claim.claim", "folder 3"):
        bench.open("a")
    job = bench.open("a").train(1)
    with bench.killed_at("pins.put", "folder 5"):
        job.checkpoint()
    job = bench.open("a").restore().train(1)
    job.checkpoint()  # of blobs that it finds in place
    job.finish()


@workload
def a_writer_killed_as_it_drops_a_checkpoint(bench):
    job = bench.open("a", keep=Keep(best=0)).train(1)
    job.checkpoint()
    with bench.killed_at("pruner._drop", "file"):
        job.train(2).checkpoint()
    bench.store.gc()


@workload
def a_writer_killed_as_it_writes_anew(bench):
    job = bench.open("a").train(1)
    job.checkpoint()
    job.train(2).checkpoint()
    job.promise(steps=1, last=1)
    with bench.killed_at("wal._successor_of", "folder 4"):
        bench.disk.fail_sync("resume._supersede")
        job.run.rewind(1)
    bench.store.gc()


@workload
def a_compaction_killed_before_its_commit_is_synced(bench):
    job = bench.open("a").train(2)
    with bench.killed_at("commit.publish", "folder 4"):
        job.finish()
    bench.promise("a", steps=2, status="finished")
    bench.compact("a")


@workload
def a_purge_killed_before_its_decision_is_synced(bench):
    other = bench.open("a").train(1)
    other.checkpoint()
    other.finish()
    bench.delete("a")
    with bench.killed_at("generations.decide", "folder 4"):
        bench.store.gc()
    job = bench.open("b", keep=Keep(best=0)).train(1)
    job.checkpoint()
    job.train(2).checkpoint()  # frees the blobs that it had in common with the other


@workload
def a_collector_killed_with_needed_blobs_in_the_trash(bench):
    job = bench.open("a").train(1)
    job.checkpoint()
    blobs, looks = Blobs(bench.root, "state"), []

    def needed(digests):
        """As if the checkpoint had come between the collector's two looks."""
        looks.append(digests)
        return digests if len(looks) > 1 else set()

    with bench.killed_at("trash._put_back", "folder 5", after=1):
        trash.sweep(blobs, sorted(entry.name for entry in trash.stored_files(blobs)), needed)
    for folder in layout.blob_folders(bench.root, "state"):
        if not any(folder.iterdir()):  # which some ways to copy a store leave out
            fs.sync_folder(folder)
            fs.rmdir(folder)
    bench.store.gc()


@workload
def a_store_with_a_reference_index(bench):
    bench.index_references()
    job = bench.open("a", keep=Keep(best=0))
    ReferenceIndex(IndexFolder(bench.root), Reachability(Blobs(bench.root, "state"))).among(set())
    job.train(1).checkpoint()
    job.train(2).checkpoint()


@workload
def ranks_of_which_one_is_slow_to_sync(bench):
    leader = bench.open("a", rank=0, world_size=2, keep=Keep(best=0))
    other = bench.open("a", rank=1, world_size=2)
    for job in (other, leader):
        job.train(1).checkpoint(all_ranks=True)
    leader.promise(steps=1, last=1)
    with bench.disk.dying("saving._save", "file", after=1):
        other.train(2).checkpoint(all_ranks=True)
    leader.train(2).checkpoint(all_ranks=True)
    leader.promise(steps=2, last=2)
    with bench.disk.dying("wal._successor_of", "folder 4"):
        bench.disk.fail_sync("saving._save", after=1)
        other.train(4).checkpoint(all_ranks=True)
    leader.train(4).checkpoint(all_ranks=True)


@workload
def a_prepared_run(bench):
    Path("train.py").write_text("import runstore")
    runstore.prepare(id="a", store=bench.root)
    bench.promise("a", exists=True, status="queued")


@workload
def a_fork_into_another_store(bench):
    elsewhere, bench.root = bench.root, bench.root.with_name("first")
    bench.open("parent").train(3).checkpoint()
    bench.promises[1:] = []
    parent, bench.root = bench.store.run("parent").checkpoint(), elsewhere
    bench.promise("a", at_most=3)
    bench.open("a", fork=parent).promise(steps=3, last=3)
