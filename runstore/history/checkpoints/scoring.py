"""A checkpoint's score, and which score is better.

The score is the first of these that there is:

1. The score that `checkpoint()` was given.
2. The objective's latest value at the checkpoint's step.
3. The objective's value in the `log()` call just before, which is its *nearby* score.

The first and third are stored as bare numbers. They are values of the key that was the objective
when the checkpoint was saved, and count only while that key is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from runstore.events import Objective, Position
from runstore.history.format.commit import Score
from runstore.history.state.snapshot import Snapshot
from runstore.storage.run_files import Log

if TYPE_CHECKING:
    from runstore.history.state.assembly import AssembledCheckpoint, Shard


def cost(score: float | None, objective: Objective | None) -> float | None:
    """Turn a score into a number for which lower is better, or None if it cannot be best."""
    if score is None or math.isnan(score):
        return None
    return score if objective and objective.mode == "min" else -score


class Nearby:
    """Gives out nearby scores in a writer. One call scores one step: the first saved after it."""

    def __init__(self) -> None:
        self._scored: tuple[object, int] | None = None  # a call, and the step that it scores

    def score(self, step: int, call: object, logged_at: int, value: float | None) -> float | None:
        """Return the nearby score of a save at `step`, from the last log() call before it."""
        if self._scored is None or self._scored[0] is not call:
            self._scored = call, step
        return value if logged_at != step == self._scored[1] else None


class Scorer:
    """Works out the scores of one run's checkpoints, by the objective that it has now."""

    def __init__(self, run: Snapshot) -> None:
        self._run, self._objective = run, run.metadata.objective

    def scores(self, checkpoints: list[AssembledCheckpoint]) -> list[float | None]:
        """Return the scores of checkpoints that are saved."""
        steps = [saved.leader.event.step for saved in checkpoints]
        logged = cache(lambda: self._run.scored.records.scores_at(steps))
        return [
            self._choose(step, *self.stored(saved), logged, saved.leader)
            for step, saved in zip(steps, checkpoints, strict=True)
        ]

    def score_if_saved(
        self, step: int, given: float | None, nearby: float | None, rank: int
    ) -> float | None:
        """Return the score that a checkpoint would have, if `rank` saved it now.

        A rank goes by its own values if it has any, since rank 0 may not have got to this step.
        """

        def by_step() -> dict[int, Score]:
            run = self._run if self._run.has_objective(rank) else self._run.scored
            return run.records.objective_at([step], rank)

        return self._choose(step, given, nearby, by_step)

    def is_provisional(self, saved: AssembledCheckpoint) -> bool:
        """Whether it has a nearby score, which a value at its own step may yet override."""
        given, nearby = self.stored(saved)
        return given is None and nearby is not None

    def was_judged_otherwise(self, saved: AssembledCheckpoint) -> bool:
        """Whether it was saved for another objective, by which it may be the best."""
        then = self._objective_of(saved.leader)
        return then != self._objective and (then is not None or saved.score is not None)

    def _choose(
        self,
        step: int,
        given: float | None,
        nearby: float | None,
        by_step: Callable[[], dict[int, Score]],
        leader: Shard | None = None,
    ) -> float | None:
        if given is not None:
            return given
        if (logged := by_step().get(step)) is None:
            return nearby
        if leader and self._is_on_another_axis(logged, leader, nearby is not None):
            return nearby
        return logged.value

    def stored(self, saved: AssembledCheckpoint) -> tuple[float | None, float | None]:
        """Return its given and its nearby score, if they are of the objective's key."""
        then, now = self._objective_of(saved.leader), self._objective
        if (then and then.key) != (now and now.key):
            return None, None
        return saved.score, saved.leader.event.nearby_score

    def _objective_of(self, leader: Shard) -> Objective | None:
        return self._run.metadata.objectives[Log(0, leader.at.attempt)]

    def _is_on_another_axis(self, logged: Score, leader: Shard, has_nearby: bool) -> bool:
        """Whether the objective only counted its way up to this step, long after the checkpoint.

        With the objective by epoch and checkpoints by batch, the value of epoch 20 is no score for
        the checkpoint at batch 20. The sign is that training was evaluated again in between.
        """
        at, assembly = Position(logged.attempt, logged.seq), self._run.assembly
        if self._run.scored.metadata.attempts[Log(logged.rank, logged.attempt)].attached:
            return False
        if has_nearby and assembly.has_mark_between(leader.mark, at, nearby=True):
            return True
        # A lower step that has no checkpoint cannot have been evaluated after the fact. It may be
        # an evaluation that lags a little, unless another checkpoint came first.
        if logged.rank or not (logged.below and leader.mark <= Position(*logged.below) < at):
            return False
        return has_nearby or assembly.has_mark_between(leader.mark, at)
