"""wandb.summary, and what define_metric says about it."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from runstore.compat.link import Link
from runstore.compat.unsupported import warn_once
from runstore.errors import NoAttributeError

PREFIX = "summary/"  # of assigned values, which would otherwise bend the curve of their key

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
    """What `define_metric` has said about a key."""

    name: str
    step_metric: str | None
    step_sync: bool
    summary: tuple[str, ...]
    hidden: bool | None


class Metrics(dict[str, Metric]):
    """The definitions, by name. One that ends in "*" is for all keys that begin so."""

    def of(self, key: str) -> Metric | None:
        """Return the definition that applies to a key, or None."""
        globs = (m for n, m in self.items() if n.endswith("*") and key.startswith(n[:-1]))
        return self.get(key) or max(globs, key=lambda metric: len(metric.name), default=None)


class Summary(MutableMapping[str, Any]):
    """Each key's latest value. One that is assigned is logged as `summary/KEY`."""

    _link: Link
    _metrics: Metrics
    _sources: dict[str, str]  # the logged key that each is read from
    _latest: dict[str, Any]  # by logged key, so that it reads back with its type
    _has_past: bool

    def __init__(self, link: Link, metrics: Metrics, has_past: bool) -> None:
        vars(self).update(_link=link, _metrics=metrics, _sources={}, _latest={}, _has_past=has_past)

    def update(self, d: Any = (), **more: Any) -> None:  # type: ignore[override]
        """Assign several values."""
        self._note(self._link.log({"summary": dict(d, **more)}, self._link.run.step), PREFIX)

    def __getitem__(self, key: str) -> Any:
        sources = self._known()
        if key not in sources:
            if key == "_step" and sources:  # scripts resume from it
                return self._link.top_step()
            inner = [name.removeprefix(f"{key}/") for name in sources if name.startswith(f"{key}/")]
            if not inner:
                raise KeyError(key)
            return {name: self[f"{key}/{name}"] for name in inner}
        metric = self._metrics.of(key) if sources[key] == key else None
        latest = self._latest.get(sources[key])
        if not (wanted := [x for x in (metric.summary if metric else ()) if x in _AGGREGATES]):
            return _int_if_whole(self._link.last(sources[key])) if latest is None else latest
        values = [value for value in self._link.numbers(key) if not math.isnan(value)] or [math.nan]
        convert = float if isinstance(latest, float) else _int_if_whole
        return {name: convert(_AGGREGATES[name](values)) for name in wanted}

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

    def _note(self, logged: Mapping[str, Any], prefix: str = "") -> None:
        for key, value in logged.items():
            self._sources[key.removeprefix(prefix)] = key
            if isinstance(value, list | tuple):
                self._latest[key] = list(value)
            else:  # a tensor or an image is not held on to
                self._latest[key] = value if isinstance(value, int | float) else None

    def _known(self) -> dict[str, str]:
        if self._has_past:
            shown = self._link.sql(_PAST, self._link.id)
            past = [key for (name,) in shown for key in self._link.logged_as(name)]
            sources = {key.removeprefix(PREFIX): key for key in past} | self._sources
            vars(self).update(_sources=sources, _has_past=False)
        return self._sources


def _int_if_whole(value: Any) -> Any:
    """The store has only floats, and scripts use a stored epoch in `range` and in file names."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
