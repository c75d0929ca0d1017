"""Finding what can be imported at some paths, and which files belong together."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from runstore.errors import InvalidError
from runstore.interchange.imports import repeats
from runstore.interchange.imports.formats import configs, mlflow, tensorboard, wandb
from runstore.interchange.imports.report import Reading, refuse_pointer
from runstore.interchange.imports.source import Shaped, Source
from runstore.interchange.imports.tables import delimited, grouping, json_logs, trainer
from runstore.interchange.imports.tables.table import File, name_of
from runstore.storage import layout
from runstore.values import text_files

_NO_LOGS_INSIDE = ("node_modules", "site-packages", "__pycache__", "__MACOSX")
_DATABASES = (".db", ".sqlite", ".sqlite3")
_LINES = "log.txt"  # which has JSON lines in much vision code, and prose elsewhere
_SUFFIXES = (".wandb", _LINES, *delimited.SUFFIXES, *json_logs.SUFFIXES, *_DATABASES)
_PEEK = 4096  # bytes
_FEW = 8  # logs that one training may leave in a folder. More are not held in memory to compare.

_Board = tuple[str, set[tensorboard.RunFile]]  # a run's name and its event files


@dataclass(frozen=True)
class Job:
    """Files that are read together."""

    path: Path
    read: Callable[[Reading], Iterator[Source | Shaped]]


def jobs_at(paths: list[Path], reading: Reading) -> list[Job]:
    """Find all that can be imported at these files and folders."""
    finder = _Finder(reading)
    for path in paths:
        with reading.trying(path):
            if path.is_dir():
                finder.walk(path)
            else:
                finder.add_file(path, path.parent, named=True)
    return finder.jobs()


class _Finder:
    """Collects files, and groups those of one run."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._jobs: dict[Path, Job] = {}
        self._boards: dict[Path, _Board] = {}  # by the run's folder
        self._tables: dict[Path, dict[Path, File]] = {}  # likewise
        self._logs: dict[str, set[Path]] = {}  # W&B's, by the file's name

    def jobs(self) -> list[Job]:
        """The jobs for all the files that were added, in the order of their paths."""
        jobs = list(self._jobs.values())
        for folder in self._boards.keys() | self._tables.keys():
            tables = [file for _, file in sorted(self._tables.get(folder, {}).items())]
            jobs.append(
                Job(folder, partial(_read_folder, folder, tables, self._boards.get(folder)))
            )
        jobs += (Job(min(p), partial(wandb.read, sorted(p))) for p in self._logs.values())
        return sorted(jobs, key=lambda job: job.path)

    def walk(self, top: Path) -> None:
        """Add all under a folder. Links to folders are followed, and each is seen once."""
        waiting, seen = [top], set[str]()
        while waiting:
            folder = waiting.pop()
            if (real := os.path.realpath(folder)) not in seen:
                seen.add(real)
                with self._reading.trying(folder):
                    inner = self._add_folder(folder, top)
                    waiting += (path for path in reversed(inner) if not path.is_symlink())
                    waiting[:0] = filter(Path.is_symlink, inner)  # last, so that real names win

    def add_file(self, path: Path, top: Path, named: bool) -> None:
        """Add a file under `top` if it is a log. `named` says that the user gave it."""
        suffix = path.suffix.lower()
        file = File(path, top, named, is_json=suffix in json_logs.SUFFIXES)
        if tensorboard.is_event_file(path.name):
            self._add_board(path.parent, [path.name], top)
        elif suffix == ".wandb":
            self._logs.setdefault(path.name, set()).add(path)
        elif path.name == trainer.TRAINER_STATE:
            folder = trainer.output_folder(path)
            self._add(folder / path.name, partial(trainer.read, folder, name_of(folder, top)))
        elif suffix in delimited.SUFFIXES:
            self._add_table(file)
        elif file.is_json:
            if named or path.name.lower() not in configs.NAMES:
                self._add_table(file)
        elif named or suffix in _DATABASES or path.name == _LINES:
            self._add_by_content(file)
        elif grouping.has_a_layouts_name(path.name):
            self._add_table(file)

    def _add_table(self, file: File) -> None:
        self._tables.setdefault(grouping.folder_of(file.path), {}).setdefault(file.path, file)

    def _add(self, path: Path, read: Callable[[Reading], Iterator[Source]]) -> None:
        self._jobs.setdefault(path, Job(path, read))

    def _add_by_content(self, file: File) -> None:
        path = file.path
        with path.open("rb") as source:
            start = source.read(_PEEK)
        if file.named or path.name != _LINES:
            refuse_pointer(start)
        if start.startswith(mlflow.SQLITE) and mlflow.is_database(path):
            self._add(path, partial(mlflow.read_database, path))
        elif not file.named:
            if path.name == _LINES and start.startswith(b'{"'):
                self._add_table(replace(file, is_json=True))
        else:
            text = text_files.decode_start(start, self._reading.encoding)
            if "\0" in text or path.suffix.lower() in (".yaml", ".yml", ".toml"):
                raise InvalidError("it is in none of the formats that runstore imports")
            self._add_table(replace(file, is_json=text.lstrip().startswith(("{", "["))))

    def _add_folder(self, folder: Path, top: Path) -> list[Path]:
        """Add a folder's own logs, and return its subfolders that may hold runs."""
        entries = {entry.name: entry for entry in os.scandir(folder)}
        names = sorted(name for name in entries if not name.startswith("."))
        if mlflow.holds_artifacts(folder, names):
            return []
        if note := mlflow.left_out_in(folder, names):
            self._reading.note(folder, note)
            return []
        if mlflow.is_run_folder(folder, names):
            self._add(folder, partial(mlflow.read_folder, folder))
            return []
        if layout.MARKER in names:
            names = [name for name in names if name not in layout.TOP_LEVEL]
        inner = [name for name in names if entries[name].is_dir()]
        files = [name for name in names if entries[name].is_file()]
        if logs := [name for name in files if name.startswith("run-") and name.endswith(".wandb")]:
            inner = [name for name in inner if name not in ("files", "logs", "tmp")]
            files = logs if "files" in names else files
        if boards := list(filter(tensorboard.is_event_file, files)):
            self._add_board(folder, boards, top)
        for name in files:
            if name.lower().endswith(_SUFFIXES) or grouping.has_a_layouts_name(name):
                with self._reading.trying(folder / name):
                    self.add_file(folder / name, top, named=False)
        return [folder / name for name in inner if name not in _NO_LOGS_INSIDE]

    def _add_board(self, folder: Path, names: list[str], top: Path) -> None:
        for file in tensorboard.run_files_in(folder, names):
            self._boards.setdefault(file.run, (name_of(file.run, top), set()))[1].add(file)


def _read_folder(
    folder: Path, tables: list[File], board: _Board | None, reading: Reading
) -> Iterator[Shaped]:
    """Read the tables and the event files of a folder. A log that is there twice is read once."""
    groups = grouping.groups_in(folder, tables, reading)
    name, files = (board[0], sorted(board[1], key=lambda file: file.path)) if board else ("", [])
    prefix = next((group.layout.event_tags for group in groups if group.layout.event_tags), None)

    def logs() -> Iterator[Shaped]:
        events = []
        with reading.trying(folder):
            events = list(tensorboard.read(files, name, reading)) if files else []
        is_repeat = prefix and tensorboard.has_only_tags_under(prefix, files)
        for group in groups:
            with reading.trying(group.files[0].path):
                for shaped in grouping.read(group, reading):
                    if events and is_repeat and group.layout.event_tags:
                        repeats.absorb(shaped, events.pop())
                    yield shaped
        yield from events

    yield from repeats.without_repeats(logs(), reading) if len(groups) <= _FEW else logs()
