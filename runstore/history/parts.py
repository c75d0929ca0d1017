"""Checking a Parquet file against its hash, once for as long as it looks the same."""

import os

from runstore.errors import DamageError, storage_errors
from runstore.history.commit import Part
from runstore.storage.blobs import digest_of


class Checker:
    """It remembers only within a process, so that the next one finds what has rotted since."""

    def __init__(self) -> None:
        self._sound: dict[str, tuple[object, ...]] = {}

    def knows(self, path: str, digest: str) -> bool:
        """Whether it was found sound, and has not changed. It reads nothing."""
        try:
            return self._sound.get(path) == _identity(os.stat(path), digest)
        except OSError:
            return False

    def is_sound(self, path: str, digest: str) -> bool:
        if not self.knows(path, digest):
            with open(path, "rb", buffering=0) as file:
                identity = _identity(os.fstat(file.fileno()), digest)
                if digest_of(file.readall()) != digest:
                    return False
            self._sound[path] = identity
        return True

    def fault_of(self, path: str, part: Part) -> DamageError | None:
        with storage_errors(f"read {path}"):
            try:
                state = None if self.is_sound(path, part.digest) else "damaged"
            except FileNotFoundError:
                state = "missing"
        message = f"{path} is {state}; its {part.rows} rows cannot be read"
        return DamageError(message) if state else None


def _identity(stat: os.stat_result, digest: str) -> tuple[object, ...]:
    return digest, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
