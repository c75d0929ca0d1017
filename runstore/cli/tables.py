"""Printing a frame for a terminal, or whole for a pipe."""

from __future__ import annotations

import csv
import enum
import json
import math
import sys
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from runstore.errors import QueryError

if TYPE_CHECKING:
    import polars as pl

_MAX_CELL = 80  # characters, on a terminal
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROLS |= {ord("\n"): "\\n", ord("\t"): "\\t"}


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def print_table(frame: pl.DataFrame, form: Format) -> None:
    _check_dates(frame)
    if form is Format.json:
        print_json(json_rows(frame))
    elif form is Format.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(frame.columns)
        writer.writerows([_csv_cell(value) for value in row] for row in frame.iter_rows())
    elif frame.width:
        _print_aligned(frame)


def json_rows(frame: pl.DataFrame) -> list[dict[str, Any]]:
    return [_plain(row) for row in frame.iter_rows(named=True)]


def print_json(value: object) -> None:
    print(json.dumps(_plain(value), ensure_ascii=False, indent=2))


def inert(text: str) -> str:
    """Spell out control characters, so that logged text cannot drive the terminal."""
    return text.translate(_CONTROLS)


def cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%S %Z").strip()
    return inert(str(value if isinstance(value, timedelta) else _csv_cell(value)))


def _check_dates(frame: pl.DataFrame) -> None:
    """DuckDB has dates, such as 'infinity', that Python has not."""
    import polars as pl

    for series in frame.iter_columns():
        if series.dtype in (pl.Date, pl.Datetime):
            years = series.dt.year().is_between(1, 9999).fill_null(False)
            if not (years | series.is_null()).all():
                raise QueryError(f"a date in {series.name!r} is out of range: cast it to text")


def _print_aligned(frame: pl.DataFrame) -> None:
    from rich.cells import cell_len

    columns = []
    for series in frame.iter_columns():
        texts = [inert(series.name), *map(cell, series.to_list())]
        if sys.stdout.isatty() and frame.width > 1:
            texts = [t if len(t) <= _MAX_CELL else t[: _MAX_CELL - 3] + "..." for t in texts]
        width, numeric = max(map(cell_len, texts)), series.dtype.is_numeric()
        texts.insert(1, "-" * width)
        padding = (" " * (width - cell_len(text)) for text in texts)
        columns.append([p + t if numeric else t + p for t, p in zip(texts, padding, strict=True)])
    for row in zip(*columns, strict=True):
        print("  ".join(row).rstrip())


def _csv_cell(value: object) -> object:
    plain = _plain(value)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list | dict | bool) else plain


def _plain(value: Any) -> Any:
    """In strict JSON's types. It has no NaN or infinity, so those become text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.hex() if isinstance(value, bytes) else value
