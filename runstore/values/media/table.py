"""Tables. Their rows live in the event, which is what lets SQL read them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from pathlib import PurePath
from typing import Any

import numpy as np

from runstore import events, markup
from runstore.errors import InvalidError, UnsupportedError, converting, type_name
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values import spreadsheet
from runstore.values.scalars import as_number, as_text, check_event_size, in_seconds, key_part

_MAX_DEPTH = 32


class Table:
    """Rows for `Run.log`, which the view `table_rows` shows.

    `data` is a pandas, Polars or Arrow table, a dict of columns, a list of dicts, or a list of
    rows with their `columns`. A cell is a number, text, a date, None, or a list or dict of them.
    """

    columns: list[str]
    rows: list[list[Any]]

    @converting()
    def __init__(self, data: Any, columns: Sequence[str] | None = None) -> None:
        names, rows = _split(data, columns)
        self.columns = [key_part(name) for name in names]
        if len(set(self.columns)) != len(self.columns):
            raise InvalidError(f"the columns {self.columns} repeat a name")
        self.rows = []
        for row in rows:
            if len(row) != len(names):
                raise InvalidError(f"row {len(self.rows)} has {len(row)} cells, not {len(names)}")
            self.rows.append([_cell(cell, name) for cell, name in zip(row, names, strict=True)])

    def __repr__(self) -> str:
        return f"<Table of {len(self.rows)} rows: {', '.join(self.columns)}>"

    def _repr_html_(self) -> str:
        return markup.table(self.columns, self.rows, len(self.rows))


def _split(data: Any, given: Sequence[str] | None) -> tuple[list[Any], list[Any]]:
    columns = None if given is None else list(given)
    for piece in data.values() if isinstance(data, Mapping) else [data]:
        if not (columns and hasattr(piece, "columns")):  # which may pick a few of a wide frame
            _check_shape(piece)
    if hasattr(data, "to_frame"):  # a series
        data = data.to_frame()
    if hasattr(data, "itertuples"):  # pandas, which has several ways to say "missing"
        has_labels = any(data.index.names) or (data.index.dtype.kind != "i" and len(data))
        named = data.reset_index() if has_labels else data
        rows = named.astype(object).where(named.notna(), None).itertuples(index=False, name=None)
        return _chosen([_name_of(levels) for levels in named.columns], rows, columns)
    if hasattr(data, "to_pydict"):
        data = data.to_pydict()
    elif hasattr(data, "iter_rows"):
        return _chosen(data.columns, data.rows(), columns)
    try:
        if isinstance(data, Mapping):
            if any(isinstance(column, str) for column in data.values()):
                raise InvalidError("a dict holds columns, not cells: put a single row in a list")
            if len({len(column) for column in data.values()}) > 1:
                raise InvalidError("its columns differ in length")
            return _chosen(list(data), zip(*data.values(), strict=True), columns)
        listed = [row if isinstance(row, Mapping) else _as_row(row) for row in data]
    except TypeError:
        raise UnsupportedError(f"a {type_name(data)} like this has no rows and columns") from None
    if all(isinstance(row, Mapping) for row in listed):
        names = list(columns or dict.fromkeys(name for row in listed for name in row))
        return names, [[dict(row).get(name) for name in names] for row in listed]
    if columns is None or any(isinstance(row, Mapping) for row in listed):
        raise InvalidError("rows that are not all dicts need columns=[...]")
    return list(columns), listed


def _chosen(
    names: list[Any], rows: Iterable[Any], columns: list[str] | None
) -> tuple[list[Any], list[Any]]:
    """`columns` picks by name if the data has them all, and else gives new names."""
    if columns and all(column in names for column in columns):
        places = [names.index(column) for column in columns]
        return columns, [[row[place] for place in places] for row in rows]
    return columns or names, list(rows)


def _name_of(levels: Any) -> Any:
    return "/".join(filter(None, map(str, levels))) if isinstance(levels, tuple) else levels


def _as_row(row: Any) -> list[Any]:
    return [row] if isinstance(row, str) else list(row)


def _cell(value: Any, column: object, depth: int = 0) -> Any:
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, PurePath):
        return as_text(str(value))
    if type(value) is float:
        return value
    _check_shape(value)
    if (seconds := in_seconds(value)) is not None:
        return _without_nan(seconds)
    if isinstance(value, np.datetime64):  # finer units would come as integers
        value = value.astype("M8[us]").item()
    if isinstance(value, date | time):
        return value.isoformat()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value) if -(2**63) <= value < 2**63 else str(value)
    if value is None or isinstance(value, bool):
        return value
    if (number := as_number(value)) is not None:
        return number
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return {key_part(key): _cell(item, column, depth + 1) for key, item in value.items()}
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        return [_cell(item, column, depth + 1) for item in value]
    raise UnsupportedError(f"column {column!r} holds a {type_name(value)}, which no cell can")


def _without_nan(seconds: Any) -> Any:
    """NaT is an empty cell, as all that pandas calls missing is."""
    if isinstance(seconds, list):
        return [_without_nan(item) for item in seconds]
    return None if math.isnan(seconds) else seconds


def _check_shape(data: Any) -> None:
    """Refuse an array or a frame by its shape: each cell takes at least a byte."""
    if isinstance(shape := getattr(data, "shape", None), tuple):
        check_event_size(math.prod(shape), f"a table with data of shape {tuple(shape)}")


def accepts(value: Any) -> bool:
    """Whether it is a `Table`."""
    return isinstance(value, Table)


def encode(value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
    """Put the columns and rows into the event's `meta`."""
    table = Table(value.rows, value.columns)  # its rows may have been added to
    return {"columns": table.columns, "rows": table.rows}, None


def decode(event: Media, blobs: Blobs) -> Any:
    """Load it as a `Table`."""
    return Table(event.meta["rows"], event.meta["columns"])


def suffixes(event: Media) -> tuple[str, ...]:
    """Only .csv."""
    return (".csv",)


def export(event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
    """The rows as CSV, with no text that a spreadsheet would run."""

    def field(cell: Any) -> str:
        if isinstance(cell, list | dict):
            return spreadsheet.quoted(events.to_json(cell))
        if isinstance(cell, str):
            return spreadsheet.quoted(spreadsheet.guarded(cell))
        return "" if cell is None else str(cell)

    rows = [event.meta["columns"], *event.meta["rows"]]
    return "".join((",".join(map(field, row)) or '""') + "\r\n" for row in rows).encode()
