"""What a script logs to a drop-in, as keys and the values that runstore takes."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import runstore
from runstore.compat.unsupported import Nothing
from runstore.values.config.plain import plain_config

_MAX_DEPTH = 32


@dataclass(frozen=True)
class File:
    """A logged value that is kept as the file that it came as."""

    content: bytes
    suffix: str


class Media:
    """A drop-in's value type."""

    def entries(self, key: str) -> dict[str, Any]:
        """What is logged for it, by key."""
        raise NotImplementedError


def leaves(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[Any]:
    """Yield each key and value to log, with nested dicts and the drop-ins' types unfolded."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if type(value) is float:
            yield key, value
        elif isinstance(value, Media):
            yield from leaves(value.entries(key))
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from leaves(value, f"{key}/", depth + 1)
        elif isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
            several = getattr(value[0], "entries_of_list", None)
            entries = several(key, value) if several else None
            yield from leaves(entries or {key: dict(enumerate(value))})
        elif not (value is None or isinstance(value, Nothing)):
            yield key, value


def adapted(value: Any) -> Any:
    """Convert the figures and data frames that the real tools take to what `Run.log` takes."""
    if hasattr(value, "to_plotly_json"):
        return value.to_json()
    if hasattr(value, "itertuples"):
        return runstore.Table(value)
    return figure_of(value) or value


def figure_of(value: Any) -> Any:
    """The Matplotlib figure that a figure, axes or pyplot itself stands for, or None."""
    if value is sys.modules.get("matplotlib.pyplot") and value is not None:
        return value.gcf()
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return getattr(value, "figure", None) if packages & {"matplotlib", "seaborn"} else None


def as_json(value: Any) -> str:
    """Write any value as JSON, as it would stand in a config."""
    return json.dumps(plain_config({"value": value})["value"], ensure_ascii=False)
