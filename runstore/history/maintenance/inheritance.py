"""Forks. What a fork inherits is copied into its own archive, as its attempt 0.

So it reads like any other run, and owes nothing to its parent's files. Blobs are shared.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

import msgspec
import numpy as np

from runstore import events
from runstore.events import Configured, Described, Event, Forked
from runstore.history.checkpoints import results
from runstore.history.checkpoints.catalog import Checkpoint, assembled
from runstore.history.format import order, parquet
from runstore.history.format.commit import Cursor, Entry
from runstore.history.format.rows import RECORD_TABLES, RecordTable, Rows, concat
from runstore.history.format.segments import Batch
from runstore.history.maintenance import blob_refs, compaction
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.history.state import corrections
from runstore.history.state.metadata import INHERITED
from runstore.history.state.snapshot import Snapshot
from runstore.storage import root, workers
from runstore.storage.blobs import Blobs
from runstore.storage.layout import Area
from runstore.storage.pins import BlobWriter
from runstore.storage.run_files import Log


def inherit(
    child: Snapshot,
    parent: Snapshot,
    checkpoint: Checkpoint,
    blob_writers: Mapping[Area, BlobWriter],
) -> bool:
    """Publish all that a fork inherits in one commit. Returns False if another came first."""
    if parent.root != child.root:
        root.upgrade(child.root, root.format_of(parent.root))
    opening = _opening(parent, checkpoint)
    numbering = _Numbering(parent, len(opening))
    members = assembled(checkpoint).shards.values()
    state = (ref for shard in members for ref in blob_refs.in_event(shard.event))
    _adopt(state, parent.state, blob_writers["state"])

    control_events = sorted(_control_events(opening, checkpoint, numbering))
    with compaction.writing_parts(child) as made:
        for table, own in _records(parent, checkpoint, numbering):
            if table == "values":
                named = (ref for p in own.value for ref in blob_refs.in_payload(p.json))
                _adopt(named, parent.blobs, blob_writers["values"])
            made.append(compaction.write_records(child, table, own))
        batches = [
            Batch(Log(rank, INHERITED), control_events=list(entries))
            for rank, entries in groupby(control_events, key=lambda entry: entry.rank)
        ]
        made.append(compaction.write(child, "events", parquet.events_table(child.run_id, batches)))
        for blob_writer in blob_writers.values():
            blob_writer.sync()
    old = child.commit
    cursors = (Cursor(rank, INHERITED, seq=end) for rank, end in numbering.ends.items())
    commit = msgspec.structs.replace(
        old,
        number=old.number + 1,
        cursors=(*old.cursors, *cursors),
        parts=(*old.parts, *made),
        control_events=(*old.control_events, *control_events),
    )
    return compaction.publish(child, commit, made)


class _Numbering:
    """Lays each rank's logs end to end, after room for the events that open the fork."""

    def __init__(self, parent: Snapshot, room: int) -> None:
        self.starts: dict[Log, int] = {}
        self.ends: dict[int, int] = {}
        for log, cursor in sorted(parent.cursors.items()):
            self.starts[log] = self.ends.get(log.rank, room)
            self.ends[log.rank] = self.starts[log] + cursor.seq

    def renumbered(self, rows: Rows) -> Rows:
        """Give records the seqs that they have once the logs lie end to end."""
        seq = rows.seq.copy()
        for log, start in self.starts.items():
            seq[rows.is_of(log)] += start
        return replace(rows, seq=seq, attempt=np.full_like(rows.attempt, INHERITED))

    def appended(self, rows: Rows) -> Rows:
        """Number records after all others of their rank, in the order in which they stand."""
        seq = np.zeros(len(rows), np.int64)
        for rank, end in self.ends.items():
            own = rows.rank == rank
            self.ends[rank] += int(own.sum())
            seq[own] = np.arange(end, self.ends[rank])
        return replace(rows, seq=seq, attempt=np.full_like(rows.attempt, INHERITED))


def _records(
    parent: Snapshot, checkpoint: Checkpoint, numbering: _Numbering
) -> Iterator[tuple[RecordTable, Rows]]:
    """Yield the records to inherit, with their new numbers, a part at a time."""
    # Logs that are laid end to end would lose the order of a key that several logged side by side.
    mixed, apart = sorted(parent.records.mixed_keys), {t: list[Rows]() for t in RECORD_TABLES}
    for table, rows, late in results.left_by(parent, results.Moment.of(checkpoint), as_logged=True):
        is_apart = (rows.recoded(mixed) >= 0) & (rows.step <= checkpoint.step)
        apart[table].append(rows.take(is_apart & ~late))
        if len(own := rows.take(~is_apart & ~late)):
            yield table, numbering.renumbered(own)
    for table, pieces in apart.items():
        if len(rows := concat(pieces, table)):
            in_order = rows.take(order.as_logged(parent.records.places(rows)))
            yield table, numbering.appended(in_order).sorted()


def _opening(parent: Snapshot, checkpoint: Checkpoint) -> list[Event]:
    """Make a fork's first events. It inherits the originals, and their corrections as one event."""
    now, metadata = events.now(), parent.metadata
    opening: list[Event] = [
        Forked(now, parent.run_id, checkpoint.step),
        Described(now, objective=metadata.logged_objective),
        Configured(now, metadata.logged_config),
    ]
    names, config = metadata.key_names, metadata.config_corrections
    if names or config:
        opening.append(corrections.event_of(now, names.changed, config))
    return opening


def _control_events(
    opening: list[Event], checkpoint: Checkpoint, numbering: _Numbering
) -> Iterator[Entry]:
    for seq, event in enumerate(opening):
        yield Entry(0, INHERITED, seq, events.encode(event))
    for rank, shard in assembled(checkpoint).shards.items():
        start = numbering.starts[Log(rank, shard.at.attempt)]
        changes = {"name": None, "score": checkpoint.score, "nearby_score": None, "beside": ()}
        mark = numbering.starts[Log(rank, shard.mark.attempt)] + shard.mark.seq
        event = msgspec.structs.replace(shard.event, mark=mark, origin=None, **changes)
        yield Entry(rank, INHERITED, start + shard.at.seq, events.encode(event))


def _adopt(refs: Iterable[BlobRef], source: Blobs, blob_writer: BlobWriter) -> None:
    present = (ref for ref in refs if ref.kind != "guess" or source.has(ref.digest))
    wanted = {digest for ref in present for digest in ref.expand(source)}
    workers.each(lambda digest: blob_writer.adopt(digest, source), wanted)
