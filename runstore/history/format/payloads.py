"""Reading the JSON of a part's rows only when it is asked for, a row group at a time."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from runstore.errors import decoding, storage_errors

if TYPE_CHECKING:
    import pyarrow as pa

CACHE_BYTES = 64 << 20  # a whole part, since reading it by step goes round all of its row groups


class PayloadReader:
    """Reads payloads from parts that have been checked, and keeps the last row groups."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Path, int], pa.ChunkedArray] = {}  # the oldest first

    def read(self, path: Path, group: int, row: int) -> str:
        """Return the payload in one row of a row group."""
        with decoding(path):
            if (column := self._groups.get((path, group))) is None:
                while sum(kept.nbytes for kept in self._groups.values()) > CACHE_BYTES:
                    del self._groups[next(iter(self._groups))]
                column = self._groups[path, group] = _read_group(path, group)
            payload: str = column[row].as_py()
        return payload


def _read_group(path: Path, group: int) -> pa.ChunkedArray:
    import pyarrow.parquet as pq

    with storage_errors(f"read {path}"), path.open("rb") as source:
        file = pq.ParquetFile(source)
        return file.read_row_group(group, ["payload"], use_threads=False)["payload"]
