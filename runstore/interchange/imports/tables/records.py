"""Choosing the step of a table, and turning its rows into records."""

import re
from dataclasses import replace
from itertools import pairwise

from runstore.errors import InvalidError, counted, suggestion
from runstore.interchange.imports.formats import rows as rows_
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import Item
from runstore.interchange.imports.tables import numerals
from runstore.interchange.imports.tables.table import (
    AXES,
    Table,
    axis_among,
    canonical,
    counters_among,
)
from runstore.values.scalars import MAX_STEP

_COUNT = re.compile(
    r"(?:(?:epoch|step|iter|episode|round)[ _:-]*)?\[?(\d{1,15})(?: ?/ ?\d+)?\]?", re.I
)
_ONE = re.compile(r"(?:tensor\(|array\()?\[([^\[\],]*\d[^\[\],]*)\](?:(?:, \w+=.*)?\))?")


def with_step(table: Table, reading: Reading, own: str | None = None) -> Table:
    """Choose the column that was asked for, or else the tool's `own`, or one with a usual name."""
    columns = table.columns
    axis = axis_among(columns, reading.step, own)
    if axis and (others := [c for c in columns if c != axis and canonical(c) == canonical(axis)]):
        spelling = dict.fromkeys(others, axis)  # as where two files were joined
        rows = [
            (line, row if axis in row else {spelling.get(c, c): v for c, v in row.items()})
            for line, row in table.rows
        ]
        table = replace(table, rows=rows)
    if reading.step and table.rows and canonical(axis or "") != canonical(reading.step):
        missing = f"it has no column {reading.step!r}"
        if table.file.named:
            raise InvalidError(missing + suggestion(reading.step, columns))
        reading.note(table.file.path, f"{missing}, so its step is {axis!r}")
    if axis and canonical(axis) == "epoch" and not reading.step:
        if any(isinstance(cell, float) and cell % 1 > 0 for cell in table.cells(axis)):
            axis = None
    return replace(table, step=axis)


def with_counter(table: Table, reading: Reading) -> Table:
    """Give a table that has no step one under an unusual name. Tell of a finer one than its own."""
    path, step = table.file.path, table.step
    others = [column for column in counters_among(table.columns) if column != step]
    rising = [column for column in others if table.rises(column) and not table.is_length(column)]
    if not rising or (step and reading.step):
        return table
    if step is None or table.is_length(step):
        cause = f", as {step!r} does not go up" if step else ""
        reading.note(path, f"its step is {rising[0]!r}{cause}; --step names another")
        return replace(table, step=rising[0])
    if canonical(step) == "epoch" and (flags := _flags_for(table, step, rising[0])):
        reading.note(path, f"several rows have the same {step!r}; {flags} tells them apart")
    return table


def _flags_for(table: Table, epoch: str, finer: str) -> str | None:
    """The flags that give each row of an epoch a step of its own, if the finer column can."""
    epochs, steps = ({*map(repr, table.cells(column))} for column in (epoch, finer))
    if len(steps) > max(len(epochs), len(table.rows) / 2):
        return f"--step {finer!r}"
    pairs = [(row.get(epoch), row[finer]) for _, row in table.rows if row.get(finer) is not None]
    within = sum(a[0] == b[0] and a[1] < b[1] for a, b in pairwise(pairs))
    return f"--step {finer!r} --restarts continue" if within >= len(pairs) / 2 else None


def with_bare_numbers(table: Table) -> Table:
    """Read a count such as `3/10` or `Epoch 3` as 3, and a printed list such as `[0.1]` as 0.1."""
    counters = counters_among(table.columns)
    bare: dict[str, dict[str, float]] = {}
    for column in table.columns:
        pattern = _COUNT if column in counters else _ONE
        texts = {cell for cell in table.cells(column) if isinstance(cell, str)}
        found = {m.string: numerals.number(m[1], ".") for m in map(pattern.fullmatch, texts) if m}
        numbers = {text: number for text, number in found.items() if number is not None}
        if numbers and (column in counters or len(numbers) == len(texts)):  # [64], not [64, 32]
            bare[column] = numbers
    if not bare:
        return table
    rows = [
        (
            line,
            row
            | {
                c: bare[c][row[c]]
                for c in bare
                if isinstance(row.get(c), str) and row[c] in bare[c]
            },
        )
        for line, row in table.rows
    ]
    return replace(table, rows=rows)


def items_of(table: Table, reading: Reading) -> tuple[list[Item], int]:
    """A table's records, and how many of them come before those of its last row."""
    axis, clock, unit = table.step, table.clock, table.unit
    # An axis has one spelling, so that runs compare however their headers were typed.
    names = [c for c in table.columns if c != axis and c not in clock.columns]
    keys = {c: canonical(c) if c.lower() in AXES else c for c in names}
    if len(set(keys.values())) < len(keys):
        keys = {column: column for column in keys}
    items: list[Item] = []
    step, before, carried, unplaced = 0, 0, [], []
    for index, (line, row) in enumerate(table.rows):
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
        items += rows_.items_of(clock.time_of(row), step, values)
    for lines, outcome in ((carried, "put at the step before"), (unplaced, "left out")):
        if lines:
            which = f"{counted(len(lines), 'row')} with no {axis!r}, from {unit} {lines[0]}"
            reading.note(table.file.path, f"{outcome}: {which}")
    return items, before


def _step(given: object, where: str, axis: str | None) -> int:
    if isinstance(given, int | float) and given % 1 == 0 and abs(given) <= MAX_STEP:
        return int(given)
    raise InvalidError(
        f"{where} has {given!r} for {axis!r}, and a step is a whole number: name another column "
        "with --step"
    )
