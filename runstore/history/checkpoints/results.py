"""Picking single live values out of a run: the latest of a key, and a run's results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runstore import events
from runstore.events import Position
from runstore.history.checkpoints.catalog import Catalog, Checkpoint, assembled
from runstore.history.format import order, stats
from runstore.history.format.commit import KeyStats
from runstore.history.format.rows import RECORD_TABLES, Mask, Payload, RecordTable, Rows, concat
from runstore.history.state.snapshot import Snapshot
from runstore.storage.blobs import Blobs


@dataclass(frozen=True)
class LatestValue:
    stats: KeyStats
    payload: Payload | None = None  # of its last record, unless that is a number

    def value(self, blobs: Blobs) -> Any:
        return _value_of(self.payload, blobs) if self.payload else self.stats.last


@dataclass(frozen=True)
class ResultSet:
    """A record for each key, and the step and score of the checkpoint that they go with."""

    values: dict[str, LatestValue]
    step: int | None
    score: float | None


@dataclass(frozen=True)
class Moment:
    """A point in a run: a step, and where each rank's log stood."""

    step: int
    marks: dict[int, Position]
    scored_nearby: bool = False

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Moment":
        saved = assembled(checkpoint)
        marks = {rank: part.mark for rank, part in saved.shards.items()}
        return cls(checkpoint.step, marks, saved.leader.event.nearby_score is not None)


def latest(
    snapshot: Snapshot, key: str, *, rank: int | None = None, step: int | None = None
) -> LatestValue | None:
    """The latest live record of a key: of any step, and of the lowest rank, unless given."""
    records = snapshot.records
    found = []
    for table in RECORD_TABLES:
        if table == "metrics" and step is None:
            found += [LatestValue(s) for s in records.stats[table].values() if s.key == key]
            continue
        for rows in records.live(table, key):
            found += _lasts(snapshot, rows if step is None else rows.take(rows.step == step))
    return _choose([f for f in found if rank in (None, f.stats.rank)]).get(key)


def history(snapshot: Snapshot, key: str, rank: int) -> list[tuple[int, Any]]:
    """One rank's live values of a key with their steps, in the order logged."""
    records = snapshot.records
    pieces = (rows for table in RECORD_TABLES for rows in records.live(table, key))
    own = concat([rows.take(rows.rank == rank) for rows in pieces], "metrics")
    own = own.take(order.as_logged(records.places(own)))
    found = zip(own.step.tolist(), own.value.tolist(), strict=True)
    blobs = snapshot.blobs
    return [(s, _value_of(v, blobs) if isinstance(v, Payload) else v) for s, v in found]


def at_step(snapshot: Snapshot, step: int) -> dict[str, LatestValue]:
    every = (rows for table in RECORD_TABLES for rows in snapshot.records.live(table))
    return _choose([f for rows in every for f in _lasts(snapshot, rows.take(rows.step == step))])


def results(snapshot: Snapshot, which: str) -> ResultSet:
    """Each key's latest value: at the end if `which` is "last", else at the best checkpoint."""
    catalog, records = Catalog(snapshot), snapshot.records
    if which == "last":
        found = [LatestValue(numbers) for numbers in records.stats["metrics"].values()]
        found += [last for rows in records.live("values") for last in _lasts(snapshot, rows)]
        if catalog.ever:
            return ResultSet(_choose(found), catalog.ever[-1].step, catalog.ever[-1].score)
        objective, values = snapshot.metadata.objective, _choose(found)
        scoring = values.get(objective.key) if objective else None
        return ResultSet(values, records.top_step(), scoring.stats.last if scoring else None)
    score: float | None
    if not catalog.ever and (peak := _peak(snapshot)):
        moment, score = peak
    else:
        moment, score = Moment.of(catalog.best()), catalog.best().score
    timely, late = [], []
    for _, rows, is_late in left_by(snapshot, moment):
        timely += _lasts(snapshot, rows.take(~is_late))
        late += _lasts(snapshot, rows.take(is_late))
    chosen = _choose(late) | _choose(timely)  # late ones count only for keys with no other
    return ResultSet(dict(sorted(chosen.items())), moment.step, score)


def _peak(snapshot: Snapshot) -> tuple[Moment, float] | None:
    """For a run with no checkpoint: just after the objective's best value."""
    if not (objective := snapshot.metadata.objective):
        return None
    ranks = {
        rank: s
        for (key, rank), s in snapshot.records.stats["metrics"].items()
        if key == objective.key
    }
    if not ranks:
        return None
    found = ranks[min(ranks)]
    best, step = (
        (found.max, found.max_step) if objective.mode == "max" else (found.min, found.min_step)
    )
    for rows in snapshot.records.live("metrics", objective.key):
        hits = rows.take((rows.rank == found.rank) & (rows.step == step) & (rows.value == best))
        if len(hits) and best is not None and step is not None:
            after = Position(int(hits.attempt[0]), int(hits.seq[0]) + 1)
            return Moment(step, {found.rank: after}), best
    return None


def left_by(snapshot: Snapshot, moment: Moment) -> Iterator[tuple[RecordTable, Rows, Mask]]:
    """The records that a restore to `moment` would leave, and which of them are *late*.

    A restore also leaves, to be replaced, what later training logged on a coarser axis: epoch 9
    is below step 1000. Those late values describe other weights.
    """
    step, marks = moment.step, {r: _place(at.attempt, at.seq) for r, at in moment.marks.items()}
    attached = snapshot.metadata.attached

    def of_training(rows: Rows) -> Mask:
        """An evaluator logs at the steps of checkpoints, whenever it gets to them."""
        own = np.ones(len(rows), bool)
        for log in attached:
            own &= (rows.rank != log.rank) | (rows.attempt != log.attempt)
        return own

    def after_the_call(rows: Rows) -> Mask:
        after = np.ones(len(rows), bool)
        for rank, mark in marks.items():
            after &= (rows.rank != rank) | (_place(rows.attempt, rows.seq) >= mark)
        return after | ~of_training(rows)

    moved_on: dict[int, int] = {}  # by rank: where training first went past the checkpoint
    for table in RECORD_TABLES:
        for rows in snapshot.records.live(table):
            past = rows.take(after_the_call(rows) & of_training(rows) & (rows.step > step))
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
            if not moment.scored_nearby:  # else that step is another axis's
                is_late &= rows.step != step
            yield table, rows, is_late & of_training(rows)


def _value_of(payload: Payload, blobs: Blobs) -> Any:
    from runstore.values.media.kinds import value_of  # loads PIL

    return value_of(events.from_json(payload.json), blobs)


def _place(attempt: Any, seq: Any) -> Any:
    """Positions as numbers that sort the same way."""
    return (np.asarray(attempt, np.int64) << 40) + seq


def _lasts(snapshot: Snapshot, rows: Rows) -> list[LatestValue]:
    lasts = snapshot.records.summarise(rows)
    if rows.value.dtype != object:
        return [LatestValue(last) for last in lasts]
    places = zip(rows.rank.tolist(), rows.attempt.tolist(), rows.seq.tolist(), strict=True)
    payloads = dict(zip(places, rows.value, strict=True))
    return [LatestValue(last, payloads[last.rank, *last.last_at]) for last in lasts]


def _choose(found: list[LatestValue]) -> dict[str, LatestValue]:
    """For each key, the latest record of the lowest rank."""
    groups: dict[str, list[KeyStats]] = {}
    for last in sorted((f.stats for f in found), key=lambda last: (last.key, last.rank)):
        group = groups.setdefault(last.key, [])
        if not group or group[0].rank == last.rank:
            group.append(last)
    by_stats = {id(f.stats): f for f in found}
    return {last.key: by_stats[id(last)] for last in stats.latest([*groups.values()])}
