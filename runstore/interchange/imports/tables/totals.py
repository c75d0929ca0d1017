"""The rows that a person adds under a table of runs to sum it up."""

import re
import statistics
from dataclasses import replace
from decimal import Decimal
from itertools import takewhile
from math import isclose, isfinite
from typing import Any

from runstore.errors import counted
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.tables.table import Table, canonical

_TOTAL = "(grand_)?totals?"
_LABEL = re.compile(rf"{_TOTAL}|sum|overall|mean|average|avg|median|std(_?dev)?|stdev|sd")
_STATISTICS = (sum, statistics.fmean, statistics.median, statistics.stdev, statistics.pstdev)


def without_totals(table: Table, reading: Reading) -> Table:
    """Leave out the last rows if they sum up the others.

    A run may well be called "mean", so but for "Total" the numbers must bear the label out.
    """
    last = list(takewhile(lambda row: _LABEL.fullmatch(_label(row[1])), reversed(table.rows)))
    above = replace(table, rows=table.rows[: len(table.rows) - len(last)])
    totals = [row for row in reversed(last) if above.rows and _sums_up(row[1], above)]
    if not totals:
        return table
    which = f"{counted(len(totals), 'row')} of totals or averages, from {table.unit} {totals[0][0]}"
    reading.note(table.file.path, f"left out: {which}")
    return replace(table, rows=[row for row in table.rows if row not in totals], is_open=False)


def _label(row: dict[str, Any]) -> str:
    first = next((cell for cell in row.values() if isinstance(cell, str)), "")
    return canonical(first).rstrip(":.")


def _sums_up(row: dict[str, Any], above: Table) -> bool:
    if re.fullmatch(_TOTAL, _label(row)):
        return True
    numbers = {column: cell for column, cell in row.items() if _is_finite(cell)}
    return bool(numbers) and all(_is_statistic(n, above.cells(c)) for c, n in numbers.items())


def _is_statistic(number: float, cells: list[Any]) -> bool:
    """Whether a number is a statistic of the cells, as far as its digits go."""
    values = list(filter(_is_finite, cells))
    digit = 10.0 ** min(0, int(Decimal(repr(number)).as_tuple().exponent))
    return len(values) > 1 and any(
        isclose(number, statistic(values), rel_tol=1e-4, abs_tol=digit * 0.51)
        for statistic in _STATISTICS
    )


def _is_finite(cell: object) -> bool:
    return isinstance(cell, int | float) and not isinstance(cell, bool) and isfinite(cell)
