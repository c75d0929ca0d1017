"""One row of JSON values as records."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from runstore.events import Text
from runstore.interchange.imports.formats import media
from runstore.interchange.imports.source import Item, Value, numbers
from runstore.values.scalars import as_text, check_key

Typed = Callable[[str, dict[str, Any]], list[Item]]

_NON_FINITE = ("NaN", "Infinity", "-Infinity")  # as strict JSON has to write them


def items_of(time: int, step: int, row: dict[str, Any], typed: Typed | None = None) -> list[Item]:
    """Turn a row into records. Nested dicts flatten, but `typed` reads those with a "_type"."""
    metrics: dict[str, float] = {}
    others: list[Item] = []
    for key, value in leaves(row, "", typed is not None):
        if isinstance(value, int | float) or value in _NON_FINITE:
            if key in metrics:
                others.append(numbers(time, step, {key: float(value)}))
            else:
                metrics[key] = float(value)
        elif isinstance(value, str):
            others.append(Text(time, step, key, as_text(value)))
        elif isinstance(value, dict) and typed:
            others += typed(key, value)
        elif all(isinstance(element, int | float) for element in value):
            others.append(Value(time, step, key, partial(media.store, value)))
        else:
            others.append(Text(time, step, key, as_text(json.dumps(value, ensure_ascii=False))))
    # In the order of their keys, so that a row is the same however its columns are arranged.
    return [numbers(time, step, dict(sorted(metrics.items()))), *others] if metrics else others


def leaves(
    values: dict[str, Any], prefix: str = "", typed: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value that is not empty, under its key."""
    for name, value in values.items():
        key = prefix + (name if name.isascii() else as_text(name))
        if isinstance(value, dict) and not (typed and "_type" in value):
            yield from leaves(value, key + "/", typed)
        elif value is not None and value != []:
            yield check_key(key), value
