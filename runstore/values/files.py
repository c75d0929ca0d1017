"""Ordinary files into blobs and out again."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from runstore import events
from runstore.errors import DamageError, InvalidError, NoFileError, storage_errors
from runstore.storage import layout, stamps
from runstore.storage.blobs import CHUNK_BYTES, Blobs
from runstore.storage.pins import BlobWriter
from runstore.values import output_files
from runstore.values.scalars import as_path, as_text, checked_text


def find(pattern: str | os.PathLike[str], root: Path, name: str | None = None) -> dict[str, Path]:
    """The files that a file, folder or glob names, outside the store at `root`, by stored name.

    The name is the path from the working directory, or for files elsewhere from the folder
    that holds what was named. `name` takes the place of the file's or folder's own path, or of
    the part of a glob before its first wildcard.
    """
    named = as_path(pattern)
    base, matches = named.parent, [named]
    if not named.exists():
        matches = [Path(os.path.abspath(m)) for m in glob.glob(os.fspath(pattern), recursive=True)]
        while glob.has_magic(str(base)) and not base.exists():
            base = base.parent
    if name is not None:
        base = named if named.exists() else base
    elif named.is_relative_to(Path.cwd()):
        base = Path.cwd()
    top = PurePosixPath() if name is None else _checked(name)
    by_name = {
        as_text(str(top / file.relative_to(base).as_posix())): file
        for match in sorted(matches)
        for file in _files_in(match)
        if file == named or not any(file.is_relative_to(root / own) for own in layout.TOP_LEVEL)
    }
    if not by_name:
        raise NoFileError(f"cannot save {os.fspath(pattern)!r}: no file matches it")
    return by_name


def under(folder: Path) -> dict[str, Path]:
    """The files at any depth of a folder, by their path from it."""
    return {as_text(file.relative_to(folder).as_posix()): file for file in _files_in(folder)}


def changed(paths: Iterable[Path], seen: dict[Path, object]) -> Iterator[Path]:
    """Yield the files that have changed since `seen` noted them, and note each once it is used."""
    for path in paths:
        if seen.get(path) != (stamp := stamps.at(path)):
            yield path
            seen[path] = stamp


def store(name: str, file: Path, blob_writer: BlobWriter) -> events.Saved:
    """Put a file into blobs, in chunks, and return the event that names them."""
    digests, size = [], 0
    with storage_errors(f"save {file}"), file.open("rb") as source:
        while chunk := source.read(CHUNK_BYTES):
            digests.append(blob_writer.put(chunk, compress=True))
            size += len(chunk)
    return events.Saved(events.now(), name, size, tuple(digests))


def write_out(saved: events.Saved, target: Path, blobs: Blobs) -> None:
    """Write a saved file to `target`."""

    def chunks(left: int) -> Iterator[memoryview]:
        for digest in saved.blobs:
            chunk = blobs.get(digest, limit=CHUNK_BYTES)
            if (left := left - len(chunk)) < 0:
                raise DamageError(f"{saved.path!r} is longer than its {saved.bytes} bytes")
            yield chunk

    output_files.write(target, chunks(saved.bytes))


def _checked(name: object) -> PurePosixPath:
    text = checked_text(name, "name")
    path = PureWindowsPath(text)  # which knows both separators, and drives
    if "\0" in text or path.anchor or ".." in path.parts or not path.parts:
        raise InvalidError(f"a file's name is a relative path without '..', not {text!r}")
    return PurePosixPath(text)


def _files_in(path: Path) -> Iterator[Path]:
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    return (candidate for candidate in candidates if candidate.is_file())
