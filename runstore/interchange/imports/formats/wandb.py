"""W&B's logs as runs: each run-ID.wandb is an attempt. The field numbers are W&B's own."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runstore.events import Console, Described, Ended, Rewound, System
from runstore.interchange.imports.formats import media, rows, wandb_logs
from runstore.interchange.imports.formats.wire import Message
from runstore.interchange.imports.report import MALFORMED, Reading
from runstore.interchange.imports.source import (
    Attempt,
    Item,
    Source,
    Stored,
    Value,
    micros,
    modified,
    own_id,
)
from runstore.storage import layout
from runstore.storage.pins import BlobWriter
from runstore.values.media.geometry import PointCloud
from runstore.values.media.table import Table
from runstore.values.scalars import as_step, as_text

_HISTORY, _SUMMARY, _OUTPUT, _CONFIG, _FILES, _STATS, _ARTIFACT = 2, 3, 4, 5, 6, 7, 8  # of a Record
_RAW_OUTPUT, _RUN, _EXIT, _FROM_SCRIPT = 13, 17, 18, 200
_KEY, _NESTED_KEY, _JSON = 1, 2, 16  # of an item of history, summary, config or stats
_INTERRUPTED = 255  # the exit code that W&B gives Ctrl-C

_INTERNAL = ("_step", "_timestamp", "_runtime", "_wandb")
_OWN_FILES = re.compile(r"media/.*|wandb-.*\.jsonl?|output\.log|config\.yaml|.*tfevents.*")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read(paths: list[Path], reading: Reading) -> Iterator[Source]:
    """Read W&B logs as runs. `paths` have one name, and yet may be of several projects."""
    runs: dict[str, list[_Log]] = {}
    for path in paths:
        with reading.trying(path):
            if (log := _Log(path, reading)).began:
                runs.setdefault(f"wandb:{log.project}/{log.run_id}", []).append(log)
            else:
                reading.note(path, "it holds no run")
    for origin, logs in runs.items():
        logs.sort(key=lambda log: (log.began, len(log.items)))
        attempts = {log.began: log.attempt() for log in logs}  # of copies, the longest
        first = logs[0]
        run_id = own_id(first.run_id, origin)
        yield Source(origin, run_id, None, first.path, [*attempts.values()], first.project or None)


class _Log:
    """The content of one run-ID.wandb file, which is read when this is made."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        self.run_id = self.project = ""
        self.began = self._time = self._step = 0
        self.items: list[Item] = []
        self._config: dict[str, Any] = {}
        self._labels: dict[str, Any] = {}
        self._files: list[str] = []
        self._exit: Message | None = None
        self._first_step = 0
        self._logged, self._assigned = set[str](), set[str]()  # keys of history, and of summary
        self._unfinished = {"stdout": "", "stderr": ""}  # lines
        self._left_out: Counter[str] = Counter()
        readers: dict[int, Callable[[Message], None]] = {
            _HISTORY: self._read_history,
            _OUTPUT: self._read_output,
            _RAW_OUTPUT: self._read_output,
            _CONFIG: self._read_config,
            _FILES: self._read_files,
            _STATS: self._read_stats,
            _ARTIFACT: self._read_artifact,
            _RUN: self._read_run,
        }
        for number, body in enumerate(wandb_logs.records(path, reading), start=1):
            try:
                record = Message(body)
                for field in readers.keys() & record.fields.keys():
                    readers[field](record.message(field))
                if _SUMMARY in record and (_FROM_SCRIPT in record or self._exit):
                    self._read_summary(record.message(_SUMMARY), _FROM_SCRIPT in record)
                if _EXIT in record:
                    self._exit = record.message(_EXIT)
            except MALFORMED as error:
                reading.fail(path, f"record {number} is left out: {error}")

    def attempt(self) -> Attempt:
        """The log as an attempt, with those of its files that are still there."""
        name, ending, files = as_text(f"{self.path.name}@{self.began}"), None, {}
        if self._exit:
            code = self._exit.integer(1)
            time = max(self._time, self.began + self._exit.integer(4) * 1000)
            if code == _INTERRUPTED:
                ending = Ended(time, "interrupted")
            else:
                ending = Ended(time, "failed" if code else "finished", code)
        for file in dict.fromkeys(self._files):
            with self._reading.trying(self.path):
                # A link leads to the script's own file, which later runs may have replaced.
                if (path := self._path_of(file)).is_symlink() or not path.is_file():
                    self._left_out["files that are missing or only linked"] += 1
                else:
                    files[file] = path
        if self._left_out:
            kinds = ", ".join(f"{kind} ({count})" for kind, count in self._left_out.items())
            self._reading.note(self.path, f"left out: {kinds}")
        labels, streams = Described(0, **self._labels), {name: self.items}
        return Attempt(name, self.began, streams, ending, self._config, labels, files=files)

    def _read_run(self, run: Message) -> None:
        if not self.began:
            self.run_id, self.project = run.text(1), run.text(3)
            self.began = self._time = _time_of(run.message(17)) or modified(self.path)
            if (branch := run.message(23)).text(1) == self.run_id:  # resume_from
                self.items.append(Rewound(self.began, as_step(branch.double(2))))
            elif branch.text(1):
                self._left_out[f"what it inherits from run {branch.text(1)}"] += 1
        given = {"name": run.text(8), "group": run.text(6), "notes": run.text(9)}
        self._labels |= {name: text for name, text in given.items() if text}
        if tags := [*run.texts(10), *filter(None, [run.text(7)])]:  # and the job type
            self._labels["tags"] = tuple(dict.fromkeys(tags))
        self._read_config(run.message(4))

    def _read_config(self, config: Message) -> None:
        _unfold(config.messages(1), self._config)
        self._config.pop("_wandb", None)

    def _read_history(self, history: Message) -> None:
        row = _unfold(history.messages(1), {})
        self._time = micros(row.get("_timestamp")) or self._time
        self._step = as_step(row.get("_step", history.message(2).integer(1)))
        self._first_step = self._first_step if self._logged else self._step
        self._logged.update(row)
        self._add(row)

    def _read_summary(self, summary: Message, from_script: bool) -> None:
        """Only what the script set. Older logs have that in a last record, with all the rest."""
        # In that record, a resumed run also has the ends of earlier attempts' curves.
        may_have_curve = not from_script and bool(self._first_step)
        row, known = {}, self._logged | self._assigned
        for key, value in _unfold(summary.messages(1), {}).items():
            if key not in _INTERNAL and (from_script or key not in known):
                row[f"summary/{key}" if may_have_curve or key in self._logged else key] = value
                self._assigned.add(key)
        self._add(row)

    def _add(self, row: dict[str, Any]) -> None:
        row = {key: value for key, value in row.items() if key not in _INTERNAL}
        self.items += rows.items_of(self._time, self._step, row, self._typed)

    def _typed(self, key: str, value: dict[str, Any]) -> list[Item]:
        time, step, kind = self._time, self._step, value["_type"]
        if kind == "histogram":
            counts, edges = value["values"], value.get("bins")
            if edges is None:
                packed = value["packedBins"]
                edges = [packed["min"] + n * packed["size"] for n in range(len(counts) + 1)]
            return [media.histogram(time, step, key, edges, counts)]
        if kind == "audio":
            return [item for each in value["audio"] for item in self._typed(key, each)]
        names = value.get("filenames") or [value.get("path")]
        if kind == "images/separated" and "filenames" not in value:
            names = [
                f"media/images/{key}_{step}_{n}.{value['format']}" for n in range(value["count"])
            ]
        if not all(isinstance(name, str) for name in names):
            self._left_out[str(kind)] += 1
            return []
        suffix = os.path.splitext(names[0])[1].lower()
        if not (store := _STORES.get((kind, suffix)) or _STORES.get((kind, ""))):
            self._files += names
            return []
        if value.keys() & {"masks", "boxes", "all_masks", "all_boxes"}:
            self._left_out["masks and boxes"] += 1
        captions = value.get("captions") or [value.get("caption")]
        caption = as_text("\n".join(str(c) for c in captions if c is not None)) or None
        return [Value(time, step, key, partial(self._store, store, names, caption))]

    def _store(
        self, store: "_Store", names: list[str], caption: str | None, blob_writer: BlobWriter
    ) -> Stored:
        return store([self._path_of(name).read_bytes() for name in names], caption, blob_writer)

    def _path_of(self, name: str) -> Path:
        return layout.inside(self.path.parent / "files", name.replace("\\", "/"))

    def _read_output(self, output: Message) -> None:
        stream = "stdout" if output.integer(1) else "stderr"
        text = self._unfinished[stream] + _ESCAPES.sub("", output.text(3))
        *lines, rest = text.split("\n")
        time = _time_of(output.message(2)) or self._time
        self.items += (Console(time, stream, _as_shown(line)) for line in lines)
        self._unfinished[stream] = _as_shown(rest) + "\r" * rest.endswith("\r")

    def _read_stats(self, stats: Message) -> None:
        readings = _unfold(stats.messages(3), {})
        values = {key: float(v) for key, v in readings.items() if isinstance(v, int | float)}
        if values:
            self.items.append(System(_time_of(stats.message(2)) or self._time, "system", values))

    def _read_files(self, files: Message) -> None:
        names = (item.text(1) for item in files.messages(1))
        self._files += (name for name in names if not _OWN_FILES.fullmatch(name))

    def _read_artifact(self, artifact: Message) -> None:
        if artifact.text(4) != "run_table":  # which repeats a logged table
            self._left_out["artifacts"] += 1


def _unfold(items: list[Message], into: dict[str, Any]) -> dict[str, Any]:
    """Newer logs give each leaf of a dict as an item of its own, with its path."""
    for item in items:
        *above, name = item.texts(_NESTED_KEY) or [item.text(_KEY)]
        parent = into
        for key in above:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]
        parent[name] = json.loads(item.text(_JSON))
    return into


def _time_of(timestamp: Message) -> int:
    return micros(timestamp.integer(1) + timestamp.integer(2) / 1e9)


def _as_shown(line: str) -> str:
    """Of a progress bar, the last state."""
    return line.rstrip("\r").rpartition("\r")[2]


def _store_table(files: list[bytes], caption: str | None, blob_writer: BlobWriter) -> Stored:
    table = json.loads(files[0])
    return media.store(Table(table["data"], table["columns"]), blob_writer)


def _store_points(files: list[bytes], caption: str | None, blob_writer: BlobWriter) -> Stored:
    content = json.loads(files[0])
    points = np.array(content["points"] if isinstance(content, dict) else content, float)
    colors = points[:, 3:].astype(np.uint8) if points.shape[1] == 6 else None
    return media.store(PointCloud(points[:, :3], colors, caption), blob_writer)


def _store_sound(files: list[bytes], caption: str | None, blob_writer: BlobWriter) -> Stored:
    return media.store_sound(files[0], caption, blob_writer)


_Store = Callable[[list[bytes], str | None, BlobWriter], Stored]
# By W&B's type and the file's suffix, if that matters. Other media become files of the run.
_STORES: dict[tuple[str, str], _Store] = {
    ("image-file", ""): media.store_pictures,
    ("images/separated", ""): media.store_pictures,
    ("video-file", ".gif"): media.store_pictures,
    ("audio-file", ".wav"): _store_sound,
    ("table-file", ""): _store_table,
    ("object3D-file", ".json"): _store_points,
}
