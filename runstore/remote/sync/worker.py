"""The process that syncs an open run, off its GIL. It reports in lines of JSON.

`fetch` comes before the run opens. `follow` pushes until it reads from stdin, or the run's process
is gone, and then once more. `alone` is `follow` after a fetch that failed.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from runstore import progress
from runstore.errors import Error, ExistsError, NoFileError, StateError, StorageError
from runstore.history.checkpoints.catalog import Catalog, assembled
from runstore.history.state.assembly import Jobs
from runstore.history.state.liveness import Liveness
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.remote.backends import address
from runstore.remote.backends.endpoints import BucketEndpoint, Endpoint, endpoint_at
from runstore.remote.replicate import blob_replication, log_replication
from runstore.remote.replicate.copier import Copier
from runstore.remote.replicate.replicator import Route
from runstore.remote.sync import ranks
from runstore.storage import fs, host, layout
from runstore.storage.layout import Contents, Log, RunFiles
from runstore.storage.log import lease

INTERVAL = 10.0  # seconds between pushes, if no checkpoint comes
POLL = 0.25  # seconds between looks for a checkpoint
MAX_SEGMENTS = 200  # that are sent before the run is compacted, so that Parquet replaces them
MAX_FILES = 10_000  # of the runs in a bucket, beyond which `push` is left to free: that reads all


class TakenError(ExistsError):
    """Another disk has opened an attempt of the same number, and got it to the remote first."""


def say(**news: object) -> None:
    with suppress(OSError):  # the run's process is gone
        os.write(1, json.dumps(news).encode() + b"\n")


def fetch(local: Endpoint, remote: Endpoint, run_id: str, rank: int, resume: str) -> None:
    """Pull the run, and wait out the lease of an attempt that may be running elsewhere."""
    if _make(remote):
        say(note=f"{remote.name} had no store, so one was made")
    if not remote.look(run_id).top:
        return
    say(found=True)
    local.create()
    fs.make_folder(folder := layout.run_folder(local.root, run_id))
    layout.check_spelling(local.root, run_id)
    resumes = resume in ("allow", "must")
    chosen: set[str] = set()  # a restore that needs another checkpoint fetches it
    wanted = (lambda run: _last(run) | chosen) if resumes else blob_replication.nothing
    route = Route(remote, local, wanted, yielding=(local,))
    copier = Copier(route, run_id, lambda _: None)
    before = RunReader(local.root, run_id, control_only=True).read()
    heard: dict[float, float] = {}  # when each heartbeat was first seen
    while True:
        with host.advisory_lock(folder), progress.bar(f"Pulling {run_id}", 1, not heard) as advance:
            fs.publish(layout.pulling(folder), [])
            replicator = copier.copy(advance, announce=True)
            if replicator and resumes and (best := _best(local, run_id)) - chosen:
                chosen |= best
                Copier(route, run_id, lambda _: None).copy()
            fs.remove(layout.pulling(folder))
        if not (replicator and (run := replicator.read()) and (here := replicator.there)):
            return
        for fault in replicator.errors:
            say(trouble=remote.worded(fault))
        say(sent=_of_rank(run, rank))
        ranks.mark_apart(here.files, run, replicator.news, rank)
        if resumes and ranks.are_apart(here, replicator.news) and ranks.is_ahead(before, run):
            Copier(Route(local, remote, yielding=(local,)), run_id, lambda _: None).copy()
            raise StateError(
                f"{local.name} had a checkpoint that ranks on other disks cannot have seen. It is "
                "sent now: start the job again"
            )
        newest = here.metadata.newest(rank)
        if (
            resume == "attach"
            or not newest
            or here.liveness.get(newest.log) is not Liveness.BEATING
        ):
            return
        holder = newest.started.process.host if newest.started else "another host"
        if not heard:
            waiting = f"waiting up to {lease.LEASE:.0f} s to see whether it has stopped"
            say(note=f"run {run_id!r} was last written on {holder}; {waiting}")
        since = heard.setdefault(log_replication.heartbeat(here, newest.log), time.monotonic())
        if len(heard) > 2:  # one more may come with the last push of a job that was killed
            raise StateError(
                f"run {run_id!r} (rank {rank}) is being written on {holder}: stop it, choose "
                "another id or rank, or pass resume='attach' to add records beside it"
            )
        if time.monotonic() - since > lease.LEASE:  # its clock is ahead of ours
            return
        time.sleep(lease.LEASE / 30)


class Pusher:
    def __init__(
        self, local: Endpoint, remote: Endpoint, run_id: str, log: Log, alone: bool = False
    ) -> None:
        """`alone` says that the attempt began without a look at the remote."""
        self._local, self._remote, self._run_id, self._log = local, remote, run_id, log
        route = Route(
            local, remote, pins_source=True, yielding=(local,) if alone else (local, remote)
        )
        self._copier = Copier(route, run_id, self._count)
        self._replicator = self._copier.replicator(local.look(run_id).current)
        self._folder = layout.run_folder(local.root, run_id)
        self._is_bucket = isinstance(remote, BucketEndpoint)
        self._stop, self._is_made = threading.Event(), False
        self._pushed_at = self._counted_at = self._free_from = -float("inf")
        self._compacted_at = 0  # the remote's segments beyond its commit

    def follow(self) -> None:
        for watch in (self._keep_beating, self._await_the_end):
            threading.Thread(target=watch, daemon=True).start()
        due, seen, parent, stop = 0.0, None, os.getppid(), self._stop
        while not stop.wait(POLL) and os.getppid() == parent:  # a forked child keeps the pipe open
            try:
                run = self._replicator.read()
                news = run and (run.commit.number, len(run.assembly.shards))
                if news != seen or time.monotonic() >= due:
                    with host.advisory_lock(self._folder, wait=False) as ours:
                        if ours:
                            seen, due = news, float("inf")
                            self.push(final=False)
            except OSError as error:
                if stop.is_set() or isinstance(error, TakenError):
                    raise
                say(trouble=self._remote.worded(error))
            due = min(due, time.monotonic() + INTERVAL)
        stop.set()
        while True:
            with host.advisory_lock(self._folder, wait=False) as ours:
                if ours:
                    return self.push(final=True)
            self._count(0)  # another rank is sending, which is progress too
            time.sleep(POLL)

    def push(self, final: bool) -> None:
        if not (self._is_made and self._is_bucket):  # a folder may have been unmounted
            _make(self._remote)
            self._is_made = True
        try:
            replicator = self._copier.copy()
        except ExistsError as error:
            if self._is_taken():
                raise TakenError(str(error)) from None
            raise
        self._pushed_at = time.monotonic()
        if replicator is not self._replicator or not (there := replicator.there):
            raise StorageError(f"run {self._run_id!r} was deleted or overwritten")
        say(sent=_of_rank(there, self._log.rank))
        for fault in replicator.errors:
            say(trouble=fault)
        attempt = there.metadata.attempts.get(self._log)
        if attempt and not attempt.ended:
            resume_step_mismatch = ranks.resume_step_mismatch(there, self._log)
            if attempt.fence is not None or resume_step_mismatch:
                fence = RunFiles(self._folder, there.files.generation).fence(self._log)
                fs.publish(fence, [(resume_step_mismatch or "").encode()])
                self._stop.set()
        if replicator.has_unfreed and (final or time.monotonic() >= self._free_from):
            self._free()
        if not final:
            # Read after the remote, so what it lacks is not written here.
            if run := self._replicator.read():
                ranks.mark_apart(
                    run.files, there, log_replication.behind(run, there), self._log.rank
                )
            if self._is_out_of_step(there):
                self._pull()
            self._compact(there)

    def beat(self) -> None:
        """A long upload must not pass for the death of the run."""
        folder = layout.run_folder(self._remote.root, self._run_id)
        names = frozenset(self._remote.backend.list(self._remote.key(folder)))
        listing = Contents(folder, names).listing(self._local.look(self._run_id).current)
        if self._replicator.there and (firsts := listing.segments.get(self._log)):
            last = listing.files.segment(self._log, firsts[-1])
            self._remote.backend.touch(self._remote.key(last), time.time())

    def _is_taken(self) -> bool:
        ours = self._replicator.read()
        if not ours:
            return False
        generation, started = ours.files.generation, ours.metadata.attempts[self._log].started
        theirs = RunReader(self._remote.root, self._run_id, generation, control_only=True).read()
        rival = theirs.metadata.attempts.get(self._log) if theirs else None
        return rival is not None and rival.started != started

    def _await_the_end(self) -> None:
        os.read(0, 1)
        self._stop.set()

    def _keep_beating(self) -> None:
        while not self._stop.wait(log_replication.BEAT):
            if time.monotonic() - self._pushed_at > log_replication.BEAT:
                with suppress(OSError):
                    self.beat()

    def _free(self) -> None:
        start = time.monotonic()
        try:
            runs = self._remote.backend.list(layout.RUNS, MAX_FILES) if self._is_bucket else ()
            if len(runs) < MAX_FILES:
                blob_replication.free(self._remote, [self._run_id])
        except OSError as error:
            say(trouble=self._remote.worded(f"old checkpoints are not freed: {error}"))
        self._free_from = time.monotonic() + 10 * (time.monotonic() - start)

    def _is_out_of_step(self, there: Snapshot) -> bool:
        """After a start that only some ranks made, parts pair only if they see each other's log."""
        jobs, known = Jobs(there.metadata), log_replication.progress(self._replicator.read())
        own = jobs.earliest(self._log)
        return bool(own) and any(
            jobs.earliest(log) > own
            for log in there.cursors.keys() - known.keys()
            if 0 in (log.rank, self._log.rank)
        )

    def _pull(self) -> None:
        back = Route(self._remote, self._local, blob_replication.nothing, yielding=(self._local,))
        replicator = Copier(back, self._run_id, self._count).copy()
        if replicator and (here := replicator.there):
            ranks.mark_apart(here.files, here, replicator.news, self._log.rank)

    def _compact(self, there: Snapshot) -> None:
        archived = {cursor.log: cursor.seq for cursor in there.commit.cursors}
        listed = there.files.list().segments.items()
        segments = sum(first >= archived.get(log, 0) for log, firsts in listed for first in firsts)
        # Counted from the last try, since that may not have replaced them.
        self._compacted_at = min(self._compacted_at, segments)
        if segments - self._compacted_at >= MAX_SEGMENTS + len(there.liveness):
            from runstore.history.maintenance.compaction import compact

            self._compacted_at = segments
            if there.metadata.newest(0) is there.metadata.attempts.get(self._log):
                self._pull()  # so that our commit can stand for those of other nodes
            compact(self._local.root, self._run_id)

    def _count(self, _: int) -> None:
        if time.monotonic() - self._counted_at >= 5:
            self._counted_at = time.monotonic()
            say()


def _make(remote: Endpoint) -> bool:
    """Returns whether there was no store."""
    if not (isinstance(remote, BucketEndpoint) or remote.root.parent.is_dir()):
        raise NoFileError(f"cannot reach {remote.name}: there is no folder {remote.root.parent}")
    is_new = not remote.backend.has(layout.MARKER)
    remote.create()
    return is_new


def _last(run: Snapshot) -> set[str]:
    whole = [found for found in run.assembly.whole if not found.dropped]
    return {part.event.state for found in whole[-1:] for part in found.shards.values()}


def _best(local: Endpoint, run_id: str) -> set[str]:
    """Those of its manifests that are not here. Scores are records, which a copy does not read."""
    if not (run := RunReader(local.root, run_id).read()):
        return set()
    parts = (part for best in Catalog(run).ranked[:1] for part in assembled(best).shards.values())
    return blob_replication.left_out(run, (part.event.state for part in parts))


def _of_rank(run: Snapshot, rank: int) -> dict[int, int]:
    return {
        log.attempt: seq for log, seq in log_replication.progress(run).items() if log.rank == rank
    }


def main(task: str, root: str, remote: str, run_id: str, rank: str, detail: str) -> None:
    # A scheduler signals every process of the job. This one has until the end to send the rest.
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if task != "fetch" else ():
        if number := getattr(signal, name, None):
            signal.signal(number, signal.SIG_IGN)
    with ExitStack() as endpoints:
        local = endpoints.enter_context(endpoint_at(Path(root)))
        other: Endpoint | None = None
        try:
            other = endpoints.enter_context(endpoint_at(address.locate(remote)))
            if task == "fetch":
                fetch(local, other, run_id, int(rank), resume=detail)
            else:
                Pusher(local, other, run_id, Log(int(rank), int(detail)), task == "alone").follow()
            say(done=True)
        except (Error, OSError) as error:
            say(error=type(error).__name__, message=other.worded(error) if other else str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
