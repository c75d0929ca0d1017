"""Files by key, which is all that a copy asks of the place where a store lies."""

import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from runstore.errors import StorageError, storage_errors
from runstore.storage import fs, layout, regular, stamps


class UnreachableError(StorageError):
    """The place as a whole is out of reach, so there is no use in trying the next run."""


class Listed(NamedTuple):
    time: float  # when it was last written, by the place's clock
    tag: str  # differs once it has been written or touched again


class Fetched(NamedTuple):
    data: bytes
    time: float  # as given to `create` or `touch`, or else when it was written


class Backend(Protocol):
    """Keys are paths from the top of a store. What is written appears whole, and is durable."""

    name: str

    def list(self, folder: str, enough: float = math.inf) -> dict[str, Listed]:
        """Every file under a folder, by its path from there. It may stop once it has `enough`."""

    def has(self, key: str) -> bool: ...

    def get(self, key: str) -> Fetched | None: ...

    def put(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes, time: float | None = None) -> bool:
        """False if the key is taken."""

    def touch(self, key: str, time: float) -> None:
        """It does nothing if there is no such file."""

    def delete(self, key: str) -> None: ...


class Folder:
    def __init__(self, root: Path) -> None:
        self._root, self.name = root, str(root)

    def list(self, folder: str, enough: float = math.inf) -> dict[str, Listed]:
        top, found = self._root / folder, {}
        with storage_errors(f"read {top}"):
            for path in regular.retry_if_stale(lambda top: [*top.rglob("*")], top):
                with suppress(FileNotFoundError):
                    if regular.retry_if_stale(Path.is_file, path) and not layout.is_temp_file(
                        path.name
                    ):
                        stat = regular.status_of(path)
                        tag = str(stamps.of(stat))
                        found[path.relative_to(top).as_posix()] = Listed(stat.st_ctime, tag)
        return found

    def has(self, key: str) -> bool:
        with storage_errors(f"read {self._root / key}"):
            return regular.retry_if_stale(Path.exists, self._root / key)

    def get(self, key: str) -> Fetched | None:
        path = self._root / key
        with storage_errors(f"read {path}"), suppress(FileNotFoundError):
            data, status = regular.read_and_stat(path)
            return Fetched(data, status.st_mtime)
        return None

    def put(self, key: str, data: bytes) -> None:
        self._write(key, data, exclusive=False)

    def create(self, key: str, data: bytes, time: float | None = None) -> bool:
        created = self._write(key, data, exclusive=True)
        if created and time is not None:
            self.touch(key, time)
        return created

    def touch(self, key: str, time: float) -> None:
        with suppress(OSError):  # it is gone, or another user's
            fs.touch(self._root / key, (time, time))

    def delete(self, key: str) -> None:
        with storage_errors(f"remove {self._root / key}"):
            fs.remove(self._root / key)

    def _write(self, key: str, data: bytes, exclusive: bool) -> bool:
        path = self._root / key
        with storage_errors(f"write {path}"):
            if not path.parent.is_dir():
                fs.make_folder(path.parent)
            try:
                fs.publish(path, [data], exclusive=exclusive)
            except FileExistsError:
                return False
        return True
