"""Picking single live values out of a run: the latest of a key, and a run's results."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from runstore import events
from runstore.history import stats
from runstore.history.checkpoints import Checkpoint, assembled
from runstore.history.commit import KeyStats
from runstore.history.rows import RECORD_TABLES, Mask, Payload, RecordTable, Rows
from runstore.history.snapshot import Snapshot
from runstore.storage.blobs import Blobs
from runstore.values.kinds import value_of


@dataclass(frozen=True)
class Found:
    stats: KeyStats
    payload: Payload | None = None  # of its last record, unless that is a number

    def value(self, blobs: Blobs) -> Any:
        if self.payload is None:
            return self.stats.last
        return value_of(events.from_json(self.payload.json), blobs)


def latest(
    snapshot: Snapshot, key: str, *, rank: int | None = None, step: int | None = None
) -> Found | None:
    """The latest live record of a key: of any step, and of the lowest rank, unless given."""
    records = snapshot.records
    found = []
    for table in RECORD_TABLES:
        if table == "metrics" and step is None:
            found += [Found(s) for s in records.stats[table].values() if s.key == key]
            continue
        for rows in records.live(table, key):
            found += _lasts(snapshot, rows if step is None else rows.take(rows.step == step))
    return _choose([f for f in found if rank in (None, f.stats.rank)]).get(key)


def at_the_end(snapshot: Snapshot) -> dict[str, Any]:
    records = snapshot.records
    found = [Found(numbers) for numbers in records.stats["metrics"].values()]
    found += [last for rows in records.live("values") for last in _lasts(snapshot, rows)]
    return {key: last.value(snapshot.blobs) for key, last in _choose(found).items()}


def at_checkpoint(snapshot: Snapshot, checkpoint: Checkpoint) -> dict[str, Any]:
    """Each key's latest value at a checkpoint. Late ones count only for keys with no other."""
    timely, late = [], []
    for _, rows, is_late in left_by(snapshot, checkpoint):
        timely += _lasts(snapshot, rows.take(~is_late))
        late += _lasts(snapshot, rows.take(is_late))
    chosen = _choose(late) | _choose(timely)
    return {key: chosen[key].value(snapshot.blobs) for key in sorted(chosen)}


def left_by(snapshot: Snapshot, checkpoint: Checkpoint) -> Iterator[tuple[RecordTable, Rows, Mask]]:
    """The records that a restore of `checkpoint` would leave, and which of them are *late*.

    A restore also leaves, to be replaced, what later training logged on a coarser axis: epoch 9
    is below step 1000. Those late values describe other weights.
    """
    step, saved = checkpoint.step, assembled(checkpoint)
    marks = {rank: _place(p.mark.attempt, p.mark.seq) for rank, p in saved.parts.items()}

    def after_the_call(rows: Rows) -> Mask:
        after = np.ones(len(rows), bool)
        for rank, mark in marks.items():
            after &= (rows.rank != rank) | (_place(rows.attempt, rows.seq) >= mark)
        return after

    moved_on: dict[int, int] = {}  # by rank: where training first went past the checkpoint
    for table in RECORD_TABLES:
        for rows in snapshot.records.live(table):
            past = rows.take(after_the_call(rows) & (rows.step > step))
            for rank in marks:
                if len(own := past.take(past.rank == rank)):
                    first = int(_place(own.attempt, own.seq).min())
                    moved_on[rank] = min(first, moved_on.get(rank, first))

    for table in RECORD_TABLES:
        for rows in snapshot.records.live(table):
            rows = rows.take(~after_the_call(rows) | (rows.step <= step))
            is_late = np.zeros(len(rows), bool)
            for rank, place in moved_on.items():
                is_late |= (rows.rank == rank) & (_place(rows.attempt, rows.seq) > place)
            if saved.lead.event.nearby_score is None:  # else that step is another axis's
                is_late &= rows.step != step
            yield table, rows, is_late


def _place(attempt: Any, seq: Any) -> Any:
    """Positions as numbers that sort the same way."""
    return (np.asarray(attempt, np.int64) << 40) + seq


def _lasts(snapshot: Snapshot, rows: Rows) -> list[Found]:
    lasts = snapshot.records.summarise(rows)
    if rows.value.dtype != object:
        return [Found(last) for last in lasts]
    places = zip(rows.rank.tolist(), rows.attempt.tolist(), rows.seq.tolist(), strict=True)
    payloads = dict(zip(places, rows.value, strict=True))
    return [Found(last, payloads[last.rank, *last.last_at]) for last in lasts]


def _choose(found: list[Found]) -> dict[str, Found]:
    """For each key, the latest record of the lowest rank."""
    chosen = {}
    in_order = sorted(found, key=lambda f: (f.stats.key, -f.stats.rank))
    for (key, _), group in groupby(in_order, key=lambda f: (f.stats.key, f.stats.rank)):
        by_stats = {id(last.stats): last for last in group}
        chosen[key] = by_stats[id(stats.latest(last.stats for last in by_stats.values()))]
    return chosen
