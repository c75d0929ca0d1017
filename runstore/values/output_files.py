"""Files that are written outside a store's history, such as exports. They are not synced."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runstore.errors import ExistsError, storage_errors
from runstore.storage import fs, layout


def write(path: Path, pieces: Iterable[fs.Bytes]) -> None:
    """Write a file, with its folders. It appears whole or not at all."""
    with storage_errors(f"write {path}"):
        fs.make_folders_unsynced(path.parent)
        fs.place(path, pieces)


def write_once(path: Path, content: bytes) -> bytes:
    """Write a file unless it exists, and return what it holds. Of several writers, one wins."""
    with storage_errors(f"write {path}"):
        if not path.exists():
            fs.make_folders_unsynced(path.parent)
            with suppress(FileExistsError):
                fs.place(path, [content], exclusive=True)
        return path.read_bytes()


def check_distinct(folder: Path, names: Iterable[str]) -> None:
    """Raise if the disk would take two of these paths inside `folder` for the same file."""
    seen: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike = seen.setdefault(layout.folded(name), [])
        for other in alike:
            if _are_one_file(folder, other, name):
                raise ExistsError(
                    f"cannot write both {other!r} and {name!r} to {folder}: its disk does not "
                    "tell them apart. Choose a folder on another disk."
                )
        alike.append(name)


def _are_one_file(folder: Path, first: str, second: str) -> bool:
    with storage_errors(f"write to {folder}"):
        trial = layout.temp_file_in(next(p for p in (folder, *folder.parents) if p.is_dir()))
        try:
            write(layout.inside(trial, first), [])
            return layout.inside(trial, second).exists()
        finally:
            fs.remove_tree(trial)
