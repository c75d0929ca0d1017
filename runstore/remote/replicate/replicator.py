"""Copying one generation of a run: blobs, then Parquet, then its commit, then the log beyond it.

`run` is the run as the source has it, and `replica` as the destination has it. The source is always
read first. So a log whose writer is at the destination never seems to lack anything there, and is
never written to. schemas/copies.md has the rules.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

from runstore.errors import DamageError, StorageError
from runstore.events import Checkpointed
from runstore.history.format.commit import Cursor, Part
from runstore.history.maintenance import blob_refs
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.history.state import replay
from runstore.history.state.metadata import INHERITED
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.printing import notify
from runstore.remote.backends.bucket_blobs import key_of
from runstore.remote.backends.endpoints import Endpoint
from runstore.remote.replicate import blob_replication, log_replication
from runstore.remote.replicate.blob_replication import Advance, BlobReplicator, Count, needed_by
from runstore.remote.replicate.log_replication import behind, progress
from runstore.storage.blobs import digest_of
from runstore.storage.layout import Area, run_folder
from runstore.storage.run_files import Contents, Log, RunFiles

SHORT_LAG = 100_000  # events, which are quick to rebuild from Parquet
_LONG_EVENT = 1000  # bytes

_Seqs = Mapping[Log, int]
_Tails = dict[Log, list[replay.Numbered]]  # the events that are in segments


class StaleError(Exception):
    """One of the stores has changed during the copy, which has to start again."""


@dataclass(frozen=True)
class Route:
    """The two endpoints of a copy, and its options."""

    source: Endpoint
    dest: Endpoint
    checkpoints: Callable[[Snapshot], set[str]] = needed_by  # chooses the manifests to send
    pins_source: bool = False  # the source is our own store, where we may pin and compact
    yielding: tuple[Endpoint, ...] = ()  # where an attempt may be cut off by one that took over
    heals: bool = False  # the blobs that the destination has of an idle run are checked too
    say: Callable[[str], None] = notify  # gives the user a notice


class Replicator:
    """Copies one generation of a run. When it is used again, it reads only what is new."""

    def __init__(self, route: Route, run_id: str, generation: int, count: Count) -> None:
        self._route, self._source, self._dest = route, route.source, route.dest
        self._run_id, self._count = run_id, count
        self._files = RunFiles(run_folder(route.dest.root, run_id), generation)
        self._source_reader, self._dest_reader = (
            RunReader(
                endpoint.root,
                run_id,
                generation,
                control_only=True,
                thorough=True,
                fetch=endpoint.fetch,
            )
            for endpoint in (route.source, route.dest)
        )
        self._delivered: set[str] = set()  # manifests that are known to be at the destination
        self._hints: dict[Log, Cursor] = {}  # where the source's logs ended the last time
        self._compacted_for: _Seqs = {}
        self._lacks_values: bool | None = None  # None until all of them have been looked for
        self.replica: Snapshot | None = None  # as it was last seen
        self.updated_logs: set[Log] = set()  # those of which the replica lacked events
        self.has_unfreed = False  # the replica has blobs of checkpoints that were dropped
        self.errors: list[str] = []  # what is damaged, and therefore not in the replica
        self.losses: list[str] = []  # the same, but the run has it on record

    def read(self) -> Snapshot | None:
        """Read the run at the source."""
        return self._source_reader.read()

    def replicate(self, run: Snapshot, advance: Advance) -> None:
        """Send all that the destination lacks of `run`. Raises StaleError if a store changes."""
        before = self._read_replica(run)
        from_seqs, archive = behind(before, run), replay.Archive(run, self._read_part)
        self.updated_logs = set(from_seqs)
        if self._route.pins_source and _must_arrive_at_once(run, before, from_seqs):
            self._compact_source(run, from_seqs)
        if from_seqs:
            with suppress(OSError):  # or a power cut could leave the replica ahead of its source
                run.sync_logs()
        heals = self._route.heals and run.status != "running"
        # If an earlier copy has left values out, it is not known which. So look for them all.
        rechecks = (self._lacks_values is None and self._files.omitted("values").exists()) or heals
        since = behind(None, run) if rechecks else from_seqs
        tails, self._hints = self._read_tails(run, since), dict(run.cursors)
        manifests, omitted = self._choose_checkpoints(run, before)
        takes_over = blob_replication.takes_over(run, before)
        present = self._delivered & self._route.checkpoints(run) if heals or takes_over else set()
        present -= blob_replication.left_out(run, present)
        if since or manifests:
            # Asked after the run was read, so the source's format covers all that is to be sent.
            self._dest.upgrade(self._source.format(), self._route.say)
        pinned: set[str] = set()
        try:
            with ExitStack() as pins:
                blobs = BlobReplicator(self._source, self._dest, self._run_id, pins, self._count)
                if heals:
                    manifests |= present
                elif present:  # until the fence is there, the old attempt's push may free them
                    blobs.pin_at(self._dest, present)
                    manifests |= {digest for digest in present if not self._dest_has(digest)}
                if self._route.pins_source and manifests and run.status == "running":
                    # Or a run that saves faster than we send would free each while it is sent.
                    pinned = blobs.pin_at(self._source, manifests)
                refs = blob_replication.of_checkpoints(manifests)
                refs += _named_since(archive, since, tails)
                blobs.send("state", refs, lambda share: advance(share / 2))
                self._check_checkpoints(run, manifests, blobs.errors)
                blobs.send("values", refs, lambda share: advance(share / 2))
                self._report(run, blobs.errors)
                if any(ref.area == "values" and ref.digest in blobs.errors for ref in refs):
                    self._lacks_values = True
                elif rechecks:
                    self._lacks_values = False
                if from_seqs:
                    blobs.pin_absent(omitted | (manifests & blobs.errors.keys()))
                self._flag_omitted("state", bool(omitted))
                self._flag_omitted("values", bool(self._lacks_values))
                replica = self._send_history(run, before, archive, tails)
        except DamageError:
            if not (now := self._read_again()) or now.commit.number != run.commit.number:
                raise StaleError from None  # a compaction has replaced the part
            raise
        finally:
            with suppress(StorageError):  # free what Keep had to leave while it was pinned
                if pinned and manifests - needed_by(self.read()):
                    self._source.free(pinned, manifests)
        if replica:
            self._delivered |= manifests - blobs.errors.keys()
            self._finish(run, replica, needed_by(before) | manifests)

    def _compact_source(self, run: Snapshot, from_seqs: _Seqs) -> None:
        """Move the backlog into a commit, which arrives in one piece, and start the copy again."""
        # Only once for each backlog, since a live writer always has new events in its log.
        if from_seqs != self._compacted_for and any(batch.control_events for batch in run.batches):
            from runstore.history.maintenance.compaction import compact

            self._compacted_for = from_seqs
            with suppress(StorageError):  # the store may not be ours to write to
                compact(self._source.root, self._run_id)
            raise StaleError

    def _read_tails(self, run: Snapshot, from_seqs: _Seqs) -> _Tails:
        try:
            hint = self._hints.get
            return {log: replay.logged(run, log, seq, hint(log)) for log, seq in from_seqs.items()}
        except FileNotFoundError:
            raise StaleError from None

    def _choose_checkpoints(
        self, run: Snapshot, replica: Snapshot | None
    ) -> tuple[set[str], set[str]]:
        """Return the manifests to send, and those that the replica will be without."""
        known = self._delivered
        self._delivered = {d for d in needed_by(replica) if d in known or self._dest_has(d)}
        lacking = blob_replication.wanted_by(replica, run) - self._delivered
        chosen = lacking & self._route.checkpoints(run)
        chosen -= blob_replication.left_out(run, chosen)
        return chosen, lacking - chosen

    def _check_checkpoints(
        self, run: Snapshot, manifests: set[str], errors: Mapping[str, DamageError]
    ) -> None:
        """Raise if the history must not follow, since some of the manifests did not arrive."""
        if not (lost := manifests & errors.keys()):
            return
        if lost - needed_by(self._read_again()):
            raise StaleError  # Keep has freed it
        if lost == manifests and self._delivered and self._delivered.isdisjoint(needed_by(run)):
            raise DamageError(
                f"its newer history would leave {self._dest.name} without a checkpoint "
                f"that loads: {errors[min(lost)]}"
            )

    def _report(self, run: Snapshot, errors: Mapping[str, DamageError]) -> None:
        """Sort damage into `errors` and `losses`. What the commit has on record is no failure."""
        reports, recorded = run.damage_reports() if self.updated_logs else [], run.commit.damage
        lost = {PurePosixPath(d.file).name for d in recorded if "/values/" in d.file}
        known = {str(error) for digest, error in errors.items() if digest in lost}
        new = [text for text in dict.fromkeys(map(str, errors.values())) if text not in known]
        self.errors, self.losses = new + reports[len(recorded) :], reports[: len(recorded)]

    def _flag_omitted(self, area: Area, omitted: bool) -> None:
        if omitted and not (flag := self._files.omitted(area)).exists():
            self._dest.backend.put(self._dest.key(flag), b"")

    def _unflag_omitted(self, area: Area) -> None:
        if (flag := self._files.omitted(area)).exists():
            self._dest.backend.delete(self._dest.key(flag))

    def _send_history(
        self, run: Snapshot, replica: Snapshot | None, archive: replay.Archive, tails: _Tails
    ) -> Snapshot | None:
        """Send the commit or segments until a new look finds nothing lacking, and return that."""
        while True:
            from_seqs, covers = behind(replica, run), log_replication.covers(run, replica)
            if not (from_seqs or covers):
                return replica
            if not from_seqs.keys() <= tails.keys():
                raise StaleError
            writer = log_replication.Writer(run, self._dest, replica, self._count)
            version = _version_of(replica)
            # The commit alone may name a last checkpoint that the log has since dropped.
            is_short = 0 < _lag(run, from_seqs) < SHORT_LAG
            log_first = replica and is_short and any(b.control_events for b in run.batches)
            # What a fork inherits has gaps in its numbers, which in a log would be damage.
            inherits = any(log.attempt == INHERITED for log in from_seqs)
            if covers and (inherits or not log_first):
                writer.send_commit(self._read_part)
            elif inherits:
                raise StorageError(
                    f"what it has inherited does not fit the archive in {self._dest.name}: copy "
                    "it the other way, compact it, and try again"
                )
            else:
                writer.send_segments(from_seqs, archive, tails)
            self._dest.look(self._run_id)
            if _version_of(replica := self._read_replica(run)) == version:
                if run.damage:
                    return replica  # what it lacks was lost
                raise StorageError(f"what was written to {self._dest.name} does not show there")

    def _finish(self, run: Snapshot, replica: Snapshot, manifests: set[str]) -> None:
        """Bring the replica's flags and heartbeats up to date, and remove what it has outgrown.

        `manifests` are those that it needed before, or has just been sent.
        """
        needed = needed_by(replica)
        for manifest in manifests - needed:
            self._dest.backend.put(self._dest.key(self._files.unfreed(manifest)), b"")
        self.has_unfreed = bool(manifests - needed or Contents.of(self._files.folder).unfreed)
        if needed <= self._delivered:
            self._unflag_omitted("state")
        if self._lacks_values is False and progress(replica) == progress(run):
            self._unflag_omitted("values")
        log_replication.send_heartbeats(run, self._dest, replica)
        log_replication.tidy(self._dest, replica)

    def _read_replica(self, run: Snapshot) -> Snapshot | None:
        """Read the run at the destination, and raise if it is in conflict with the source's."""
        if replica := self._dest_reader.read():
            log_replication.check_same(run, replica, self._dest.name)
            for endpoint, own, other in ((self._source, run, replica), (self._dest, replica, run)):
                yields = endpoint in self._route.yielding
                log_replication.check_not_cut_off(own, other, endpoint.name, yields)
        self.replica = replica
        return replica

    def _read_again(self) -> Snapshot | None:
        self._source.look(self._run_id)
        return self.read()

    def _read_part(self, part: Part) -> bytes:
        path = run_folder(self._source.root, self._run_id) / part.name
        stored = self._source.backend.get(self._source.key(path))
        if stored is None or digest_of(stored.data) != part.digest:
            raise DamageError(f"{path} is {'damaged' if stored else 'missing'}")
        return stored.data

    def _dest_has(self, manifest: str) -> bool:
        return self._dest.backend.has(key_of("state", manifest))


def _named_since(archive: replay.Archive, from_seqs: _Seqs, tails: _Tails) -> Iterator[BlobRef]:
    """The blobs that events name from these seqs on, but for checkpoints, which are chosen."""
    archived = map(blob_refs.in_payload, archive.payloads_since(from_seqs))
    logged = (blob_refs.in_body(body) for tail in tails.values() for _, body in tail)
    refs = chain.from_iterable(chain(archived, logged))
    return (ref._replace(event=None) for ref in refs if not isinstance(ref.event, Checkpointed))


def _must_arrive_at_once(run: Snapshot, replica: Snapshot | None, from_seqs: _Seqs) -> bool:
    """Whether a copy that breaks off could end at a checkpoint that Keep has freed unsent."""
    spans_attempts = len(from_seqs) > len({log.rank for log in from_seqs})
    is_short = _lag(run, from_seqs) * _LONG_EVENT < log_replication.SEGMENT_BYTES
    if replica and is_short and not spans_attempts:
        return False  # each rank's backlog goes as one segment
    freed = set(run.assembly.shards) - set(run.assembly.needed)
    return any(s.at.seq >= from_seqs.get(Log(s.rank, s.at.attempt), math.inf) for s in freed)


def _lag(run: Snapshot, from_seqs: _Seqs) -> int:
    return sum(run.cursors[log].seq - seq for log, seq in from_seqs.items())


def _version_of(run: Snapshot | None) -> object:
    return run and (run.commit.number, run.cursors)
