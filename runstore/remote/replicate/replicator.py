"""Copying one generation of a run: blobs, then Parquet, then its commit, then the log beyond it.

The source is always read before the destination. So a log whose writer is at the destination
never seems to lack anything, and is never written to.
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
from runstore.remote.backends.bucket_blobs import key_of
from runstore.remote.backends.endpoints import Endpoint
from runstore.remote.replicate import blob_replication, log_replication
from runstore.remote.replicate.blob_replication import BlobReplicator
from runstore.storage.blobs import digest_of
from runstore.storage.layout import Area, Contents, Log, RunFiles, run_folder

SHORT_LAG = 100_000  # events, which are quick to rebuild from Parquet
_LONG_EVENT = 1000  # bytes

_Tails = dict[Log, list[replay.Numbered]]


class StaleError(Exception):
    """One of the stores has changed under our hands."""


@dataclass(frozen=True)
class Route:
    source: Endpoint
    dest: Endpoint
    checkpoints: Callable[[Snapshot], set[str]] = (
        blob_replication.needed_by
    )  # the manifests to send
    pins_source: bool = False  # it is our own store, where we may pin and compact
    yielding: tuple[Endpoint, ...] = ()  # where an attempt may be cut off by one that took over
    heals: bool = False  # the blobs that the destination has of an idle run are checked too


class Replicator:
    """It may be used again and again, and then reads only what is new."""

    def __init__(
        self, route: Route, run_id: str, generation: int, count: Callable[[int], None]
    ) -> None:
        self._route, self._source, self._dest, self._count = route, route.source, route.dest, count
        self._run_id = run_id
        self._files = RunFiles(run_folder(route.dest.root, run_id), generation)
        self._ours, self._theirs = (
            RunReader(endpoint.root, run_id, generation, control_only=True, fetch=endpoint.fetch)
            for endpoint in (route.source, route.dest)
        )
        self._whole: set[str] = set()  # manifests that are known to be at the destination
        self._hints: dict[Log, Cursor] = {}
        self._compacted_for: Mapping[Log, int] = {}
        self._lacks_values: bool | None = None  # None until all of them have been looked for
        self.there: Snapshot | None = None  # the copy, as it was last seen
        self.news: set[Log] = set()  # the logs of which it lacked some events
        self.has_unfreed = False  # it has blobs of checkpoints that were given up
        self.errors: list[str] = []  # what is damaged, and therefore not in the copy
        self.losses: list[str] = []  # the same, but the run has it on record

    def read(self) -> Snapshot | None:
        """The run at the source."""
        return self._ours.read()

    def replicate(self, run: Snapshot, advance: Callable[[float], None]) -> None:
        before, pinned = self._compared(run), set[str]()
        firsts, archive = log_replication.behind(before, run), replay.Archive(run, self._read_part)
        self.news = set(firsts)
        if self._route.pins_source and _is_unsound_in_part(run, before, firsts):
            self._compact_source(run, firsts)
        if firsts:
            with suppress(OSError):  # or a power cut could leave the copy ahead of its source
                run.sync_logs()
        heals = self._route.heals and run.status != "running"
        # An earlier copy has fallen short of some values, and any may be one of them.
        rechecks = self._lacks_values is None and self._files.omitted("values").exists()
        rechecks = rechecks or heals
        since = log_replication.behind(None, run) if rechecks else firsts
        tails, self._hints = self._tails(run, since), dict(run.cursors)
        state, missing = self._checkpoints(run, before)
        takes_over = blob_replication.takes_over(run, before)
        had = self._whole & self._route.checkpoints(run) if heals or takes_over else set()
        had -= blob_replication.left_out(run, had)
        try:
            with ExitStack() as pins:
                blob_replicator = BlobReplicator(
                    self._source, self._dest, self._run_id, pins, self._count
                )
                if heals:
                    state |= had
                elif had:  # until the fence is there, the old attempt's push may free them
                    blob_replicator.keep_at(self._dest, had)
                    state |= {d for d in had if not self._dest.backend.has(key_of("state", d))}
                if self._route.pins_source and state and run.status == "running":
                    # Or a run that saves faster than we send would free each under our hands.
                    pinned = blob_replicator.keep_at(self._source, state)
                refs = [
                    *blob_replication.of_checkpoints(state),
                    *_named_since(archive, since, tails),
                ]
                blob_replicator.send("state", refs, lambda share: advance(share / 2))
                if (
                    lost := state & blob_replicator.errors.keys()
                ) and lost - blob_replication.needed_by(self._anew()):
                    raise StaleError  # Keep has freed it
                if lost and self._whole and self._whole.isdisjoint(blob_replication.needed_by(run)):
                    if not state - lost:
                        raise DamageError(
                            f"its newer history would leave {self._dest.name} without a checkpoint "
                            f"that loads: {blob_replicator.errors[min(lost)]}"
                        )
                blob_replicator.send("values", refs, lambda share: advance(share / 2))
                self._report(run, blob_replicator.errors)
                if any(
                    ref.area == "values" and ref.digest in blob_replicator.errors for ref in refs
                ):
                    self._lacks_values = True
                elif rechecks:
                    self._lacks_values = False
                self._mark("state", bool(missing))
                self._mark("values", bool(self._lacks_values))
                there = self._history(run, before, archive, tails)
        except DamageError:
            if not (now := self._anew()) or now.commit.number != run.commit.number:
                raise StaleError from None  # a compaction has replaced the part
            raise
        finally:
            self._free_at_source(state, pinned)
        if there:
            self._whole |= state - blob_replicator.errors.keys()
            self._settle(run, there, blob_replication.needed_by(before) | state)

    def _compact_source(self, run: Snapshot, firsts: Mapping[Log, int]) -> None:
        """A commit arrives in one piece. Once will do, for a writer that is never still."""
        if firsts != self._compacted_for and any(batch.control_events for batch in run.batches):
            from runstore.history.maintenance.compaction import compact

            self._compacted_for = firsts
            with suppress(StorageError):  # the store may not be ours to write to
                compact(self._source.root, self._run_id)
            raise StaleError

    def _report(self, run: Snapshot, errors: Mapping[str, DamageError]) -> None:
        """No copy can do better than what the commit has on record, so that is no failure."""
        reports, recorded = run.damage_reports() if self.news else [], run.commit.damage
        lost = {PurePosixPath(d.file).name for d in recorded if "/values/" in d.file}
        known = {str(fault) for digest, fault in errors.items() if digest in lost}
        self.errors = [
            text for text in dict.fromkeys(map(str, errors.values())) if text not in known
        ]
        self.errors += reports[len(recorded) :]
        self.losses = reports[: len(recorded)]

    def _tails(self, run: Snapshot, firsts: Mapping[Log, int]) -> _Tails:
        try:
            return {
                log: replay.logged(run, log, at, self._hints.get(log)) for log, at in firsts.items()
            }
        except FileNotFoundError:
            raise StaleError from None

    def _checkpoints(self, run: Snapshot, there: Snapshot | None) -> tuple[set[str], set[str]]:
        """The manifests to send, and those that the copy will be without."""
        known, has = blob_replication.needed_by(there), self._dest.backend.has
        self._whole = {d for d in known if d in self._whole or has(key_of("state", d))}
        lacking = blob_replication.wanted_by(there, run) - self._whole
        chosen = lacking & self._route.checkpoints(run)
        chosen -= blob_replication.left_out(run, chosen)
        return chosen, lacking - chosen

    def _history(
        self, run: Snapshot, there: Snapshot | None, archive: replay.Archive, tails: _Tails
    ) -> Snapshot | None:
        """Write until a new look finds nothing lacking."""
        while True:
            firsts, covers = log_replication.behind(there, run), log_replication.covers(run, there)
            if not (firsts or covers):
                return there
            if not firsts.keys() <= tails.keys():
                raise StaleError
            writer, seen = (
                log_replication.Writer(run, self._dest, there, self._count),
                _state_of(there),
            )
            # The commit alone may name a last checkpoint that the log has since given up.
            lag = sum(run.cursors[log].seq - first for log, first in firsts.items())
            log_first = there and 0 < lag < SHORT_LAG and any(b.control_events for b in run.batches)
            # What a fork inherits has gaps in its numbers, which in a log would be damage.
            inherits = any(log.attempt == INHERITED for log in firsts)
            if covers and (inherits or not log_first):
                writer.send_commit(self._read_part)
            elif inherits:
                raise StorageError(
                    f"what it has inherited does not fit the archive in {self._dest.name}: copy "
                    "it the other way, compact it, and try again"
                )
            else:
                writer.send_segments(firsts, archive, tails)
            self._dest.look(self._run_id)
            if _state_of(there := self._compared(run)) == seen:
                if run.damage:
                    return there  # what it lacks was lost
                raise StorageError(f"what was written to {self._dest.name} does not show there")

    def _settle(self, run: Snapshot, there: Snapshot, had: set[str]) -> None:
        """`had` are the manifests that the copy needed before, or has just been sent."""
        backend, key, needed = self._dest.backend, self._dest.key, blob_replication.needed_by(there)
        for manifest in had - needed:
            backend.put(key(self._files.unfreed(manifest)), b"")
        self.has_unfreed = bool(had - needed or Contents.of(self._files.folder).unfreed)
        complete: dict[Area, bool] = {
            "state": needed <= self._whole,
            "values": self._lacks_values is False
            and log_replication.progress(there) == log_replication.progress(run),
        }
        for mark in (self._files.omitted(area) for area in complete if complete[area]):
            if mark.exists():
                backend.delete(key(mark))
        log_replication.send_heartbeats(run, self._dest, there)
        log_replication.tidy(self._dest, there)

    def _mark(self, area: Area, omitted: bool) -> None:
        if omitted and not (mark := self._files.omitted(area)).exists():
            self._dest.backend.put(self._dest.key(mark), b"")

    def _free_at_source(self, manifests: set[str], pinned: set[str]) -> None:
        """What Keep had to leave while it was pinned."""
        with suppress(StorageError):
            if pinned and manifests - blob_replication.needed_by(self.read()):
                self._source.free(pinned, manifests)

    def _compared(self, run: Snapshot) -> Snapshot | None:
        if there := self._theirs.read():
            log_replication.check_same(run, there, self._dest.name)
            for endpoint, own, other in ((self._source, run, there), (self._dest, there, run)):
                log_replication.check_not_cut_off(
                    own, other, endpoint.name, endpoint in self._route.yielding
                )
        self.there = there
        return there

    def _anew(self) -> Snapshot | None:
        self._source.look(self._run_id)
        return self.read()

    def _read_part(self, part: Part) -> bytes:
        path = run_folder(self._source.root, self._run_id) / part.name
        stored = self._source.backend.get(self._source.key(path))
        if stored is None or digest_of(stored.data) != part.digest:
            raise DamageError(f"{path} is {'damaged' if stored else 'missing'}")
        return stored.data


def _named_since(
    archive: replay.Archive, firsts: Mapping[Log, int], tails: _Tails
) -> Iterator[BlobRef]:
    """The blobs that events name from these seqs on, but for checkpoints, which are chosen."""
    bodies = (body for tail in tails.values() for _, body in tail)
    refs = chain(
        (
            ref
            for payload in archive.payloads_since(firsts)
            for ref in blob_refs.in_payload(payload)
        ),
        (ref for body in bodies for ref in blob_refs.in_body(body)),
    )
    return (ref._replace(event=None) for ref in refs if not isinstance(ref.event, Checkpointed))


def _is_unsound_in_part(run: Snapshot, there: Snapshot | None, firsts: Mapping[Log, int]) -> bool:
    """Whether a copy that breaks off could end at a checkpoint that Keep has freed unsent."""
    lag = sum(run.cursors[log].seq - first for log, first in firsts.items())
    spans_attempts = len(firsts) > len({log.rank for log in firsts})
    if there and not spans_attempts and lag * _LONG_EVENT < log_replication.SEGMENT_BYTES:
        return False  # each rank's comes as one segment
    freed = set(run.assembly.shards) - set(run.assembly.needed)
    return any(p.at.seq >= firsts.get(Log(p.rank, p.at.attempt), math.inf) for p in freed)


def _state_of(run: Snapshot | None) -> object:
    return run and (run.commit.number, run.cursors)
