"""Reading a store's files, which may be a stranger's, and which other hosts may remove meanwhile.

Only regular files are read: in a stranger's store, a name may be a pipe or a device.
"""

import errno
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from runstore.errors import DamageError
from runstore.storage import host

_Path = str | os.PathLike[str]
_Named = TypeVar("_Named", bound=_Path)
_Result = TypeVar("_Result")

_STALE_RETRIES = 5


def retry_if_stale(look: Callable[[_Named], _Result], path: _Named) -> _Result:
    """Return `look(path)`, and look again if the file's handle has gone stale.

    NFS gives ESTALE for an open file that another host has removed or replaced. The next look
    raises FileNotFoundError or finds the new file. A mount that stays stale still raises ESTALE,
    and so never passes for an empty one.
    """
    for _ in range(_STALE_RETRIES):
        try:
            return look(path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        with suppress(OSError):  # or the name may lead to the same handle again
            host.refresh(Path(path).parent)
    return look(path)


def read_with(path: _Path, reader: Callable[[io.FileIO], _Result]) -> _Result:
    """Open a file and return what `reader` makes of it. It may be called more than once."""

    def look(path: _Path) -> _Result:
        with _open(path) as file:
            return reader(file)

    return retry_if_stale(look, path)


def read(path: _Path, limit: int | None = None, *, offset: int = 0) -> bytes:
    """Return a file's bytes from `offset` on. A file of over `limit` bytes counts as damaged."""

    def reader(file: io.FileIO) -> bytes:
        if limit is not None and os.fstat(file.fileno()).st_size > limit:
            raise DamageError(f"{path} is damaged: it is larger than such a file can be")
        if offset:
            file.seek(offset)
        return file.readall()

    return read_with(path, reader)


def read_and_stat(path: _Path) -> tuple[bytes, os.stat_result]:
    """Return a file's bytes, and its status from just before they were read."""

    def reader(file: io.FileIO) -> tuple[bytes, os.stat_result]:
        status = os.fstat(file.fileno())
        return file.readall(), status

    return read_with(path, reader)


def status_of(path: _Path) -> os.stat_result:
    """Like `os.stat`, but it looks again if the handle is stale."""
    return retry_if_stale(os.stat, path)


def written_at(status: os.stat_result) -> float:
    """Return when a file was last written or touched, in seconds since 1970.

    While NFS creates a file exclusively, the server keeps an arbitrary whole number in place of
    the empty file's mtime, and other hosts may see that.
    """
    may_be_in_creation = status.st_size == 0 and status.st_mtime_ns % 10**9 == 0
    return status.st_ctime if may_be_in_creation else status.st_mtime


def names_in(folder: _Path) -> list[str]:
    """Like `os.listdir`, but it looks again if the handle is stale."""
    return retry_if_stale(os.listdir, folder)


def _open(path: _Path) -> io.FileIO:
    fd = os.open(path, os.O_RDONLY | host.OPEN_FLAGS | getattr(os, "O_NONBLOCK", 0))
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise DamageError(f"{path} is not a regular file")
    except BaseException:
        os.close(fd)
        raise
    return io.FileIO(fd)
