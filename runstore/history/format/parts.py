"""Checking a Parquet file against its hash, once for as long as it looks the same."""

import os

from runstore.errors import DamageError, storage_errors
from runstore.history.format.commit import Part
from runstore.storage import regular, stamps
from runstore.storage.blobs import digest_of

MAX_UNPACKED = 4 << 30  # bytes that any part may unpack to
MAX_RATIO = 1000  # to its file's size, beyond that

_ROW_BYTES = 48


class PartChecker:
    """It remembers only within a process, so that the next one finds what has rotted since."""

    def __init__(self) -> None:
        self._sound: dict[str, tuple[str, stamps.Stamp]] = {}

    def knows(self, path: str, digest: str) -> bool:
        """Whether it was found sound, and has not changed. It reads nothing."""
        try:
            return self._sound.get(path) == (digest, stamps.of(os.stat(path)))
        except OSError:
            return False

    def is_valid(self, path: str, digest: str, part: Part | None = None) -> bool:
        if not self.knows(path, digest):
            data, status = regular.read_and_stat(path)
            if digest_of(data) != digest or (part and not looks_like(part, data)):
                return False
            self._sound[path] = digest, stamps.of(status)
        return True

    def error_in(self, path: str, part: Part) -> DamageError | None:
        with storage_errors(f"read {path}"):
            try:
                state = None if self.is_valid(path, part.digest, part) else "damaged"
            except DamageError:
                state = "not a regular file"
            except FileNotFoundError:
                state = "missing"
        message = f"{path} is {state}; its {part.rows} rows cannot be read"
        return DamageError(message) if state else None


def looks_like(part: Part, data: bytes) -> bool:
    """Whether its footer is that of such a part. A stranger's hash may be of anything."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from runstore.history.format.parquet import SCHEMAS

    try:
        footer = pq.read_metadata(pa.BufferReader(data))
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        found = [(field.name, field.type) for field in footer.schema.to_arrow_schema()]
    except (pa.ArrowException, OSError, ValueError):
        return False
    texts = (pa.types.is_dictionary, pa.types.is_large_string)
    wanted = [
        (field.name, pa.string() if any(is_text(field.type) for is_text in texts) else field.type)
        for field in SCHEMAS[part.table]
    ]
    rows, unpacked = sum(g.num_rows for g in groups), sum(g.total_byte_size for g in groups)
    return found == wanted and rows == part.rows and not is_a_bomb(rows, unpacked, len(data))


def is_a_bomb(rows: int, unpacked: int, file_size: int) -> bool:
    return rows * _ROW_BYTES + unpacked > max(MAX_UNPACKED, MAX_RATIO * file_size)
