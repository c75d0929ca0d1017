"""Logs in JSON: an object to a line, a list of objects, a dict of lists, or a trainer's state."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError
from runstore.interchange.imports.formats import configs, numerals, tables
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.source import Source
from runstore.values import text_files

SUFFIXES = (".json", ".jsonl", ".ndjson")
TRAINER_STATE = "trainer_state.json"

_PEEK = 1 << 16  # bytes within which a log names its step
_REMARKS = ("```", "#", "//")
_OBJECT = re.compile(r"\s*(?=\{)")
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_SETTINGS = ("num_train_epochs", "max_steps", "train_batch_size", "trial_params")


def read(file: tables.File, reading: Reading) -> Iterator[Source]:
    """Read a JSON log as one run. In a folder, other JSON files are passed over in silence."""
    path = file.path
    is_expected = file.named or tables.has_the_name_of_a_log(path)
    is_document = path.suffix.lower() == ".json"
    with path.open("rb") as source:
        content = source.read(_PEEK)
        if is_expected or not is_document:
            refuse_pointer(content)
        start = text_files.decode_start(content, reading.encoding)
        has_axis = tables.axis_among(re.findall(r'"([^"\n]+)"\s*:', start), reading)
        if not (is_expected or has_axis):
            return
        text = text_files.decode(content + source.read(), reading.encoding, "--encoding")
    try:
        document = _with_lists(text_files.from_json(text))
    except ValueError as error:
        rows, unit = _of_lines(text, error, path, reading), "line"
    else:
        is_one_row = file.named or tables.is_usual(path) or not is_document
        rows, unit = list(enumerate(_of_document(document, is_one_row), start=1)), "entry"
        if _is_columns(document) and is_expected and not has_axis:  # as Keras' History has it
            rows = [(number, row | {"step": number - 1}) for number, row in rows]
    rows = [(number, _with_numbers(row)) for number, row in rows]
    if not file.named and not tables.axis_among({n for _, row in rows for n in row}, reading):
        if rows and is_expected:
            reading.note(path, "passed over, as it has no step; name it to import it")
        return
    if not rows:
        raise InvalidError("it holds neither a list of objects nor a list for each key")
    yield tables.source_of(file, rows, configs.beside(path.parent, reading), reading, unit)


def output_folder(state: Path) -> Path:
    """The output folder of the training that a trainer_state.json is from."""
    return state.parent.parent if _CHECKPOINT.fullmatch(state.parent.name) else state.parent


def read_trainer(folder: Path, name: str, reading: Reading) -> Iterator[Source]:
    """Read the runs in the output folder of a Hugging Face Trainer.

    Each checkpoint repeats the history so far, so only one that no other continues is a run.
    """
    states: list[tuple[Path, dict[str, Any], list[str]]] = []
    places = [folder, *(p for p in sorted(folder.iterdir()) if _CHECKPOINT.fullmatch(p.name))]
    for path in filter(Path.is_file, (place / TRAINER_STATE for place in places)):
        with reading.trying(path):
            refuse_pointer(content := path.read_bytes())
            try:
                text = text_files.decode(content, reading.encoding, "--encoding")
                state = text_files.from_json(text)
                history = [json.dumps(row, sort_keys=True) for row in state["log_history"]]
            except (ValueError, KeyError, TypeError) as error:
                raise InvalidError(f"it has no log_history that can be read: {error}") from None
            states.append((path, state, history))
    longest: list[list[str]] = []
    for path, state, history in sorted(states, key=lambda entry: -len(entry[2])):
        if not history or any(other[: len(history)] == history for other in longest):
            continue
        if longest:
            reading.note(path, "its history differs from a longer one, so it is a run of its own")
        longest.append(history)
        with reading.trying(path):
            config = {key: state[key] for key in _SETTINGS if state.get(key) is not None}
            for place in dict.fromkeys([folder, path.parent]):
                config |= configs.beside(place, reading)
            rows = list(enumerate(map(_with_numbers, state["log_history"]), start=1))
            file = tables.File(path, name, named=False)
            source = tables.source_of(file, rows, config, reading, "entry", folder.name)
            yield replace(source, path=folder)


def _of_lines(text: str, error: ValueError, path: Path, reading: Reading) -> list[tables.Row]:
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


def _of_objects(text: str) -> list[tables.Row]:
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


def _with_numbers(row: dict[str, Any]) -> dict[str, Any]:
    """Turn the numbers that were written in quotes into numbers."""
    converted = {}
    for name, value in row.items():
        if isinstance(value, dict):
            value = _with_numbers(value)
        elif isinstance(value, str) and value.strip().lower() in numerals.MISSING:
            value = None
        elif isinstance(value, str) and "," not in value:
            number = numerals.number(value.strip(), ".")
            value = value if number is None else number
        converted[name.strip() if name.strip() not in row else name] = value
    return converted
