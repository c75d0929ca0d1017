"""wandb.summary, and what define_metric says about it."""

import json
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runstore.compat.link import Link, leaves
from runstore.compat.unsupported import warn_once
from runstore.errors import NoAttributeError

PREFIX = "summary/"  # of assigned values that would otherwise bend the curve of their key
_ASSIGNED = "wandb-summary-keys.json"  # in the run's folder: the keys that have no curve

_AGGREGATES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}
_PAST = """
    select key from (
        select key, max(time) as time from metrics where run_id = $1 group by key
        union all select key, max(time) from texts where run_id = $1 group by key
        union all select key, max(time) from media where run_id = $1 group by key
    ) order by time
"""


@dataclass(frozen=True)
class Metric:
    name: str
    step_metric: str | None
    step_sync: bool
    summary: tuple[str, ...]


class Metrics(dict[str, Metric]):
    """The definitions, by name. One that ends in "*" is for all keys that begin so."""

    def of(self, key: str) -> Metric | None:
        globs = (m for n, m in self.items() if n.endswith("*") and key.startswith(n[:-1]))
        return self.get(key) or max(globs, key=lambda metric: len(metric.name), default=None)


class Summary(MutableMapping[str, Any]):
    """Each key's latest value. An assigned one is logged, as `summary/KEY` beside a curve."""

    _link: Link
    _metrics: Metrics
    _sources: dict[str, str]  # the logged key that each is read from
    _has_past: bool
    _assigned: set[str]

    def __init__(self, link: Link, metrics: Metrics, has_past: bool) -> None:
        vars(self).update(_link=link, _metrics=metrics, _sources={}, _has_past=has_past)
        vars(self)["_assigned"] = set()
        if has_past:
            with suppress(OSError, ValueError):
                self._assigned.update(json.loads(link.run.path(_ASSIGNED).read_bytes()))

    def update(self, d: Any = (), **more: Any) -> None:  # type: ignore[override]
        run, before = self._link.run, set(self._assigned)
        for key, value in leaves(dict(d, **more)):
            has_curve = key not in self._assigned and run.last(key) is not None
            self._sources[key] = source = PREFIX + key if has_curve else key
            self._link.log({source: value}, run.step)
            if not has_curve:
                self._assigned.add(key)
        if self._assigned != before:
            self._keep_assigned()

    def __getitem__(self, key: str) -> Any:
        sources = self._known()
        if key not in sources:
            inner = [name.removeprefix(f"{key}/") for name in sources if name.startswith(f"{key}/")]
            if not inner:
                raise KeyError(key)
            return {name: self[f"{key}/{name}"] for name in inner}
        metric = self._metrics.of(key) if sources[key] == key else None
        if not (wanted := [x for x in (metric.summary if metric else ()) if x in _AGGREGATES]):
            return self._link.last(sources[key])
        values = [value for value in self._link.numbers(key) if not math.isnan(value)] or [math.nan]
        return {name: _AGGREGATES[name](values) for name in wanted}

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise NoAttributeError(f"wandb.summary has no {key!r}")
        return self[key]

    def __delitem__(self, key: str) -> None:
        warn_once("del wandb.summary[key] is not supported: the store keeps the value")
        del self._known()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._known()))

    def __len__(self) -> int:
        return len(self._known())

    def __repr__(self) -> str:
        return repr(dict(self))

    def _as_dict(self) -> Mapping[str, Any]:
        return dict(self)

    def _note(self, logged: Iterable[str]) -> None:
        for key in logged:
            self._sources[key] = key
            if key in self._assigned:
                self._assigned.remove(key)
                self._keep_assigned()

    def _keep_assigned(self) -> None:
        self._link.run.path(_ASSIGNED).write_text(json.dumps(sorted(self._assigned)))

    def _known(self) -> dict[str, str]:
        if self._has_past:
            past = [key for (key,) in self._link.sql(_PAST, self._link.id)]
            curves = {PREFIX + key: key for key in past}
            sources = {curves.get(key, key): key for key in past} | self._sources
            vars(self).update(_sources=sources, _has_past=False)
        return self._sources
