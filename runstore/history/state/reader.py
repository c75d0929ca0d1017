"""Taking consistent snapshots of a run while others write and compact it.

Compaction publishes a commit before it removes the segments that it covers. So a commit and
the segments listed with it hold each event, and the commit's cursors keep any from counting
twice. If a listed file is gone when it is opened, there is a newer commit: start again.
"""

import io
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from runstore.errors import DamageError, StorageError, decoding, storage_errors
from runstore.history.format import commit as commits
from runstore.history.format import segments
from runstore.history.format.commit import Commit, Cursor
from runstore.history.format.generations import Generations
from runstore.history.format.parts import PartChecker
from runstore.history.format.segments import Batch, Unread
from runstore.history.format.skimming import Skimmer
from runstore.history.state import abridging
from runstore.history.state.liveness import Liveness, liveness_of
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.snapshot import Snapshot
from runstore.storage import layout, regular, run_files, stamps
from runstore.storage.blobs import Fetch
from runstore.storage.log import frames
from runstore.storage.run_files import Listing, Log, RunFiles

OVERSHOOT = 8 << 20  # bytes by which a read may pass its limit, to reach the end of a segment

_TRIES = 100


class _StaleError(Exception):
    """What was read earlier is not the start of what is there now."""


@dataclass
class _Progress:
    """What has been read of a run: its commit, and the logs beyond it so far."""

    identity: tuple[object, ...]
    commit: Commit
    cursors: dict[Log, Cursor]
    batches: list[Batch] = field(default_factory=list)
    heads: dict[Path, bytes] = field(default_factory=dict)  # the first bytes of each segment
    reaches: dict[Log, dict[int, int]] = field(default_factory=dict)
    metadata: RunMetadata | None = None
    applied: int = 0  # how many of the batches `metadata` has

    def add(self, first_seq: int, batch: Batch, after: Cursor) -> None:
        """Take in what was read of the segment that starts at `first_seq`."""
        reaches = self.reaches.setdefault(batch.log, {})
        reaches[first_seq] = max(reaches.get(first_seq, first_seq), batch.reach)
        if batch.events or batch.damage:
            self.batches.append(batch)
        self.cursors[batch.log] = after

    def check_head(self, path: Path, file: io.FileIO) -> None:
        """Raise unless a segment that was just opened starts as it did."""
        head = file.read(frames.HEADER_SIZE)
        if not head.startswith(self.heads.get(path, b"")):
            raise _StaleError  # the store was deleted and made again
        self.heads[path] = head


class RunReader:
    """Reads one run, and on each later call only the bytes that are new."""

    def __init__(
        self,
        root: Path,
        run_id: str,
        generation: int | None = None,
        *,
        control_only: bool = False,
        rank: int | None = None,
        thorough: bool = False,
        on_batch: Callable[[Batch], None] = lambda batch: None,
        checker: PartChecker | None = None,
        fetch: Fetch | None = None,
        earlier: Snapshot | None = None,
    ) -> None:
        """Read this `generation`, or else whichever counts at each call.

        With `control_only` the snapshots have no records from the logs, and with `rank` only that
        rank's. The others are skipped where they can be, and so damage to them is not seen. If
        `thorough` they are checked, and shown to `on_batch`. `fetch` is where the snapshots get
        the blobs that are not in this store. An `earlier` snapshot, of any reader, may save work.
        """
        self._root, self._run_id, self._fetch = root, run_id, fetch
        self._generation, self._control_only = generation, control_only
        self._rank, self._thorough, self._on_batch = rank, thorough, on_batch
        self._folder = layout.run_folder(root, run_id)
        self._progress: _Progress | None = None
        self._snapshot = earlier
        self._listed: tuple[Generations, Listing] | None = None
        self._checker = checker or PartChecker()

    def read(self, limit: int | None = None) -> Snapshot | None:
        """Return a snapshot of the run as it is now, or None if there is no such run.

        The same object comes back while nothing changes. With `limit`, reading stops at the
        first end of a segment after that many bytes, or else `OVERSHOOT` bytes later.
        """
        with storage_errors(f"read {self._folder}"), decoding(self._folder, DamageError):
            for tried in range(_TRIES):
                # Put back only on success, so that a Ctrl-C cannot leave it half updated.
                progress, self._progress = self._progress, None
                try:
                    return self._read(progress, limit)
                except (FileNotFoundError, _StaleError) as error:
                    missing = getattr(error, "filename", None) or "a file"
                    time.sleep(0.001 * tried)
                except DamageError:
                    layout.check_spelling(self._root, self._run_id)  # it may be another's folder
                    raise
        raise StorageError(
            f"cannot read {self._folder}: {missing} is listed but keeps disappearing. If the store "
            "is on a mount that has just started, wait and try again: that needs no repair."
        )

    @property
    def latest(self) -> Snapshot | None:
        """The snapshot that it took last."""
        return self._snapshot

    def forget(self) -> None:
        """Free the memory of what was read. The next call reads all again."""
        self._progress = self._snapshot = self._listed = None

    def _read(self, progress: _Progress | None, limit: int | None) -> Snapshot | None:
        listing = self._list()
        if not (listing.segments or listing.commits or listing.parts):
            return None
        progress = self._progress_for(progress, listing)
        liveness: dict[Log, Liveness] = {}
        while True:
            heartbeats, whole = self._read_logs(progress, listing, liveness, limit)
            progress.metadata = self._metadata_of(progress, listing.files)
            before, liveness = liveness, _liveness(progress.metadata, heartbeats, liveness)
            # A writer may log, and even finish, between that read and the test of its liveness.
            # So all that it left is known only from a read that starts after it was seen gone.
            is_final = all(now.running or before.get(log) == now for log, now in liveness.items())
            if is_final or not whole:
                break
            relisted = self._list()
            if (relisted.files, relisted.commit) != (listing.files, listing.commit):
                raise _StaleError
            listing = relisted
        _check_commit_is_there(listing, progress)
        _check_folder_is_its_own(self._folder, progress, progress.metadata)
        self._progress = progress

        old = self._snapshot
        batches, cursors = tuple(progress.batches), dict(progress.cursors)
        if not (
            old
            and old.metadata is progress.metadata
            and (old.cursors, old.liveness, old.whole) == (cursors, liveness, whole)
        ):
            has_others = any(log.rank != self._rank for log in cursors)
            rank = self._rank if has_others else None
            is_alike = old and old.commit is progress.commit and old.rank == rank
            records = old.latest_records if old and is_alike else None
            self._snapshot = Snapshot(
                root=self._root,
                run_id=self._run_id,
                files=listing.files,
                commit=progress.commit,
                batches=batches,
                cursors=cursors,
                metadata=progress.metadata,
                liveness=liveness,
                whole=whole,
                rank=rank,
                checker=self._checker,
                fetch=self._fetch,
                reaches={log: dict(own) for log, own in progress.reaches.items()},
                latest_records=records,
                latest_assembly=old.latest_assembly if old else None,
            )
        return self._snapshot

    def _metadata_of(self, progress: _Progress, files: RunFiles) -> RunMetadata:
        """Bring the metadata up to date with the batches. It stays the same if they add nothing."""
        batches, progress.applied = progress.batches[progress.applied :], len(progress.batches)
        fresh = [entry for batch in batches for entry in batch.control_events]
        commit, logs, metadata = progress.commit, progress.cursors, progress.metadata
        if metadata is None:
            entries = [*commit.control_events, *fresh]
            earlier = self._snapshot.metadata if self._snapshot else None
            metadata = RunMetadata.of(logs, entries, earlier, commit.abridged)
        elif fresh or len(metadata.attempts) < len(logs):
            metadata = metadata.extended(logs, fresh)
        if any(entry.seq == 0 for entry in fresh) and abridging.is_undercut(metadata, commit):
            return abridging.completed(metadata, files, commit, self._checker)
        return metadata

    def _list(self) -> Listing:
        # One listing is not atomic: it could miss both a new commit and the segments it covers.
        listing, again = self._list_once(), self._list_once()
        if (listing.files, listing.commit) != (again.files, again.commit):
            raise _StaleError
        return listing

    def _list_once(self) -> Listing:
        generations, listed = Generations.of(self._folder), self._listed
        if not listed or listed[0] != generations:  # else the names need not be sorted again
            number = self._generation or generations.current
            self._listed = listed = generations, generations.contents.listing(number)
        return listed[1]

    def _progress_for(self, progress: _Progress | None, listing: Listing) -> _Progress:
        path = listing.files.commit(listing.commit)
        identity: tuple[object, ...] = (path,)
        if listing.commit:
            identity += stamps.of(regular.status_of(path))
        if progress and progress.identity == identity:
            if all(map(os.path.exists, progress.heads)):
                return progress
        commit = commits.read(path) if listing.commit else Commit()
        return _Progress(identity, commit, commit.cursor_by_log)

    def _read_logs(
        self,
        progress: _Progress,
        listing: Listing,
        liveness: dict[Log, Liveness],
        limit: int | None,
    ) -> tuple[dict[Log, float], bool]:
        """Read on in every log. Returns their heartbeats, and whether all was read."""
        # Records are decoded only after all the reading, to give compaction less time to cut in.
        pieces: list[tuple[Log, Unread, bytes, bool]] = []
        heartbeats: dict[Log, float] = {}
        size, whole = 0, True
        for log, firsts in listing.segments.items():
            for segment in segments.unread(firsts, progress.cursors.get(log, Cursor(*log))):
                if limit is not None and (size >= limit or not whole):
                    whole = False
                    break
                if self._control_only or self._rank not in (None, log.rank):
                    growing = liveness.get(log, Liveness.ALIVE).running
                    heartbeats[log] = self._skim(listing.files, log, segment, progress, growing)
                    continue
                path = listing.files.segment(log, segment.first)
                most = None if limit is None else limit + OVERSHOOT - size
                data, is_cut, heartbeats[log] = _read_from(path, segment.offset, most, progress)
                pieces.append((log, segment, data, is_cut))
                size, whole = size + len(data) + 1, not is_cut
        for log, segment, data, is_cut in pieces:
            cursor = progress.cursors.get(log, Cursor(*log))
            growing = liveness.get(log, Liveness.ALIVE).running
            read = segments.read_segment(
                listing.files, cursor, segment, data, growing=growing, partial=is_cut
            )
            progress.add(segment.first, *read)
        return heartbeats, whole

    def _skim(
        self, files: RunFiles, log: Log, segment: Unread, progress: _Progress, growing: bool
    ) -> float:
        """Read on in a segment for its control events, and return its heartbeat."""
        path, cursor = files.segment(log, segment.first), progress.cursors.get(log, Cursor(*log))

        def read(file: io.FileIO) -> float:
            progress.check_head(path, file)
            status = os.fstat(file.fileno())
            skimmer = Skimmer(files, segment, file, status.st_size, growing=growing)
            skipped = None if self._thorough else skimmer.skip(cursor)
            progress.add(segment.first, *(skipped or skimmer.stream(cursor, self._on_batch)))
            return regular.written_at(status)

        return regular.read_with(path, read)


def _read_from(
    path: Path, offset: int, most: int | None, progress: _Progress
) -> tuple[bytes, bool, float]:
    """Return up to `most` bytes of a segment, whether it has more, and its heartbeat."""

    def read(file: io.FileIO) -> tuple[bytes, bool, float]:
        progress.check_head(path, file)
        file.seek(offset)
        is_cut = most is not None and os.fstat(file.fileno()).st_size - offset > most
        data = file.read(most) if is_cut else file.readall()
        return data, is_cut, regular.written_at(os.fstat(file.fileno()))

    return regular.read_with(path, read)


def _liveness(
    metadata: RunMetadata, heartbeats: dict[Log, float], before: dict[Log, Liveness]
) -> dict[Log, Liveness]:
    """Judge the writer of each log that still has a segment."""
    liveness = {}
    for log, heartbeat in heartbeats.items():
        attempt = metadata.attempts[log]
        if attempt.ended or before.get(log) is Liveness.DEAD:
            liveness[log] = Liveness.DEAD
        else:
            process = attempt.started.process if attempt.started else None
            liveness[log] = liveness_of(process, heartbeat)
    return liveness


def _check_commit_is_there(listing: Listing, progress: _Progress) -> None:
    """Raise if a later commit's parts are there, and are not just a dead compaction's leftovers."""
    ahead = [origin for origin in listing.parts.values() if origin.commit > listing.commit]
    committed = {cursor.log: cursor.seq for cursor in progress.commit.cursors}
    if ahead and (
        len({*committed, *listing.segments}) < max(origin.logs for origin in ahead)
        # A copy's segments may lack what its commit had, and its leftovers are marked as arriving.
        or any(origin.logs == run_files.COPIED for origin in ahead)
        or any(firsts[0] > committed.get(log, 0) for log, firsts in listing.segments.items())
    ):
        path = listing.files.commit(max(ahead).commit)
        raise DamageError(f"{path} is missing, though the Parquet files that it named are there")


def _check_folder_is_its_own(folder: Path, progress: _Progress, metadata: RunMetadata) -> None:
    if metadata.run_id not in ("", folder.name):
        raise DamageError(f"{folder} holds run {metadata.run_id!r}: the folder must have that name")
    # Without hard links, the first release made a segment empty before it filled it.
    nothing_is_valid = not any(cursor.seq for cursor in progress.cursors.values())
    if nothing_is_valid and any(regular.status_of(path).st_size > 4096 for path in progress.heads):
        raise DamageError(f"no event in {folder} is valid: if it was renamed, rename it back")
