"""Choosing the step of a table, and turning its rows into records."""

from dataclasses import replace

from runstore.errors import InvalidError, counted, suggestion
from runstore.interchange.imports.formats import rows as rows_
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import Item
from runstore.interchange.imports.tables.table import (
    AXES,
    Table,
    axis_among,
    canonical,
    counters_among,
)
from runstore.values.scalars import MAX_STEP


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
    rising = [c for c in counters_among(table.columns) if c != table.step and table.rises(c)]
    if table.step is None and rising:
        reading.note(table.file.path, f"its step is {rising[0]!r}; --step names another")
        return replace(table, step=rising[0])
    if table.step and rising and not reading.step and canonical(table.step) == "epoch":
        epochs, finer = ({*map(repr, table.cells(c))} for c in (table.step, rising[0]))
        if len(finer) > max(len(epochs), len(table.rows) / 2):
            advice = f"--step {rising[0]!r} tells them apart"
            reading.note(table.file.path, f"several rows have the same {table.step!r}; {advice}")
    return table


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
