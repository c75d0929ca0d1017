"""MLflow's runs, from the folders of its file store and from its SQLite files."""

import math
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from runstore.errors import InvalidError, counted
from runstore.events import Described, Ended, Ending
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.source import (
    Attempt,
    Item,
    Source,
    last_time,
    micros,
    modified,
    numbers,
    own_id,
)
from runstore.values import files
from runstore.values.scalars import as_step, check_key

META = "meta.yaml"
SQLITE = b"SQLite format 3\0"

# The file store has them as numbers.
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("FINISHED", "3"), "finished"),
    **dict.fromkeys(("FAILED", "4"), "failed"),
    **dict.fromkeys(("KILLED", "5"), "interrupted"),
}
_LEFT_OUT = {"logged_models": "logged model", "trace_info": "trace"}  # by table
_CLUTTER = re.compile(r"\.DS_Store|\._.*")
_WORDS = {"True": True, "False": False, "None": None}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]\d+)?", re.ASCII)


@dataclass
class _Run:
    """One run as MLflow has it, in either kind of store."""

    fields: dict[str, Any]  # named as in meta.yaml
    experiment: str | None
    params: dict[str, str]
    tags: dict[str, str]
    artifacts: list[Path]  # where they may be
    metrics: dict[str, list[Item]] = field(default_factory=dict)

    def add(self, key: str, milliseconds: int, value: float, step: int) -> None:
        """Add one point of a metric."""
        point = numbers(micros(milliseconds / 1000), as_step(step), {check_key(key): value})
        self.metrics.setdefault(key, []).append(point)


def is_run_folder(folder: Path, names: list[str]) -> bool:
    """Whether a folder with these entries is a run of MLflow's file store."""
    if META not in names:
        return False
    is_whole = "metrics" in names and "params" in names  # then a damaged meta.yaml is reported
    return is_whole or bool(re.search(rb"(?m)^run_(uu)?id:", (folder / META).read_bytes()))


def holds_artifacts(folder: Path, names: list[str]) -> bool:
    """Whether it has only the files of a run or model that a database describes."""
    return names == ["artifacts"] and bool(re.fullmatch(r"(m-)?[0-9a-f]{32}", folder.name))


def left_out_in(folder: Path, names: list[str]) -> str | None:
    """A note on what is left out, if it is an experiment's folder of models or traces."""
    table = {"models": "logged_models", "traces": "trace_info"}.get(folder.name)
    if not (table and names and (folder.parent / META).is_file()):
        return None
    if "experiment_id" not in _text_of(folder.parent / META):
        return None
    return f"left out: {counted(len(names), _LEFT_OUT[table])}"


def read_folder(folder: Path, reading: Reading) -> Iterator[Source]:
    """Read one run of the file store, unless MLflow has it as deleted."""
    fields = _meta(folder)
    if "model_id" in fields:
        return
    if fields.get("lifecycle_stage") == "deleted":
        reading.note(folder, "MLflow has it as deleted, so it is left out")
        return
    experiment = _meta(folder.parent).get("name") if (folder.parent / META).is_file() else None
    params, tags = (
        {name: _text_of(path) for name, path in _files_under(folder / kind).items()}
        for kind in ("params", "tags")
    )
    places = _places(folder.parent.parent.parent, folder.parent.name, folder.name, fields)
    run = _Run(fields, experiment, params, tags, [folder / "artifacts", *places])
    for key, path in _files_under(folder / "metrics").items():
        with reading.trying(path):
            *lines, rest = _text_of(path).split("\n")
            if rest.strip():
                reading.note(path, "it ends in the middle of a line, which is left out")
            for number, line in enumerate(lines, start=1):
                try:
                    if words := line.split():  # the oldest files have no step
                        run.add(key, int(words[0]), float(words[1]), int([*words, "0"][2]))
                except (ValueError, IndexError):
                    reading.fail(path, f"line {number} is no time, value and step: {line[:80]!r}")
    yield _source(run, folder, reading)


def is_database(path: Path) -> bool:
    """Whether an SQLite file is MLflow's, or is too damaged to tell."""
    with suppress(InvalidError), _connect(path) as database:
        tables = {row["name"] for row in _rows(database, "select name from sqlite_master")}
        return {"experiments", "runs", "metrics", "params", "tags"} <= tables
    return True  # a damaged one, which reading it reports


def read_database(path: Path, reading: Reading) -> Iterator[Source]:
    """Read the runs of an SQLite file, but for those that MLflow has as deleted."""
    with _connect(path) as database:
        experiments = _rows(database, "select * from experiments")
        names = {row["experiment_id"]: row["name"] for row in experiments}
        every = list(_rows(database, "select * from runs order by start_time, run_uuid"))
        kept = [fields for fields in every if fields.get("lifecycle_stage") != "deleted"]
        if deleted := len(every) - len(kept):
            reading.note(path, f"left out: {counted(deleted, 'run')} that MLflow has as deleted")
        tables = {row["name"] for row in _rows(database, "select name from sqlite_master")}
        for table in filter(tables.__contains__, _LEFT_OUT):
            if count := next(_rows(database, f"select count(*) as n from {table}"))["n"]:
                reading.note(path, f"left out: {counted(count, _LEFT_OUT[table])}")
        for fields in kept:
            with reading.trying(path):
                run_id = fields["run_uuid"]
                params, tags = (
                    {str(r["key"]): str(r["value"] or "") for r in _of_run(database, t, run_id)}
                    for t in ("params", "tags")
                )
                places = _places(path.parent, fields["experiment_id"], run_id, fields)
                run = _Run(fields, names.get(fields["experiment_id"]), params, tags, places)
                for row in _of_run(database, "metrics", run_id):
                    value = math.nan if row.get("is_nan") else row["value"]
                    run.add(row["key"], row["timestamp"] or 0, value, row.get("step") or 0)
                yield _source(run, path, reading)


def _places(top: Path, experiment: object, run_id: str, fields: dict[str, Any]) -> list[Path]:
    """Where a run's artifacts may be. `top` holds the database, or the folder mlruns."""
    places = [top / name / f"{experiment}/{run_id}/artifacts" for name in ("mlruns", "mlartifacts")]
    if (uri := urlparse(fields.get("artifact_uri") or "")).scheme in ("", "file"):
        places.append(top / url2pathname(uri.path))
    return [place for place in places if place.parts[-2:] == (run_id, "artifacts")]


@contextmanager
def _sqlite_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise InvalidError(f"SQLite cannot read it: {error}") from None


@_sqlite_errors()
def _connect(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))


def _rows(database: sqlite3.Connection, query: str, *params: str) -> Iterator[dict[str, Any]]:
    with _sqlite_errors():
        cursor = database.execute(query, params)
        names = [column[0] for column in cursor.description]
        yield from (dict(zip(names, row, strict=True)) for row in cursor)


def _of_run(database: sqlite3.Connection, table: str, run_id: str) -> Iterator[dict[str, Any]]:
    return _rows(database, f"select * from {table} where run_uuid = ? order by rowid", run_id)


def _source(run: _Run, path: Path, reading: Reading) -> Source:
    fields, tags = run.fields, run.tags
    given = str(fields.get("run_id") or fields["run_uuid"])
    began, ended = (_time_of(fields.get(name)) for name in ("start_time", "end_time"))
    began, ending = began or modified(path), None
    if status := _ENDINGS.get(str(fields.get("status"))):
        ending = Ended(ended or last_time(run.metrics, began), status)
    labels = Described(
        0,
        name=str(tags.get("mlflow.runName") or fields.get("run_name") or fields.get("name") or ""),
        group=tags.get("mlflow.parentRunId"),
        notes=tags.get("mlflow.note.content"),
        tags=tuple(f"{k}={v}" for k, v in sorted(tags.items()) if not k.startswith("mlflow.")),
    )
    config = {name: _typed(text) for name, text in sorted(run.params.items())}
    artifacts = next(filter(None, map(_files_under, run.artifacts)), {})
    if urlparse(fields.get("artifact_uri") or "").scheme not in ("", "file") and not artifacts:
        reading.note(path, f"any artifacts of run {given} are elsewhere, and are left out")
    attempt = Attempt("run", began, run.metrics, ending, config, labels, files=artifacts)
    origin = f"mlflow:{given}"
    return Source(origin, own_id(given, origin), None, path, [attempt], str(run.experiment or ""))


def _typed(text: str) -> object:
    """MLflow keeps each parameter as the text that Python made of it."""
    if match := _NUMBER.fullmatch(text):
        return float(text) if match[2] or match[3] else int(text)
    return _WORDS.get(text, text)


def _time_of(milliseconds: object) -> int:
    return micros(int(text) / 1000) if (text := str(milliseconds)).isdecimal() else 0


def _meta(folder: Path) -> dict[str, Any]:
    import yaml

    try:
        # As text, since an id of digits is no number.
        fields = yaml.load(_text_of(folder / META), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise InvalidError(f"{folder / META} is not YAML: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidError(f"{folder / META} is empty or damaged")
    return fields


def _text_of(path: Path) -> str:
    refuse_pointer(content := path.read_bytes())
    return content.decode(errors="backslashreplace")


def _files_under(folder: Path) -> dict[str, Path]:
    by_name = files.under(folder) if folder.is_dir() else {}
    return {
        name: path
        for name, path in by_name.items()
        if not (_CLUTTER.fullmatch(path.name) or path.is_symlink())
    }
