"""Finding, creating and recognising a store's folder."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from runstore.errors import (
    DamageError,
    InvalidError,
    NoFileError,
    StateError,
    StorageError,
    storage_errors,
)
from runstore.naming import DEFAULT_STORE
from runstore.storage import fs, host, layout, regular

FORMAT = 1

_MAX_MARKER = 1 << 16  # bytes


class _Marker(msgspec.Struct):
    """The content of the file that makes a folder a store."""

    format: int


def create(root: Path) -> None:
    """Make `root` a store unless it is one. Any number of processes may do so at once."""
    check_writable(root)
    with storage_errors(f"create a store at {root}"):
        if _is_store(root):
            _check_appends(root)
            return
        fs.make_folder(root)
        _check_appends(root)
        folders = (layout.RUNS, layout.BLOBS, layout.INDEX)
        clashes = [name for name in folders if (root / name).exists()]
        if clashes and _foreign_names(root) and not _is_store(root):
            raise InvalidError(
                f"cannot make {root} a store: it has a {clashes[0]!r} of its own. "
                "Give the store a folder to itself."
            )
        # In a folder that holds the user's files too, hide only our own from git.
        ignored = [f"/{name}" for name in layout.TOP_LEVEL] if _foreign_names(root) else ["*"]
        for name, content in (
            (layout.GITIGNORE, "\n".join(ignored).encode()),
            (layout.MARKER, marker()),
        ):
            with suppress(FileExistsError):
                fs.publish(root / name, [content, b"\n"], exclusive=True)
        if not _is_store(root):  # the marker is empty
            fs.publish(root / layout.MARKER, [marker(), b"\n"])


def check(root: Path) -> None:
    """Raise unless `root` can be read as a store. An empty folder is an empty store."""
    with storage_errors(f"read the store at {root}"):
        if not root.is_dir():
            raise NoFileError(
                f"no store at {root}: the folder does not exist. Give the store's path, or set "
                "RUNSTORE_DIR."
            )
        foreign = _foreign_names(root)
        if not _is_store(root) and foreign:
            hint = f"; did you mean {root / DEFAULT_STORE}?" if DEFAULT_STORE in foreign else ""
            raise NoFileError(f"no store at {root}: it has no {layout.MARKER}{hint}")


def run_ids(root: Path) -> list[str]:
    """Return the name of every run's folder, and raise our own error if they cannot be listed."""
    with storage_errors(f"read the store at {root}"):
        return layout.run_ids(root)


def check_writable(root: Path) -> None:
    """Raise if the folder is only a bucket's cache, in which a change would be lost."""
    if url := bucket_of(root):
        raise StateError(
            f"{url} is read-only: pull the run into a folder, change it there, and push"
        )


def bucket_of(root: Path) -> str | None:
    """Return the URL of the bucket that this folder is a cache of, if it is one."""
    with suppress(OSError):
        return regular.read(root / layout.CACHE_OF, _MAX_MARKER).decode(errors="replace")
    return None


def marker() -> bytes:
    """Return the content of a new store's `runstore.json`."""
    return msgspec.json.encode(_Marker(FORMAT))


def check_marker(content: bytes, root: Path | str) -> None:
    """Raise unless this content of `runstore.json` names the format that this version reads."""
    try:
        version = msgspec.json.decode(content, type=_Marker).format
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise DamageError(
            f"{root}/{layout.MARKER} is damaged ({error}): see `runstore verify`"
        ) from None
    if version != FORMAT:
        raise StorageError(
            f"the store at {root} has format {version}, and this version of runstore reads "
            f"format {FORMAT}: upgrade runstore"
        )


def _check_appends(root: Path) -> None:
    if host.may_upload_late(root) and fs.refuses_appends(root):
        raise StorageError(
            f"cannot write a store at {root}: its file system cannot append to a file. "
            "With rclone, mount it with --vfs-cache-mode writes."
        )


def _foreign_names(root: Path) -> list[str]:
    return [n for n in os.listdir(root) if n not in layout.TOP_LEVEL and not layout.is_temp_file(n)]


def _is_store(root: Path) -> bool:
    path = root / layout.MARKER
    try:
        content = regular.read(path, _MAX_MARKER)
    except (FileNotFoundError, NotADirectoryError):
        return False
    if not content:
        return False  # without hard links, the first release made it empty before it filled it
    check_marker(content, root)
    return True
