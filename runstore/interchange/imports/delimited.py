"""CSV and TSV files, as frameworks write them and as people save them again."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from runstore.errors import InvalidError
from runstore.interchange.imports import configs, numerals, tables
from runstore.interchange.imports.report import Reading, counted, refuse_pointer
from runstore.interchange.imports.source import Source
from runstore.values import text_files

SUFFIXES = (".csv", ".tsv")

_SEPARATORS = (",", "\t", ";", "|")
_PEEK = 1 << 18  # bytes that the header lies within
_TOP = 50  # rows that the header lies within

_Line = tuple[int, list[str]]


def read(file: tables.File, reading: Reading) -> Iterator[Source]:
    path = file.path
    with path.open("rb") as source:
        refuse_pointer(content := source.read(_PEEK))
        if not file.named and not _is_log(content, reading):  # a data set may be of any size
            reading.note(path, "passed over, as it has no step column; name it to import it")
            return
        text = text_files.decode(content + source.read(), reading.encoding, "--encoding")
    separator, start, names = _layout(text, reading)
    lines = list(islice(_lines(text, separator), start, None))
    if lines and len(lines[-1][1]) < len(names) and not text.endswith(("\n", "\r")):
        reading.note(path, f"it ends in the middle of line {lines.pop()[0]}, which is left out")
    lines = [(line, cells) for line, cells in lines if cells[: len(names)] != names]
    decimal = reading.decimal or numerals.decimal_mark(lines, separator)
    columns = _columns(names, lines, reading)
    rows: list[tables.Row] = []
    words: dict[str, list[str]] = {}  # by column, the cells that are not numbers
    for line, cells in lines:
        row: dict[str, Any] = {}
        for name, cell in zip(columns, cells, strict=False):
            if cell and (value := numerals.number(cell, decimal)) is not None:
                row[name] = value
            elif cell.lower() not in numerals.MISSING:
                row[name] = cell
                words.setdefault(name, []).append(f"{cell!r} in line {line}")
        rows.append((line, row))
    filled = Counter(name for _, row in rows for name in row)
    axis = tables.axis_among(columns, reading)
    for name, found in words.items():
        if len(found) < filled[name] and name != axis:
            others = f"{counted(len(found), 'cell')} of {name!r}, such as {found[0]}"
            reading.note(path, f"kept as text and not as numbers: {others}")
    yield tables.source_of(file, rows, configs.beside(path.parent, reading), reading)


def _is_log(start: bytes, reading: Reading) -> bool:
    text = text_files.decode_start(start, reading.encoding)
    if not text.strip() or "\0" in text:
        raise InvalidError("it is not text" if text.strip() else "it is empty")
    names = _layout(text, reading, strict=False)[2]
    return tables.axis_among(names, reading) is not None


def _lines(text: str, separator: str) -> Iterator[_Line]:
    """The rows that have some cell, each with its line number."""
    text = re.sub(r"\r+\n?", lambda end: "\n" if "\n" in end[0] else "\n" * len(end[0]), text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells) and not cells[0].startswith("```"):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InvalidError(f"line {reader.line_num} is not CSV: {error}") from None


def _layout(text: str, reading: Reading, strict: bool = True) -> tuple[str, int, list[str]]:
    """The separator, the index of the first row of values, and the header's cells."""
    if not text.strip() or "\0" in text:
        raise InvalidError("it is not text" if text.strip() else "it is empty")
    found = []
    for separator in _SEPARATORS:
        try:
            top = [cells for _, cells in islice(_lines(text[:_PEEK], separator), _TOP)]
        except InvalidError:
            continue
        for index, names in enumerate(top):
            if not _is_header(names):
                continue
            start = index + 1
            if has_axis := tables.axis_among(names, reading) is not None:
                # Below the names may be a row of units.
                start += start < len(top) - 1 and _is_header(top[start])
            if start == len(top) or not _is_header(top[start]):
                rank = (has_axis, sum(map(bool, names)), -index)
                found.append((rank, separator, start, names))
    if not found:
        if strict:
            raise InvalidError("no row names the columns: put their names in the first line")
        return ",", 0, []
    return max(found, key=lambda candidate: candidate[0])[1:]


def _is_header(cells: list[str]) -> bool:
    """Columns may be named by numbers, such as those of classes, but not most of them."""
    named = [cell for cell in cells if cell]
    numeric = sum(map(numerals.is_number, named))
    return not numeric or (
        numeric < len(named) and tables.canonical(named[0]) in tables.AXES and len(named) > 2
    )


def _columns(names: list[str], lines: list[_Line], reading: Reading) -> list[str]:
    columns = list(names)
    if not columns[0] or columns[0] == "Unnamed: 0":  # the index that pandas writes
        columns[0] = "index" if tables.axis_among(names, reading) else "step"
    for line, cells in lines:
        for index, cell in enumerate(cells):
            if cell and not (index < len(columns) and columns[index]):
                raise InvalidError(
                    f"line {line} has {cell!r} in column {index + 1}, which has no name. If "
                    "its numbers have decimal commas, save it with semicolons."
                )
    if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InvalidError(f"several columns are named {repeated[0]!r}: rename all but one")
    return columns
