"""Rows of named values as a run, whichever kind of text file they came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from runstore import events
from runstore.errors import InvalidError, counted, suggestion
from runstore.interchange.imports.formats import rows as rows_
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import (
    UNTIMED,
    Attempt,
    Item,
    Source,
    id_of,
    micros,
    modified,
)
from runstore.storage.blobs import digest_of
from runstore.values.scalars import MAX_STEP, as_text

# The first of these that a table has is its step.
AXES = ("step", "global_step", "trainer/global_step", "iteration", "iter", "epoch")
_TIMES = ("timestamp", "wall_time", "time", "datetime")
_YEARS = (1e9, 4e9)  # seconds since 1970 that are a date, and not a duration
_USUAL_STEMS = ("metrics", "results", "trainer_state")

Row = tuple[int, dict[str, Any]]  # where it is in the file, and its values


@dataclass(frozen=True)
class File:
    """A text file, and the name of its run. `named` says that the user gave this very file."""

    path: Path
    name: str
    named: bool


def canonical(column: str) -> str:
    """A column's name in lower case, with one underscore between its words."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower()).strip("_")


def axis_among(columns: Iterable[str], reading: Reading) -> str | None:
    """The column that counts the steps: the one asked for if it is there, or a usual one."""
    columns = list(columns)
    if reading.step in columns:
        return reading.step
    by_name = {canonical(column): column for column in reversed(columns)}
    wanted = [canonical(reading.step), *AXES] if reading.step else AXES
    return next((by_name[name] for name in wanted if name in by_name), None)


def source_of(
    file: File,
    rows: list[Row],
    config: dict[str, Any],
    reading: Reading,
    unit: str = "line",
    label: str | None = None,
    is_open: bool = False,
) -> Source:
    """Make a run of a file's rows.

    `unit` is what the rows' numbers count, and `label` what the run's id starts with. With
    `is_open`, the last row may have been caught while it was being written.
    """
    if not rows:
        raise InvalidError("it has no values")
    path, columns = file.path, list(dict.fromkeys(name for _, row in rows for name in row))
    if {"run_id", "key", "step", "value"} <= set(columns):
        raise InvalidError(
            "it has a row for each point, as runstore's own export has, and an import needs a "
            "column for each metric. To copy runs between stores, use push or pull."
        )
    axis, clock = axis_among(columns, reading), _clock_of(rows, columns)
    if axis and (others := [c for c in columns if c != axis and canonical(c) == canonical(axis)]):
        spelling = dict.fromkeys(others, axis)  # as where two files were joined
        rows = [
            (line, row if axis in row else {spelling.get(c, c): v for c, v in row.items()})
            for line, row in rows
        ]
    if reading.step and canonical(axis or "") != canonical(reading.step):
        missing = f"it has no column {reading.step!r}"
        if file.named:
            raise InvalidError(missing + suggestion(reading.step, columns))
        reading.note(path, f"{missing}, so its step is {axis!r}")
    if axis and canonical(axis) == "epoch" and not reading.step:
        if any(isinstance(row.get(axis), float) and row[axis] % 1 > 0 for _, row in rows):
            axis = None
    if axis is None:
        reading.note(path, "no column counts whole steps, so rows count from 0; --step names one")
    # An axis has one spelling, so that runs compare however their headers were typed.
    keys = {c: canonical(c) if c.lower() in AXES else c for c in columns if c not in (axis, clock)}
    if len(set(keys.values())) < len(keys):
        keys = {column: column for column in keys}
    items: list[Item] = []
    step, before, carried, unplaced = 0, 0, [], []
    for index, (line, row) in enumerate(rows):
        before = len(items)
        given = index if axis is None else row.get(axis)
        if isinstance(given, str):
            unplaced.append(line)
            continue
        if given is None:
            carried.append(line)
        else:
            step = _step(given, f"{unit} {line}", axis)
        values = {keys[name]: value for name, value in row.items() if name in keys}
        items += rows_.items_of(_time_of(row.get(clock or "")), step, values)
    for lines, outcome in ((carried, "put at the step before"), (unplaced, "left out")):
        if lines:
            which = f"{counted(len(lines), 'row')} with no {axis!r}, from {unit} {lines[0]}"
            reading.note(path, f"{outcome}: {which}")
    if not items:
        raise InvalidError("it has no values")
    times = [item.time for item in items if item.time != UNTIMED] or [modified(path)]
    ending = events.Ended(max(times), "finished")
    attempt = Attempt("rows", min(times), {"rows": items}, ending, config)
    attempt.stable = before if is_open else None
    if label is None:
        label = path.parent.name if is_usual(path) else f"{path.parent.name}/{path.stem}"
    first = next((item for item in items if isinstance(item, events.Event)), None)
    origin = as_text(f"table:{label}@{digest_of(events.encode(first))[:16]}")
    return Source(origin, id_of(label, origin), file.name, path, [attempt], anonymous=True)


def has_the_name_of_a_log(path: Path) -> bool:
    """Whether the file's name says that it holds metrics."""
    return bool(re.search(r"metrics|history|scalars|(?<![a-z])logs?(?![a-z])", path.stem.lower()))


def is_usual(path: Path) -> bool:
    """Whether the file has the name that a framework gives it, so that its folder names the run."""
    return path.stem.lower() in _USUAL_STEMS


def _step(given: object, where: str, axis: str | None) -> int:
    if isinstance(given, int | float) and given % 1 == 0 and abs(given) <= MAX_STEP:
        return int(given)
    raise InvalidError(
        f"{where} has {given!r} for {axis!r}, and a step is a whole number: name another column "
        "with --step"
    )


def _clock_of(rows: list[Row], columns: list[str]) -> str | None:
    for column in columns:
        if canonical(column) in _TIMES:
            if all(_time_of(row[column]) for _, row in rows if row.get(column) is not None):
                return column
    return None


def _time_of(value: object) -> int:
    """From seconds or milliseconds since 1970, or ISO 8601, which is local unless it has a zone."""
    if isinstance(value, str):
        try:
            return micros(datetime.fromisoformat(value).timestamp())
        except (ValueError, OverflowError):
            return UNTIMED
    if isinstance(value, int | float):
        for seconds in (value, value / 1000):
            if _YEARS[0] < seconds < _YEARS[1]:
                return micros(seconds)
    return UNTIMED
