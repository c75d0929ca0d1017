"""Which runs a reader that polls may look at now, where each call is a round trip to a server.

New runs, runs that have just come on screen, and running ones that are on screen are due whatever
they cost. What they leave of the budget goes to two rotations, in which the run that has waited
longest comes first. One has the runs that are likely to matter, and the other has all.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from time import monotonic

RATE = 80.0  # metadata calls a second
MIN_RATE = 25.0  # of those, which the rotations get however much is due besides
FRESH = 0.7  # seconds for which any look holds, so that requests and tabs share it

_LIKELY_FRESH = 2.0  # seconds, in the first rotation
_ON_SCREEN = 10.0  # seconds for which a run counts as on screen, after it was last shown
_MAX_ON_SCREEN = 200  # runs; a query that names more shows none of them by itself
_NEW = 60.0  # seconds for which a folder counts as new. It is empty when it is made.
_LISTED = 5000  # names a second, on average, in listings of all runs


class Pace:
    """Rations the looks at a store's runs. The caller holds a lock."""

    def __init__(self, pause: float, cost: Callable[[str], int]) -> None:
        """Expect a query every `pause` seconds. `cost` gives the calls of a look at a run."""
        self._pause, self._cost = pause, cost
        self._looked: OrderedDict[str, float] = OrderedDict()  # when, and the earliest first
        self._shown: dict[str, float] = {}  # when last
        self._new: dict[str, float] = {}
        self._unseen: set[str] = set()  # due at once
        self._listed_at, self._has_listed = -math.inf, False
        self._paid_at = monotonic()
        self._debt = self._for_likely = self._for_all = 0.0  # calls

    def age(self) -> float:
        """Return the seconds since the look at the run that has waited longest."""
        return monotonic() - next(iter(self._looked.values())) if self._looked else 0.0

    def expire(self, run_ids: Iterable[str] | None) -> None:
        """Make these runs due at once, or all runs and their listing."""
        self._unseen.update(self._looked if run_ids is None else run_ids)
        if run_ids is None:
            self._listed_at = -math.inf

    def show(self, run_ids: Collection[str]) -> None:
        """Note that these runs are on screen."""
        now = monotonic()
        self._shown = _since(self._shown, now - _ON_SCREEN)
        if len(run_ids) <= _MAX_ON_SCREEN:
            self._unseen.update(self._older(set(run_ids).difference(self._shown), now - FRESH))
            self._shown |= dict.fromkeys(run_ids, now)

    def spend(self, calls: int) -> None:
        """Count calls that could not wait. The rotations slow down until they are paid for."""
        self._debt = min(self._debt + calls, (RATE - MIN_RATE) * self._pause)

    def wants_listing(self) -> bool:
        """Whether it is time to list the runs' folders."""
        return monotonic() - self._listed_at >= max(FRESH, len(self._looked) / _LISTED)

    def note_listing(self, run_ids: list[str]) -> None:
        """Take in a new listing of the runs' folders."""
        now, new = monotonic(), set(run_ids).difference(self._looked)
        for run_id in self._looked.keys() - run_ids - self._shown.keys():
            del self._looked[run_id]
        if self._has_listed:
            self._new = _since(self._new, now - _NEW) | dict.fromkeys(new, now)
        self._unseen |= new
        self._listed_at, self._has_listed = now, True
        self.spend(1)

    def due(self, named: Collection[str] | None, running: set[str]) -> list[str]:
        """Return the runs to look at for a query that names these runs, or reads all."""
        now = monotonic()
        self.show(named or ())
        urgent = self._unseen.union(self._older(running.intersection(self._shown), now - FRESH))
        if named is None:
            self._unseen = set()
        else:
            urgent = {each for each in named if each in urgent or each not in self._looked}
            self._unseen -= urgent
        self.spend(sum(map(self._cost, urgent)))
        self._note_looks(due := sorted(urgent), now)
        return due if named is not None else due + self._rotate(running, now)

    def _rotate(self, running: set[str], now: float) -> list[str]:
        seconds, self._paid_at = min(now - self._paid_at, self._pause), now
        repaid = min(self._debt, (RATE - MIN_RATE) * seconds)
        self._debt -= repaid
        half = (RATE * seconds - repaid) / 2

        likely = self._older(running.union(self._shown, self._new), now - _LIKELY_FRESH)
        likely.sort(key=lambda run_id: (self._looked.get(run_id, -math.inf), run_id))
        first, left = self._take(likely, self._for_likely + half, now)
        self._for_likely = min(left, 0)
        second, left = self._take(self._looked, self._for_all + half + max(left, 0), now)
        self._for_all = min(left, 0)
        return first + second

    def _take(self, queue: Iterable[str], calls: float, now: float) -> tuple[list[str], float]:
        """Return the first runs of a queue that `calls` pay for, and what is left or overdrawn."""
        taken = []
        for run_id in queue:
            if calls <= 0 or not self._older([run_id], now - FRESH):
                break
            taken.append(run_id)
            calls -= self._cost(run_id)
        self._note_looks(taken, now)
        return taken, calls

    def _older(self, run_ids: Iterable[str], time: float) -> list[str]:
        """Return the runs that have not been looked at since that time."""
        return [run_id for run_id in run_ids if self._looked.get(run_id, -math.inf) <= time]

    def _note_looks(self, run_ids: list[str], now: float) -> None:
        for run_id in run_ids:
            self._looked[run_id] = now
            self._looked.move_to_end(run_id)


def _since(times: dict[str, float], earliest: float) -> dict[str, float]:
    return {run_id: time for run_id, time in times.items() if time >= earliest}
