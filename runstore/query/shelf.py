"""The runs that have no log, with their small views as one table each."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from runstore.history import columns
from runstore.query import index, overview
from runstore.query.index import Idle

_MAX_WAITING = 1000  # runs whose rows are still Python objects


class Shelf:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.runs: dict[str, Idle] = {}
        self.unsaved = 0  # changes since the index was read or written
        self._tables = {name: overview.table_of(name, []) for name in overview.VIEWS}
        self._added: dict[str, dict[str, pa.Table]] = {}
        self._dropped: set[str] = set()

    def put(self, run_id: str, idle: Idle, tables: dict[str, pa.Table]) -> None:
        self.drop(run_id)
        self.runs[run_id], self._added[run_id] = idle, tables
        self.unsaved += 1
        if len(self._added) >= _MAX_WAITING:
            self.tables()

    def drop(self, run_id: str) -> None:
        if self.runs.pop(run_id, None) and self._added.pop(run_id, None) is None:
            self._dropped.add(run_id)

    def tables(self) -> dict[str, pa.Table]:
        if self._added or self._dropped:
            dropped, tables = columns.of_texts(sorted(self._dropped), pa.string()), {}
            for name, table in self._tables.items():
                if self._dropped:
                    table = table.filter(pc.invert(pc.is_in(table["run_id"], dropped)))
                if added := [own[name] for own in self._added.values() if name in own]:
                    table = pa.concat_tables([table, *added]).sort_by("run_id")
                tables[name] = table.combine_chunks() if len(table) else overview.table_of(name, [])
            self._tables, self._added, self._dropped = tables, {}, set()
        return self._tables

    def load(self) -> bool:
        """Take the index's runs in place of these. Each has yet to be checked."""
        if found := index.load(self._root):
            (self.runs, self._tables), self._added, self._dropped = found, {}, set()
            self.unsaved = 0
        return bool(found)

    def save(self) -> None:
        self.unsaved = 0
        index.save(self._root, self.runs, self.tables())
