"""Printing a frame for a terminal, or whole for a pipe."""

from __future__ import annotations

import enum
import json
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING, Any

from runstore.cli import paper
from runstore.errors import QueryError
from runstore.printing import CONTROLS, inert
from runstore.query import strict_json
from runstore.values import spreadsheet

if TYPE_CHECKING:
    import polars as pl

_MAX_CELL = 80  # characters, on a terminal
_TIME = "%Y-%m-%d %H:%M:%S"
_JSON_CONTROLS = {code: f"\\u{code:04x}" for code in CONTROLS if code >= 0x20}


class Format(enum.StrEnum):
    """How a table is printed."""

    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"


FOR_PAPER = {Format.markdown: paper.markdown, Format.latex: paper.latex}


def print_table(
    frame: pl.DataFrame, form: Format, numbers: Callable[[Any], str] | None = None
) -> None:
    """Print a frame. In an aligned table, `numbers` spells each number, as in some unit."""
    _check_dates(frame)
    if form is Format.json:
        print_json(json_rows(frame))
    elif form is Format.csv:
        _print_csv(frame)
    elif frame.width and form in FOR_PAPER:
        rows = [list(map(cell, row)) for row in (frame.columns, *frame.iter_rows())]
        print(*FOR_PAPER[form](rows, [dtype.is_numeric() for dtype in frame.dtypes]), sep="\n")
    elif frame.width:
        _print_aligned(frame, numbers or cell)


def json_rows(frame: pl.DataFrame) -> list[dict[str, Any]]:
    """Return a frame's rows in strict JSON's types."""
    return [_plain(row) for row in frame.iter_rows(named=True)]


def print_json(value: object) -> None:
    """Print a value as strict JSON, with control characters escaped."""
    escaped = "utf" not in (sys.stdout.encoding or "utf").lower()  # stdout's escapes are not JSON
    print(json.dumps(_plain(value), ensure_ascii=escaped, indent=2).translate(_JSON_CONTROLS))


def cell(value: object) -> str:
    """Return a value as the short text that an aligned table shows."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, datetime):
        return value.strftime(f"{_TIME} %Z").strip()
    return inert(str(value if isinstance(value, timedelta) else _flat(value)))


def _check_dates(frame: pl.DataFrame) -> None:
    """DuckDB has dates, such as 'infinity', that Python has not."""
    import polars as pl

    for series in frame.iter_columns():
        if series.dtype in (pl.Date, pl.Datetime):
            # Older Polars reads the bytes under a null too, which DuckDB leaves as they were.
            if not series.drop_nulls().dt.year().is_between(1, 9999).fill_null(False).all():
                raise QueryError(f"a date in {series.name!r} is out of range: cast it to text")


def _print_aligned(frame: pl.DataFrame, numbers: Callable[[Any], str]) -> None:
    columns = []
    for series in frame.iter_columns():
        numeric = series.dtype.is_numeric()
        texts = [inert(series.name), *_cells(series, numbers if numeric else cell)]
        if sys.stdout.isatty() and frame.width > 1:
            texts = [t if len(t) <= _MAX_CELL else t[: _MAX_CELL - 3] + "..." for t in texts]
        columns.append(_padded(texts, str.rjust if numeric else str.ljust))
    sys.stdout.writelines("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))


def _cells(series: pl.Series, spell: Callable[[Any], str]) -> list[str]:
    """Spell each value. For what `ls` has, Polars does as `cell` would, at ten times its speed."""
    import polars as pl

    if spell is not cell:
        return list(map(spell, series.to_list()))
    if series.dtype == pl.Datetime("us", "UTC"):
        series = series.dt.replace_time_zone(None).dt.strftime(f"{_TIME} UTC")
    if series.dtype == pl.String or series.dtype.is_integer():
        texts = series.cast(pl.String).fill_null("").to_list()
        return texts if "".join(texts).isprintable() else list(map(inert, texts))
    return list(map(cell, series.to_list()))


def _padded(texts: list[str], pad: Callable[[str, int], str]) -> list[str]:
    """Make a heading and its cells equally wide on a terminal, with a rule between them."""
    from rich.cells import cell_len

    widths = list(map(len if "".join(texts).isascii() else cell_len, texts))
    most = max(widths)
    padded = [pad(text, len(text) + most - own) for text, own in zip(texts, widths, strict=True)]
    padded.insert(1, "-" * most)
    return padded


def _print_csv(frame: pl.DataFrame) -> None:
    on_terminal = sys.stdout.isatty()

    def field(value: object) -> str:
        text = "" if value is None else str(_flat(value))
        if isinstance(value, str):
            text = spreadsheet.guarded(text)
        elif not isinstance(value, list | dict):
            return text
        return spreadsheet.quoted(inert(text) if on_terminal else text)

    for row in chain([frame.columns], frame.iter_rows()) if frame.width else ():
        sys.stdout.write((",".join(map(field, row)) or '""') + "\n")


def _flat(value: object) -> object:
    plain = _plain(value)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list | dict | bool) else plain


def _plain(value: Any) -> Any:
    return strict_json.plain(value, _for_json)


def _for_json(value: Any) -> Any:
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.hex() if isinstance(value, bytes) else value
