"""`Store`, through which all reading goes. It only delegates."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from runstore.errors import NotFoundError, StateError, StorageError
from runstore.history.checkpoints import aliases, catalog
from runstore.history.checkpoints.catalog import Checkpoint
from runstore.history.integrity.verification import Problem
from runstore.history.maintenance import compaction, deletion, garbage, stopping
from runstore.progress import each
from runstore.query.analysis import comparison, curves, frames, selection
from runstore.query.analysis.curves import Between
from runstore.query.analysis.selection import Runs, Texts
from runstore.query.cache.run_cache import RunCache
from runstore.query.runs import cards
from runstore.query.runs.stored_run import StoredRun
from runstore.query.sql import connections, database
from runstore.remote.backends import address
from runstore.storage import layout, root
from runstore.storage.blobs import Blobs
from runstore.values.scalars import as_path, checked_text, checked_texts

if TYPE_CHECKING:
    from runstore.interchange.exports.request import Exported
    from runstore.interchange.imports.importer import Paths
    from runstore.interchange.imports.report import Report
    from runstore.query.runs.event_stream import Event
    from runstore.remote.replicate.transfer import Copied


class Store:
    """A folder of runs. Each call sees all that has been logged by then, in open runs too."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._address = address.locate(path)
        if isinstance(self._address, Path):
            self._run_cache = RunCache(self._address)
        else:
            from runstore.remote.backends.cache import BucketCache

            cache = BucketCache(self._address)
            self._run_cache = RunCache(cache.root, cache.sync, cache.fetch_blob, cache.store_log)
        self._root = self._run_cache.root
        self._check()
        self._database = database.Database(self._run_cache)

    @property
    def path(self) -> Path:
        """The folder. For a store in a bucket, it is the cache."""
        return self._root

    def sql(
        self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None
    ) -> pl.DataFrame:
        """Run DuckDB SQL, with `params` for `?` or `$name`.

        The views are runs, attempts, provenance, params, metrics, all_metrics, summary,
        checkpoints, aliases, resumes, texts, media, histograms, table_rows, files, inputs,
        console, system, alerts and events.
        """
        return self._database.sql(query, params)

    def duckdb(self) -> connections.Connection:
        """A DuckDB connection of your own, with the views as they are now.

        It keeps working for an hour after a compaction replaces a file that it reads. After
        that a query may fail and name the file: ask for a new connection.
        """
        return self._database.connect()

    def write_views(self, folder: str | os.PathLike[str]) -> Path:
        """Write `views.sql`, which gives plain DuckDB the views as they are now. Returns its path.

        It names the store's Parquet files, and some small ones that are written beside it.
        """
        from runstore.query.sql import engines

        return engines.write_views(self._run_cache, as_path(folder))

    def spark(self, session: Any, *, folder: str | os.PathLike[str] | None = None) -> None:
        """Register runs, params, metrics and summary, as they are now, in a SparkSession.

        The executors read the store at its path. Some small files are written for them into the
        store, or into `folder`, which they must see too.
        """
        from runstore.query.sql import engines

        place = self._root / layout.INDEX if folder is None else as_path(folder)
        engines.register(self._run_cache, session, place)

    def runs(
        self,
        *,
        project: Texts | None = None,
        tag: Texts | None = None,
        status: Texts | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame:
        """A row for each run, oldest first, with a typed column for each config entry.

        A run must have one of the projects and statuses given, every tag, and each entry of
        `config`, where a list offers choices: `config={"lr": [0.1, 0.01], "opt.name": "adam"}`.
        Every `runs=` takes the result, or an id, or a list of ids.
        """
        filters: Any = {"project": project, "tag": tag, "status": status, "config": config}
        if all(given is None for given in filters.values()):
            return frames.runs(self._database, None)
        return frames.runs(self._database, partial(selection.matching, self, **filters))

    def metrics(
        self, keys: Texts | None = None, runs: Runs | None = None, *, wide: bool = False
    ) -> pl.DataFrame:
        """Every live point of the keys and runs given, or of all.

        With `wide`, a row for each run and step and a column for each key: the latest of any
        repeats, from the lowest rank that logged the key.
        """
        run_ids = self._existing(runs)
        return frames.metrics(self._database, checked_texts(keys, "keys"), run_ids, wide)

    def scan_metrics(self, runs: Runs | None = None) -> pl.LazyFrame:
        """The view `metrics` as it is now, as a lazy frame, for more than fits in memory.

        It keeps working for as long as a connection from `duckdb` does.
        """
        return frames.scan_metrics(self._database, self._existing(runs))

    def best(
        self, key: str, mode: Literal["max", "min"] = frames.MAX, *, runs: Runs | None = None
    ) -> pl.DataFrame:
        """Each run's best value of `key`, its step and the config, best first. NaN is ignored."""
        with one_look(self):
            run_ids = selection.known_ids(self, runs)
            return frames.best(self._database, checked_text(key, "key"), mode, run_ids)

    def at_best(
        self, key: str, mode: Literal["max", "min"] = frames.MAX, *, runs: Runs | None = None
    ) -> pl.DataFrame:
        """Each run's best step of `key`, best first, with every metric logged at that step."""
        with one_look(self):
            ranked = comparison.at_best(self, checked_text(key, "key"), mode, runs)
        if mode is frames.MAX:
            minimized = self._run_cache.gather({"minimized": frozenset(ranked["run_id"])})
            frames.warn_if_minimized(minimized["minimized"], key, ranked)
        return ranked

    def seeds(
        self,
        key: Texts,
        by: Texts,
        *,
        stat: Literal["last", "min", "max"] = "last",
        runs: Runs | None = None,
        crashed: bool = False,
    ) -> pl.DataFrame:
        """The `mean`, `std` and `count` of a result over the runs that agree on `by`.

        `by` names config entries, or "group", "project" or "name". `stat` picks each run's value
        of `key`, unless that ends in ":last", ":min" or ":max". For a list of keys, each group has
        a row for each `key`. Runs that crashed or failed count only with `crashed=True`.
        """
        with one_look(self):
            return comparison.seeds(self, key, by, stat, runs, crashed)

    def diff(self, *runs: Runs) -> pl.DataFrame:
        """The config entries in which runs differ: `key`, and a column of text for each run.

        In a row that has both strings and other values, as "32" and 32, the strings are in quotes.
        """
        return comparison.diff(self, runs)

    def diverge(self, run: str, other: str) -> pl.DataFrame:
        """Where two runs' curves part: a row for each key that differs, earliest first.

        The columns are `key`, `step`, `value` and `other`. Only steps that both have logged count.
        Times, speeds and memory differ from the start, so their rows come last.
        """
        self._existing(ids := [checked_text(each, "a run id") for each in (run, other)])
        return comparison.diverge(self, *ids)

    def curves(
        self,
        keys: Texts,
        runs: Runs | None = None,
        *,
        x: str = "step",
        smooth: float = 0,
        points: int | None = None,
        between: Between | None = None,
        by: Texts | None = None,
        crashed: bool = False,
        superseded: bool = False,
        expressions: Texts | None = None,
    ) -> pl.DataFrame:
        """Points for a chart, as `run_id, key, x, value`. Each key is from its lowest rank.

        Args:
            x: "step", "time", "elapsed" (seconds since the run first started), or a metric, which
                gives each point its latest value at or before that step. "metric.time" is a
                metric that is named "time", and so for the other two.
            smooth: The weight of a moving average, from 0 to below 1. It adds the column `raw`.
            points: Thins each curve to that many numbers, keeping spikes, gaps and both ends.
            between: The least and the most `x`. Either may be None.
            by: As for `seeds`. The columns are then `group, key, x, mean, std, count`, over the
                runs that logged each step.
            crashed: With `by`, counts the runs that crashed or failed too.
            superseded: Adds what resumes abandoned, and the columns `live` and `attempt`.
            expressions: More curves, such as `'"val/loss" - "train/loss"'`, at the steps that
                have all of an expression's metrics. Its text is its `key`.
        """
        request = curves.request_for(keys, x, smooth, points, between, superseded, expressions)
        if by is None:
            return curves.of_runs(self, request, runs)
        return curves.of_groups(self, request, runs, by, crashed)

    def plot(
        self, keys: Texts, runs: Runs | None = None, *, points: int | None = 2000, **options: Any
    ) -> Any:
        """A Plotly figure, with a panel for each key. It takes the arguments of `curves`."""
        from runstore.display.figures import figure

        names = checked_texts(keys, "keys") or []
        frame = self.curves(names, runs, points=points, **options)
        names = [*names, *(checked_texts(options.get("expressions"), "expressions") or ())]
        return figure(frame, names, options.get("x", "step"))

    def follow(
        self,
        runs: Runs | None = None,
        *,
        history: bool = False,
        timeout: float | None = None,
        until_done: bool = False,
    ) -> "Generator[Event, None, None]":
        """Each event that is logged from now on, exactly once, as it arrives.

        An event has the columns of the view `events` as attributes, and its `payload` is a dict.

        Args:
            runs: The default is every run, also those that start later.
            history: Begins with all that was logged before.
            timeout: Stops after that many seconds without an event. 0 never waits.
            until_done: Stops once none of the runs is running or queued.
        """
        from runstore.query.runs.following import Follower

        follower = Follower(self._root, self._existing(runs), history, self._run_cache.sync)
        return follower.events(timeout, until_done)

    def run(self, id: str, *, at: datetime | str | None = None) -> StoredRun:
        """One run: its config, status, results, checkpoints, values and files.

        With `at`, as it stood at that time, with the records that were live then. A time without
        a zone is in UTC.
        """
        return StoredRun(self._run_cache, checked_text(id, "a run id"), at)

    def checkpoint(self, name: str) -> Checkpoint:
        """The checkpoint that an alias points to now. It loads even if its run is gone."""
        cache = self._run_cache
        sync = None if isinstance(self._address, Path) else cache.sync
        return catalog.aliased(cache.store_log, name, Blobs(self._root, "state", cache.fetch), sync)

    def unalias(self, name: str) -> None:
        """Remove an alias. Its moves stay in the view `aliases`. Its state can then be freed."""
        aliases.remove(self._root, self._run_cache.store_log, aliases.checked_name(name))

    def du(self, *, progress: bool = False) -> pl.DataFrame:
        """The bytes of each run, most first, and in a last row those that no run needs.

        `bytes` is the sum of `history`, `checkpoints` and `values`. What runs share counts for
        the oldest, and `deduplicated` is what a run would take in addition if nothing were shared.
        What only an alias keeps counts for the run that saved it, even a deleted one.
        """
        from runstore.query import usage

        if not isinstance(self._address, Path):
            raise StateError(f"du measures a folder, and {self._address} is in a bucket")
        oldest_first = self.sql("select run_id from runs order by started_at, run_id")["run_id"]
        return usage.du(self._run_cache, oldest_first.to_list(), progress)

    def export(
        self,
        target: str | os.PathLike[str],
        *,
        to: str | None = None,
        runs: Runs | None = None,
        keys: Texts | None = None,
        follow: bool = False,
    ) -> "Exported":
        """Write the live records of the runs and keys given, or of all, for another tool.

        A `target` that ends in .csv, .parquet or .jsonl gets every point of the metrics. With
        `to="tensorboard"` it is a folder, which `follow` keeps up to date until the runs named
        have finished. With "wandb" or "comet" it is "PROJECT" or "OWNER/PROJECT", and their client
        uploads with your login. The result has the ids in `runs`, and a count of `records`.
        """
        from runstore.interchange.exports import request

        return request.export(self._database, target, to=to, runs=runs, keys=keys, follow=follow)

    def import_(
        self,
        path: "Paths",
        *,
        project: str | None = None,
        step: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        dates: Literal["dmy", "mdy", "ymd"] | None = None,
        run_columns: Texts = (),
        config_columns: Texts = (),
        restarts: Literal["split", "continue", "keep"] | None = None,
        dry_run: bool = False,
    ) -> "Report":
        """Import the TensorBoard, W&B, MLflow, CSV and JSON logs at a path, or at several.

        Doing it again adds only what is new. A file that cannot be read does not raise: look at
        the result's `failures`. It also has `runs`, `unchanged`, `points` and `notes`.

        Args:
            path: A file, or a folder to search.
            project: For new runs. The default is the tool's own, or else "default".
            step: The column that counts a table's steps.
            decimal: A table's decimal mark, where its numbers leave that in doubt.
            encoding: Of text files that are not Unicode, such as "cp1252".
            dates: The order of day, month and year, where a table's dates leave that in doubt.
            run_columns: The columns that tell the runs of one table apart.
            config_columns: The columns that are config, and no metrics.
            restarts: If a table's steps start again: "split" it into runs, "continue" to count,
                or "keep" the steps as they are.
            dry_run: Write nothing. The result has the `names` and `keys` of the runs.
        """
        from runstore.interchange.imports import importer

        reading = importer.reading_of(
            step, decimal, encoding, dates, run_columns, config_columns, restarts, dry_run
        )
        return importer.import_into(self._root, path, project, reading)

    def compact(self, *, progress: bool = False) -> int:
        """Move every run's log into Parquet, and return the number of events moved.

        It is safe beside writers and readers. A run that fails does not stop the others.
        """
        root.check_writable(self._root)
        moved, failures = 0, []
        for run_id in each("Compacting", self._run_cache.run_ids(), progress):
            try:
                moved += compaction.compact(self._root, run_id)
            except StorageError as error:
                failures.append(f"run {run_id!r} was not compacted: {error}")
        self._run_cache.reindex()
        if failures:
            raise StorageError("\n".join(failures))
        return moved

    def verify(self, *, repair: bool = False, progress: bool = False) -> list[Problem]:
        """Read and hash all that the runs need, and return what is wrong: nothing if all is valid.

        Each problem has `run_id`, `path`, `fault`, `cost` and `repaired`. It is safe beside
        writers, and only a repair needs write access. `repair` quarantines damaged files, gets back
        what is valid in them, drops checkpoints that cannot load, and records what is lost. If
        another store has the run, first try `pull(src, runs=id)`, which replaces damaged blobs.
        `progress` shows a bar.
        """
        from runstore.query import integrity

        return integrity.verify(self._root, repair, progress)

    def stop(self, id: str, *, wait: bool = False) -> None:
        """Ask a running run to save and end as "interrupted", at the end of its step.

        It returns once the run has agreed, or with `wait` once it has ended. It raises
        RuntimeError if the run is not running, or does not listen.
        """
        stopping.stop(self._run_cache.snapshot(checked_text(id, "a run id")), wait)

    def delete(self, id: str) -> None:
        """Take a run out of the views, and free its id. Its disk is freed by `gc`."""
        root.check_writable(self._root)
        try:
            deletion.delete(self._root, id)
        except NotFoundError:
            raise self._run_cache.no_run(id) from None

    def undelete(self, id: str, *, replace: bool = False) -> None:
        """Bring back a run that was deleted or overwritten, if `gc` has not run since.

        If the id is in use again, `replace` deletes that run in favour of the one before.
        """
        root.check_writable(self._root)
        deletion.undelete(self._root, id, replace)

    def gc(self, *, dry_run: bool = False, progress: bool = False) -> garbage.Collected:
        """Remove deleted and overwritten runs for good, and every blob that nothing needs.

        It is safe beside writers and copies, and works on a bucket too. The result has the ids in
        `runs`, and counts of `files` and `bytes`. With `dry_run` it only says what would go.
        """
        if not isinstance(self._address, Path):
            from runstore.remote.replicate import bucket_garbage

            return bucket_garbage.collect(self._address, dry_run, progress)
        root.check_writable(self._root)
        collected = garbage.collect(self._root, dry_run, progress)
        if collected.runs and not dry_run:
            with suppress(StorageError):  # it is derived, and the disk may still be full
                self._run_cache.reindex(strict=True)
        return collected

    def push(
        self, dest: str | os.PathLike[str], *, runs: Runs | None = None, checkpoints: bool = True
    ) -> "Copied":
        """Copy what is new to another store: a folder, or "s3://bucket/prefix".

        It is safe to interrupt, to repeat, and beside writers and other pushes. `runs` chooses
        some by id, and `checkpoints=False` leaves their state out. If `dest` has another history
        under some id, that raises after the other runs are copied. The result has the ids that
        changed in `runs`, and counts of `files` and `bytes`.
        """
        from runstore.remote.replicate import transfer

        return transfer.push(self._address, dest, selection.ids_in(runs), checkpoints)

    def pull(
        self, src: str | os.PathLike[str], *, runs: Runs | None = None, checkpoints: bool = True
    ) -> "Copied":
        """Copy what is new from another store into this one. It is `push` the other way."""
        from runstore.remote.replicate import transfer

        return transfer.pull(self._address, src, selection.ids_in(runs), checkpoints)

    def __repr__(self) -> str:
        return f"<Store at {self._address}>"

    def _repr_html_(self) -> str:
        return cards.of_store(self, str(self._address))

    def _check(self) -> None:
        root.check(self._root)

    def _existing(self, runs: Runs | None) -> list[str] | None:
        """Return the ids in `runs`. A misspelt one is an error, not an empty table."""
        self._run_cache.check_exist((run_ids := selection.ids_in(runs)) or ())
        return run_ids


def one_look(store: Store) -> AbstractContextManager[None]:
    """Let the queries of one call or command share a look at all runs, which is most of a query."""
    return store._run_cache.one_look()


class PolledStore(Store):
    """A `Store` for the dashboard and `watch`, which ask at least every `pause` seconds.

    On a network file system it spares the server, and so may see a change late.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, pause: float = 2.0) -> None:
        super().__init__(path)
        self._run_cache.keep_pace(pause)
