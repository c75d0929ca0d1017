"""Reading and writing files by key, which is all that a copy asks of a folder or a bucket."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from runstore.errors import StorageError, storage_errors
from runstore.storage import fs, layout, regular, stamps


class UnreachableError(StorageError):
    """The whole backend is out of reach, so there is no use in trying the next run."""


class Listed(NamedTuple):
    """What a listing says of one file."""

    time: float  # when it was last written, by the backend's clock
    tag: str  # differs once it has been written or touched again
    size: int


class Fetched(NamedTuple):
    """A file's content, and its time."""

    data: bytes
    time: float  # as given to `create` or `touch`, or else when it was written


class Backend(Protocol):
    """Files by their path from the top of a store. What is written is atomic and durable."""

    name: str

    def list(self, folder: str, enough: float = math.inf) -> dict[str, Listed]:
        """List every file under a folder, by its path from there. It may stop at `enough`."""

    def has(self, key: str) -> bool:
        """Whether there is such a file."""

    def get(self, key: str) -> Fetched | None:
        """Read a file, or return None if there is none."""

    def put(self, key: str, data: bytes) -> None:
        """Write a file, in place of any that has the key."""

    def create(self, key: str, data: bytes, time: float | None = None) -> bool:
        """Write a file only if the key is free, and return whether it was."""

    def touch(self, key: str, time: float) -> None:
        """Set a file's time, if there is such a file."""

    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""

    def abort_uploads(self, before: float, dry_run: bool) -> Sequence[int]:
        """Remove the uploads that have had no new piece since a time, and return their sizes."""


class Folder:
    """The `Backend` of a store in a folder."""

    def __init__(self, root: Path) -> None:
        self._root, self.name = root, str(root)

    def list(self, folder: str, enough: float = math.inf) -> dict[str, Listed]:
        """List all the files under a folder, but for temporary ones."""
        top, files = self._root / folder, {}
        with storage_errors(f"read {top}"):
            for path in regular.retry_if_stale(lambda top: [*top.rglob("*")], top):
                with suppress(FileNotFoundError):
                    is_file = regular.retry_if_stale(Path.is_file, path)
                    if is_file and not layout.is_temp_file(path.name):
                        stat = regular.status_of(path)
                        listed = Listed(stat.st_ctime, str(stamps.of(stat)), stat.st_size)
                        files[path.relative_to(top).as_posix()] = listed
        return files

    def has(self, key: str) -> bool:
        """Whether the path exists."""
        with storage_errors(f"read {self._root / key}"):
            return regular.retry_if_stale(Path.exists, self._root / key)

    def get(self, key: str) -> Fetched | None:
        """Read a file, with its time of modification."""
        path = self._root / key
        with storage_errors(f"read {path}"), suppress(FileNotFoundError):
            data, status = regular.read_and_stat(path)
            return Fetched(data, status.st_mtime)
        return None

    def put(self, key: str, data: bytes) -> None:
        """Publish a file, and make its folder if need be."""
        self._write(key, data, exclusive=False)

    def create(self, key: str, data: bytes, time: float | None = None) -> bool:
        """Publish a file exclusively."""
        created = self._write(key, data, exclusive=True)
        if created and time is not None:
            self.touch(key, time)
        return created

    def touch(self, key: str, time: float) -> None:
        """Set a file's time, if we may."""
        with suppress(OSError):  # it is gone, or another user's
            fs.touch(self._root / key, (time, time))

    def delete(self, key: str) -> None:
        """Remove a file."""
        with storage_errors(f"remove {self._root / key}"):
            fs.remove(self._root / key)

    def abort_uploads(self, before: float, dry_run: bool) -> Sequence[int]:
        """Do nothing. Here they are temporary files, which a folder's `gc` removes."""
        return ()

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
