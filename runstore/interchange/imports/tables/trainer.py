"""The `trainer_state.json` files of a Hugging Face Trainer."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError
from runstore.interchange.imports.formats import configs
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.source import Source
from runstore.interchange.imports.tables import dates, json_logs, records, runs
from runstore.interchange.imports.tables.table import File, Table
from runstore.values import text_files

TRAINER_STATE = "trainer_state.json"

_CHECKPOINT = re.compile(r"checkpoint-\d+")
_SETTINGS = ("num_train_epochs", "max_steps", "train_batch_size", "trial_params")


def output_folder(state: Path) -> Path:
    """The output folder of the training that a trainer_state.json is from."""
    return state.parent.parent if _CHECKPOINT.fullmatch(state.parent.name) else state.parent


def read(folder: Path, name: str, reading: Reading) -> Iterator[Source]:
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
            rows = list(enumerate(map(json_logs.with_numbers, state["log_history"]), start=1))
            table = records.with_step(
                Table(File(path, folder, False, True), rows, "entry"), reading
            )
            source = runs.whole(
                replace(table, clock=dates.iso_clock_of(table)), reading, folder.name
            )
            source.attempts[0].config = config
            yield replace(source, name=name, path=folder)
