from datetime import UTC, datetime
from pathlib import Path

import pytest

from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.tables import dates
from runstore.interchange.imports.tables.table import File, Table
from tests.interchange.imports.files import write

LOCAL = datetime(2024, 3, 14, 22, 5, 6)


def read(*cells, column="timestamp"):
    rows = [(n, c if isinstance(c, dict) else {column: c}) for n, c in enumerate(cells, start=2)]
    table = Table(File(Path("a.csv"), Path(), True, False), rows)
    clock = dates.clock_of(table, reading := Reading())
    return [clock.time_of(row) / 1e6 for _, row in rows], reading.report.notes


@pytest.mark.parametrize(
    "cell",
    [
        "2024/03/14 22:05:06",
        "2024-03-14_22-05-06",
        "20240314_220506",
        "2024-03-14 22:05:06,000",
        "14.03.2024 22:05:06",
        "14/03/2024 22:05:06",
        "3/14/2024 10:05:06 PM",
        "Thu Mar 14 22:05:06 2024",
        "14 March 2024, 22:05:06",
        {"Date": "2024-03-14", "Time": "22:05:06"},
        {"created_at": "2024-03-14T22:05:06"},
        int(LOCAL.timestamp()) * 10**9,
    ],
)
def test_dates_as_tools_spell_them(cell):
    assert read(cell) == ([LOCAL.timestamp()], [])


def test_a_zone_is_followed_and_one_that_is_in_doubt_is_told_of():
    assert read("2024/03/14 23:05:06 +0100") == ([LOCAL.replace(tzinfo=UTC).timestamp()], [])
    times, (note,) = read("2024/03/14 22:05:06 CST")
    assert (times, "CST' in line 2 could not be read" in note) == ([0], True)


def test_one_date_settles_the_order_for_all_and_a_bad_one_costs_only_itself():
    times, (note,) = read("03/04/2024", "14/04/2024", "soon", "15/04/2024")
    days = [datetime(2024, 4, day).timestamp() for day in (3, 14, 15)]
    assert (times, "'soon' in line 4" in note) == ([*days[:2], 0, days[2]], True)


def test_day_numbers_from_a_spreadsheet_and_a_word_among_seconds_are_told_of():
    times, (note,) = read(45365.9202083333)
    assert (times, "day numbers" in note) == ([LOCAL.timestamp()], True)
    times, (note,) = read(1.7e9, "lost", 1.8e9)
    assert (times, "'lost' in line 3" in note) == ([1.7e9, 0, 1.8e9], True)


@pytest.mark.parametrize("cell", [45365.5, "00:05", "12:30:01", 2.5, "3 min"])
def test_a_duration_is_no_date(cell):
    assert read(cell, column="time") == ([0], [])


@pytest.mark.parametrize(("order", "month"), [("dmy", 4), ("mdy", 3)])
def test_day_and_month_in_doubt_are_told_of_and_settled_by_a_flag(store, order, month):
    write("a.csv", "step,date,loss\n1,03/04/2024 12:00,2\n")
    (note,) = store.import_("a.csv", dry_run=True).notes
    assert "in doubt in '03/04/2024 12:00' in line 2" in note
    assert "--dates" in note
    assert store.import_("a.csv", dates=order).notes == []
    assert store.metrics()["time"].item().month == month
