"""Folders of TensorBoard event files as runs.

A file is what one writer wrote. One that begins after another has ended is the next attempt,
and one that overlaps another is a further rank. Subfolders that belong to a run join it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from runstore.events import Ended, Rewound
from runstore.interchange.imports.formats import configs
from runstore.interchange.imports.formats.event_files import EventFile
from runstore.interchange.imports.points import Points
from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import (
    Attempt,
    Shaped,
    Source,
    id_of,
    keys_of,
    last_time,
    split,
)
from runstore.values.config.plain import merged
from runstore.values.scalars import as_text

_TRAIN, _HELD_OUT = "train", ("validation", "val", "valid", "eval", "test")
_NOT_IN_A_TAG = re.compile(r"[^-/\w.]")  # which tensorboardX replaces, but not in a folder's name
_PEEK = 1 << 14  # bytes that show what kind of file it is
_DEEPEST = 6  # folders between a run and what tensorboardX's add_scalars makes


@dataclass(frozen=True)
class RunFile:
    """An event file, the folder of its run, and what goes around its tags."""

    path: Path
    run: Path
    prefix: str = ""
    suffix: str = ""
    is_respelled: bool = False  # its folder has characters that its tag has lost


def is_event_file(name: str) -> bool:
    """Whether a file with this name holds TensorBoard's events."""
    return "tfevents" in name and not name.endswith((".profile-empty", ".sagemaker-uploaded"))


def run_files_in(folder: Path, names: list[str]) -> list[RunFile]:
    """Find the run that the event files with these names belong to."""
    owner = _owner(folder)
    return [RunFile(folder / name, *owner) for name in sorted(names)]


def has_only_tags_under(prefix: str, run_files: list[RunFile]) -> bool:
    """Whether the tags at the start of these files all have this prefix, but for hparams'."""
    tags = (tag for file in run_files for tag in _peek(file.path).tags)
    return all(tag.startswith((prefix, "_hparams_/")) for tag in tags)


def read(run_files: list[RunFile], name: str, reading: Reading) -> Iterator[Shaped]:
    """Read the event files of one run."""

    def apart() -> Iterator[Source]:
        """Stores hold runs of their own for the folders whose tags were respelled."""
        by_run: dict[Path, list[RunFile]] = {}
        for file in run_files:
            file = RunFile(file.path, file.path.parent) if file.is_respelled else file
            by_run.setdefault(file.run, []).append(file)
        for files in by_run.values() if any(file.is_respelled for file in run_files) else ():
            yield from _read(files, name, Reading(encoding=reading.encoding))

    for source in _read(run_files, name, reading):
        yield Shaped([source], apart)


def _read(run_files: list[RunFile], name: str, reading: Reading) -> Iterator[Source]:
    folder, read_files = run_files[0].run, list[tuple[RunFile, EventFile]]()
    for place in run_files:
        with reading.trying(place.path):
            if (file := EventFile(place.path, place.prefix, place.suffix).read(reading)).began:
                read_files.append((place, file))
    if not any(file.items or file.hparams for _, file in read_files):
        return  # until it holds something, it does not show which run it belongs to
    read_files.sort(key=lambda pair: pair[1].began)
    _limit_rewinds(read_files)
    _spare_curves([file for _, file in read_files])
    folders = [place.path.parent for place, _ in read_files]
    main = next((path for path in (folder / _TRAIN, folder) if path in folders), folders[0])
    attempts = _attempts([file for place, file in read_files if place.path.parent == main], folder)
    for place, file in read_files:
        if place.path.parent != main:
            first = split(file.items, 1)[0][0].time if file.items else file.began
            owners = [a for a in attempts if not a.rank and a.began <= first] or attempts[:1]
            owners[-1].streams[_name_of(file, folder)] = file.items
            owners[-1].config |= file.hparams or {}
    beside = configs.beside(folder, reading)  # it has nested and typed what the events flatten
    for attempt in attempts:
        attempt.ending = Ended(last_time(attempt.streams, attempt.began), "finished")
        attempt.config = merged(attempt.config, beside)
    origin = _origin(folder, read_files[0][1])
    yield Source(origin, id_of(folder.name, origin), name, folder, attempts)


def _attempts(files: list[EventFile], folder: Path) -> list[Attempt]:
    attempts, busy_until = [], list[int]()
    for file in files:
        name = _name_of(file, folder)
        streams = {name: file.items}
        free = (rank for rank, time in enumerate(busy_until) if time <= file.began)
        rank = next(free, len(busy_until))
        busy_until[rank : rank + 1] = [last_time(streams, file.began)]
        config = dict(file.hparams or {})
        attempts.append(Attempt(name, file.began, streams, None, config, rank=rank))
    return attempts


def _limit_rewinds(files: list[tuple[RunFile, EventFile]]) -> None:
    """A restart in a subfolder says nothing of the keys of the others."""
    keys: dict[Path, set[str]] = {}
    for place, file in files:
        if place.path.parent != place.run:
            known = keys.setdefault(place.path.parent, set())
            for index, item in enumerate(file.items):
                if isinstance(item, Rewound):
                    file.items[index] = replace(item, keys=tuple(sorted(known)))
                known.update(keys_of(item))


def _spare_curves(files: list[EventFile]) -> None:
    """add_hparams puts its results at step 0 of a file of their own, often under a curve's tag."""
    curves: set[str] = set()
    for file in files:
        every = [item for item in file.items if isinstance(item, Points)]
        if file.hparams is not None and not any(item.rows["step"].any() for item in every):
            for item in every:
                item.keys[:] = [f"summary/{key}" if key in curves else key for key in item.keys]
        elif file is not files[-1]:
            for item in every:
                keys = item.rows["key"][item.rows["step"] > 0]
                curves.update(item.keys[key] for key in np.unique(keys).tolist())


def _name_of(file: EventFile, folder: Path) -> str:
    return as_text(file.path.relative_to(folder).as_posix())


def _origin(folder: Path, first: EventFile) -> str:
    """Identify a run by its oldest file, which has the second, host and process in its name."""
    inner = [path for name in (_TRAIN, *_HELD_OUT) if _owner(path := folder / name)[0] == folder]
    files = (_peek(path, 0) for place in (folder, *inner) for path in _event_files(place))
    oldest = min(filter(lambda file: file.began, files), key=lambda f: f.began, default=first)
    return as_text(f"tensorboard:{folder.name}/{oldest.path.name}@{oldest.began}")


def _event_files(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if is_event_file(p.name) and p.is_file())
    except OSError:
        return []


def _peek(path: Path, most: int = _PEEK) -> EventFile:
    file = EventFile(path)
    with suppress(OSError, ValueError):  # which the full read reports
        file.read(Reading(), most)
    return file


def _owner(folder: Path) -> tuple[Path, str, str, bool]:
    """The folder of the run that this one belongs to, and the other fields of its `RunFile`."""
    parent, files = folder.parent, _event_files(folder)
    if not files:
        return folder, "", "", False
    if folder.name in (_TRAIN, *_HELD_OUT):
        others = _HELD_OUT if folder.name == _TRAIN else (_TRAIN,)
        is_keras = folder.name in (_TRAIN, "validation") and files[0].name.endswith(".v2")
        if is_keras or any(_event_files(parent / other) for other in others):
            return parent, f"{folder.name}/", "", False
    first = _peek(files[0])
    if len(first.tags) == 1:  # add_scalars names the folder after the tag and the curve
        (tag,) = first.tags
        for above in folder.parents[:_DEEPEST]:
            path = as_text(folder.relative_to(above).as_posix())
            for start in (tag.replace("/", "_") + "_", tag + "/"):
                if _NOT_IN_A_TAG.sub("_", path[: len(start)]) == start or path.startswith(start):
                    if _event_files(above):
                        return above, "", "/" + path[len(start) :], not path.startswith(start)
    if first.hparams is not None and re.fullmatch(r"\d{10}\.\d+", folder.name):
        if _is_about(parent, first):
            return parent, "", "", False
    return folder, "", "", False


def _is_about(run: Path, trial: EventFile) -> bool:
    """Whether what add_hparams wrote describes the run above, or is one trial of a sweep."""
    if not any(_peek(path).items or path.stat().st_size > _PEEK for path in _event_files(run)):
        return False
    earliest = min(p for p in run.iterdir() if re.fullmatch(r"\d{10}\.\d+", p.name))
    return any(_peek(path).hparams == trial.hparams for path in _event_files(earliest))
