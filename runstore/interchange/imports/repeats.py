"""Finding the same log twice in one folder, as a table and as event files, or as two tables."""

from collections.abc import Iterable, Iterator
from itertools import permutations

import numpy as np
from numpy.typing import NDArray

from runstore.errors import first_lines
from runstore.events import Metrics, Rewound
from runstore.interchange.imports.points import ROW, Points
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import Item, Shaped, Source, keys_of, numbers_in
from runstore.values.config.plain import merged

_DIGITS = 1e-5  # event files have float32, and some tables round to six digits


class _Log:
    """The numbers of a source by key, in the order of their steps, and its other records."""

    def __init__(self, shaped: Shaped) -> None:
        self.shaped, (self.source,) = shaped, shaped.sources
        self.others: list[Item] = []
        blocks: dict[str, list[NDArray[np.void]]] = {}
        single: dict[str, list[tuple[int, int, int, float]]] = {}
        for attempt in self.source.attempts:
            for item in (item for items in attempt.streams.values() for item in items):
                if isinstance(item, Points):
                    for index in np.unique(item.rows["key"]).tolist():
                        own = item.rows[item.rows["key"] == index]
                        blocks.setdefault(item.keys[index], []).append(own)
                elif isinstance(item, Metrics):
                    for key, value in numbers_in(item):
                        single.setdefault(key, []).append((0, item.step, 0, value))
                elif not isinstance(item, Rewound):
                    self.others.append(item)
        for key, rows in single.items():
            blocks.setdefault(key, []).append(np.array(rows, ROW))
        joined = ((key, np.concatenate(own)) for key, own in blocks.items())
        self.curves = {key: rows[np.argsort(rows["step"], kind="stable")] for key, rows in joined}

    def agrees_with(self, other: "_Log") -> bool:
        """Whether the other has most of these curves, with the same values where both have one."""
        pairs = [self._pairs(key, other) for key in self.curves.keys() & other.curves.keys()]
        if len(pairs) <= len(self.curves) / 2 or sum(len(ours) for ours, _ in pairs) < 2:
            return False
        return all(np.allclose(*pair, rtol=_DIGITS, atol=0, equal_nan=True) for pair in pairs)

    def keys_beyond(self, other: "_Log") -> list[str]:
        """The keys of the records that the other lacks."""
        theirs = set(map(repr, other.others))
        keys = {key for item in self.others if repr(item) not in theirs for key in keys_of(item)}
        for key, curve in self.curves.items():
            if key not in other.curves or len(self._pairs(key, other)[0]) < len(curve):
                keys.add(key)
        return sorted(keys)

    def _pairs(self, key: str, other: "_Log") -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Our values and theirs at the steps that both have. Repeats of a step pair in order."""
        ours, theirs = self.curves[key], other.curves[key]
        steps = ours["step"]
        repeat = np.arange(len(steps)) - np.searchsorted(steps, steps)
        at = np.searchsorted(theirs["step"], steps) + repeat
        found = at < np.searchsorted(theirs["step"], steps, side="right")
        return ours["value"][found], theirs["value"][at[found]]


def without_repeats(logs: Iterable[Shaped], reading: Reading) -> list[Shaped]:
    """Leave out each log that another has all of. Of two that are equal, the first stays."""
    kept = list(logs)
    single = [shaped for shaped in kept if len(shaped.sources) == 1]
    if len(single) < 2:
        return kept
    left = list(map(_Log, single))
    for log, other in permutations(reversed(left), 2):
        if log not in left or other not in left or log.source.attempts[0].files:
            continue
        if log.agrees_with(other) and not log.keys_beyond(other):
            reading.note(log.source.path, f"passed over: all of it is in {_about(other.source)}")
            left.remove(log)
            kept.remove(log.shaped)
            absorb(other.shaped, log.shaped)
            for attempt in other.source.attempts:
                attempt.config = merged(log.source.attempts[-1].config, attempt.config)
    for log, other in permutations(left, 2):
        if log.source.anonymous and log.agrees_with(other):
            more = ", ".join(first_lines(list(map(repr, log.keys_beyond(other))), 5))
            reading.note(
                log.source.path,
                f"it repeats {_about(other.source)}, but has more of {more}, so it is a run of its "
                "own; name one of them to import that alone",
            )
    return kept


def absorb(kept: Shaped, repeat: Shaped) -> None:
    """Make a run that was imported from `repeat` count as an earlier shape of `kept`."""
    earlier = kept.earlier

    def both() -> Iterator[Source]:
        yield from (*earlier(), *repeat.sources, *repeat.earlier())

    kept.earlier = both


def _about(source: Source) -> str:
    if source.path.is_file():
        return source.path.name
    return "the tables there" if source.anonymous else "the event files there"
