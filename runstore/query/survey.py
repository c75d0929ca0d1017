"""Keeping a reader's picture of the store's runs current, at the cost of what has changed."""

import threading
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from runstore.errors import StorageError, not_found, storage_errors, warn
from runstore.history import deletion, parquet
from runstore.history.commit import Table
from runstore.history.reader import RunReader
from runstore.history.rows import RECORD_TABLES, Ints
from runstore.history.snapshot import Snapshot
from runstore.query import overview
from runstore.storage import layout


@dataclass(eq=False)
class Surveyed:
    """All that the views need of one run."""

    snapshot: Snapshot
    overview: dict[str, list[overview.Row]]
    parts: dict[Table, dict[Path, Ints | None]]  # sound files, and the rows superseded since
    fresh: dict[Table, pa.Table]  # what is only in the logs
    problems: list[str]


class Survey:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._readers: dict[str, RunReader] = {}
        self._surveyed: dict[str, Surveyed] = {}
        self._reported: set[str] = set()
        self._lock = threading.RLock()

    def run_ids(self) -> list[str]:
        with storage_errors(f"read the store at {self._root}"):
            return layout.run_ids(self._root)

    def snapshot(self, run_id: str) -> Snapshot:
        """One run as it is now."""
        with self._lock:
            snapshot = self._read(run_id) if layout.is_id(run_id) else None
            if snapshot is None:
                message = f"there is no run {run_id!r} in {self._root}"
                raise not_found(message, run_id, deletion.run_ids(self._root))
            self._report(snapshot.damage_reports())
            return snapshot

    def everything(self) -> list[Surveyed]:
        """Every run as it is now. One that cannot be read is left out, with a warning."""
        with self._lock:
            surveyed, problems = {}, []
            for run_id in (run_ids := self.run_ids()):
                try:
                    if snapshot := self._read(run_id):
                        known = self._surveyed.get(run_id)
                        same = known and known.snapshot is snapshot
                        surveyed[run_id] = known if known and same else _survey(snapshot)
                        problems += surveyed[run_id].problems
                except StorageError as error:
                    problems.append(f"run {run_id!r} is left out: {error}")
            self._surveyed = surveyed
            self._readers = {run_id: self._readers[run_id] for run_id in run_ids}
            self._report(problems)
            return list(surveyed.values())

    def _read(self, run_id: str) -> Snapshot | None:
        if run_id not in self._readers:
            self._readers[run_id] = RunReader(self._root, run_id)
        return self._readers[run_id].read()

    def _report(self, problems: list[str]) -> None:
        for problem in problems:
            if problem not in self._reported:
                self._reported.add(problem)
                warn(problem)


def _survey(snapshot: Snapshot) -> Surveyed:
    records, run_id = snapshot.records, snapshot.run_id
    problems = snapshot.damage_reports()
    parts: dict[Table, dict[Path, Ints | None]] = {table: {} for table in parquet.SCHEMAS}
    for part in snapshot.commit.parts:
        if fault := records.fault_of(part):
            problems.append(str(fault))
        else:
            revision = records.revisions.get(part.name)
            parts[part.table][records.path_of(part)] = revision.superseded if revision else None
    fresh: dict[Table, pa.Table] = {}
    if snapshot.batches:
        fresh["events"] = parquet.events_table(run_id, snapshot.batches)
        for table in RECORD_TABLES:
            fresh[table] = parquet.records_table(run_id, table, records.fresh[table])
    return Surveyed(snapshot, overview.rows_of(snapshot), parts, fresh, problems)
