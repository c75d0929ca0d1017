"""The times of a table's rows, from dates as people and their tools spell them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from dateutil import parser, tz

from runstore.errors import counted
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import UNTIMED, micros
from runstore.interchange.imports.tables.table import Clock, Table, canonical

TIMES = ("timestamp", "wall_time", "time", "datetime")
YEARS = (1e9, 4e9)  # seconds since 1970 that are a date, and not a duration

_DAYS = (40179, 54789)  # 2010 to 2050, as a spreadsheet counts days
_OTHER_TIMES = ("date_time", "date", "time_stamp", "walltime", "created_at", "logged_at", "ts")
_DATE_NAMES = ("timestamp", "datetime", "date", "date_time")  # that no duration has
_YEAR_FIRST = re.compile(
    r"(\d{4})[-/._]?(\d\d)[-/._]?(\d\d)[-_T ](\d\d)[-:._]?(\d\d)[-:._]?(\d\d)", re.ASCII
)
_IN_DOUBT = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)", re.ASCII)
_DATE = re.compile(r"\d+([-/.]) ?\w+\1 ?\d+|\d{8}|[^\W\d]{3}.*\d{4}|\d{4}.*[^\W\d]")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
# A part of the date that the text lacks differs between these two.
_DEFAULTS = (datetime(2004, 1, 1), datetime(2008, 3, 3))


def clock_of(table: Table, reading: Reading, zone: tzinfo | None = None) -> Clock:
    """Find the column of dates. One with no zone of its own is in `zone`, or else local."""
    names = {canonical(column): column for column in reversed(table.columns)}
    choices: list[tuple[str, ...]] = [(c,) for c in table.columns if canonical(c) in TIMES]
    if "date" in names and "time" in names:
        if all(_TIME_OF_DAY.match(str(cell)) for cell in table.cells(names["time"])):
            if not any(_TIME_OF_DAY.search(str(cell)) for cell in table.cells(names["date"])):
                choices.append((names["date"], names["time"]))
    choices += [(names[name],) for name in _OTHER_TIMES if name in names]
    problems = []
    for columns in choices:
        clock = Clock(columns)
        rows = (
            row for row in reversed(table.rows) if not isinstance(row[1].get(table.step or ""), str)
        )
        lines = {clock.cell(row): line for line, row in rows}
        lines.pop(None, None)
        readings = _readings(list(lines), reading.dates, zone)
        if lines and canonical(columns[0]) in _DATE_NAMES and all(map(_is_day_number, lines)):
            reading.note(table.file.path, f"{columns[0]!r} is read as a spreadsheet's day numbers")
            return Clock(columns, {cell: _of_day_number(cell, zone) for cell in lines})
        if not any(isinstance(cell, str) and _DATE.search(cell) for cell in lines):
            if all(readings[0].values()):
                return Clock(columns, readings[0])
            if sum(map(bool, readings[0].values())) < len(lines) / 2:
                continue
        unread = [cell for cell in lines if not readings[0][cell]] or list(lines)
        cell = min(unread, key=lines.__getitem__)
        where = f"{cell!r} in {table.unit} {lines[cell]}"
        if readings[1:]:
            problems.append(
                f"day and month are in doubt in {where}, so its dates are kept as text: say which "
                "comes first with --dates dmy, mdy or ymd"
            )
        elif all(readings[0].values()):
            return Clock(columns, readings[0])
        elif len(unread) < len(lines) / 2:
            dates = f"{counted(len(unread), 'date')} could not be read, such as {where}"
            reading.note(table.file.path, f"{dates}; such a row gets the run's last time")
            return Clock(columns, readings[0])
        else:
            problems.append(f"its dates are kept as text, since {where} could not be read")
    if problems:
        reading.note(table.file.path, problems[0])
    return Clock()


def iso_clock_of(table: Table) -> Clock:
    """Find a column of only ISO 8601 dates, or of seconds or milliseconds since 1970."""

    def iso_time_of(cell: object) -> int:
        if isinstance(cell, str):
            with suppress(ValueError, OverflowError):
                return micros(datetime.fromisoformat(cell).timestamp())
        return (
            time_of(cell) if isinstance(cell, int | float) and cell < YEARS[1] * 1000 else UNTIMED
        )

    for column in (c for c in table.columns if canonical(c) in TIMES):
        if all(times := list(map(iso_time_of, cells := table.cells(column)))):
            return Clock((column,), dict(zip(cells, times, strict=True)))
    return Clock()


def time_of(cell: object, zone: tzinfo | None = None, order: str | None = None) -> int:
    """The time that a cell stands for, or UNTIMED. `order` is for dates such as 03/04/2024."""
    if isinstance(cell, int | float):
        seconds = (cell / unit for unit in (1, 1000, 10**6, 10**9))
        return next((micros(s) for s in seconds if YEARS[0] < s < YEARS[1]), UNTIMED)
    if isinstance(cell, str):
        with suppress(ValueError, OverflowError):
            moment = _parsed(cell, order)
            return micros(moment.replace(tzinfo=moment.tzinfo or zone).timestamp())
    return UNTIMED


def _is_day_number(cell: object) -> bool:
    return isinstance(cell, int | float) and _DAYS[0] < cell < _DAYS[1]


def _of_day_number(days: Any, zone: tzinfo | None) -> int:
    day_zero = datetime(1899, 12, 30, tzinfo=zone)
    return micros((day_zero + timedelta(seconds=round(days * 86400, 3))).timestamp())


def _readings(
    cells: list[object], order: str | None, zone: tzinfo | None
) -> list[dict[object, int]]:
    """The different times that the cells may stand for, by the orders that fit most of them."""
    marks = {found[2] for c in cells if isinstance(c, str) and (found := _IN_DOUBT.match(c))}
    orders = [order] if order or not marks else ["dmy"] if marks == {"."} else ["dmy", "mdy", "ymd"]
    readings = [{cell: time_of(cell, zone, each) for cell in cells} for each in orders]
    sizes = [sum(map(bool, times.values())) for times in readings]
    best = [times for times, size in zip(readings, sizes, strict=True) if size == max(sizes)]
    return [times for index, times in enumerate(best) if times not in best[:index]]


def _parsed(text: str, order: str | None) -> datetime:
    if found := _YEAR_FIRST.fullmatch(text):
        return datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*found.groups()))
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if found := _IN_DOUBT.match(text):
        parts = dict(zip(order or "", found.group(1, 3, 4), strict=True))
        year = parts["y"].rjust(3, "0").rjust(4, "2")
        day = datetime(int(year), int(parts["m"]), int(parts["d"]))
        text = f"{day:%Y-%m-%d}{text[found.end() :]}"
    if not _DATE.search(text):
        raise ValueError(text)
    moment: datetime
    moment, other = (parser.parse(text, default=day, tzinfos=_zone_of) for day in _DEFAULTS)
    if moment != other:
        raise ValueError(text)
    return moment


def _zone_of(name: str | None, offset: int | None) -> tzinfo | None:
    """A zone's abbreviation is refused, since several countries may share it."""
    if name and offset is None:
        raise ValueError(name)
    return None if offset is None else tz.tzoffset(name, offset) if offset else UTC
