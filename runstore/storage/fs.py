"""The seam that every change to a store goes through. Tests replace its primitives."""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runstore.errors import storage_errors
from runstore.storage import host, layout

Bytes = bytes | bytearray | memoryview

ABANDONED = 3600.0  # seconds after which a draft is taken to be of a process that was killed

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EMLINK)
_NOT_OURS = (errno.EPERM, errno.EACCES, errno.EROFS)  # as a folder above the store may be
_SUSPECT_AGE = 600.0  # seconds
_readings: dict[int, tuple[float, float]] = {}  # by device: its clock, and the monotonic one then

# The primitives.

write = os.write
close = os.close
rename = os.replace
link = os.link
unlink = os.unlink
mkdir = os.mkdir
rmdir = os.rmdir
touch = os.utime
sync = host.sync_file
sync_folder = host.sync_folder


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | host.OPEN_FLAGS, 0o666)


def open_to_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | host.OPEN_FLAGS)


# What is built from them.


def write_all(fd: int, data: Bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[write(fd, rest) :]


def append(path: Path, data: Bytes) -> None:
    """Not durable, but seen by all when it returns: NFS sends a file's data when it is closed."""
    fd = open_to_append(path)
    try:
        write_all(fd, data)
    finally:
        close(fd)


def remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        unlink(path)


def remove_tree(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        remove(path)
        return
    with suppress(FileNotFoundError):
        for inner in path.iterdir():
            remove_tree(inner)
        rmdir(path)


def sync_path(path: Path) -> None:
    """Sync what another process has written, which may be another user's, and its name."""
    fd = os.open(path, host.SYNC_FLAGS)
    try:
        sync(fd)
    finally:
        close(fd)
    sync_folder(path.parent)


def size_of(path: Path) -> int:
    """0 if it is gone."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def age_of(path: Path) -> float:
    """Seconds since it was last written, or 0 if it is gone."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return 0.0
    age = time.time() - stat.st_mtime
    if age > _SUSPECT_AGE:  # old files get removed, and this host's clock may be wrong
        with suppress(OSError):
            reading = _readings.get(stat.st_dev)
            if not reading or time.monotonic() - reading[1] > _SUSPECT_AGE:
                reading = _readings[stat.st_dev] = clock(path.parent), time.monotonic()
            return min(age, reading[0] + time.monotonic() - reading[1] - stat.st_mtime)
    return age


def clock(folder: Path) -> float:
    """The time by the file system's clock, which on a network is the server's."""
    draft = layout.draft_in(folder)
    fd = create(draft)
    try:
        return os.fstat(fd).st_mtime
    finally:
        close(fd)
        remove(draft)


def make_folder(path: Path) -> None:
    """Create a folder and its parents, durably."""
    if not path.is_dir():
        if path.parent != path:
            make_folder(path.parent)
        with suppress(FileExistsError):
            mkdir(path)
    try:  # also when it existed: whoever made it may have died before this line
        sync_folder(path.parent)
    except OSError as error:
        if error.errno not in _NOT_OURS:
            raise


def make_folders_unsynced(path: Path) -> None:
    if not path.is_dir():
        make_folders_unsynced(path.parent)
        with suppress(FileExistsError):
            mkdir(path)


def publish(path: Path, pieces: Iterable[Bytes], *, exclusive: bool = False) -> None:
    """Make a file appear whole and durable, or not at all.

    With `exclusive`, exactly one of several contenders succeeds and the others get
    FileExistsError.
    """
    place(path, pieces, exclusive=exclusive)
    sync_folder(path.parent)


def export(path: Path, pieces: Iterable[Bytes]) -> None:
    """Write a file for the user, with its folders. It appears whole or not at all."""
    with storage_errors(f"write {path}"):
        make_folders_unsynced(path.parent)
        place(path, pieces)


def place(path: Path, pieces: Iterable[Bytes], *, exclusive: bool = False) -> None:
    """Like `publish`, but the name is durable only once its folder has been synced."""
    draft = layout.draft_in(path.parent)
    try:
        _write_new(draft, pieces)
        if exclusive:
            _link_or_move(draft, path)
        else:
            rename(draft, path)
    finally:
        with suppress(OSError):
            unlink(draft)


def _write_new(path: Path, pieces: Iterable[Bytes]) -> None:
    fd = create(path)
    try:
        for piece in pieces:
            write_all(fd, piece)
        sync(fd)
    finally:
        close(fd)


def _link_or_move(draft: Path, path: Path) -> None:
    try:
        link(draft, path)
    except FileExistsError:
        # NFS may retry a link whose reply was lost, and then reports our own file as in the way.
        if os.stat(draft).st_nlink != 2:
            raise
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        close(create(path))  # still exclusive, but empty for a moment
        try:
            rename(draft, path)
        except BaseException:
            if draft.exists():
                remove(path)
            raise
