"""A run's records and which of them are live, across its Parquet parts and its logs.

To *judge* records is to work out which of them are superseded. A commit's parts are judged already.
Only what the logs hold beyond it can supersede more, and a part is opened only if its bounds leave
that possible. In the same way, what an earlier snapshot has judged is taken over, unless the events
since then could supersede some of it.

Corrections apply here. `stats`, `live`, `numbers_within` and what builds on them have keys as they
are shown. Parts, pieces and deletion vectors have them as they were logged.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path

import msgspec
import numpy as np

from runstore import events
from runstore.errors import DamageError, storage_errors, warn
from runstore.history.format import order, stats
from runstore.history.format import rows as rows_
from runstore.history.format.commit import Commit, KeyStats, Part, Score, Span, Summary
from runstore.history.format.parts import PartChecker
from runstore.history.format.payloads import PayloadReader
from runstore.history.format.rows import RECORD_TABLES, Bounds, Ints, RecordTable, Rows
from runstore.history.format.segments import Batch
from runstore.history.state import abridging
from runstore.history.state.corrections import Name
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.resume_rules import Timeline
from runstore.history.state.score_rows import Memory, ScoreRows
from runstore.history.state.summaries import Summaries
from runstore.storage.run_files import Log, RunFiles


@dataclass(frozen=True)
class DeletionVector:
    """What the logs supersede in a part."""

    superseded: Ints  # row numbers
    stats: tuple[KeyStats, ...]  # of what is left
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True, eq=False)
class Piece:
    """Some of the records that are only in the logs, judged and sorted."""

    rows: Rows
    stats: tuple[KeyStats, ...]

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        """The bounds of its live rows, by log."""
        return stats.spans(self.rows)


class Records:
    """The records of one snapshot. Each thing is worked out when it is first asked for."""

    def __init__(
        self,
        files: RunFiles,
        commit: Commit,
        batches: tuple[Batch, ...],
        metadata: RunMetadata,
        checkpoint_steps: list[int],
        checker: PartChecker,
        rank: int | None = None,
    ) -> None:
        """With `rank`, there are only that rank's records, as there must be in `batches`."""
        self._rank = rank
        self._files, self._commit, self.batches = files, commit, batches
        self._metadata, self._steps, self._checker = metadata, checkpoint_steps, checker
        self._names = metadata.key_names
        self.summaries = Summaries(files.folder, commit, metadata.attached, checker)
        self._stored: dict[RecordTable, list[Summary]] = {}  # of what is live in the parts
        self._scoring: Memory = {}
        self._pieces: dict[RecordTable, list[Piece]] | None = None
        self._last_read: tuple[object, Rows] | None = None  # some row groups of a part

    def go_on_from(self, earlier: "Records") -> None:
        """Judge only the batches that `earlier` lacks, if they leave the rest as it was."""
        timelines = self._timelines
        if earlier._pieces is None or not all(
            timelines[rank].is_like(timeline) for rank, timeline in earlier._timelines.items()
        ):
            return
        added = self.batches[len(earlier.batches) :]
        new = {table: rows_.from_batches(added, table) for table in RECORD_TABLES}
        newer = {rank: [self._of_rank(rows, rank) for rows in new.values()] for rank in timelines}
        if not all(timelines[rank].all_stand(rows) for rank in newer for rows in newer[rank]):
            return
        judged: list[Part | DeletionVector | Piece] = [
            *(earlier.deletion_vectors.get(part.name, part) for part in self._commit.parts),
            *(piece for pieces in earlier.pieces.values() for piece in pieces),
        ]
        if not any(self._may_change(some, newer) for some in judged):
            self.deletion_vectors, self._scoring = earlier.deletion_vectors, earlier._scoring
            self._stored = earlier._stored
            self._pieces = {t: self._with(earlier.pieces[t], new[t], t) for t in RECORD_TABLES}

    @property
    def pieces(self) -> dict[RecordTable, list[Piece]]:
        """The records that are only in the logs."""
        if self._pieces is None:
            self._pieces = {
                t: self._with([], self._judged(self._logged[t]), t) if self.batches else []
                for t in RECORD_TABLES
            }
        return self._pieces

    @cached_property
    def fresh(self) -> dict[RecordTable, Rows]:
        """The records that are only in the logs, as one sorted whole for each table."""
        return {t: _joined([piece.rows for piece in own], t) for t, own in self.pieces.items()}

    @cached_property
    def deletion_vectors(self) -> dict[str, DeletionVector]:
        """What the logs supersede, by the part's name. A damaged part keeps no live record."""
        deletion_vectors = {}
        for table in RECORD_TABLES:
            for part in filter(self._may_lose_rows, self.parts(table)):
                if self.error_in(part):
                    deletion_vectors[part.name] = DeletionVector(np.empty(0, np.int64), ())
                    continue
                stored = self._read(part, table)
                left = self._judged(stored)
                if len(superseded := np.flatnonzero(stored.live & ~left.live)):
                    vector = DeletionVector(superseded, self.summarise(left), stats.spans(left))
                    deletion_vectors[part.name] = vector
        return deletion_vectors

    @cached_property
    def stats(self) -> dict[RecordTable, dict[tuple[str, int], KeyStats]]:
        """The whole run's summary in each table, by key and rank."""
        return {t: stats.merge(map(self._shown_stats, self._summaries(t))) for t in RECORD_TABLES}

    @cached_property
    def logged_keys(self) -> set[str]:
        """The keys that have live records, as they were logged. Hidden ones are among them."""
        return self._keys["metrics"] | self._keys["values"]

    def summarise(self, rows: Rows) -> tuple[KeyStats, ...]:
        """Summarise sorted rows of this run by key, rank and stream."""
        return stats.key_stats(rows, self._metadata.attached)

    def places(self, rows: Rows) -> order.Places:
        """Say where and when records were logged, for putting them in order."""
        return order.Places.of(rows, self._metadata.attached)

    @cached_property
    def mixed_keys(self) -> set[str]:
        """The logged keys that one rank has in more than one stream, with their synonyms."""
        if not self._metadata.attached:
            return set()
        every = chain(*map(self._summaries, RECORD_TABLES))
        streams = {(self._names.of(s.key), s.rank, s.stream) for some in every for s in some}
        mixed = (name for (name, _), count in Counter(s[:2] for s in streams).items() if count > 1)
        return {key for name in mixed for key in self._names.logged_as(name)}

    def top_step(self, rank: int | None = None, *, as_logged: bool = False) -> int | None:
        """Return the highest live step, of one rank or of any. `as_logged` counts hidden keys."""
        summaries = chain(*map(self._summaries, RECORD_TABLES))
        every = chain.from_iterable(summaries if as_logged else map(self._shown_stats, summaries))
        return max((s.top_step for s in every if rank in (None, s.rank)), default=None)

    @cached_property
    def scores(self) -> dict[int, Score]:
        """The objective's latest live value at each step that has a checkpoint."""
        return self.scores_at(self._steps)

    def scores_at(self, steps: list[int]) -> dict[int, Score]:
        """Like `scores`, but it may leave out all other steps than these."""
        objective = self._metadata.logged_objective
        if not (objective and steps):
            return {}
        # Between an evaluator's value and the training's, earlier versions chose wrongly.
        if not self.batches and objective.key not in self.mixed_keys:
            return self._commit.scores
        scores = self.objective_at(steps)
        if self._commit.scored_by in self._names.synonyms(objective.key) and (
            self._commit.damage or any(map(self.error_in, self.parts("metrics")))
        ):
            # What cannot be read now is no evidence against the scores that it gave.
            return {s: self._commit.scores[s] for s in steps if s in self._commit.scores} | scores
        return scores

    def objective_at(self, steps: list[int], rank: int | None = None) -> dict[int, Score]:
        """Look up the objective's latest live value at these steps.

        The values are those of `rank` if it has logged the key, or else of the lowest that has.
        If that may have handed the key over, higher ranks give the steps that it lacks.
        """
        objective = self._metadata.logged_objective
        key = self._names.shown(objective.key) if objective else None
        if not (ranks := [of_rank for name, of_rank in self.stats["metrics"] if name == key]):
            return {}
        if rank is not None and rank in ranks:
            ranks = [rank]
        elif not self._metadata.may_hand_over(min(ranks)):
            ranks = [min(ranks)]
        scores: dict[int, Score] = {}
        for each in sorted(ranks):
            if lacking := [step for step in steps if step not in scores]:
                scores |= self._values_at(key, each, lacking)
        return scores

    def live(
        self,
        table: RecordTable,
        key: str | None = None,
        kept: ScoreRows | None = None,
        *,
        steps: Collection[int] | None = None,
    ) -> Iterator[Rows]:
        """Yield the live records, or those of one key or of some steps, a part at a time.

        A damaged part is left out, with a warning. With `kept`, a part may give only the rows that
        it selects.
        """
        for logged in [None] if key is None else self._names.logged_as(Name(key)):
            yield from map(self._shown, self.live_as_logged(table, logged, kept, steps=steps))

    def live_as_logged(
        self,
        table: RecordTable,
        key: str | None = None,
        kept: ScoreRows | None = None,
        *,
        steps: Collection[int] | None = None,
    ) -> Iterator[Rows]:
        """Like `live`, but with the keys as they were logged, hidden ones too."""

        def at_steps(rows: Rows) -> Rows:
            return rows if steps is None else rows.take(np.isin(rows.step, list(steps)))

        payloads = PayloadReader()
        for part in self.parts(table):
            if not self._may_hold(part, table, key, steps):
                continue
            if kept and key and (rows := kept.recall(part.name, key)) is not None:
                yield at_steps(rows)
            elif error := self.error_in(part):
                warn(str(error))
            else:
                rows = self.judged_rows(part, table, key, payloads)
                rows = rows.take(rows.live)
                if kept and key:
                    kept.remember(part.name, key, rows)
                yield at_steps(rows)
        for piece in self.pieces[table]:
            rows = piece.rows if key is None else piece.rows.with_key(key)
            yield at_steps(rows.take(rows.live))

    def numbers_within(self, bounds: Bounds) -> Iterator[Rows]:
        """Yield one log's numbers within the bounds, superseded or not. Damaged parts are left out.

        `bounds` has the rank, the attempt and the seq, and may have other columns.
        """
        cursor = self._commit.cursor_by_log.get(Log(bounds["rank"][0], bounds["attempt"][0]))
        for part in self.parts("metrics") if cursor and cursor.seq > bounds["seq"][0] else ():
            from runstore.history.format import parquet

            groups: tuple[int, ...] = ()
            with suppress(OSError, ValueError):  # its footer is read before its hash is checked
                groups = parquet.groups_within(self.path_of(part), bounds)
            if groups and not self.error_in(part):
                if not self._last_read or self._last_read[0] != (part.name, groups):
                    rows = self._read(part, "metrics", groups=groups)
                    self._last_read = (part.name, groups), rows
                yield self._shown(self._last_read[1].within(bounds))
        yield self._shown(self._logged["metrics"].within(bounds))

    def payloads(self, without: Collection[str] = ()) -> Iterator[str]:
        """Yield the JSON of every event that has a key, superseded too.

        It raises if a part cannot be read, unless that is named in `without`.
        """
        from runstore.history.format import parquet

        control_events = {(e.rank, e.attempt, e.seq) for e in self._commit.control_events}
        for part in self._commit.parts:
            if part.table == "metrics" or part.name in without:
                continue
            if error := self.error_in(part):
                raise error
            with storage_errors(f"read {self.path_of(part)}"):
                table = parquet.read_table(self.path_of(part), part.table)
            names = "rank", "attempt", "seq", "type", "payload"
            for *place, kind, payload in zip(*(table[n].to_pylist() for n in names), strict=True):
                if tuple(place) not in control_events and kind not in abridging.TYPES:
                    yield payload
        for batch in self.batches:
            yield from (events.body_to_json(entry.body) for entry, _ in batch.keyed)

    def notes(self) -> Iterator[events.Event | None]:
        """Yield the events with a key and no step, in the order of each log."""
        from runstore.history.format import parquet

        for part in self.parts("events"):
            if error := self.error_in(part):
                warn(str(error))
                continue
            with storage_errors(f"read {self.path_of(part)}"):
                payloads = parquet.read_table(self.path_of(part), "events")["payload"].to_pylist()
            yield from (e for e in map(events.from_json, payloads) if hasattr(e, "key"))
        for batch in self.batches:
            yield from (events.decode(e.body) for e, head in batch.keyed if head.step is None)

    def judged_rows(
        self,
        part: Part,
        table: RecordTable,
        key: str | None = None,
        payloads: PayloadReader | None = None,
    ) -> Rows:
        """Read a part's records, or those of one key, with `live` as of this snapshot."""
        rows = self._read(part, table, key, payloads)
        return self._judged(rows) if part.name in self.deletion_vectors else rows

    def parts(self, table: str) -> list[Part]:
        """List the commit's parts of one table."""
        return self._commit.parts_of(table)

    def path_of(self, part: Part) -> Path:
        """Return the path of a part's file."""
        return self._files.folder / part.name

    def error_in(self, part: Part) -> DamageError | None:
        """Return the error that says why a part cannot be read, or None if it is valid."""
        return self._checker.error_in(str(self.path_of(part)), part)

    def _values_at(self, key: str | None, rank: int, steps: list[int]) -> dict[int, Score]:
        near = ScoreRows(rank, steps, self._scoring)
        pieces = list(map(near.select, self.live("metrics", key, near)))
        every = rows_.concat(pieces, "metrics")
        last = every.take(order.latest(self.places(every), by=[every.step]))
        columns = (last.step, self.places(last).stream, last.value, last.attempt, last.seq)
        scores, below, wanted = {}, None, set(steps)
        for step, stream, value, attempt, seq in zip(*(c.tolist() for c in columns), strict=True):
            if step in wanted:
                scores[step] = Score(value, rank, attempt, seq, below)
            has_checkpoint = bisect_left(self._steps, step) < bisect_right(self._steps, step)
            below = None if has_checkpoint or stream else (attempt, seq)
        return scores

    def _may_hold(
        self, part: Part, table: RecordTable, key: str | None, steps: Collection[int] | None
    ) -> bool:
        """Whether a part may have live records of a key at these steps. None stands for any."""
        if key is not None:
            if key not in (
                self._keys[table] if part.stats is None else (s.key for s in part.stats)
            ):
                return False
        return any(
            steps is None or any(span.min_step <= step <= span.max_step for step in steps)
            for span in part.spans
            if self._rank in (None, span.rank)
        )

    @cached_property
    def _keys(self) -> dict[RecordTable, set[str]]:
        return {t: {s.key for some in self._summaries(t) for s in some} for t in RECORD_TABLES}

    def _summaries(self, table: RecordTable) -> list[Summary]:
        if table not in self._stored:
            left = {name: vector.stats for name, vector in self.deletion_vectors.items()}
            stored = self.summaries.live(table, left)
            if self._rank is not None:
                stored = [tuple(s for s in some if s.rank == self._rank) for some in stored]
            self._stored[table] = stored
        return [*self._stored[table], *(piece.stats for piece in self.pieces[table])]

    def _shown(self, rows: Rows) -> Rows:
        return rows.renamed(self._names.shown).sorted() if self._names else rows

    def _shown_stats(self, some: tuple[KeyStats, ...]) -> tuple[KeyStats, ...]:
        if not self._names:
            return some
        named = ((self._names.shown(summary.key), summary) for summary in some)
        return tuple(msgspec.structs.replace(s, key=key) for key, s in named if key is not None)

    def _may_lose_rows(self, part: Part) -> bool:
        return bool(self.batches and part.spans) and self._may_change(part, self._newer)

    def _may_change(
        self, some: Part | DeletionVector | Piece, newer: dict[int, list[Rows]]
    ) -> bool:
        keys = None if some.stats is None else sorted({summary.key for summary in some.stats})
        by_rank = groupby(some.spans, lambda span: span.rank)
        return any(
            self._timelines[rank].may_supersede(list(spans), keys, newer[rank])
            for rank, spans in by_rank
            if self._rank in (None, rank)
        )

    def _with(self, pieces: list[Piece], new: Rows, table: RecordTable) -> list[Piece]:
        """Add rows to pieces. Each stays over twice the next, so they are few and seldom merged."""
        if not len(new):
            return pieces
        kept, merged = list(pieces), [new]
        while kept and len(kept[-1].rows) <= 2 * sum(map(len, merged)):
            merged.insert(0, kept.pop().rows)
        rows = rows_.concat(merged, table).sorted()
        return [*kept, Piece(rows, self.summarise(rows))]

    def _read(
        self,
        part: Part,
        table: RecordTable,
        key: str | None = None,
        payloads: PayloadReader | None = None,
        groups: Sequence[int] | None = None,
    ) -> Rows:
        from runstore.history.format import parquet  # loads PyArrow, which most resumes do not need

        with storage_errors(f"read {(path := self.path_of(part))}"):
            if self._rank is None:
                return parquet.read_rows(path, table, key, groups, payloads)
            return parquet.read_rank(path, table, self._rank, key, groups, payloads)

    @cached_property
    def _logged(self) -> dict[RecordTable, Rows]:
        return {table: rows_.from_batches(self.batches, table) for table in RECORD_TABLES}

    @cached_property
    def _timelines(self) -> dict[int, Timeline]:
        ranks = self._metadata.ranks if self._rank is None else [self._rank]
        return {rank: Timeline(self._metadata, rank) for rank in ranks}

    @cached_property
    def _newer(self) -> dict[int, list[Rows]]:
        return {
            rank: [self._of_rank(rows, rank) for rows in self._logged.values()]
            for rank in self._timelines
        }

    def _of_rank(self, rows: Rows, rank: int) -> Rows:
        return rows if len(self._timelines) == 1 else rows.take(rows.rank == rank)

    def _judged(self, rows: Rows) -> Rows:
        live = rows.live.copy()
        for rank, timeline in self._timelines.items():
            if (gone := timeline.superseded(self._of_rank(rows, rank), self._newer[rank])).any():
                live[rows.rank == rank] &= ~gone
        return replace(rows, live=live)


def _joined(pieces: list[Rows], table: RecordTable) -> Rows:
    return pieces[0] if len(pieces) == 1 else rows_.concat(pieces, table).sorted()
