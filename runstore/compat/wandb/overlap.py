"""Superseding what a resumed run logs again along a step metric.

W&B's own step goes on after a resume, so only the step metric shows that the training went back.
Each key is judged by itself, when the new attempt first logs it. So a job that only evaluates an
early checkpoint leaves the training's curves alone.
"""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

from runstore.compat.entries import leaves
from runstore.compat.link import Link
from runstore.compat.wandb.run_summary import Metrics
from runstore.printing import notify

_RECORDS = """
    select distinct key, step from (
        select key, step, rank from metrics where run_id = $1
        union all select key, step, rank from texts where run_id = $1
        union all select key, step, rank from media where run_id = $1
    ) where rank = $2 and step >= $3 and step < $4 order by step
"""
_OWN_RANK = "select arg_max(rank, started_at) from attempts where run_id = ? and pid = ?"
_LAST_STATUS = """
    select status from attempts where run_id = ? and rank = ? and not attached
    order by attempt desc limit 1 offset 1
"""


class Overlap:
    """Watches the calls of a resumed run, whose own steps begin at `first_step`."""

    def __init__(self, link: Link, metrics: Metrics, first_step: int) -> None:
        self._link, self._metrics, self._first_step = link, metrics, first_step
        self._tails: dict[str, _Tail] = {}  # by step metric, once this attempt has logged it
        self._seen: set[str] = set()  # the keys that this attempt has logged

    def supersede_before(self, data: Mapping[str, Any], step: int) -> None:
        """Supersede the earlier records that `data`, which is about to be logged, repeats."""
        axes = {metric.step_metric for metric in self._metrics.values() if metric.step_metric}
        if not any(axis not in self._tails or self._tails[axis].steps for axis in axes):
            return
        # A script that names earlier steps replaces their records without our help.
        if step < self._first_step or not self._link.is_owner:
            return
        values = dict(leaves(data))
        new = {key: self._metrics.of(key) for key in values.keys() - self._seen - axes}
        self._seen.update(values)
        for axis in axes:
            if (position := _number(values.get(axis))) is not None:
                if axis not in self._tails:
                    self._tails[axis] = _Tail(self._link, axis, position, self._first_step)
                    self._tails[axis].keep_only(self._metrics)
                self._tails[axis].position = position
            if tail := self._tails.get(axis):
                tail.supersede([key for key, m in new.items() if m and m.step_metric == axis])


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, RuntimeError):
        return float(value)
    return None


class _Tail:
    """The end of the earlier attempts' history, from where a step metric reached `position`."""

    def __init__(self, link: Link, axis: str, position: float, end: int) -> None:
        self._link, self._axis, self.position = link, axis, position
        past = sorted(dict(pair for pair in link.run.history(axis) if pair[0] < end).items())
        tail = takewhile(lambda p: isinstance(p[1], float) and p[1] >= position, reversed(past))
        self._points = list(tail)[::-1]
        self.steps: dict[str, list[int]] = {}  # of the records in the tail, by key as shown
        self._emptied: set[int] = set()  # steps of which some record has been superseded
        self._has_spoken = self._was_cut_short = False
        if self._points:
            run = link.id, link.sql(_OWN_RANK, link.id, os.getpid())[0][0]
            for key, step in link.sql(_RECORDS, *run, self._points[0][0], end):
                self.steps.setdefault(key, []).append(step)
            self._was_cut_short = link.sql(_LAST_STATUS, *run) != [("finished",)]

    def keep_only(self, metrics: Metrics) -> None:
        """Forget the keys that are not logged along this step metric."""

        def is_own(key: str) -> bool:
            return bool((m := metrics.of(key)) and m.step_metric == self._axis)

        own = (key for key in self.steps if any(map(is_own, self._link.logged_as(key))))
        self.steps = {key: self.steps[key] for key in own if key != self._link.shown(self._axis)}

    def supersede(self, keys: list[str]) -> None:
        """Supersede these keys' records from the step metric's present value on."""
        by_first_step = defaultdict(list)
        for logged in keys if self.steps else ():  # so that an empty tail opens no store
            if (key := self._link.shown(logged)) is None or key not in self.steps:
                continue
            again = [step for step in self.steps[key] if self._position_at(step) >= self.position]
            # After a finished attempt, a value in between may just be a late evaluation.
            if again and (self._was_cut_short or self._position_at(again[0]) == self.position):
                by_first_step[again[0]].append(logged)
                self.steps[key] = [step for step in self.steps[key] if step < again[0]]
                self._emptied.update(again)
        for first, some in by_first_step.items():
            self._link.run.rewind(first - 1, keys=some)
        if by_first_step:
            self._supersede_axis()
            if not self._has_spoken:
                notify(
                    f"{self._axis} is back at {self.position:.15g}, so the earlier records from "
                    "there on are superseded for each key that is logged again"
                )
            self._has_spoken = True

    def _position_at(self, step: int) -> float:
        index = bisect_right(self._points, step, key=lambda point: point[0])
        return float(self._points[index - 1][1])

    def _supersede_axis(self) -> None:
        """Supersede the step metric where no record needs it any more.

        A rewind takes all that follows too, so the rest is logged again.
        """
        run = self._link.run
        if unused := self._emptied.difference(*self.steps.values()):
            self._emptied -= unused
            first, history = min(unused), run.history(self._axis)
            run.rewind(first - 1, keys=[self._axis])
            for step, value in history:
                if step >= first and step not in unused:
                    run.log({self._axis: value}, step)
