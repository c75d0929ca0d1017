"""Every change to a store's files goes through this module. Tests replace its primitives."""

import enum
import errno
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from runstore.storage import host, layout, regular

Bytes = bytes | bytearray | memoryview

ABANDONED = 3600.0  # seconds after which a temporary file is taken to be a killed process's

_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
_NO_HARD_LINKS = (*_UNSUPPORTED, errno.EMLINK, errno.EXDEV)
_MAX_BACKOFF = 64  # times as long as the try that failed
_NOT_OURS = (errno.EPERM, errno.EACCES, errno.EROFS)  # as a folder above the store may be
_SUSPECT_AGE = 600.0  # seconds of age from which the file system's own clock is asked too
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
    """Create a file that must not exist yet, and return its descriptor for writing."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | host.OPEN_FLAGS, 0o666)


def open_to_append(path: Path) -> int:
    """Open an existing file for appending, and return its descriptor."""
    return os.open(path, os.O_WRONLY | os.O_APPEND | host.OPEN_FLAGS)


# What is built from them.


def write_all(fd: int, data: Bytes) -> None:
    """Write all of `data`, however many calls that takes."""
    rest = memoryview(data)
    while rest:
        rest = rest[write(fd, rest) :]


def append(path: Path, data: Bytes) -> None:
    """Append to a file without syncing it. It is closed, so that NFS shows the data to all."""
    fd = open_to_append(path)
    try:
        write_all(fd, data)
    finally:
        close(fd)


def refuses_appends(folder: Path) -> bool:
    """Find out by trying whether the file system cannot append at all, as some mounts cannot."""
    temp_file = layout.temp_file_in(folder)
    try:
        _write_new(temp_file, [b"1"])
        append(temp_file, b"2")
        # Also because rclone 1.60 can hang if a file is removed just as it is closed.
        return regular.read(temp_file) != b"12"
    except OSError as error:
        return error.errno in (*_UNSUPPORTED, errno.ESPIPE)
    finally:
        discard(temp_file)


def try_link(source: Path, path: Path) -> bool:
    """Give a file a second name. Returns False if the file system has no hard links."""
    try:
        link(source, path)
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            return False
        if error.errno != errno.EIO:
            raise
        # That is how some mounts say so. A disk that has failed only once takes another link.
        try:
            link(source, probe := layout.temp_file_in(path.parent))
        except OSError:
            return False
        remove(probe)
        raise
    return True


def remove(path: Path) -> None:
    """Remove a file, unless it is gone already."""
    with suppress(FileNotFoundError):
        unlink(path)


def discard(path: Path) -> None:
    """Remove a file that does no harm if it stays, and so ignore any refusal."""
    with suppress(OSError):
        unlink(path)


def remove_tree(path: Path) -> None:
    """Remove a file, or a folder and all in it. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        remove(path)
        return
    with suppress(FileNotFoundError):
        for inner in path.iterdir():
            remove_tree(inner)
        rmdir(path)


def sync_path(path: Path) -> None:
    """Sync a file and its name. Another process may have written it, even another user's."""
    regular.retry_if_stale(_sync_file_at, path)
    sync_folder(path.parent)


def _sync_file_at(path: Path) -> None:
    fd = os.open(path, host.SYNC_FLAGS)
    try:
        sync(fd)
    finally:
        close(fd)


def size_of(path: Path) -> int:
    """Return a file's size, or 0 if it is gone."""
    try:
        return regular.status_of(path).st_size
    except FileNotFoundError:
        return 0


def modified_at(path: Path) -> float:
    """Return when a file was last written or touched. It is opened, so that NFS asks its server."""
    return regular.read_with(path, lambda file: regular.written_at(os.fstat(file.fileno())))


def age_of(path: Path) -> float:
    """Return the seconds since a file was last written, or 0 if it is gone."""
    try:
        stat = regular.status_of(path)
    except FileNotFoundError:
        return 0.0
    age = time.time() - (written := regular.written_at(stat))
    if age > _SUSPECT_AGE:  # old files get removed, and this host's clock may be wrong
        with suppress(OSError):
            reading = _readings.get(stat.st_dev)
            if not reading or time.monotonic() - reading[1] > _SUSPECT_AGE:
                reading = _readings[stat.st_dev] = clock(path.parent), time.monotonic()
            return min(age, reading[0] + time.monotonic() - reading[1] - written)
    return age


def clock(folder: Path) -> float:
    """Return the time by the file system's clock, which on a network is the server's."""
    temp_file = layout.temp_file_in(folder)
    fd = create(temp_file)
    try:
        return os.fstat(fd).st_mtime
    finally:
        close(fd)
        remove(temp_file)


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
    """Create a folder and its parents, without making them durable."""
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


class Outcome(enum.Enum):
    """How a race to create a file has ended."""

    WON = enum.auto()
    TAKEN = enum.auto()  # another's file has the name
    REPLACED = enum.auto()  # ours was created, and a later file counts in its place


def publish_and_confirm(path: Path, pieces: Iterable[Bytes], counts: Callable[[], bool]) -> Outcome:
    """Create a file exclusively, and then ask `counts` whether it is the one in force.

    Creating it is not enough. A name is free again once the file that won it has been replaced by
    a later one, or archived, and removed.
    """
    try:
        publish(path, pieces, exclusive=True)
    except FileExistsError:
        return Outcome.TAKEN
    return Outcome.WON if counts() else Outcome.REPLACED


def place(path: Path, pieces: Iterable[Bytes], *, exclusive: bool = False) -> None:
    """Like `publish`, but the name is durable only once its folder has been synced."""
    if exclusive:
        pieces = list(pieces)  # they may have to be written again
    backoff = 1
    while True:
        temp_file, began = layout.temp_file_in(path.parent), time.monotonic()
        try:
            _write_new(temp_file, pieces)
            if not exclusive:
                rename(temp_file, path)
                return
            if _link_exclusively(temp_file, path) or _rename_exclusively(temp_file, path):
                return
        finally:
            discard(temp_file)
        # Contenders may undo each other's tries, so each waits for a random time.
        backoff = min(2 * backoff, _MAX_BACKOFF)
        time.sleep((time.monotonic() - began) * backoff * os.urandom(1)[0] / 255)


def _write_new(path: Path, pieces: Iterable[Bytes]) -> None:
    fd = create(path)
    try:
        for piece in pieces:
            write_all(fd, piece)
        sync(fd)
    finally:
        close(fd)


def _link_exclusively(temp_file: Path, path: Path) -> bool:
    try:
        return try_link(temp_file, path)
    except FileExistsError:
        # NFS may retry a link whose reply was lost, and then reports our own file as in the way.
        if os.stat(temp_file).st_nlink != 2:
            raise
        return True


def _rename_exclusively(temp_file: Path, path: Path) -> bool:
    """Take the name without a hard link. Returns False if a contender has removed our file.

    Each contender renames its file to a candidate, removes the other candidates, looks whether
    the name is free, and renames. Of any two, the later to look has removed the other's candidate
    or finds its file. So no rename replaces a file, and one who stalls or dies holds nobody up.
    """
    folder, prefix = path.parent, layout.candidate_prefix(path)
    rename(temp_file, candidate := layout.new_candidate(path))
    try:
        for name in regular.names_in(folder):
            if name.startswith(prefix) and name != candidate.name:
                remove(folder / name)
        if path.name in regular.names_in(folder):  # a `stat` may be answered from a cache
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        try:
            rename(candidate, path)
        except FileNotFoundError:
            return False
        return True
    finally:
        discard(candidate)
