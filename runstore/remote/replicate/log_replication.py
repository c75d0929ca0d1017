"""Bringing one generation of a run's history to another store.

A log is known by its steering events, and its progress is its next seq. Segments and commit
numbers are each store's own. Every file that counts is created exclusively, so a writer that has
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
from runstore.storage import fs, layout, workers
from runstore.storage.layout import Contents, Log, RunFiles
from runstore.storage.log import lease
from runstore.storage.log.segment_builder import SegmentBuilder

SEGMENT_BYTES = 8 << 20
BEAT = lease.LEASE / 4  # seconds by which a copy's heartbeat may lag


def progress(run: Snapshot | None) -> dict[Log, int]:
    return {log: cursor.seq for log, cursor in run.cursors.items()} if run else {}


def behind(there: Snapshot | None, run: Snapshot) -> dict[Log, int]:
    """The logs of which the copy lacks events, and the seq at which to go on.

    That is past its commit and its last segment. An earlier segment may reach further, but if it
    came late, a commit on its way will remove it unread.
    """
    reached = {cursor.log: cursor.seq for cursor in there.commit.cursors} if there else {}
    for log, reaches in there.reaches.items() if there else ():
        reached[log] = max(reached.get(log, 0), reaches[max(reaches)])
    return {
        log: at for log, c in sorted(run.cursors.items()) if (at := reached.get(log, 0)) < c.seq
    }


def check_same(run: Snapshot, there: Snapshot, where: str) -> None:
    """Raise unless the two are parts of one history."""
    ours, theirs = replay.control_events(run), replay.control_events(there)
    projects = {run.metadata.project, there.metadata.project} - {""}
    what = "it belongs to another project" if len(projects) > 1 else None
    for log in sorted(ours.keys() & theirs.keys(), reverse=True):
        if log.attempt == INHERITED:
            if _inheritance(run, log) != _inheritance(there, log):
                what = "it is another fork"
            continue
        own, other = run.cursors[log], there.cursors[log]
        here, yonder = (
            {entry.seq: entry.body for entry in entries[log] if entry.seq < min(own.seq, other.seq)}
            for entries in (ours, theirs)
        )
        if run.damage or there.damage:  # either may have lost some
            differs = any(here[seq] != yonder[seq] for seq in here.keys() & yonder.keys())
        else:
            differs = here != yonder or (own.seq == other.seq and own.time != other.time)
        if differs:
            what = f"attempt {log.attempt} of rank {log.rank} is another one"
    if what:
        raise ExistsError(f"{where} has a different history under this id: {what}")


def _inheritance(run: Snapshot, log: Log) -> object:
    """Without its times, since ranks on separate disks each fork for themselves."""
    control_events = run.metadata.attempts[log].control_events
    return run.cursors[log].seq, [
        (seq, events.encode(replace(e, time=0))) for seq, e in control_events
    ]


def check_not_cut_off(run: Snapshot, resumed: Snapshot, where: str, yields: bool) -> None:
    """Raise if `resumed` went on from a stale copy, and merging would undo what either did since.

    If `run` yields, what it did since may be undone.
    """
    for attempt in resumed.metadata.trainings:
        own = run.metadata.newest(attempt.log.rank)
        if not own or own.log >= attempt.log:
            continue
        seen = progress(resumed).get(own.log, 0)
        restored = {e.checkpoint for _, e in attempt.control_events if isinstance(e, Restored)}
        copy = resumed.metadata.attempts.get(own.log)
        at_risk = restored if not copy or copy.fence is None else set()
        for event in (event for seq, event in own.control_events if seq >= seen):
            has_finished = isinstance(event, Ended) and event.status == "finished"
            went_on = has_finished or isinstance(event, Checkpointed)
            drops = isinstance(event, Dropped) and not at_risk.isdisjoint(event.checkpoints)
            if drops or (went_on and not yields):
                raise ExistsError(
                    f"there are two histories under this id: attempt {own.log.attempt} of rank "
                    f"{own.log.rank} went on in {where}, after the copy that attempt "
                    f"{attempt.log.attempt} resumed was made"
                )


def covers(run: Snapshot, there: Snapshot | None) -> bool:
    """Whether the run's commit holds all that the copy's does, and more."""
    ours = {cursor.log: cursor.seq for cursor in run.commit.cursors}
    theirs = {cursor.log: cursor.seq for cursor in there.commit.cursors} if there else {}
    of_events = {damage for damage in run.commit.damage if "/" not in damage.file}  # not of blobs
    if there and not of_events <= set(there.commit.damage):
        return False  # the copy may have events that were lost here
    return ours != theirs and all(seq <= ours.get(log, 0) for log, seq in theirs.items())


def heartbeat(run: Snapshot, log: Log) -> float:
    with suppress(FileNotFoundError):
        return run.last_segment(log).stat().st_mtime
    return run.cursors[log].time / 1e6


class Writer:
    """Writes what `run` has into `dest`, where the run was last seen as `there`."""

    def __init__(
        self, run: Snapshot, dest: Endpoint, there: Snapshot | None, count: Callable[[int], None]
    ) -> None:
        self._run, self._dest, self._there, self._count = run, dest, there, count
        self._files = RunFiles(layout.run_folder(dest.root, run.run_id), run.files.generation)

    def send_commit(self, read: Callable[[commits.Part], bytes]) -> None:
        """Publish the run's commit under the next number here, with the parts that are new."""
        ours, files, backend, key = (
            self._run.commit,
            self._files,
            self._dest.backend,
            self._dest.key,
        )
        old = self._there.commit if self._there else Commit()
        number = old.number + 1
        present = Contents.of(files.folder).names
        kept = {part.digest: part.name for part in old.parts if part.name in present}
        parts = {
            replace(part, name=kept.get(part.digest, new.name)): part
            for part in ours.parts
            for new in [files.copied_part(number, part.table, part.digest)]
        }

        def send(part: commits.Part) -> None:
            backend.put(key(files.folder / part.name), data := read(parts[part]))
            self._count(len(data))

        backend.put(key(files.arriving(number)), b"")
        workers.each(send, [part for part in parts if part.name not in present])
        now, names = events.now(), {part.name for part in parts}
        retired = old.in_grace() | {p.name: now for p in old.parts if p.name not in names}
        cursors = tuple(map(self._cursor_here, ours.cursors))
        commit = replace(ours, number=number, cursors=cursors, parts=tuple(parts), retired=retired)
        self._create(key(files.commit(number)), commit.encoded())

    def send_segments(
        self, firsts: Mapping[Log, int], archive: Archive, tails: Mapping[Log, list[Numbered]]
    ) -> None:
        """Rank 0 goes last, or it could drop a checkpoint before the next one is whole here."""
        archived, control_events = archive.since(firsts), replay.control_events(self._run)

        def send(logs: Iterable[Log]) -> None:
            for log in logs:
                fresh = (event for event in tails[log] if event[0] >= firsts[log])
                twice = {entry.seq for entry in control_events[log]}
                for first, data in self._cut(
                    log, firsts[log], chain(archived[log].bodies(), fresh), twice
                ):
                    if not self._add_segment(log, first, data):
                        return

        ranks = {rank: list(logs) for rank, logs in groupby(sorted(firsts), lambda log: log.rank)}
        leader = ranks.pop(0, [])
        workers.each(send, ranks.values(), alone=len(ranks) < 2)
        send(leader)

    def _cursor_here(self, cursor: Cursor) -> Cursor:
        """A reader passes over the events that it has seen, so a segment's start will do."""
        run, there, log = self._run, self._there, cursor.log
        ends = run.cursors[log].seq == cursor.seq >= progress(there).get(log, 0)
        is_open = there is not None and log in there.liveness and not there.is_over(log)
        over = (log not in run.liveness or run.is_over(log)) and not is_open
        if ends and (over or run.metadata.attempts[log].ended):
            return replace(cursor, segment=cursor.seq, offset=0)
        # Its writer may be here, with that segment open, or another copy may be adding one.
        reaches = there.reaches.get(log, {}) if there else {}
        last = there.cursors[log].segment if there and log in there.cursors else 0
        if last not in reaches:  # so the name is free for an empty one
            last = min(last, max(cursor.seq - 1, 0))
        needed = (first for first, reach in reaches.items() if reach > cursor.seq)
        return replace(cursor, segment=min(needed, default=last), offset=0)

    def _cut(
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
        key, there = self._dest.key(self._files.segment(log, first)), self._there
        if there and log in there.liveness and there.cursors[log].segment == first:
            self._dest.backend.put(key, data)  # it holds no event: cp has brought it empty
            self._count(len(data))
            return True
        return self._create(key, data, heartbeat(self._run, log))

    def _create(self, key: str, data: bytes, time: float | None = None) -> bool:
        if created := self._dest.backend.create(key, data, time):
            self._count(len(data))
        return created


def send_heartbeats(run: Snapshot, endpoint: Endpoint, there: Snapshot) -> None:
    """A log that may go on needs a segment in its copy: that is how others know to fence it."""
    for log in run.liveness.keys() & there.cursors.keys():
        if run.is_over(log) or there.metadata.attempts[log].ended:
            continue
        ours, cursor = heartbeat(run, log), there.cursors[log]
        if log in there.liveness:
            if ours - heartbeat(there, log) >= BEAT:
                endpoint.backend.touch(endpoint.key(there.last_segment(log)), ours)
        elif cursor.segment < cursor.seq and not cursor.offset:
            endpoint.backend.create(endpoint.key(there.last_segment(log)), b"", ours)


def tidy(endpoint: Endpoint, run: Snapshot) -> None:
    """Remove what the commit in force has made useless, and what dead copies have left."""
    files, commit, contents = run.files, run.commit, Contents.of(run.files.folder)
    listing = contents.listing(files.generation)
    kept = commit.needs() | {damage.file for damage in commit.damage}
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
        *(
            p
            for area in layout.AREAS
            for p in contents.copy_pins(area)
            if fs.age_of(p) > ABANDON_AFTER
        ),
    ]
    if keys := [
        endpoint.key(p) for p in useless if p.name in contents.names and p.name not in kept
    ]:
        fs.sync_folder(files.folder)  # the commit may be another's, which has not got this far
        workers.each(endpoint.backend.delete, keys, alone=len(keys) < 4)
