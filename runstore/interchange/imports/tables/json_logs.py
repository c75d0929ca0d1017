"""Logs in JSON: an object to a line, a list of objects, or a dict of lists."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.tables import numerals
from runstore.interchange.imports.tables.table import (
    File,
    Row,
    Table,
    axis_among,
    counters_among,
    has_the_name_of_a_log,
    is_usual,
)
from runstore.values import text_files

SUFFIXES = (".json", ".jsonl", ".ndjson")

_PEEK = 1 << 16  # bytes within which a log names its step
_REMARKS = ("```", "#", "//")
_OBJECT = re.compile(r"\s*(?=\{)")


def head(file: File, reading: Reading) -> Table:
    """The start of a file, and the names in it at any depth."""
    with file.path.open("rb") as source:
        start = text_files.decode_start(source.read(_PEEK), reading.encoding)
    names = dict.fromkeys(re.findall(r'"([^"\n]+)"\s*:', start))
    return Table(file, [], start=start, header=tuple(names))


def read(file: File, reading: Reading, is_log: bool) -> Table | None:
    """Read a JSON log. In a folder, other JSON files are passed over in silence."""
    path, start = file.path, head(file, reading)
    is_log = is_log or file.named
    is_expected = is_log or has_the_name_of_a_log(path)
    if is_expected or path.suffix.lower() != ".json":
        refuse_pointer(start.start[:100].encode(errors="replace"))
    if not (is_expected or axis_among(start.header, reading.step)):
        if counters_among(start.header):  # as many a config has, so a failure is no news
            with suppress(InvalidError):
                if _table(start, Reading(encoding=reading.encoding), False).has_steps(reading):
                    return _table(start, reading, False)
        return None
    table = _table(start, reading, file.named or has_the_name_of_a_log(path), is_log)
    if not (is_log or table.has_steps(reading)):
        if table.rows and is_expected:
            reading.note(path, "passed over, as it has no step; name it to import it")
        return None
    if not table.rows:
        raise InvalidError("it holds neither a list of objects nor a list for each key")
    return table


def _table(start: Table, reading: Reading, is_expected: bool, is_log: bool = False) -> Table:
    path = start.file.path
    text = text_files.decode(path.read_bytes(), reading.encoding, "--encoding")
    try:
        document = _with_lists(text_files.from_json(text))
    except ValueError as error:
        rows, unit = _of_lines(text, error, path, reading), "line"
    else:
        is_one_row = is_log or is_usual(path) or path.suffix.lower() != ".json"
        rows, unit = list(enumerate(_of_document(document, is_one_row), start=1)), "entry"
        if _is_columns(document) and is_expected and not axis_among(start.header, reading.step):
            rows = [(n, row | {"step": n - 1}) for n, row in rows]  # as Keras' History has it
    return Table(start.file, [(number, with_numbers(row)) for number, row in rows], unit)


def _of_lines(text: str, error: ValueError, path: Path, reading: Reading) -> list[Row]:
    rows, bad = [], []
    lines = re.split(r"\r*\n|\r", text)
    for number, line in enumerate(lines, start=1):
        line = line.strip().lstrip("\ufeff").removesuffix(",")
        if line and not line.startswith(_REMARKS):
            try:
                row = text_files.from_json(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                rows.append((number, row))
            elif line not in ("[", "]"):
                bad.append(number)
    if len(bad) > len(rows) or not rows:
        if joined := _of_objects(text):
            return joined
        raise InvalidError(f"it is not JSON: {error}" if text.strip() else "it is empty")
    if bad and bad[-1] == len(lines):
        reading.note(path, f"it ends in the middle of line {bad.pop()}, which is left out")
    if bad:
        more = f" and {len(bad) - 1} more are" if bad[1:] else " is"
        reading.fail(path, f"line {bad[0]}{more} no JSON object; the rest is imported")
    return rows


def _of_objects(text: str) -> list[Row]:
    """Objects one after another, as `json.dump` appends them. Only if that is all it holds."""
    rows, at, line, decode = [], 0, 1, json.JSONDecoder().raw_decode
    while start := _OBJECT.match(text, at):
        try:
            row, end = decode(text, start.end())
        except (ValueError, RecursionError):
            return []
        rows.append((line + start[0].count("\n"), row))
        at, line = end, line + text.count("\n", at, end)
    return [] if text[at:].strip() else rows


def _with_lists(document: Any) -> Any:
    """Turn columns into lists where pandas wrote them as dicts by row number."""
    if isinstance(document, dict) and document:
        columns = document.values()
        if all(isinstance(c, dict) and c and [*c] == [*map(str, range(len(c)))] for c in columns):
            return {name: list(column.values()) for name, column in document.items()}
    return document


def _of_document(document: Any, is_one_row: bool) -> list[dict[str, Any]]:
    if _is_columns(document):
        count = max(map(len, document.values()))
        if any(len(values) != count for values in document.values()):
            raise InvalidError("its lists differ in length, so their values' steps are unknown")
        return [{key: values[n] for key, values in document.items()} for n in range(count)]
    if isinstance(document, dict):
        lists = [value for value in document.values() if _is_rows(value)]
        return lists[0] if len(lists) == 1 else [document] * is_one_row
    return document if _is_rows(document) else []


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _is_columns(value: Any) -> bool:
    columns = list(value.values()) if isinstance(value, dict) else []
    return all(isinstance(c, list) for c in columns) and not all(map(_is_rows, columns))


def with_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """Turn the numbers that were written in quotes into numbers."""
    converted = {}
    for name, value in row.items():
        if isinstance(value, dict):
            value = with_numbers(value)
        elif isinstance(value, str) and value.strip().lower() in numerals.MISSING:
            value = None
        elif isinstance(value, str) and "," not in value:
            number = numerals.number(value.strip(), ".")
            value = value if number is None else number
        converted[name.strip() if name.strip() not in row else name] = value
    return converted
