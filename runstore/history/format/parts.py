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
    """Checks parts. It remembers only within a process, so the next finds any later damage."""

    def __init__(self) -> None:
        self._valid: dict[str, tuple[str, stamps.Stamp]] = {}

    def knows(self, path: str, digest: str) -> bool:
        """Whether the file was found valid, and has not changed since. It reads no content."""
        try:
            return self._valid.get(path) == (digest, stamps.of(os.stat(path)))
        except OSError:
            return False

    def is_valid(self, path: str, digest: str, part: Part | None = None) -> bool:
        """Whether the file has this hash, and the footer of `part` if that is given."""
        if not self.knows(path, digest):
            data, status = regular.read_and_stat(path)
            if digest_of(data) != digest or (part and not looks_like(part, data)):
                return False
            self._valid[path] = digest, stamps.of(status)
        return True

    def error_in(self, path: str, part: Part) -> DamageError | None:
        """Return the error that says why a part cannot be read, or None if it is valid."""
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
    """Whether a file's footer fits `part`. In a stranger's store, the hash may be of anything."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from runstore.history.format.parquet import SCHEMAS

    try:
        footer = pq.read_metadata(pa.BufferReader(data))
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        stored = [(field.name, field.type) for field in footer.schema.to_arrow_schema()]
    except (pa.ArrowException, OSError, ValueError):
        return False
    texts = (pa.types.is_dictionary, pa.types.is_large_string)
    wanted = [
        (field.name, pa.string() if any(is_text(field.type) for is_text in texts) else field.type)
        for field in SCHEMAS[part.table]
    ]
    rows, unpacked = sum(g.num_rows for g in groups), sum(g.total_byte_size for g in groups)
    return stored == wanted and rows == part.rows and not is_a_bomb(rows, unpacked, len(data))


def is_a_bomb(rows: int, unpacked: int, file_size: int) -> bool:
    """Whether a file would unpack to far more memory than any true part of its size."""
    return rows * _ROW_BYTES + unpacked > max(MAX_UNPACKED, MAX_RATIO * file_size)
