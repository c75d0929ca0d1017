"""`Store`, the front door of the reading side."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import polars as pl

from runstore.errors import StorageError
from runstore.history import compaction, deletion, garbage
from runstore.query import database, frames
from runstore.query.stored_run import StoredRun
from runstore.query.survey import Survey
from runstore.storage import root
from runstore.values.scalars import checked_text, checked_texts


class Store:
    """A folder of runs. Each call sees all that has been logged by then, in live runs too."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._root = root.locate(path)
        root.check(self._root)
        self._survey = Survey(self._root)
        self._database = database.Database(self._survey)

    @property
    def path(self) -> Path:
        return self._root

    def sql(
        self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None
    ) -> pl.DataFrame:
        """Run DuckDB SQL, with `params` for `?` or `$name`.

        The views are runs, attempts, provenance, params, metrics, all_metrics, summary,
        checkpoints, texts, media, histograms, table_rows, files, console, system and events.
        """
        return self._database.sql(query, params)

    def duckdb(self) -> database.Connection:
        """A DuckDB connection of your own, with the views as they are now.

        It keeps working for an hour after a compaction replaces a file that it reads. After
        that a query may fail and name the file: ask for a new connection.
        """
        return self._database.connect()

    def runs(self) -> pl.DataFrame:
        """A row for each run, oldest first, with a typed column for each config entry."""
        return frames.runs(self._database)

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
        self._survey.check_exist(run_ids or ())  # a misspelt id is an error, not an empty table
        return frames.metrics(self._database, checked_texts(keys, "keys"), run_ids, wide)

    def scan_metrics(self, runs: str | Iterable[str] | None = None) -> pl.LazyFrame:
        """The view `metrics` as it is now, as a lazy frame, for more than fits in memory.

        It keeps working for as long as a connection from `duckdb` does.
        """
        run_ids = checked_texts(runs, "runs")
        self._survey.check_exist(run_ids or ())
        return frames.scan_metrics(self._database, run_ids)

    def best(self, key: str, mode: Literal["max", "min"] = "max") -> pl.DataFrame:
        """Each run's best value of `key`, its step and the config, best first. NaN is ignored."""
        return frames.best(self._database, checked_text(key, "key"), mode)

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
        self._survey.reindex()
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
        collected = garbage.collect(self._root, dry_run)
        if collected.runs and not dry_run:
            with suppress(StorageError):  # it is derived, and the disk may still be full
                self._survey.reindex(strict=True)
        return collected

    def __repr__(self) -> str:
        return f"<Store at {self._root}>"
