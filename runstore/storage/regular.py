"""Reading only what is a regular file. In a stranger's store, a name may be a pipe or a device."""

import io
import os
import stat

from runstore.errors import DamageError
from runstore.storage import host

_Path = str | os.PathLike[str]


def open_file(path: _Path) -> io.FileIO:
    fd = os.open(path, os.O_RDONLY | host.OPEN_FLAGS | getattr(os, "O_NONBLOCK", 0))
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise DamageError(f"{path} is not a regular file")
    return io.FileIO(fd)


def read(path: _Path, limit: int | None = None) -> bytes:
    with open_file(path) as file:
        if limit is not None and os.fstat(file.fileno()).st_size > limit:
            raise DamageError(f"{path} is damaged: it is larger than such a file can be")
        return file.readall()
