"""The overlap of a resume: the numbers that were logged both before it and after it.

A resume is compared with the training that saved its checkpoint and went on unbroken. An earlier
resume from the same checkpoint would not do, since it has the same mistakes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from runstore.events import Position, Restored, Rewound
from runstore.history.checkpoints.verdicts import Comparison, is_of_the_machine
from runstore.history.format.rows import Bounds, Rows, concat
from runstore.history.state.attempts import Attempt
from runstore.history.state.corrections import Name
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.snapshot import Snapshot
from runstore.values.config.plain import leaves, news

MAX_NUMBERS = 50_000  # the first so many of an overlap are compared

_LEAST, _MOST = -(2**63), 2**63 - 1


@dataclass(frozen=True, eq=False)
class Stretch:
    """Unbroken training: one log from its start, a restore or a rewind, until the next of those."""

    attempt: Attempt
    first: int  # seq
    last: int
    began_by: Restored | Rewound | None  # None if the training began afresh

    @property
    def at(self) -> Position:
        """Where it starts in its rank's logs."""
        return Position(self.attempt.log.attempt, self.first)

    @property
    def is_over(self) -> bool:
        """Whether it is certain that nothing more will be logged in it."""
        return self.last < _MOST or self.attempt.ended is not None

    def bounds(self, **others: tuple[int, int]) -> Bounds:
        """Return the bounds of its records, with `others` in addition or in their place."""
        rank, number = self.attempt.log
        own = {"rank": (rank, rank), "attempt": (number, number), "seq": (self.first, self.last)}
        return own | others


def is_resume(event: Restored | Rewound) -> bool:
    """Whether training goes on from a checkpoint after this event, and not from the beginning."""
    return event.checkpoint is not None if isinstance(event, Restored) else event.step > 0


def stretches_of(metadata: RunMetadata, rank: int) -> list[Stretch]:
    """Cut a rank's training into stretches, in order."""
    stretches = []
    for attempt in (each for each in metadata.trainings if each.log.rank == rank):
        starts: dict[int, Restored | Rewound | None] = {0: None}
        for seq, event in attempt.rewinds:
            if isinstance(event, Restored) or event.keys is None:
                starts[seq] = event if is_resume(event) else None
        ends = [*list(starts)[1:], attempt.fence or _MOST + 1]
        for (first, began_by), end in zip(starts.items(), ends, strict=True):
            stretches.append(Stretch(attempt, first, end - 1, began_by))
    return stretches


def resumes_of(run: Snapshot, rank: int) -> Iterator["Resume"]:
    """Yield a rank's restores of a checkpoint and its rewinds, in order."""
    stretches = stretches_of(run.metadata, rank)
    for index, stretch in enumerate(stretches):
        if stretch.began_by:
            yield Resume(run, stretch, stretch.began_by, stretches[:index])


@dataclass(frozen=True, eq=False)
class Resume:
    """One rank's restore or rewind, with the stretch that it began."""

    run: Snapshot
    stretch: Stretch
    event: Restored | Rewound
    earlier: list[Stretch]

    def comparison(self) -> Comparison:
        """Return a comparison that has the numbers from before the resume, and none from after."""
        unbroken, rows = self._before
        accelerated = self.event.accelerated
        if accelerated is None:
            attempts = (each.attempt for each in (unbroken, self.stretch) if each)
            accelerated = any(each.inspected and each.inspected.gpus for each in attempts)
        return Comparison(self.event.step, _numbers(rows), accelerated)

    def replay(self) -> tuple[Comparison, int]:
        """Compare what has been logged since. Also returns the time of the first such call."""
        comparison = self.comparison()
        if comparison.is_done:
            return comparison, 0
        rows = self._first_numbers(self.stretch.bounds(step=(_LEAST, comparison.top_step)))
        for _, call in groupby(zip(rows.seq, _numbers(rows), strict=True), lambda pair: pair[0]):
            numbers = [number for _, number in call]
            comparison.add(numbers[0][0], {key: value for _, key, value in numbers})
        return comparison, int(rows.time[0]) if len(rows) else 0

    def intended_changes(self, until: int) -> list[str]:
        """Name what the user has changed, up to that time, so that the training has to differ."""
        unbroken, rows = self._before
        if unbroken is None or not len(rows):
            return []
        old, new = (self._config_at(time) for time in (int(rows.time.max()), until))
        changes = [key for key, _ in leaves(news(old, new)) if "resum" not in key.lower()]
        starts = unbroken.attempt.started, self.stretch.attempt.started
        if len({started.world_size for started in starts if started}) > 1:
            changes.append("the world size")
        if isinstance(self.event, Restored) and self.event.new_hyperparameters:
            changes.append("the hyperparameters")
        return changes

    @cached_property
    def _before(self) -> tuple[Stretch | None, Rows]:
        """The stretch that went past the resume's step unbroken, and its numbers from there on."""
        step = self.event.step
        for stretch in reversed(self.earlier):
            if isinstance(self.event, Restored) and (mark := self.event.mark):
                if stretch.at.attempt == mark.attempt and stretch.first <= mark.seq:
                    return stretch, self._since_checkpoint(stretch, mark.seq)
            elif not stretch.began_by or stretch.began_by.step < step:
                rows = self._first_numbers(stretch.bounds(step=(step, _MOST)))
                if len(rows) or stretch.began_by:  # else it is only the start of an attempt
                    return stretch, rows.take(rows.step > step)
        return None, concat([], "metrics")

    def _since_checkpoint(self, stretch: Stretch, mark: int) -> Rows:
        """Return the numbers logged after a checkpoint, and those of its own step.

        A loop that starts one step early logs the latter again. That shows even after a
        preemption, when nothing has followed the checkpoint.
        """
        step = self.event.step
        later = self._first_numbers(stretch.bounds(seq=(mark, stretch.last)))
        own = self._first_numbers(stretch.bounds(seq=(stretch.first, mark - 1), step=(step, step)))
        counts = Counter(
            key for rows in (own, later) for at, key, _ in _numbers(rows) if at == step
        )
        single = [key for key, count in counts.items() if count == 1]
        return concat([own.take(own.recoded(single) >= 0), later], "metrics")

    def _first_numbers(self, bounds: Bounds) -> Rows:
        """Read the first numbers within the bounds, in the order logged, without the machine's."""
        first, names = concat([], "metrics"), self.run.metadata.key_names
        for rows in self.run.records.numbers_within(bounds):
            called = {key: {key, *names.logged_as(Name(key))} for key in rows.keys}
            wanted = [key for key in rows.keys if not any(map(is_of_the_machine, called[key]))]
            both = concat([first, rows.take(rows.recoded(wanted) >= 0)], "metrics")
            first = both.take(np.lexsort([both.key, both.seq])[:MAX_NUMBERS])
        return first

    def _config_at(self, time: int) -> dict[str, object]:
        metadata = self.run.config_history
        entries = (entry for entry, event in metadata.entries if event and event.time <= time)
        return RunMetadata.of(metadata.attempts, entries, metadata).logged_config


def _numbers(rows: Rows) -> Iterator[tuple[int, str, float]]:
    keys = map(rows.keys.__getitem__, rows.key.tolist())
    return zip(rows.step.tolist(), keys, rows.value.tolist(), strict=True)
