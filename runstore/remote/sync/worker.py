"""The process that syncs an open run with its remote, and reports to it in lines of JSON.

It has three tasks. "fetch" pulls the run before it opens. "follow" pushes until a byte comes on
stdin or the run's process is gone, and then once more. "alone" is "follow" after a failed fetch.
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
from runstore.history.format import store_log
from runstore.history.state.assembly import Jobs
from runstore.history.state.liveness import Liveness
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.remote.backends import address
from runstore.remote.backends.endpoints import BucketEndpoint, Endpoint, endpoint_at
from runstore.remote.replicate import blob_replication, log_replication, store_log_replication
from runstore.remote.replicate.copier import Copier
from runstore.remote.replicate.replicator import Route
from runstore.remote.sync import ranks
from runstore.storage import fs, host, layout, run_files
from runstore.storage.log import lease
from runstore.storage.run_files import Contents, Log, RunFiles

INTERVAL = 10.0  # seconds between pushes, if no checkpoint comes
POLL = 0.25  # seconds between looks for a checkpoint
MAX_SEGMENTS = 200  # that are sent before the run is compacted, so that Parquet replaces them
INDEX_LIMIT = 500  # runs that are added to a store's reference index between two pushes


class TakenError(ExistsError):
    """Another disk has opened an attempt of the same number, and got it to the remote first."""


def say(**message: object) -> None:
    """Report to the run's process. With no arguments, it says only that work goes on."""
    with suppress(OSError):  # the run's process is gone
        os.write(1, json.dumps(message).encode() + b"\n")


def _note(text: str) -> None:
    say(note=text)


def fetch(local: Endpoint, remote: Endpoint, run_id: str, rank: int, resume: str) -> None:
    """Pull the run, and wait out the lease of an attempt that may be running elsewhere."""
    if _create_store(remote):
        say(note=f"{remote.name} had no store, so one was made")
    if not rank and (clock := remote.store_log.clock()):
        local.create()
        store_log.advance_clock(local.store_log, clock)
    if not remote.look(run_id).top:
        return
    say(found=True)
    local.create()
    fs.make_folder(folder := layout.run_folder(local.root, run_id))
    layout.check_spelling(local.root, run_id)
    resumes = resume in ("allow", "must")
    chosen: set[str] = set()  # a restore that needs another checkpoint fetches it
    wanted = (
        (lambda remote_run: _last_manifests(remote_run) | chosen)
        if resumes
        else blob_replication.nothing
    )
    route = Route(remote, local, wanted, yielding=(local,), say=_note)
    copier = Copier(route, run_id)
    before = RunReader(local.root, run_id, control_only=True).read()
    beats: dict[float, float] = {}  # when each heartbeat was first seen
    while True:
        with host.advisory_lock(folder), progress.bar(f"Pulling {run_id}", 1, not beats) as advance:
            fs.publish(run_files.pulling(folder), [])
            replicator = copier.copy(advance, announce=True)
            if replicator and resumes and (best := _best_manifests(local, run_id)) - chosen:
                chosen |= best
                Copier(route, run_id).copy()
            fs.remove(run_files.pulling(folder))
        if not (replicator and (run := replicator.read()) and (replica := replicator.replica)):
            return
        for damage in replicator.errors:
            say(warning=remote.worded(damage))
        say(sent=_progress_of(run, rank))
        pulled = replicator.updated_logs
        ranks.flag_other_disks(replica.files, run, pulled, rank)
        if resumes and ranks.span_disks(replica, pulled) and ranks.has_unsent_shard(before, run):
            Copier(Route(local, remote, yielding=(local,), say=_note), run_id).copy()
            raise StateError(
                f"{local.name} had a checkpoint that ranks on other disks cannot have seen. It is "
                "sent now: start the job again"
            )
        newest = replica.metadata.newest(rank)
        is_beating = newest and replica.liveness.get(newest.log) is Liveness.BEATING
        if resume == "attach" or not (newest and is_beating):
            return
        host_name = newest.started.process.host if newest.started else "another host"
        if not beats:
            waiting = f"waiting up to {lease.LEASE:.0f} s to see whether it has stopped"
            say(note=f"run {run_id!r} was last written on {host_name}; {waiting}")
        since = beats.setdefault(log_replication.heartbeat(replica, newest.log), time.monotonic())
        if len(beats) > 2:  # one more may come with the last push of a job that was killed
            raise StateError(
                f"run {run_id!r} (rank {rank}) is being written on {host_name}: stop it, choose "
                "another id or rank, or pass resume='attach' to add records beside it"
            )
        if time.monotonic() - since > lease.LEASE:  # its clock is ahead of ours
            return
        time.sleep(lease.LEASE / 30)


class Pusher:
    """Pushes one open attempt to the remote, and fences it if another has taken over there."""

    def __init__(
        self, local: Endpoint, remote: Endpoint, run_id: str, log: Log, alone: bool = False
    ) -> None:
        """`alone` says that the attempt began without a look at the remote."""
        self._local, self._remote, self._run_id, self._log = local, remote, run_id, log
        for endpoint in (local, remote):
            endpoint.say, endpoint.warn = _note, lambda text: say(warning=remote.worded(text))
        remote.index_limit = INDEX_LIMIT
        yielding = (local,) if alone else (local, remote)
        route = Route(local, remote, pins_source=True, yielding=yielding, say=_note)
        self._route, self._unfreed = route, set[str]()  # runs with blobs to free at the remote
        self._copier = Copier(route, run_id, self._show_progress)
        self._replicator = self._copier.replicator(local.look(run_id).current)
        self._folder = layout.run_folder(local.root, run_id)
        self._is_bucket = isinstance(remote, BucketEndpoint)
        self._stop, self._is_created = threading.Event(), False
        self._pushed_at = self._shown_at = self._free_from = -float("inf")
        self._said: set[str] = set()  # about the store log
        self._compacted_at = 0  # the remote's segments beyond its commit

    def follow(self) -> None:
        """Push after each checkpoint and at intervals, and once more when the run ends."""
        for watch in (self._keep_beating, self._await_the_end):
            threading.Thread(target=watch, daemon=True).start()
        due, seen, parent, stop = 0.0, None, os.getppid(), self._stop
        while not stop.wait(POLL) and os.getppid() == parent:  # a forked child keeps the pipe open
            try:
                run = self._replicator.read()
                version = run and (run.commit.number, len(run.assembly.shards))
                if version != seen or time.monotonic() >= due:
                    with host.advisory_lock(self._folder, wait=False) as locked:
                        if locked:
                            seen, due = version, float("inf")
                            self.push(final=False)
            except OSError as error:
                if stop.is_set() or isinstance(error, TakenError):
                    raise
                say(warning=self._remote.worded(error))
            due = min(due, time.monotonic() + INTERVAL)
        stop.set()
        while True:
            with host.advisory_lock(self._folder, wait=False) as locked:
                if locked:
                    return self.push(final=True)
            self._show_progress(0)  # another rank is sending, which is progress too
            time.sleep(POLL)

    def push(self, final: bool) -> None:
        """Push what is new. Unless it is `final`, also pull and compact if that is due."""
        if not (self._is_created and self._is_bucket):  # a folder may have been unmounted
            _create_store(self._remote)
            self._is_created = True
        try:
            replicator = self._copier.copy()
        except ExistsError as error:
            if self._is_taken():
                raise TakenError(str(error)) from None
            raise
        self._pushed_at = time.monotonic()
        if replicator is not self._replicator or not (replica := replicator.replica):
            raise StorageError(f"run {self._run_id!r} was deleted or overwritten")
        say(sent=_progress_of(replica, self._log.rank))
        for damage in replicator.errors:
            say(warning=damage)
        attempt = replica.metadata.attempts.get(self._log)
        if attempt and not attempt.ended:
            mismatch = ranks.resume_step_mismatch(replica, self._log)
            if attempt.fence is not None or mismatch:
                fence = RunFiles(self._folder, replica.files.generation).fence(self._log)
                fs.publish(fence, [(mismatch or "").encode()])
                self._stop.set()
        if replicator.has_unfreed:
            self._unfreed.add(self._run_id)
        if not self._log.rank:
            self._push_store_log()
        if self._unfreed and (final or time.monotonic() >= self._free_from):
            self._free()
        if not final:
            # This is read after the remote, so a log that lags here is written on another disk.
            if run := self._replicator.read():
                foreign = log_replication.behind(run, replica)
                ranks.flag_other_disks(run.files, replica, foreign, self._log.rank)
            if self._is_out_of_step(replica):
                self._pull()
            self._compact(replica)

    def beat(self) -> None:
        """Touch the remote's last segment, so that a long upload is not taken for a dead run."""
        folder = layout.run_folder(self._remote.root, self._run_id)
        names = frozenset(self._remote.backend.list(self._remote.key(folder)))
        listing = Contents(folder, names).listing(self._local.look(self._run_id).current)
        if self._replicator.replica and (firsts := listing.segments.get(self._log)):
            last = listing.files.segment(self._log, firsts[-1])
            self._remote.backend.touch(self._remote.key(last), time.time())

    def _push_store_log(self) -> None:
        """Send the run's aliases and the rest of the store log, and learn the remote's clock."""
        outcome = store_log_replication.replicate(
            self._route, lambda run_id: run_id == self._run_id, self._show_progress, mends=False
        )
        self._unfreed |= outcome.unfreed
        if self._local.store_log.clock():  # else no alias is in use here, and a listing is saved
            store_log.advance_clock(self._local.store_log, self._remote.store_log.clock())
        for text in (*outcome.errors, *outcome.warnings):
            if text not in self._said:
                self._said.add(text)
                _note(self._remote.worded(text))

    def _is_taken(self) -> bool:
        """Whether the remote has another process's attempt under our number."""
        if not (run := self._replicator.read()):
            return False
        generation, started = run.files.generation, run.metadata.attempts[self._log].started
        replica = RunReader(self._remote.root, self._run_id, generation, control_only=True).read()
        other = replica.metadata.attempts.get(self._log) if replica else None
        return other is not None and other.started != started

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
            if blob_replication.free(self._remote, self._unfreed):
                self._unfreed.clear()
        except OSError as error:
            say(warning=self._remote.worded(f"old checkpoints are not freed: {error}"))
        self._free_from = time.monotonic() + 10 * (time.monotonic() - start)

    def _is_out_of_step(self, replica: Snapshot) -> bool:
        """Whether to pull a later job's log: shards pair only if each rank has the other's."""
        jobs, known = Jobs(replica.metadata), log_replication.progress(self._replicator.read())
        own = jobs.earliest(self._log)  # they differ after a start that only some ranks made
        return bool(own) and any(
            jobs.earliest(log) > own
            for log in replica.cursors.keys() - known.keys()
            if 0 in (log.rank, self._log.rank)
        )

    def _pull(self) -> None:
        local = self._local
        back = Route(self._remote, local, blob_replication.nothing, yielding=(local,), say=_note)
        replicator = Copier(back, self._run_id, self._show_progress).copy()
        if replicator and (run := replicator.replica):
            ranks.flag_other_disks(run.files, run, replicator.updated_logs, self._log.rank)

    def _compact(self, replica: Snapshot) -> None:
        """Compact the local run if the remote has many small segments, to send Parquet instead."""
        archived, listed = log_replication.archived(replica), replica.files.list().segments.items()
        segments = sum(first >= archived.get(log, 0) for log, firsts in listed for first in firsts)
        # Counted from the last try, since that may not have replaced them.
        self._compacted_at = min(self._compacted_at, segments)
        if segments - self._compacted_at >= MAX_SEGMENTS + len(replica.liveness):
            from runstore.history.maintenance.compaction import compact

            self._compacted_at = segments
            if replica.metadata.newest(0) is replica.metadata.attempts.get(self._log):
                self._pull()  # so that our commit can stand for those of other nodes
            compact(self._local.root, self._run_id)

    def _show_progress(self, _: int) -> None:
        if time.monotonic() - self._shown_at >= 5:
            self._shown_at = time.monotonic()
            say()


def _create_store(remote: Endpoint) -> bool:
    """Create the remote store if there is none, and return whether there was none."""
    if not (isinstance(remote, BucketEndpoint) or remote.root.parent.is_dir()):
        raise NoFileError(f"cannot reach {remote.name}: there is no folder {remote.root.parent}")
    is_new = not remote.backend.has(layout.MARKER)
    remote.create()
    return is_new


def _last_manifests(run: Snapshot) -> set[str]:
    return {s.event.state for last in run.assembly.loadable[-1:] for s in last.shards.values()}


def _best_manifests(local: Endpoint, run_id: str) -> set[str]:
    """Return those of the best checkpoint's manifests that were left out of the local store."""
    if not (run := RunReader(local.root, run_id).read()):  # with the scores, which a copy skips
        return set()
    shards = (s for best in Catalog(run).ranked[:1] for s in assembled(best).shards.values())
    return blob_replication.left_out(run, (shard.event.state for shard in shards))


def _progress_of(run: Snapshot, rank: int) -> dict[int, int]:
    return {log.attempt: cursor.seq for log, cursor in run.cursors.items() if log.rank == rank}


def main(task: str, root: str, remote: str, run_id: str, rank: str, detail: str) -> None:
    """Do one task. `detail` is the `resume` argument for "fetch", and else the attempt's number."""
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
