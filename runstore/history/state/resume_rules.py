"""What a resume does to history. The six rules are defined here and nowhere else.

1. When an attempt starts, every live record becomes replaceable.
2. A new record supersedes the replaceable records with its key, rank and step.
3. Restoring a checkpoint at step S: records from before the checkpoint() call are replaceable
   only if they were at that call. Of the later ones, those above S are superseded and the
   rest become replaceable. Checkpoints above S are superseded.
4. Restoring when there is no checkpoint supersedes all records of earlier attempts.
5. Rewinding to S supersedes all above S, and makes the rest replaceable.
6. Superseded is for good.

A rank that a smaller job no longer has is restored and rewound along with rank 0. Keys that a
correction has given one name count as one key.

The events that apply these rules, and the calls of the checkpoints that were restored, are
*boundaries*, which cut one rank's history into *epochs*. The rules treat all records of an epoch
alike but for their step. So replaying the boundaries alone gives a plan, and the plan judges any
records, in any order, without replaying them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runstore.events import Event, Position, Restored, Rewound
from runstore.history.format.commit import Span
from runstore.history.format.rows import Ints, Mask, Rows
from runstore.history.state.attempts import Attempt
from runstore.history.state.metadata import RunMetadata

_BELOW_ALL, _ABOVE_ALL = np.iinfo(np.int64).min, np.iinfo(np.int64).max


@dataclass(frozen=True)
class _Boundary:
    """A position in a rank's logs at which one epoch ends and the next begins."""

    at: Position  # records from here on come after it
    event: Restored | Rewound | None = None
    starts: bool = False  # an attempt; with neither, it is the call of a restored checkpoint
    seen: tuple[Position, ...] = ()


@dataclass(frozen=True)
class _Plan:
    """What the rules have made of each epoch, for one group of keys."""

    ceiling: Ints  # by epoch: its records above this step are superseded
    replaces: Mask  # [later, earlier]: the earlier epoch is replaceable during the later


class Timeline:
    """Applies the rules to one rank's records. Epoch e lies between boundaries e - 1 and e."""

    def __init__(self, metadata: RunMetadata, rank: int) -> None:
        attempts = metadata.of_rank(rank)
        self._attempts = {attempt.log.attempt: attempt for attempt in attempts}
        self._boundaries = _boundaries_of(attempts, metadata.in_absence.get(rank, ()))
        self._names = metadata.key_names
        self._keyed = [
            self._with_synonyms(boundary.event.keys)
            for boundary in self._boundaries
            if isinstance(boundary.event, Rewound) and boundary.event.keys is not None
        ]
        self._plans: dict[tuple[bool, ...], _Plan] = {}

    def superseded(self, rows: Rows, newer: Sequence[Rows]) -> Mask:
        """Return which of `rows` the boundaries supersede, or the records in `newer` replace."""
        gone = self._fenced(rows)
        if len(self._boundaries) == 1 or not len(rows):
            return gone
        epoch = self._epochs(rows.attempt, rows.seq)
        for plan, keys in self._plans_for(rows.keys):
            gone |= keys[rows.key] & (rows.step > plan.ceiling[epoch])
            for later_epoch, later in self._by_epoch(newer):
                suspects = np.flatnonzero(plan.replaces[later_epoch][epoch] & ~gone)
                suspects = suspects[keys[rows.key[suspects]]]
                if len(suspects):
                    gone[suspects] = _logged_again(*map(self._joined, (rows.take(suspects), later)))
        return gone

    def is_like(self, other: "Timeline") -> bool:
        """Whether it judges the records of the other's attempts as the other does."""
        return (self._boundaries, self._names) == (other._boundaries, other._names) and all(
            (own := self._attempts.get(number)) is not None
            and (own.fence, own.attached) == (attempt.fence, attempt.attached)
            for number, attempt in other._attempts.items()
        )

    def all_stand(self, rows: Rows) -> bool:
        """Whether the rows come after the last boundary, so that nothing has superseded them."""
        epochs = self._epochs(rows.attempt, rows.seq)
        return bool((epochs == len(self._boundaries)).all() and not self._fenced(rows).any())

    def may_supersede(self, span: Span, keys: list[str] | None, newer: Sequence[Rows]) -> bool:
        """Whether `superseded` may find any record within `span`. False is always certain.

        `keys` are those of the records, or None if they may be any.
        """
        if keys is None:  # those that a rewind names, and one that none does
            keys = ["", *(key for named in self._keyed for key in named)]
        fence = self._attempts[span.attempt].fence
        if fence is not None and span.last_seq >= fence:
            return True
        first, last = np.searchsorted(
            self._bounds(span.attempt), [span.first_seq, span.last_seq], side="right"
        )
        epochs = slice(first, last + 1)
        for plan, _ in self._plans_for(keys):
            if span.max_step > plan.ceiling[epochs].min():
                return True
            if plan.replaces[:, epochs].any() and any(
                plan.replaces[epoch, epochs].any()
                and ((later.step >= span.min_step) & (later.step <= span.max_step)).any()
                for epoch, later in self._by_epoch(newer)
            ):
                return True
        return False

    def _joined(self, rows: Rows) -> Rows:
        return rows.renamed(self._names.representative) if self._names else rows

    def _with_synonyms(self, keys: Sequence[str]) -> frozenset[str]:
        if not self._names:
            return frozenset(keys)
        return frozenset(synonym for key in keys for synonym in self._names.synonyms(key))

    def _replay(self, key: str) -> _Plan:
        count, synonyms = len(self._boundaries) + 1, self._with_synonyms([key])
        ceiling = np.full(count, _ABOVE_ALL)
        replaces = np.zeros((count, count), bool)
        began: dict[Position, int] = {}  # the epoch that began with a restored checkpoint's call
        attempt_began = 0
        for now, boundary in enumerate(self._boundaries, start=1):
            event = boundary.event
            replaces[now] = replaces[now - 1]
            if boundary.starts:  # rule 1
                replaces[now, :now] = True
                attempt_began = now
            elif event is None:
                began[boundary.at] = now
            elif isinstance(event, Restored) and event.checkpoint is None:  # rule 4
                ceiling[:attempt_began] = _BELOW_ALL
            elif isinstance(event, Restored) or event.keys is None or synonyms & {*event.keys}:
                since = 0  # rule 5
                if isinstance(event, Restored) and event.mark in began:  # rule 3
                    since = began[event.mark]
                    replaces[now] = replaces[since]
                replaces[now, since:now] = True
                ceiling[since:now] = np.minimum(ceiling[since:now], event.step)  # rule 6
        return _Plan(ceiling, replaces)

    def _plans_for(self, keys: list[str]) -> Iterator[tuple[_Plan, Mask]]:
        """Yield a plan for each group of keys that the same rewinds name, with a mask of them."""
        groups = [tuple(key in named for named in self._keyed) for key in keys]
        for group, key in dict(zip(groups, keys, strict=True)).items():
            if group not in self._plans:
                self._plans[group] = self._replay(key)
            yield self._plans[group], np.array([other == group for other in groups])

    def _bounds(self, attempt: int) -> Ints:
        """Return, for each boundary, the first seq of this attempt that comes after it."""
        if self._attempts[attempt].attached:
            # It runs beside the others, so each boundary notes how much of it came before.
            seen = [
                next((at.seq for at in boundary.seen if at.attempt == attempt), 0)
                for boundary in self._boundaries
            ]
            return np.maximum.accumulate(np.array(seen, np.int64))
        return np.array(
            [
                at.seq if at.attempt == attempt else 0 if at.attempt < attempt else _ABOVE_ALL
                for at in (boundary.at for boundary in self._boundaries)
            ],
            np.int64,
        )

    def _epochs(self, attempts: Ints, seqs: Ints) -> Ints:
        epochs = np.empty(len(seqs), np.int32)
        for attempt in np.flatnonzero(np.bincount(attempts)).tolist():
            own = attempts == attempt
            epochs[own] = np.searchsorted(self._bounds(attempt), seqs[own], side="right")
        return epochs

    def _by_epoch(self, pieces: Sequence[Rows]) -> Iterator[tuple[int, Rows]]:
        for rows in pieces:
            epochs = self._epochs(rows.attempt, rows.seq)
            counted = ~self._fenced(rows)
            for epoch in np.flatnonzero(np.bincount(epochs[counted])).tolist():
                yield epoch, rows.take(counted & (epochs == epoch))

    def _fenced(self, rows: Rows) -> Mask:
        late = np.zeros(len(rows), bool)
        for number, attempt in self._attempts.items():
            if attempt.fence is not None:
                late |= (rows.attempt == number) & (rows.seq >= attempt.fence)
        return late


def _boundaries_of(
    attempts: Sequence[Attempt], in_absence: Sequence[tuple[int, Restored | Rewound]]
) -> list[_Boundary]:
    boundaries, marks = [], set()
    for attempt in attempts:
        if attempt.attached:
            continue
        number = attempt.log.attempt
        seen = attempt.started.seen if attempt.started else ()
        boundaries.append(_Boundary(Position(number, 0), starts=True, seen=seen))
        for seq, event in attempt.rewinds:
            boundaries.append(_Boundary(Position(number, seq), event, seen=event.seen))
            if isinstance(event, Restored) and event.mark:
                marks.add(event.mark)
    for number, event in in_absence:  # as if the rank had started again, only to do that
        end = Position(number, int(_ABOVE_ALL))
        boundaries += [_Boundary(end, starts=True), _Boundary(end, event)]
        if isinstance(event, Restored) and event.mark:
            marks.add(event.mark)
    # The sort is stable, so a call comes before the event that stands at its mark.
    return sorted([*map(_Boundary, marks), *boundaries], key=lambda boundary: boundary.at)


def _logged_again(rows: Rows, later: Rows) -> Mask:
    """Return which of `rows` have the key and step of one in `later` (rule 2)."""
    key = later.recoded(rows.keys).astype(np.int64)
    steps, step = np.unique(later.step, return_inverse=True)
    place = np.minimum(np.searchsorted(steps, rows.step), len(steps) - 1)
    pairs = rows.key.astype(np.int64) * len(steps) + place
    again: Mask = (steps[place] == rows.step) & np.isin(pairs, key * len(steps) + step)
    return again


def checkpoint_cut(event: Event) -> int | None:
    """Return the step above which an event supersedes checkpoints (rules 3 to 5), if it does."""
    if isinstance(event, Restored):
        return event.step if event.checkpoint else int(_BELOW_ALL)
    return event.step if isinstance(event, Rewound) and event.keys is None else None
