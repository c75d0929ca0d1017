"""Ordinary files into blobs and out again."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from runstore import events
from runstore.errors import NoFileError, storage_errors
from runstore.storage import fs, layout
from runstore.storage.blobs import CHUNK_BYTES, Blobs
from runstore.storage.holds import Hold
from runstore.values.scalars import as_path, as_text


def find(pattern: str | os.PathLike[str], root: Path) -> dict[str, Path]:
    """The files that a file, folder or glob names, outside the store at `root`, by stored name.

    The name is the path from the working directory, or for files elsewhere from the folder
    that holds what was named.
    """
    named = as_path(pattern)
    base, matches = named.parent, [named]
    if not named.exists():
        matches = [Path(os.path.abspath(m)) for m in glob.glob(os.fspath(pattern), recursive=True)]
        while glob.has_magic(str(base)) and not base.exists():
            base = base.parent
    if named.is_relative_to(Path.cwd()):
        base = Path.cwd()
    found = {
        as_text(file.relative_to(base).as_posix()): file
        for match in sorted(matches)
        for file in _files_in(match)
        if not any(file.is_relative_to(root / name) for name in layout.TOP_LEVEL)
    }
    if not found:
        raise NoFileError(f"cannot save {os.fspath(pattern)!r}: no file matches it")
    return found


def under(folder: Path) -> dict[str, Path]:
    return {as_text(file.relative_to(folder).as_posix()): file for file in _files_in(folder)}


def store(name: str, file: Path, hold: Hold) -> events.Saved:
    digests, size = [], 0
    with storage_errors(f"save {file}"), file.open("rb") as source:
        while chunk := source.read(CHUNK_BYTES):
            digests.append(hold.put(chunk, compress=True))
            size += len(chunk)
    return events.Saved(events.now(), name, size, tuple(digests))


def write_out(saved: events.Saved, target: Path, blobs: Blobs) -> None:
    fs.export(target, (blobs.get(digest) for digest in saved.blobs))


def _files_in(path: Path) -> Iterator[Path]:
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    return (candidate for candidate in candidates if candidate.is_file())
