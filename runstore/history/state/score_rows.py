"""The objective's rows that decide the scores at some steps, remembered for each part."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from runstore.history.format.rows import Rows

# By part, logged key and rank: the steps that were asked for, and their rows.
Memory = dict[tuple[str, str, int], tuple[frozenset[int], Rows]]


@dataclass(frozen=True)
class ScoreRows:
    """Selects one rank's rows for these steps. With `memory`, later saves read no part again."""

    rank: int
    steps: Collection[int]
    memory: Memory

    def select(self, rows: Rows) -> Rows:
        """Take from one key's sorted rows those at the steps, the one below each, and both ends."""
        own = rows.take(rows.rank == self.rank)
        steps = np.fromiter(self.steps, np.int64)
        is_wanted = np.isin(own.step, steps)
        lower = np.searchsorted(own.step, steps) - 1
        is_wanted[lower[lower >= 0]] = is_wanted[:1] = is_wanted[-1:] = True
        return own.take(is_wanted)

    def recall(self, part: str, key: str) -> Rows | None:
        """Return what was remembered of a part, if that has all that `select` would take."""
        if not (known := self.memory.get((part, key, self.rank))):
            return None
        asked, rows = known
        first, last = rows.step[[0, -1]].tolist() if len(rows) else (1, 0)
        return None if any(first <= s <= last and s not in asked for s in self.steps) else rows

    def remember(self, part: str, key: str, rows: Rows) -> None:
        """Keep a part's rows for these steps, and for those that were asked for before."""
        before, _ = self.memory.get(name := (part, key, self.rank), (frozenset[int](), None))
        asked = before.union(self.steps)
        self.memory[name] = asked, ScoreRows(self.rank, asked, {}).select(rows)
