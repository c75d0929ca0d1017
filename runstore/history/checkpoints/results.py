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
    """The latest record of a key, with the summary of the records that it was picked from."""

    stats: KeyStats
    payload: Payload | None = None  # of its last record, unless that is a number

    def value(self, blobs: Blobs) -> Any:
        """Return the value as it was logged."""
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
        """Return the point at which a checkpoint was saved."""
        saved = assembled(checkpoint)
        marks = {rank: shard.mark for rank, shard in saved.shards.items()}
        return cls(checkpoint.step, marks, saved.leader.event.nearby_score is not None)


def latest(
    snapshot: Snapshot, key: str, *, rank: int | None = None, step: int | None = None
) -> LatestValue | None:
    """Return a key's latest live record: of any step and of the lowest rank, unless given."""
    records = snapshot.records
    if step is None:
        candidates = [LatestValue(s) for s in records.stats["metrics"].values() if s.key == key]
        candidates += _last_values(snapshot, key)
    else:
        every = (rows for table in RECORD_TABLES for rows in records.live(table, key, steps=[step]))
        candidates = [last for rows in every for last in _lasts(snapshot, rows)]
    return _choose([f for f in candidates if rank in (None, f.stats.rank)]).get(key)


def history(snapshot: Snapshot, key: str, rank: int) -> list[tuple[int, Any]]:
    """List one rank's live values of a key with their steps, in the order logged."""
    records = snapshot.records
    pieces = (rows for table in RECORD_TABLES for rows in records.live(table, key))
    own = concat([rows.take(rows.rank == rank) for rows in pieces], "metrics")
    own = own.take(order.as_logged(records.places(own)))
    pairs = zip(own.step.tolist(), own.value.tolist(), strict=True)
    blobs = snapshot.blobs
    return [(s, _value_of(v, blobs) if isinstance(v, Payload) else v) for s, v in pairs]


def at_step(snapshot: Snapshot, step: int) -> dict[str, LatestValue]:
    """Return each key's latest live record at one step."""
    every = (rows for table in RECORD_TABLES for rows in snapshot.records.live(table, steps=[step]))
    return _choose([last for rows in every for last in _lasts(snapshot, rows)])


def results(snapshot: Snapshot, which: str) -> ResultSet:
    """Return each key's latest value: at the end for "last", else at the best checkpoint."""
    catalog, records = Catalog(snapshot), snapshot.records
    if which == "last":
        lasts = [LatestValue(numbers) for numbers in records.stats["metrics"].values()]
        lasts += _last_values(snapshot, None)
        if catalog.ever:
            return ResultSet(_choose(lasts), catalog.ever[-1].step, catalog.ever[-1].score)
        objective, values = snapshot.metadata.objective, _choose(lasts)
        scoring = values.get(objective.key) if objective else None
        return ResultSet(values, records.top_step(), scoring.stats.last if scoring else None)
    score: float | None
    if not catalog.ever and (peak := _peak(snapshot)):
        moment, score = peak
    else:
        if assembled(best := catalog.best()).leader.at in snapshot.metadata.lone_leaders:
            best = Catalog(snapshot.unabridged).best()  # which has the marks of the other ranks
        moment, score = Moment.of(best), best.score
    timely, late = [], []
    for _, rows, is_late in left_by(snapshot, moment):
        timely += _lasts(snapshot, rows.take(~is_late))
        late += _lasts(snapshot, rows.take(is_late))
    chosen = _choose(late) | _choose(timely)  # late ones count only for keys with no other
    return ResultSet(dict(sorted(chosen.items())), moment.step, score)


def _peak(snapshot: Snapshot) -> tuple[Moment, float] | None:
    """Find the objective's best value and the moment after it, for a run with no checkpoint."""
    if not (objective := snapshot.metadata.objective):
        return None
    summaries = [s for s in snapshot.records.stats["metrics"].values() if s.key == objective.key]
    if not summaries:
        return None
    own = min(summaries, key=lambda summary: summary.rank)
    best, step = (own.max, own.max_step) if objective.mode == "max" else (own.min, own.min_step)
    for rows in snapshot.records.live("metrics", objective.key):
        hits = rows.take((rows.rank == own.rank) & (rows.step == step) & (rows.value == best))
        if len(hits) and best is not None and step is not None:
            after = Position(int(hits.attempt[0]), int(hits.seq[0]) + 1)
            return Moment(step, {own.rank: after}), best
    return None


def left_by(
    snapshot: Snapshot, moment: Moment, *, as_logged: bool = False
) -> Iterator[tuple[RecordTable, Rows, Mask]]:
    """Yield the records that a restore to `moment` would leave, and which of them are *late*.

    A restore also leaves, to be replaced, what later training logged on a coarser axis: epoch 9
    is below step 1000. Those late values describe other weights. With `as_logged`, no correction
    is applied to the keys.
    """
    step, marks = moment.step, {r: _place(at.attempt, at.seq) for r, at in moment.marks.items()}

    def of_training(rows: Rows) -> Mask:
        """Leave out attached logs: an evaluator logs at a checkpoint's step, at any later time."""
        own: Mask = snapshot.records.places(rows).stream == 0
        return own

    def after_the_call(rows: Rows) -> Mask:
        after = np.ones(len(rows), bool)
        for rank, mark in marks.items():
            after &= (rows.rank != rank) | (_place(rows.attempt, rows.seq) >= mark)
        return after | ~of_training(rows)

    live = snapshot.records.live_as_logged if as_logged else snapshot.records.live
    moved_on: dict[int, int] = {}  # by rank: where training first went past the checkpoint
    for table in RECORD_TABLES:
        for rows in live(table):
            past = rows.take(after_the_call(rows) & of_training(rows) & (rows.step > step))
            for rank in marks:
                if len(own := past.take(past.rank == rank)):
                    first = int(_place(own.attempt, own.seq).min())
                    moved_on[rank] = min(first, moved_on.get(rank, first))

    for table in RECORD_TABLES:
        for rows in live(table):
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
    """Turn positions into numbers that sort the same way."""
    return (np.asarray(attempt, np.int64) << 40) + seq


def _last_values(snapshot: Snapshot, key: str | None) -> list[LatestValue]:
    """List records that are no numbers, with the latest of each rank and key, or of one key."""

    def among(steps: set[int] | None) -> list[LatestValue]:
        every = snapshot.records.live("values", key, steps=steps)
        return [last for rows in every for last in _lasts(snapshot, rows)]

    wanted = [s for s in snapshot.records.stats["values"].values() if key in (None, s.key)]
    lasts = among({summary.last_step for summary in wanted})
    places = {(last.stats.rank, last.stats.last_at) for last in lasts}
    # If one is in a damaged part, an earlier one stands in for it.
    return lasts if all((s.rank, s.last_at) in places for s in wanted) else among(None)


def _lasts(snapshot: Snapshot, rows: Rows) -> list[LatestValue]:
    lasts = snapshot.records.summarise(rows)
    if rows.value.dtype != object:
        return [LatestValue(last) for last in lasts]
    places = zip(rows.rank.tolist(), rows.attempt.tolist(), rows.seq.tolist(), strict=True)
    payloads = dict(zip(places, rows.value, strict=True))
    return [LatestValue(last, payloads[last.rank, *last.last_at]) for last in lasts]


def _choose(candidates: list[LatestValue]) -> dict[str, LatestValue]:
    """Pick, for each key, the latest record of the lowest rank."""
    groups: dict[str, list[KeyStats]] = {}
    for last in sorted((f.stats for f in candidates), key=lambda last: (last.key, last.rank)):
        group = groups.setdefault(last.key, [])
        if not group or group[0].rank == last.rank:
            group.append(last)
    by_stats = {id(f.stats): f for f in candidates}
    return {last.key: by_stats[id(last)] for last in stats.latest([*groups.values()])}
