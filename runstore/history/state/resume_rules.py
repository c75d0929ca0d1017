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

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import accumulate
from operator import or_
from typing import NamedTuple

import numpy as np

from runstore.events import Event, Position, Restored, Rewound
from runstore.history.format.commit import Span
from runstore.history.format.rows import Ints, Mask, Rows
from runstore.history.state.attempts import Attempt
from runstore.history.state.metadata import RunMetadata

_BELOW_ALL, _ABOVE_ALL = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class _Boundary(NamedTuple):
    """A position in a rank's logs at which one epoch ends and the next begins."""

    at: Position  # records from here on come after it
    event: Restored | Rewound | None = None
    starts: bool = False  # an attempt; with neither, it is the call of a restored checkpoint
    seen: tuple[Position, ...] = ()


@dataclass(frozen=True)
class _Plan:
    """What the rules have made of each epoch, for one group of keys."""

    ceiling: Ints  # by epoch: its records above this step are superseded
    replaces: list[int]  # by epoch, a bit for each earlier one that is replaceable during it

    @cached_property
    def ever_replaced(self) -> int:
        """A bit for each epoch that is replaceable during any other."""
        return reduce(or_, self.replaces)

    def replaced_in(self, epoch: int) -> Mask:
        """Return which epochs are replaceable during this one."""
        bits = self.replaces[epoch].to_bytes(len(self.replaces) // 8 + 1, "little")
        return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(bool)


class Timeline:
    """Applies the rules to one rank's records. Epoch e lies between boundaries e - 1 and e."""

    def __init__(self, metadata: RunMetadata, rank: int) -> None:
        attempts = metadata.of_rank(rank)
        self._attempts = {attempt.log.attempt: attempt for attempt in attempts}
        self._boundaries = _boundaries_of(attempts, metadata.in_absence.get(rank, ()))
        self._numbers = [boundary.at.attempt for boundary in self._boundaries]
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
                suspects = np.flatnonzero(plan.replaced_in(later_epoch)[epoch] & ~gone)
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

    def may_supersede(
        self, spans: Sequence[Span], keys: list[str] | None, newer: Sequence[Rows]
    ) -> bool:
        """Whether `superseded` may find any record within the spans. False is always certain.

        `keys` are those of the records, or None if they may be any.
        """
        if keys is None:  # those that a rewind names, and one that none does
            keys = ["", *(key for named in self._keyed for key in named)]
        plans = [plan for plan, _ in self._plans_for(keys)]
        later = cache(lambda: [(at, np.unique(rows.step)) for at, rows in self._by_epoch(newer)])
        for span in spans:
            fence = self._attempts[span.attempt].fence
            if fence is not None and span.last_seq >= fence:
                return True
            first, last = (self._epoch(span.attempt, s) for s in (span.first_seq, span.last_seq))
            epochs = _bits(first, last + 1)
            for plan in plans:
                if span.max_step > min(plan.ceiling[first : last + 1].tolist()):
                    return True
                if plan.ever_replaced & epochs and any(
                    plan.replaces[epoch] & epochs
                    and bisect_left(steps, span.min_step) < bisect_right(steps, span.max_step)
                    for epoch, steps in later()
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
        replaces = [0] * count
        began: dict[Position, int] = {}  # the epoch that began with a restored checkpoint's call
        attempt_began = 0
        for now, boundary in enumerate(self._boundaries, start=1):
            event = boundary.event
            replaces[now] = replaces[now - 1]
            if boundary.starts:  # rule 1
                replaces[now] = _bits(0, now)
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
                replaces[now] |= _bits(since, now)
                ceiling[since:now] = np.minimum(ceiling[since:now], event.step)  # rule 6
        return _Plan(ceiling, replaces)

    def _plans_for(self, keys: list[str]) -> Iterator[tuple[_Plan, Mask]]:
        """Yield a plan for each group of keys that the same rewinds name, with a mask of them."""
        groups = [tuple(key in named for named in self._keyed) for key in keys]
        for group, key in dict(zip(groups, keys, strict=True)).items():
            if group not in self._plans:
                self._plans[group] = self._replay(key)
            yield self._plans[group], np.array([other == group for other in groups])

    def _bounds(self, attempt: int) -> tuple[int, list[int]]:
        """Return an attempt's first epoch, and the seq at which each of its later ones begins."""
        if self._attempts[attempt].attached:
            # It runs beside the others, so each boundary notes how much of it came before.
            seen = (
                next((at.seq for at in boundary.seen if at.attempt == attempt), 0)
                for boundary in self._boundaries
            )
            return 0, list(accumulate(seen, max))
        first, stop = (bisect_right(self._numbers, number) for number in (attempt - 1, attempt))
        return first, [boundary.at.seq for boundary in self._boundaries[first:stop]]

    def _epoch(self, attempt: int, seq: int) -> int:
        first, seqs = self._bounds(attempt)
        return first + bisect_right(seqs, seq)

    def _epochs(self, attempts: Ints, seqs: Ints) -> Ints:
        epochs = np.empty(len(seqs), np.int32)
        for attempt in np.flatnonzero(np.bincount(attempts)).tolist():
            own, (first, bounds) = attempts == attempt, self._bounds(attempt)
            epochs[own] = first + np.searchsorted(np.array(bounds, np.int64), seqs[own], "right")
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


def _bits(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)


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
