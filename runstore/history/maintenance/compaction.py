"""Folding a run's logs into Parquet.

The order is parts, then the commit that names them, then the removal of what it covers. No
lock is taken: compactions that race publish the same commit number, and only one can.
"""

from collections.abc import Iterator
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
from runstore.history.maintenance import stopping
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, host, layout
from runstore.storage.blobs import digest_of
from runstore.storage.log import wal

BATCH_BYTES = 32 << 20  # of log for each commit, give or take a segment: this bounds memory
SMALL_ROWS: dict[Table, int] = {"metrics": 1_000_000, "values": 100_000, "events": 100_000}

_MAX_ROUNDS_LOST = 20


def compact(root: Path, run_id: str) -> int:
    """Archive all that the run had logged by the call. Returns the number of events moved."""
    reader = RunReader(root, run_id)
    moved, rounds_lost = 0, 0
    limit: int | None = BATCH_BYTES
    folder = layout.run_folder(root, run_id)
    with storage_errors(f"compact {folder}"), decoding(folder):
        while rounds_lost < _MAX_ROUNDS_LOST and (snapshot := reader.read(limit)):
            if snapshot.cursors == snapshot.commit.cursor_by_log:
                limit = None  # nothing new, or a torn frame has used up the limit
            elif _archive(snapshot):
                moved += sum(batch.events for batch in snapshot.batches)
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
        replaced: set[str] = set()
        for part, sources in _new_parts(snapshot):
            made.append(part)
            replaced.update(source.name for source in sources)
        fresh = (entry for batch in snapshot.batches for entry in batch.control_events)
        commit = Commit(
            number=old.number + 1,
            cursors=tuple(snapshot.cursors.values()),
            parts=(*(part for part in old.parts if part.name not in replaced), *made),
            retired=old.in_grace() | dict.fromkeys(sorted(replaced), events.now()),
            damage=tuple(snapshot.damage),
            control_events=(*old.control_events, *fresh),
            scored_by=objective.key if (objective := snapshot.metadata.logged_objective) else None,
            scores=snapshot.records.scores,
        )
    return publish(snapshot, commit, made)


def publish(snapshot: Snapshot, commit: Commit, made: list[Part]) -> bool:
    """Publish a commit with its new parts `made`. Returns False if another commit came first."""
    if (outcome := commits.publish(snapshot.files, commit)) is fs.Outcome.TAKEN:
        discard(snapshot, made)
    return outcome is fs.Outcome.WON


def _new_parts(snapshot: Snapshot) -> Iterator[tuple[Part, list[Part]]]:
    """Write each part that is needed, and say which old ones it stands for."""
    records = snapshot.records
    for table in RECORD_TABLES:
        revised = [part for part in records.parts(table) if part.name in records.deletion_vectors]
        for part in revised:
            if error := records.error_in(part):
                raise error
        merged = _small(snapshot, table) if len(records.fresh[table]) else []
        for part in revised:
            if part not in merged:
                yield write_records(snapshot, table, records.judged_rows(part, table)), [part]
        if len(records.fresh[table]):
            pieces = [*(records.judged_rows(part, table) for part in merged), records.fresh[table]]
            whole = rows.concat(pieces, table).sorted() if merged else records.fresh[table]
            yield write_records(snapshot, table, whole), merged
    if len(fresh := parquet.events_table(snapshot.run_id, snapshot.batches)):
        merged = _small(snapshot, "events")
        stored = [parquet.read_table(records.path_of(part), "events") for part in merged]
        whole = pa.concat_tables([*stored, fresh]).unify_dictionaries().combine_chunks()
        order = [(column, "ascending") for column in ("rank", "attempt", "seq")]
        yield write(snapshot, "events", whole.sort_by(order)), merged


def _small(snapshot: Snapshot, table: Table) -> list[Part]:
    """List the parts that are worth rewriting to save a file. A damaged one is left as it is."""
    records = snapshot.records
    small = (part for part in records.parts(table) if part.rows < SMALL_ROWS[table])
    return [part for part in small if not records.error_in(part)]


def write_records(snapshot: Snapshot, table: RecordTable, records: Rows) -> Part:
    """Write sorted records as a part for the next commit, and return it with its summaries."""
    part = write(snapshot, table, parquet.records_table(snapshot.run_id, table, records))
    return replace(part, spans=stats.spans(records), stats=snapshot.records.summarise(records))


def write(snapshot: Snapshot, table: Table, content: pa.Table) -> Part:
    """Write a table as a part for the next commit."""
    data = parquet.encode(content)
    path = snapshot.files.new_part(snapshot.commit.number + 1, len(snapshot.cursors), table)
    fs.publish(path, [data])
    return Part(path.name, table, len(content), digest_of(data))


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
