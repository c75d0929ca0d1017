"""Comparing a run's logs with those of its replica, and writing what the replica lacks.

A log is identified by its control events, and its progress is its next seq. Each store numbers its
segments and commits for itself. Every file that counts is created exclusively, so a copy that has
lost a race looks again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby

from msgspec.structs import replace

from runstore import events
from runstore.errors import ExistsError
from runstore.events import Checkpointed, Dropped, Ended, Restored
from runstore.history.format import commit as commits
from runstore.history.format.commit import Commit, Cursor
from runstore.history.state import replay
from runstore.history.state.metadata import INHERITED
from runstore.history.state.replay import Archive, Numbered
from runstore.history.state.snapshot import ABANDON_AFTER, Snapshot
from runstore.remote.backends.endpoints import Endpoint
from runstore.remote.replicate.blob_replication import Count
from runstore.storage import fs, layout, regular, workers
from runstore.storage.log import lease
from runstore.storage.log.segment_builder import SegmentBuilder
from runstore.storage.run_files import Contents, Log, RunFiles

SEGMENT_BYTES = 8 << 20
BEAT = lease.LEASE / 4  # seconds by which a replica's heartbeat may lag


def progress(run: Snapshot | None) -> dict[Log, int]:
    """Return the next seq of each of the run's logs."""
    return {log: cursor.seq for log, cursor in run.cursors.items()} if run else {}


def archived(run: Snapshot | None) -> dict[Log, int]:
    """Return how far the run's commit reaches into each log."""
    return {cursor.log: cursor.seq for cursor in run.commit.cursors} if run else {}


def behind(replica: Snapshot | None, run: Snapshot) -> dict[Log, int]:
    """Return the logs of which the replica lacks events, each with the seq at which to go on.

    That is past its commit and its last segment. An earlier segment may reach further, but if it
    came late, a commit on its way will remove it unread.
    """
    reached = archived(replica)
    for log, reaches in replica.reaches.items() if replica else ():
        reached[log] = max(reached.get(log, 0), reaches[max(reaches)])
    return {
        log: at for log, c in sorted(run.cursors.items()) if (at := reached.get(log, 0)) < c.seq
    }


def check_same(run: Snapshot, replica: Snapshot, where: str) -> None:
    """Raise unless the run and its replica agree on all the events that both have."""
    at_source, at_dest = replay.control_events(run), replay.control_events(replica)
    own, other = run.metadata.projects, replica.metadata.projects
    what = "it belongs to another project" if own and other and own.isdisjoint(other) else None
    for log in sorted(at_source.keys() & at_dest.keys(), reverse=True):
        if log.attempt == INHERITED:
            if _inheritance(run, log) != _inheritance(replica, log):
                what = "it is another fork"
            continue
        end, dest_end = run.cursors[log], replica.cursors[log]
        sent, received = (
            {entry.seq: entry.body for entry in entries if entry.seq < min(end.seq, dest_end.seq)}
            for entries in (at_source[log], at_dest[log])
        )
        differs = any(sent[seq] != received[seq] for seq in sent.keys() & received)
        if not (run.damage or replica.damage):  # or else either may have lost some
            differs |= end.seq == dest_end.seq and end.time != dest_end.time
            if not (run.metadata.abridged or replica.metadata.abridged):
                differs |= sent.keys() != received.keys()
        if differs:
            what = f"attempt {log.attempt} of rank {log.rank} is another one"
    if what:
        raise ExistsError(f"{where} has a different history under this id: {what}")


def _inheritance(run: Snapshot, log: Log) -> object:
    """What a fork has inherited, without times: ranks on separate disks each fork on their own."""
    inherited = run.metadata.attempts[log].control_events
    return run.cursors[log].seq, [(seq, events.encode(replace(e, time=0))) for seq, e in inherited]


def check_not_cut_off(run: Snapshot, resumed: Snapshot, where: str, yields: bool) -> None:
    """Raise if `resumed` went on from a stale copy, and merging would undo what either did since.

    If `run` yields, its later checkpoints and its finish may be superseded.
    """
    for attempt in resumed.metadata.trainings:
        earlier = run.metadata.newest(attempt.log.rank)
        if not earlier or earlier.log >= attempt.log:
            continue
        seen = progress(resumed).get(earlier.log, 0)
        restored = {e.checkpoint for _, e in attempt.control_events if isinstance(e, Restored)}
        known = resumed.metadata.attempts.get(earlier.log)
        at_risk = restored if not known or known.fence is None else set()
        for event in (event for seq, event in earlier.control_events if seq >= seen):
            has_finished = isinstance(event, Ended) and event.status == "finished"
            went_on = has_finished or isinstance(event, Checkpointed)
            drops = isinstance(event, Dropped) and not at_risk.isdisjoint(event.checkpoints)
            if drops or (went_on and not yields):
                raise ExistsError(
                    f"there are two histories under this id: attempt {earlier.log.attempt} of rank "
                    f"{earlier.log.rank} went on in {where}, after the copy that attempt "
                    f"{attempt.log.attempt} resumed was made"
                )


def covers(run: Snapshot, replica: Snapshot | None) -> bool:
    """Whether the run's commit holds all that the replica's does, and more."""
    at_source, at_dest = archived(run), archived(replica)
    of_events = {damage for damage in run.commit.damage if "/" not in damage.file}  # not of blobs
    if replica and not of_events <= set(replica.commit.damage):
        return False  # the replica may have events that the source has lost
    return at_source != at_dest and all(
        seq <= at_source.get(log, 0) for log, seq in at_dest.items()
    )


def heartbeat(run: Snapshot, log: Log) -> float:
    """Return when a log's writer last showed life, in seconds since 1970."""
    with suppress(FileNotFoundError):
        return regular.written_at(run.last_segment(log).stat())
    return run.cursors[log].time / 1e6


class Writer:
    """Writes what `run` has into `dest`, where it was last seen as `replica`."""

    def __init__(
        self, run: Snapshot, dest: Endpoint, replica: Snapshot | None, count: Count
    ) -> None:
        self._run, self._dest, self._replica, self._count = run, dest, replica, count
        self._files = RunFiles(layout.run_folder(dest.root, run.run_id), run.files.generation)

    def send_commit(self, read: Callable[[commits.Part], bytes]) -> None:
        """Send the parts that are new, and then the run's commit, under the next number there."""
        files, backend, key = self._files, self._dest.backend, self._dest.key
        old = self._replica.commit if self._replica else Commit()
        number = old.number + 1
        present = Contents.of(files.folder).names
        kept = {part.digest: part.name for part in old.parts if part.name in present}
        parts = {  # as the destination will name each part, and as the source does
            replace(part, name=kept.get(part.digest, new.name)): part
            for part in self._run.commit.parts
            for new in [files.copied_part(number, part.table, part.digest)]
        }

        def send(part: commits.Part) -> None:
            backend.put(key(files.folder / part.name), data := read(parts[part]))
            self._count(len(data))

        backend.put(key(files.arriving(number)), b"")
        workers.each(send, [part for part in parts if part.name not in present])
        now, names = events.now(), {part.name for part in parts}
        retired = old.in_grace() | {p.name: now for p in old.parts if p.name not in names}
        cursors = tuple(map(self._cursor_at_dest, (original := self._run.commit).cursors))
        commit = replace(
            original, number=number, cursors=cursors, parts=tuple(parts), retired=retired
        )
        self._create(key(files.commit(number)), commit.encoded())

    def send_segments(
        self, from_seqs: Mapping[Log, int], archive: Archive, tails: Mapping[Log, list[Numbered]]
    ) -> None:
        """Send each log from its seq in `from_seqs` on, as new segments.

        Rank 0 goes last, or it could drop a checkpoint before the next one is whole there.
        """
        in_parts, attempts = archive.since(from_seqs), self._run.metadata.attempts

        def send(logs: Iterable[Log]) -> None:
            for log in logs:
                fresh = (event for event in tails[log] if event[0] >= from_seqs[log])
                numbered = chain(in_parts[log].bodies(), fresh)
                own = attempts[log]
                twice = {e.seq for e, event in own.entries if not own.is_overwritten(e.seq, event)}
                for first, data in self._segments(log, from_seqs[log], numbered, twice):
                    if not self._add_segment(log, first, data):
                        return

        ranks = {
            rank: list(logs) for rank, logs in groupby(sorted(from_seqs), lambda log: log.rank)
        }
        leader = ranks.pop(0, [])
        workers.each(send, ranks.values(), alone=len(ranks) < 2)
        send(leader)

    def _cursor_at_dest(self, cursor: Cursor) -> Cursor:
        """Point a cursor of the source's commit into the destination's segments.

        A reader passes over the events that it has seen, so a segment's start will do.
        """
        run, replica, log = self._run, self._replica, cursor.log
        ends = run.cursors[log].seq == cursor.seq >= progress(replica).get(log, 0)
        is_open = replica is not None and log in replica.liveness and not replica.is_over(log)
        over = (log not in run.liveness or run.is_over(log)) and not is_open
        if ends and (over or run.metadata.attempts[log].ended):
            return replace(cursor, segment=cursor.seq, offset=0)
        # Its writer may be there, with that segment open, or another copy may be adding one.
        reaches = replica.reaches.get(log, {}) if replica else {}
        last = replica.cursors[log].segment if replica and log in replica.cursors else 0
        if last not in reaches:  # so the name is free for an empty one
            last = min(last, max(cursor.seq - 1, 0))
        needed = (first for first, reach in reaches.items() if reach > cursor.seq)
        return replace(cursor, segment=min(needed, default=last), offset=0)

    def _segments(
        self, log: Log, first: int, numbered: Iterable[Numbered], twice: set[int]
    ) -> Iterator[tuple[int, bytes]]:
        segment = SegmentBuilder(self._files, log, first)
        for seq, body in numbered:
            segment.add(body, twice=seq in twice, seq=seq)
            if len(segment.data) >= SEGMENT_BYTES:
                yield segment.first_seq, bytes(segment.data)
                segment = segment.successor()
        if segment.data:
            yield segment.first_seq, bytes(segment.data)

    def _add_segment(self, log: Log, first: int, data: bytes) -> bool:
        key, replica = self._dest.key(self._files.segment(log, first)), self._replica
        if replica and log in replica.liveness and replica.cursors[log].segment == first:
            self._dest.backend.put(key, data)  # it holds no event: cp copied it while empty
            self._count(len(data))
            return True
        return self._create(key, data, heartbeat(self._run, log))

    def _create(self, key: str, data: bytes, time: float | None = None) -> bool:
        if created := self._dest.backend.create(key, data, time):
            self._count(len(data))
        return created


def send_heartbeats(run: Snapshot, dest: Endpoint, replica: Snapshot) -> None:
    """Pass on the heartbeat of each log that may go on.

    Such a log needs a segment in the replica, even an empty one, or others would not fence it.
    """
    for log in run.liveness.keys() & replica.cursors.keys():
        if run.is_over(log) or replica.metadata.attempts[log].ended:
            continue
        beat, cursor = heartbeat(run, log), replica.cursors[log]
        if log in replica.liveness:
            if beat - heartbeat(replica, log) >= BEAT:
                dest.backend.touch(dest.key(replica.last_segment(log)), beat)
        elif cursor.segment < cursor.seq and not cursor.offset:
            dest.backend.create(dest.key(replica.last_segment(log)), b"", beat)


def tidy(endpoint: Endpoint, run: Snapshot) -> None:
    """Remove what the commit in force has made useless, and what dead copies have left."""
    files, commit, contents = run.files, run.commit, Contents.of(run.files.folder)
    listing = contents.listing(files.generation)
    kept = commit.needs() | {damage.file for damage in commit.damage}
    pins = (pin for area in layout.AREAS for pin in contents.copy_pins(area))
    useless = [
        *(
            files.segment(cursor.log, first)
            for cursor in commit.cursors
            for first in listing.segments.get(cursor.log, ())
            if first < cursor.segment
        ),
        *(files.folder / name for name, at in listing.parts.items() if at.commit <= commit.number),
        *(files.commit(number) for number in listing.commits if number < commit.number),
        *(files.arriving(n) for n in contents.arriving(files.generation) if n <= commit.number),
        *(pin for pin in pins if fs.age_of(pin) > ABANDON_AFTER),
    ]
    removable = contents.names - kept
    if keys := [endpoint.key(path) for path in useless if path.name in removable]:
        fs.sync_folder(files.folder)  # another copy may have written the commit, and not synced it
        workers.each(endpoint.backend.delete, keys, alone=len(keys) < 4)
