"""CSV and TSV files, as frameworks write them and as people save them again."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runstore.errors import InvalidError, counted
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.tables import numerals
from runstore.interchange.imports.tables.table import (
    HEAD,
    File,
    Row,
    Table,
    axis_among,
    has_the_name_of_a_log,
)
from runstore.values import text_files

SUFFIXES = (".csv", ".tsv")

_SEPARATORS = (",", "\t", ";", "|")
_INDEX = ("", "Unnamed: 0")  # what pandas calls the column that numbers its rows
_PEEK = 1 << 18  # bytes that the header lies within
_TOP = 50  # rows that the header lies within
_NUMBER = 64  # characters that a cell has at most while it reads as a number

_Line = tuple[int, list[str]]


def head(file: File, reading: Reading) -> Table:
    """The header of a table and its first rows. Rows that cannot be read are left out."""
    with file.path.open("rb") as source:
        refuse_pointer(content := source.read(_PEEK))
    text = _mended(text_files.decode_start(content, reading.encoding))
    if not (layout := _header(text, reading)):
        return Table(file, [])
    separator, start, names = layout
    rows = []
    with suppress(InvalidError):
        lines = list(islice(_lines(text, separator), start, start + HEAD))
        decimal = reading.decimal or "."
        with suppress(InvalidError):
            decimal = reading.decimal or numerals.decimal_mark(lines, separator)
        rows = list(_rows(names, lines, decimal, reading))
    return Table(file, rows, start=text, header=_named(names))


def read(file: File, reading: Reading, is_log: bool) -> Table | None:
    """Read a table. In a folder, one with no step column is passed over, unless it `is_log`."""
    path = file.path
    if not (is_log or file.named or _is_log(head(file, reading), reading)):  # it may be huge
        advice = "use --step or --run-column, or name the file"
        reading.note(path, f"passed over: it has no step column; {advice}")
        return None
    refuse_pointer(content := path.read_bytes())
    text = _mended(text_files.decode(content, reading.encoding, "--encoding"))
    if not (layout := _header(text, reading)):
        raise InvalidError("no row names the columns: put their names in the first line")
    separator, start, names = layout
    lines = list(islice(_lines(text, separator), start, None))
    if lines and text.count('"') % 2 and "\n" in lines[-1][1][-1]:
        first = lines[-2][0] + 1 if lines[1:] else start + 1
        raise InvalidError(f"a quote in line {first} is never closed")
    is_open = not text.endswith(("\n", "\r"))
    if is_open and lines and len(lines[-1][1]) < len(names):
        reading.note(path, f"it ends in the middle of line {lines.pop()[0]}, which is left out")
        is_open = False
    decimal = reading.decimal or numerals.decimal_mark(lines, separator)
    rows = list(_rows(names, lines, decimal, reading))
    _note_words(path, rows, reading)
    cut = tuple(_cut_short(names, lines[0], decimal, reading)) if lines else ()
    return Table(file, rows, "line", is_open, cut, text[:_PEEK], _named(names))


def _named(names: list[str]) -> tuple[str, ...]:
    """The header without the empty cells that separators at the line's end leave."""
    return (names[0], *filter(None, names[1:]))


def _cut_short(names: list[str], first: _Line, decimal: str, reading: Reading) -> Iterator[Row]:
    """Each way that a row may have been caught while its last cell was being written."""
    line, (*whole, last) = first
    for size in range(min(len(last), _NUMBER)):
        with suppress(InvalidError):
            yield from _rows(names, [(line, [*whole, last[:size]])], decimal, reading)


def _is_log(start: Table, reading: Reading) -> bool:
    has_index = bool(start.header) and start.header[0] in _INDEX
    return (has_index and has_the_name_of_a_log(start.file.path)) or start.has_steps(reading)


def _mended(text: str) -> str:
    """Remove what power cuts, joined files and confused spreadsheets leave in the text."""
    text = text.rstrip("\0").replace("\ufeff", "") or text
    text = re.sub(r"\A# (?=(?:step|epoch|iter))", "", text, flags=re.I)  # NumPy's header
    if text.startswith('"'):
        rows = [row for row in text.splitlines() if row]
        if all(row[0] == row[-1] == '"' and '"' not in row[1:-1].replace('""', "") for row in rows):
            if any(separator in rows[0] for separator in _SEPARATORS):  # each row is one cell
                return "".join(row[1:-1].replace('""', '"') + "\n" for row in rows)
    return text


def _rows(names: list[str], lines: list[_Line], decimal: str, reading: Reading) -> Iterator[Row]:
    columns = _columns(names, reading)
    for line, cells in lines:
        values = [_value(cell, decimal) for cell in cells]
        is_text = all(isinstance(value, str | None) for value in values)
        if cells == names or (is_text and axis_among(cells, reading.step)):  # after a restart
            columns = _columns(cells, reading)
            continue
        if is_text and cells[0].startswith("# "):  # a remark
            continue
        row = {}
        for index, value in enumerate(values):
            name = columns[index] if index < len(columns) else ""
            if name == "" and value is not None:
                raise InvalidError(
                    f"line {line} has {cells[index]!r} in column {index + 1}, which has no name. "
                    "If its numbers have decimal commas, save it with semicolons."
                )
            if name and value is not None:
                row[name] = value
        yield line, row


def _value(cell: str, decimal: str) -> float | str | None:
    if cell and (number := numerals.number(cell, decimal)) is not None:
        return number
    return None if cell.lower() in numerals.MISSING else cell


def _columns(names: list[str], reading: Reading) -> list[str | None]:
    """The key of each column. None is for one that only numbers rows that have a step."""
    columns: list[str | None] = list(names)
    if names[0] in _INDEX:
        columns[0] = None if axis_among(names, reading.step) else "step"
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidError(f"several columns are named {repeated[0]!r}: rename all but one")
    return columns


def _note_words(path: Path, rows: list[Row], reading: Reading) -> None:
    """Tell of the cells that are no numbers, in columns of numbers."""
    filled = Counter(name for _, row in rows for name in row)
    words: dict[str, list[tuple[int, str]]] = {}
    for line, row in rows:
        for name, value in row.items():
            if isinstance(value, str):
                words.setdefault(name, []).append((line, value))
    for name, cells in words.items():
        if len(cells) < filled[name] and name != axis_among(filled, reading.step):
            line, cell = cells[0]
            which = f"{counted(len(cells), 'cell')} of {name!r}, such as {cell!r} in line {line}"
            reading.note(path, f"kept as text and not as numbers: {which}")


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


def _header(text: str, reading: Reading) -> tuple[str, int, list[str]] | None:
    """The separator, the index of the first row of values, and the header's cells."""
    if not text.strip() or "\0" in text or text[0] < "\t":  # or starts with a control code
        raise InvalidError("it is not text" if text.strip() else "it is empty")
    candidates: list[tuple[tuple[int, ...], str, int, list[str]]] = []
    for separator in (*_SEPARATORS, " "):
        if separator == " " and any(rank[0] for rank, *_ in candidates):  # spaces are in any text
            break
        try:
            top = [cells for _, cells in islice(_lines(text[:_PEEK], separator), _TOP)]
        except InvalidError:
            continue
        is_text = [not any(map(numerals.is_number, cells)) for cells in top]
        for index, names in enumerate(top):
            width, start = sum(map(bool, names)), index + 1
            has_axis = width > 1 and axis_among(names, reading.step) is not None  # or is a title
            # Columns may be named by numbers, such as those of classes.
            if not (is_text[index] or (has_axis and index == 0 and len(names) > 2)):
                continue
            if has_axis and start < len(top) - 1 and is_text[start]:  # a row of units
                start += 1
            if separator == " " and not (has_axis and _is_aligned(top[start:], width)):
                continue
            if width == 1 and 1 < start == len(top):  # the last row, split by the wrong separator
                continue
            if start == len(top) or not is_text[start]:
                # Of those with an axis the first, since a restart may have written another.
                rank = (has_axis, is_text[index], -index * has_axis, width, -index)
                candidates.append((rank, separator, start, names))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _is_aligned(rows: list[list[str]], width: int) -> bool:
    """Whether each row has `width` cells. The last may be cut short."""
    return bool(rows) and all(sum(map(bool, row)) == width for row in rows[:-1] or rows)
