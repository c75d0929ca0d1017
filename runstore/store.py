"""`Store`, the front door of the reading side."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import polars as pl

from runstore.errors import StorageError
from runstore.history import compaction, deletion, garbage
from runstore.query import database, frames
from runstore.query.stored_run import StoredRun
from runstore.query.survey import Survey, Surveyed
from runstore.storage import root
from runstore.values.scalars import checked_text, checked_texts


class Store:
    """A folder of runs. Each call sees all that has been logged by then, in live runs too."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._root = root.locate(path)
        root.check(self._root)
        self._survey = Survey(self._root)
        self._cached: tuple[list[Surveyed], database.Connection] | None = None

    @property
    def path(self) -> Path:
        return self._root

    def sql(
        self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None
    ) -> pl.DataFrame:
        """Run DuckDB SQL, with `params` for `?` or `$name`.

        The views are runs, attempts, provenance, params, metrics, summary, checkpoints, texts,
        media, histograms, table_rows, files, console, system and events.
        """
        shared = self._connection()
        if database.only_reads(shared, query):
            return database.execute(shared, query, params)
        with self.duckdb() as own:  # so that what it changes does not reach the next query
            return database.execute(own, query, params)

    def duckdb(self) -> database.Connection:
        """A DuckDB connection of your own, with the views as they are now.

        It keeps working for an hour after a compaction replaces a file that it reads. After
        that a query may fail and name the file: ask for a new connection.
        """
        return database.connect(self._survey.everything())

    def runs(self) -> pl.DataFrame:
        """A row for each run, oldest first, with a typed column for each config entry."""
        return frames.runs(self._connection())

    def metrics(
        self,
        keys: str | Iterable[str] | None = None,
        runs: str | Iterable[str] | None = None,
        *,
        wide: bool = False,
    ) -> pl.DataFrame:
        """Every live point of the keys and runs given, or of all.

        With `wide`, a row for each run and step and a column for each key: the latest of any
        repeats, from the lowest rank that logged the key.
        """
        run_ids = checked_texts(runs, "runs")
        for run_id in run_ids or ():
            self._survey.snapshot(run_id)  # a misspelt id is an error, not an empty table
        return frames.metrics(self._connection(), checked_texts(keys, "keys"), run_ids, wide)

    def best(self, key: str, mode: Literal["max", "min"] = "max") -> pl.DataFrame:
        """Each run's best value of `key`, its step and the config, best first. NaN is ignored."""
        return frames.best(self._connection(), checked_text(key, "key"), mode)

    def run(self, id: str) -> StoredRun:
        """One run: its config, status, results, checkpoints, values and files."""
        return StoredRun(self._survey, checked_text(id, "a run id"))

    def compact(self) -> int:
        """Move every run's log into Parquet, and return the number of events moved.

        It is safe beside writers and readers. A run that fails does not stop the others.
        """
        moved, failures = 0, []
        for run_id in self._survey.run_ids():
            try:
                moved += compaction.compact(self._root, run_id)
            except StorageError as error:
                failures.append(f"run {run_id!r} was not compacted: {error}")
        if failures:
            raise StorageError("\n".join(failures))
        return moved

    def delete(self, id: str) -> None:
        """Take a run out of the views, and free its id. Its disk is freed by `gc`."""
        deletion.delete(self._root, id)

    def undelete(self, id: str, *, replace: bool = False) -> None:
        """Bring back a run that was deleted or overwritten, if `gc` has not run since.

        If the id is in use again, `replace` deletes that run in favour of the one before.
        """
        deletion.undelete(self._root, id, replace)

    def gc(self, *, dry_run: bool = False) -> garbage.Collected:
        """Remove deleted and overwritten runs for good, and every blob that nothing needs.

        It is safe beside writers. The result has the ids in `runs`, and counts of `files` and
        `bytes`. With `dry_run` it only says what would go.
        """
        return garbage.collect(self._root, dry_run)

    def __repr__(self) -> str:
        return f"<Store at {self._root}>"

    def _connection(self) -> database.Connection:
        runs, cached = self._survey.everything(), self._cached
        if cached is None or cached[0] != runs:
            cached = self._cached = runs, database.connect(runs)
        return cached[1]
