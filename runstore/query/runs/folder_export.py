"""A run as a folder of ordinary files, for those who have no runstore."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from runstore import events
from runstore.errors import ExistsError, NotFoundError, decoding, storage_errors
from runstore.events import Console, Media, Text
from runstore.history.checkpoints import results
from runstore.history.format import order
from runstore.history.format import rows as rows_
from runstore.history.format.rows import RECORD_TABLES, Payload
from runstore.history.state.snapshot import Snapshot
from runstore.query import strict_json
from runstore.query.cache import summary_views
from runstore.query.runs import provenance
from runstore.storage import layout
from runstore.storage.blobs import digest_of
from runstore.values import files, output_files
from runstore.values.media import kinds

_MAX_NAME = 100  # characters


def export(run: Snapshot, folder: Path) -> None:
    """Write the run into `folder`, which must be empty or missing."""
    with storage_errors(f"export to {folder}"):
        if folder.exists() and any(folder.iterdir()):
            raise ExistsError(f"cannot export to {folder}: it is not empty")
    with decoding(f"run {run.run_id!r}"):
        output_files.check_distinct(folder, run.metadata.files)
        _export(run, folder)


def _export(run: Snapshot, folder: Path) -> None:
    about = summary_views.table_of("runs", summary_views.rows_of(run, "runs")).to_pylist()[0]
    del about["config"]
    with suppress(NotFoundError):
        about["provenance"] = provenance.describe(run, None)
    _write_json(folder / "run.json", about)
    _write_json(folder / "config.json", run.metadata.config)

    values = _Values(run, folder)
    output_files.write(folder / "logs.json", _logs(run, values))
    for which in ("last", "best"):
        with suppress(NotFoundError):
            chosen = results.results(run, which)
            latest = {k: values.plain(v.payload or v.stats.last) for k, v in chosen.values.items()}
            document = {"step": chosen.step, "score": chosen.score, "values": latest}
            _write_json(folder / f"{which}.json", document)
    printed = (f"{e.text}\n".encode() for e in run.records.notes() if isinstance(e, Console))
    if first := next(printed, None):
        output_files.write(folder / "console.txt", chain([first], printed))
    for name, (_, saved) in run.metadata.files.items():
        files.write_out(saved, layout.inside(folder / "files", name), run.blobs)
    with suppress(NotFoundError):
        provenance.write_source(run, folder / "source", None)


class _Values:
    """Turns logged values into JSON, and writes each piece of media to a file once."""

    def __init__(self, run: Snapshot, folder: Path) -> None:
        self._run, self._folder = run, folder
        self._written: dict[str, dict[str, Any]] = {}  # by the digest of the event
        self._names: set[str] = set()

    def plain(self, value: Any) -> Any:
        """Return a number or a payload in JSON's types. Media becomes the name of its file."""
        if not isinstance(value, Payload):
            return value
        event = events.from_json(value.json)
        if isinstance(event, Text):
            return event.text
        if not (isinstance(event, Media) and event.kind in kinds.KINDS):
            return json.loads(value.json)
        if (digest := digest_of(value.json.encode())) not in self._written:
            suffix, content = kinds.file_of(event, self._run.blobs, None)
            key = self._run.metadata.key_names.of(event.key).text
            name = self._free_name(f"media/{_as_folder(key)}/{event.step}", suffix)
            output_files.write(self._folder / name, [content])
            caption = {"caption": text} if (text := event.meta.get("caption")) else {}
            self._written[digest] = {"kind": kinds.shown(event.kind), "file": name, **caption}
        return self._written[digest]

    def _free_name(self, stem: str, suffix: str) -> str:
        candidates = chain([stem + suffix], (f"{stem}-{number}{suffix}" for number in count(2)))
        # Some file systems ignore case.
        name = next(free for free in candidates if free.lower() not in self._names)
        self._names.add(name.lower())
        return name


def _logs(run: Snapshot, values: _Values) -> Iterator[bytes]:
    """A JSON list with an entry for each stretch of records at one step, in the order logged."""
    pieces = [rows for table in RECORD_TABLES for rows in run.records.live(table)]
    rows = rows_.concat(pieces, "metrics")
    entry: dict[str, Any] | None = None
    yield b"["
    for at in order.as_logged(run.records.places(rows), by=[rows.rank]).tolist():
        key, step, rank = rows.keys[rows.key[at]], int(rows.step[at]), int(rows.rank[at])
        if not entry or (entry["step"], entry["rank"]) != (step, rank) or key in entry["values"]:
            if entry:
                yield f"\n{_to_json(entry)},".encode()
            entry = {"step": step, "rank": rank, "time": int(rows.time[at]) / 1e6, "values": {}}
        entry["values"][key] = values.plain(rows.value[at])
    yield f"\n{_to_json(entry)}\n]\n".encode() if entry else b"]\n"


def _as_folder(key: str) -> str:
    """Return a key as one safe folder name. A key is any text, such as "../x"."""
    name = quote(key, safe="@ ").replace("%2F", "+").replace(".", "%2E", key.startswith("."))
    return name if len(name) <= _MAX_NAME else f"{name[:80]}-{digest_of(key.encode())[:16]}"


def _write_json(path: Path, value: Any) -> None:
    output_files.write(path, [_to_json(value, indent=2).encode(), b"\n"])


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(strict_json.plain(value), ensure_ascii=False, indent=indent, default=str)
