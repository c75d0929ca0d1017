"""Forks. What a fork inherits is copied into its own archive, as its attempt 0.

So it reads like any other run, and owes nothing to its parent's files. Blobs are shared.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby

import msgspec
import numpy as np

from runstore import events
from runstore.events import Configured, Described, Event, Forked, Media
from runstore.history import compaction, parquet, results
from runstore.history.checkpoints import Checkpoint, assembled
from runstore.history.commit import Cursor, Entry, Part
from runstore.history.journal import INHERITED
from runstore.history.rows import Rows
from runstore.history.snapshot import Snapshot
from runstore.history.tail import Batch
from runstore.storage import workers
from runstore.storage.holds import Hold
from runstore.storage.layout import Area, Log
from runstore.values import kinds
from runstore.values.manifest import blobs_of


def inherit(
    child: Snapshot, parent: Snapshot, checkpoint: Checkpoint, holds: Mapping[Area, Hold]
) -> bool:
    """Publish it all in one commit. False if another commit came first."""
    numbering = _Numbering(parent)
    members = assembled(checkpoint).parts.values()
    state = {digest for part in members for digest in blobs_of(parent.state, part.event.state)}
    workers.each(lambda digest: holds["state"].adopt(digest, parent.state), state)

    steering = sorted(_steering(child, parent, checkpoint, numbering))
    made: list[Part] = []
    try:
        for table, rows, late in results.left_by(parent, results.Moment.of(checkpoint)):
            if len(own := numbering.renumbered(rows.take(~late))):
                if table == "values":
                    _adopt_values(own, parent, holds["values"])
                made.append(compaction.write_records(child, table, own))
        batches = [
            Batch(Log(rank, INHERITED), steering=list(entries))
            for rank, entries in groupby(steering, key=lambda entry: entry.rank)
        ]
        made.append(compaction.write(child, "events", parquet.events_table(child.run_id, batches)))
        for hold in holds.values():
            hold.settle()
    except BaseException:
        compaction.discard(child, made)
        raise
    old = child.commit
    cursors = (Cursor(rank, INHERITED, seq=end) for rank, end in numbering.ends.items())
    commit = msgspec.structs.replace(
        old,
        number=old.number + 1,
        cursors=(*old.cursors, *cursors),
        parts=(*old.parts, *made),
        steering=(*old.steering, *steering),
    )
    return compaction.publish(child, commit, made)


class _Numbering:
    """Lays each rank's logs end to end, after room for the events that open the fork."""

    OPENING = 3

    def __init__(self, parent: Snapshot) -> None:
        self.starts: dict[Log, int] = {}
        self.ends: dict[int, int] = {}
        for log, cursor in sorted(parent.cursors.items()):
            self.starts[log] = self.ends.get(log.rank, self.OPENING)
            self.ends[log.rank] = self.starts[log] + cursor.seq

    def renumbered(self, rows: Rows) -> Rows:
        seq = rows.seq.copy()
        for log, start in self.starts.items():
            seq[(rows.rank == log.rank) & (rows.attempt == log.attempt)] += start
        return replace(rows, seq=seq, attempt=np.full_like(rows.attempt, INHERITED))


def _steering(
    child: Snapshot, parent: Snapshot, checkpoint: Checkpoint, numbering: _Numbering
) -> Iterator[Entry]:
    now, objective = events.now(), parent.journal.objective
    opening: list[Event] = [
        Forked(now, parent.run_id, checkpoint.step),
        Described(now, objective=objective),
        Configured(now, parent.journal.config),
    ]
    for seq, event in enumerate(opening):
        yield Entry(0, INHERITED, seq, events.encode(event))
    score = checkpoint.score if child.journal.objective in (None, objective) else None
    for rank, part in assembled(checkpoint).parts.items():
        start = numbering.starts[Log(rank, part.at.attempt)]
        changes = {"name": None, "score": score, "nearby_score": None, "beside": ()}
        event = msgspec.structs.replace(part.event, mark=start + part.event.mark, **changes)
        yield Entry(rank, INHERITED, start + part.at.seq, events.encode(event))


def _adopt_values(rows: Rows, parent: Snapshot, hold: Hold) -> None:
    wanted = set()
    for payload in rows.value:
        if isinstance(event := events.from_json(payload.json), Media) and event.blob:
            plain = event.kind in kinds.WITHOUT_MANIFEST
            wanted.update([event.blob] if plain else blobs_of(parent.blobs, event.blob))
    workers.each(lambda digest: hold.adopt(digest, parent.blobs), wanted)
