"""Finding, creating and recognising a store's folder, and raising its format.

A store starts in the first format, which every version reads. Before it gets anything that earlier
versions would misread, `upgrade` gives it a format that they refuse.
"""

import os
from collections.abc import Callable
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
from runstore.printing import notify
from runstore.storage import fs, host, layout, regular

FIRST_FORMAT = 1
LATEST_FORMAT = 2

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
            (layout.MARKER, marker(_flagged_format(root))),
        ):
            with suppress(FileExistsError):
                fs.publish(root / name, [content, b"\n"], exclusive=True)
        if not _is_store(root):  # the marker is empty
            rewrite_marker(root)


def upgrade(root: Path, version: int, say: Callable[[str], None] = notify) -> None:
    """Durably raise a store's format to at least `version`. Many processes may do so at once.

    Only one of them calls `say`, with a notice for the user.
    """
    if version == FIRST_FORMAT:
        return
    with storage_errors(f"upgrade the store at {root}"):
        if (_marked_format(root) or FIRST_FORMAT) >= version:
            fs.sync_folder(root)  # whoever wrote the marker may have died before this
            return
        fs.make_folder((flag := layout.format_flag(root, version)).parent)
        try:
            fs.publish(flag, [], exclusive=True)
        except FileExistsError:
            fs.sync_folder(flag.parent)
        else:
            say(upgrade_notice(root, version))
        rewrite_marker(root, version)


def upgrade_notice(store: Path | str, version: int) -> str:
    """Return what the user is told when a store's format is raised."""
    return (
        f"the store at {store} now has format {version}: earlier versions of runstore can no "
        "longer open it"
    )


def rewrite_marker(root: Path, at_least: int = FIRST_FORMAT) -> None:
    """Write `runstore.json` anew, with the highest format that the store has ever had."""
    written = 0
    # An upgrade sets its flag and then writes the marker. So if this write has replaced that one,
    # the next look finds the flag.
    while (version := max(at_least, _flagged_format(root))) > written:
        fs.publish(root / layout.MARKER, [marker(version), b"\n"])
        written = version


def format_of(root: Path) -> int:
    """Return a store's format as it is now, even if its marker is lost."""
    with storage_errors(f"read the store at {root}"):
        return _marked_format(root) or _flagged_format(root)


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


def marker(version: int = FIRST_FORMAT) -> bytes:
    """Return the content of `runstore.json` for a format."""
    return msgspec.json.encode(_Marker(version))


def check_marker(content: bytes, root: Path | str) -> int:
    """Return the format that this `runstore.json` names. Raises unless this version reads it."""
    try:
        version = msgspec.json.decode(content, type=_Marker).format
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise DamageError(
            f"{root}/{layout.MARKER} is damaged ({error}): see `runstore verify`"
        ) from None
    if not FIRST_FORMAT <= version <= LATEST_FORMAT:
        raise StorageError(
            f"the store at {root} has format {version}, and this version of runstore reads "
            f"formats up to {LATEST_FORMAT}: upgrade runstore"
        )
    return version


def _check_appends(root: Path) -> None:
    if host.may_upload_late(root) and fs.refuses_appends(root):
        raise StorageError(
            f"cannot write a store at {root}: its file system cannot append to a file. "
            "With rclone, mount it with --vfs-cache-mode writes."
        )


def _foreign_names(root: Path) -> list[str]:
    return [n for n in os.listdir(root) if n not in layout.TOP_LEVEL and not layout.is_temp_file(n)]


def _is_store(root: Path) -> bool:
    return _read_marker(root) is not None


def _read_marker(root: Path) -> int | None:
    try:
        content = regular.read(root / layout.MARKER, _MAX_MARKER)
    except (FileNotFoundError, NotADirectoryError):
        return None
    # Without hard links, the first release made it empty before it filled it.
    return check_marker(content, root) if content else None


def _marked_format(root: Path) -> int | None:
    """The format in the marker, which another host may just have replaced. None if it is lost."""
    with suppress(DamageError, FileNotFoundError):
        host.refresh(root)
        return _read_marker(root)
    return None


def _flagged_format(root: Path) -> int:
    """The highest format to which an upgrade has ever begun."""
    return max(layout.flagged_formats(root), default=FIRST_FORMAT)
