"""Folding a run's logs into Parquet.

The order is parts, then the commit that names them, then the removal of what it covers. No
lock is taken: compactions that race publish the same commit number, and only one can.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from runstore import events
from runstore.errors import decoding, storage_errors
from runstore.history.format import commit as commits
from runstore.history.format import parquet, rows, stats
from runstore.history.format.commit import Commit, Part, Table
from runstore.history.format.rows import RECORD_TABLES, RecordTable, Rows
from runstore.history.maintenance import stopping, tiers
from runstore.history.state import abridging
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, host, layout
from runstore.storage import root as store_root
from runstore.storage.blobs import digest_of
from runstore.storage.log import wal

BATCH_BYTES = (
    32 << 20
)  # of log for each commit, and up to `reader.OVERSHOOT` more: this bounds memory

_MAX_ROUNDS_LOST = 20


def compact(root: Path, run_id: str, earlier: Snapshot | None = None) -> int:
    """Archive all that the run had logged by the call. Returns the number of events moved.

    An `earlier` snapshot of the run saves decoding its control events again.
    """
    reader = RunReader(root, run_id, earlier=earlier)
    moved, rounds_lost = 0, 0
    limit = BATCH_BYTES
    folder = layout.run_folder(root, run_id)
    with storage_errors(f"compact {folder}"), decoding(folder):
        while rounds_lost < _MAX_ROUNDS_LOST and (snapshot := reader.read(limit)):
            if snapshot.cursors == snapshot.commit.cursor_by_log:
                limit *= 2  # nothing new, or a torn or very long frame has used up the limit
            elif _archive(snapshot):
                moved += sum(batch.events for batch in snapshot.batches)
                limit = BATCH_BYTES
            else:
                rounds_lost += 1
                continue
            _remove_what_is_archived(snapshot)
            if snapshot.whole:
                break
            reader.forget()
            del snapshot  # before the next is read: together they would take twice the memory
    return moved


def _archive(snapshot: Snapshot) -> bool:
    """Publish the next commit. Returns False if another compaction got there first."""
    old = snapshot.commit
    with writing_parts(snapshot) as made:
        parts = [part for table in RECORD_TABLES for part in _record_parts(snapshot, table, made)]
        parts += _event_parts(snapshot, made)
        replaced = {part.name for part in old.parts} - {part.name for part in parts}
        control_events, abridged = abridging.for_commit(snapshot.assembly)
        commit = Commit(
            number=old.number + 1,
            cursors=tuple(snapshot.cursors.values()),
            parts=tuple(parts),
            retired=old.in_grace() | dict.fromkeys(sorted(replaced), events.now()),
            damage=tuple(snapshot.damage),
            control_events=control_events,
            scored_by=objective.key if (objective := snapshot.metadata.logged_objective) else None,
            scores=snapshot.records.scores,
            abridged=abridged,
        )
    return publish(snapshot, commit, made)


def publish(snapshot: Snapshot, commit: Commit, made: list[Part]) -> bool:
    """Publish a commit with its new parts `made`. Returns False if another commit came first."""
    commit = snapshot.records.summaries.bounded(commit)
    if commit.abridged or any(map(commit.is_merged, RECORD_TABLES)):
        store_root.upgrade(snapshot.root, 2)
    if (outcome := commits.publish(snapshot.files, commit)) is fs.Outcome.TAKEN:
        discard(snapshot, made)
    return outcome is fs.Outcome.WON


def _record_parts(snapshot: Snapshot, table: RecordTable, made: list[Part]) -> list[Part]:
    """List a table's parts for the next commit. The new ones are written, and added to `made`."""
    records, parts = snapshot.records, list[Part]()
    stored, fresh = records.parts(table), records.fresh[table]
    for part in stored:
        if part.name in records.deletion_vectors and (error := records.error_in(part)):
            raise error
    size = sum(len(payload.json) for payload in fresh.value) if table == "values" else 0
    merged = _to_merge(snapshot, table, len(fresh), size) if len(fresh) else []

    def add(content: Rows) -> None:
        made.append(write_records(snapshot, table, content, after=parts))
        parts.append(made[-1])

    for part in stored[: len(stored) - len(merged)]:
        if part.name in records.deletion_vectors:
            add(records.judged_rows(part, table))
        else:
            parts.append(part)
    if len(fresh):
        pieces = [*(records.judged_rows(part, table) for part in merged), fresh]
        add(rows.concat(pieces, table).sorted() if merged else fresh)
    return parts


def _event_parts(snapshot: Snapshot, made: list[Part]) -> list[Part]:
    """Like `_record_parts`, for the table `events`."""
    stored = snapshot.records.parts("events")
    if not len(whole := parquet.events_table(snapshot.run_id, snapshot.batches)):
        return stored
    if merged := _to_merge(snapshot, "events", len(whole), parquet.payload_bytes(whole) or 0):
        earlier = (parquet.read_table(snapshot.records.path_of(part), "events") for part in merged)
        whole = pa.concat_tables([*earlier, whole]).unify_dictionaries().combine_chunks()
        whole = whole.sort_by([(column, "ascending") for column in ("rank", "attempt", "seq")])
    made.append(write(snapshot, "events", whole))
    return [*stored[: len(stored) - len(merged)], made[-1]]


def _to_merge(snapshot: Snapshot, table: Table, count: int, payload_bytes: int) -> list[Part]:
    """List the last parts, which are to be merged with new rows. A damaged one is left as it is."""
    records, retired = snapshot.records, len(snapshot.commit.in_grace())
    chosen = tiers.to_merge(records.parts(table), table, count, payload_bytes, retired)
    damaged = [index for index, part in enumerate(chosen) if records.error_in(part)]
    return chosen[max(damaged, default=-1) + 1 :]


def write_records(
    snapshot: Snapshot, table: RecordTable, records: Rows, after: Sequence[Part] = ()
) -> Part:
    """Write sorted records as a part for the next commit, and return it with its summaries.

    `after` are the parts of the table that will come before it.
    """
    footer = snapshot.records.summaries.footer(table, after)
    part = write(snapshot, table, parquet.records_table(snapshot.run_id, table, records), footer)
    return replace(part, spans=stats.spans(records), stats=snapshot.records.summarise(records))


def write(
    snapshot: Snapshot, table: Table, content: pa.Table, footer: dict[str, str] | None = None
) -> Part:
    """Write a table as a part for the next commit."""
    data = parquet.encode(content, footer)
    path = snapshot.files.new_part(snapshot.commit.number + 1, len(snapshot.cursors), table)
    fs.publish(path, [data])
    size, ends = parquet.payload_bytes(content), parquet.ends(content)
    return Part(path.name, table, len(content), digest_of(data), payload_bytes=size, ends=ends)


@contextmanager
def writing_parts(snapshot: Snapshot) -> Iterator[list[Part]]:
    """Yield a list for the parts that the block writes, and remove them if it fails."""
    made: list[Part] = []
    try:
        yield made
    except BaseException:
        discard(snapshot, made)
        raise


def discard(snapshot: Snapshot, parts: list[Part]) -> None:
    """Remove parts that were written for a commit that will not be published."""
    for part in parts:
        fs.discard(snapshot.files.folder / part.name)


def _remove_what_is_archived(snapshot: Snapshot) -> None:
    """Remove what the newest safely stored commit covers. As a rule that is all of `snapshot`."""
    listing = snapshot.files.list()
    files, folder = listing.files, listing.files.folder
    stored = listing.commits
    if host.may_upload_late(folder):  # a removal takes effect at once, and a new commit does not
        stored = [n for n in stored if fs.age_of(files.commit(n)) >= wal.UPLOAD_DELAY]
    if not stored:
        return
    try:
        commit = commits.read(files.commit(stored[-1]))
    except FileNotFoundError:
        return  # a later compaction is doing the same
    fs.sync_folder(folder)  # the commit may be another's, which has not got this far
    damaged = {damage.file for damage in commit.damage}
    for cursor in commit.cursors:
        over = cursor == snapshot.cursors.get(cursor.log) and snapshot.is_over(cursor.log)
        for name, pin in listing.pins.items():
            # A checkpoint's pin stays, and tells the next attempt what to free.
            if over and pin == (cursor.log, "values"):
                fs.remove(folder / name)
        for first in listing.segments.get(cursor.log, ()):
            if first < cursor.segment or (first == cursor.segment and over):
                path = files.segment(cursor.log, first)
                with suppress(FileNotFoundError):
                    if path.name in damaged:
                        fs.rename(path, layout.quarantined(path))
                    else:
                        fs.unlink(path)
        if over:
            fs.remove(files.fence(cursor.log))
    stopping.remove_files(snapshot, listing.stops)
    wanted = commit.needs()
    for name, origin in listing.parts.items():
        if name not in wanted and origin.commit <= commit.number:  # a higher one may be on its way
            fs.remove(folder / name)
    for number in stored[:-1]:
        fs.remove(files.commit(number))
    for name in listing.temp_files:
        if fs.age_of(folder / name) > fs.ABANDONED:
            fs.remove(folder / name)
