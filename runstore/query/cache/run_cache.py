"""The run cache: what a reader knows of a store's runs, renewed by reading only what changed."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from runstore import naming
from runstore.errors import (
    Error,
    ExistsError,
    NotFoundError,
    StorageError,
    decoding,
    no_run,
    storage_errors,
    warn_once,
)
from runstore.history.format import parquet
from runstore.history.format.commit import Table
from runstore.history.format.parts import PartChecker
from runstore.history.format.store_events import Aliased
from runstore.history.format.store_log import StoreLog
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.query.cache import packs, summary_index, summary_views
from runstore.query.cache.active import ActiveRun
from runstore.query.cache.folders import Folders
from runstore.query.cache.locating import Locator
from runstore.query.cache.pace import Pace
from runstore.query.cache.resumes import ResumeRows
from runstore.query.cache.sources import Sources
from runstore.query.cache.summary_index import IdlePart, IdleRun, SummaryIndex
from runstore.storage import layout, regular
from runstore.storage.blobs import Fetch
from runstore.storage.root import bucket_of

MIN_INDEXED = 32  # runs; fewer are read as quickly as an index

_UNSAVED = 0.002  # the share of a large index that must have changed for a query to write it
_LOOKS = 3  # at the store, before a part that is missing counts as damage

RunIds = frozenset[str] | None  # None for all


def union(*sets: RunIds) -> RunIds:
    """Return the runs that are in any of the sets."""
    return None if None in sets else frozenset().union(*filter(None, sets))


class _Thread(threading.local):
    """What a thread has done within `RunCache.one_look`."""

    is_sharing = has_looked = False


class RunCache:
    """Keeps the active and idle runs of one store up to date. Threads may share it.

    For a store in a bucket, `sync` is called before each look, with the runs that are needed or
    None for all, `fetch` gets the blobs that are missing, and `store_log` reads the bucket's.
    """

    def __init__(
        self,
        root: Path,
        sync: Callable[[Collection[str] | None], None] | None = None,
        fetch: Fetch | None = None,
        store_log: StoreLog | None = None,
    ) -> None:
        self.fetch, self.store_log = fetch, store_log or StoreLog(root)
        self.root, self.sync = root, sync or (lambda _: None)
        self._folders = Folders(root)
        self._runs = self._folders.prefix
        self._checker = PartChecker()
        self._packs = packs.Packs(root, self._checker)
        self._locator = Locator(
            self._runs, self._checker, self._packs, self._warn_later, self._leaving_out
        )
        self._reader = lru_cache(64)(
            lambda run_id: RunReader(root, run_id, checker=self._checker, fetch=fetch)
        )
        self._pace: Pace | None = None
        self._resume_rows = ResumeRows()
        self._warnings: list[str] = []
        self._reported: set[str] = set()
        self._lock, self._thread = threading.RLock(), _Thread()
        self._start_afresh()

    def run_ids(self) -> list[str]:
        """Return the name of every run's folder. Some of those runs may be deleted."""
        self.sync(None)
        with self._lock:
            return list(self._folders.run_ids())

    @contextmanager
    def one_look(self) -> Iterator[None]:
        """Let this thread's queries share the first look at all runs that one of them takes."""
        thread = self._thread
        was_sharing, thread.is_sharing = thread.is_sharing, True
        try:
            yield
        finally:
            thread.is_sharing, thread.has_looked = was_sharing, was_sharing and thread.has_looked

    def keep_pace(self, pause: float) -> None:
        """Ration the looks if the disk is not local, for a reader that asks every `pause` seconds.

        From then on, what it is told of a run may be out of date by `staleness`.
        """
        self._pace = None if self._folders.is_local else Pace(pause, self._cost)

    def show(self, run_ids: Collection[str]) -> None:
        """Note that these runs are on screen, as those that a query names are taken to be."""
        if self._pace:
            with self._lock:
                self._pace.show(run_ids)

    def staleness(self, *, renew: bool = False) -> float | None:
        """Look at what is due, or with `renew` at all, and return the oldest look's age in seconds.

        Where looks are not rationed, it does nothing and returns None.
        """
        if not self._pace:
            return None
        with self._lock:
            if renew:
                self._pace.expire(None)
            self.gather({"runs": None})
            return self._pace.age()

    def snapshot(self, run_id: str) -> Snapshot:
        """Return one run as it is now, or raise `NotFoundError`."""
        if naming.is_id(run_id):
            self.sync(frozenset([run_id]))
            with self._reporting(), suppress(ExistsError):  # the disk takes it for another id
                if self._pace:
                    self._pace.spend(self._cost(run_id))
                if snapshot := self._reader_of(run_id).read():
                    if snapshot.liveness and (active := self._active.get(run_id)):
                        active.snapshot = snapshot
                    self._warnings += snapshot.damage_reports()
                    return snapshot
                if self._pace and self._has(run_id):  # which is out of date
                    self._pace.expire([run_id])
        raise self.no_run(run_id)

    def no_run(self, run_id: str) -> NotFoundError:
        """Make the error for an unknown id, with a guess among the runs that are on this disk."""
        message = f"there is no run {run_id!r} in {bucket_of(self.root) or self.root}"
        with self._updating():
            self._look(None)
            runs = self._summary_view("runs", None)
            self._warnings.clear()
        names = dict(zip(runs["run_id"].to_pylist(), runs["name"].to_pylist(), strict=True))
        return no_run(message, run_id, names)

    def check_exist(self, run_ids: Collection[str]) -> None:
        """Raise `NotFoundError` unless all of these runs exist."""
        self.sync(frozenset(filter(naming.is_id, run_ids)))
        with self._reporting():
            self._look(frozenset(run_ids))
            for run_id in run_ids:
                if not self._has(run_id):
                    self._warnings.clear()
                    self.snapshot(run_id)  # which says why

    def gather(self, wanted: Mapping[str, RunIds], *, packed: bool = True) -> dict[str, Any]:
        """Return summary views as Arrow tables and Parquet tables as `Sources`, from one look.

        A summary view may also have rows of runs that are not wanted, which may be out of date.
        A run that cannot be read is left out, with a warning.
        """
        if "aliases" in wanted:  # which are the store's, and take no look at any run
            others = {name: runs for name, runs in wanted.items() if name != "aliases"}
            return self.gather(others, packed=packed) | {"aliases": self._aliases()}
        every = union(*wanted.values())
        self.sync(every and frozenset(filter(naming.is_id, every)))
        with self._reporting():
            for _ in range(_LOOKS):  # a part may be gone because gc has just purged its run
                self._warnings.clear()
                self._look(every)
                known = len(self._warnings)
                tables = (table for table in parquet.SCHEMAS if table in wanted)
                rows: dict[str, Any] = {t: self._sources(t, wanted[t], packed) for t in tables}
                if len(self._warnings) == known:
                    break
                self._thread.has_looked = False
                if self._pace:
                    self._pace.expire(every)
            enough = max(MIN_INDEXED, len(self._index.runs) * _UNSAVED)
            if self._index.unsaved >= enough and every is None:
                with suppress(OSError):  # a reader needs no write access
                    self._index.save()
            for name in wanted.keys() - rows.keys():
                runs = wanted[name]
                rows[name] = (
                    self._resumes(runs) if name == "resumes" else self._summary_view(name, runs)
                )
            return rows

    def reported(self) -> list[str]:
        """Return the warnings of damage so far, without waiting for a look under way."""
        return sorted(self._reported.copy())

    def reindex(self, *, strict: bool = False) -> None:
        """Bring the index and the packs up to date. With `strict`, they keep no removed run."""
        with self._updating(), storage_errors(f"index {self.root}"):
            self._look(None)
            self._warnings.clear()
            runs = self._index.runs
            if len(runs) >= MIN_INDEXED or layout.index(self.root).exists():
                self._index.save()
            small = {
                run_id: (self._locator.path(run_id, part), part)
                for run_id, idle in runs.items()
                for part in idle.parts
                if part.table == "metrics" and 0 < part.rows <= packs.SMALL_ROWS
            }
            self._packs.renew(small, strict=strict)

    def _start_afresh(self) -> None:
        self._index, self._has_index = SummaryIndex(self.root), False
        self._active: dict[str, ActiveRun] = {}
        self._distrust()

    def _distrust(self) -> None:
        """Have the next look check every run."""
        self._listed: list[str] | None = None
        self._folders.checked.clear()
        if self._pace:
            self._pace.expire(None)

    @contextmanager
    def _updating(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Error:
                raise
            except BaseException:  # a Ctrl-C may have left a run both idle and active, or neither
                self._start_afresh()
                raise

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        with self._lock:
            with self._updating():
                yield
            warnings, self._warnings = self._warnings, []  # each is given only once
            for warning in warnings:
                warn_once(self._reported, warning)

    def _warn_later(self, message: str) -> None:
        self._warnings.append(message)

    @contextmanager
    def _leaving_out(self, run_id: str) -> Iterator[None]:
        try:
            with storage_errors(f"read {self._runs}{run_id}"), decoding(f"run {run_id!r}"):
                yield
        except ExistsError:  # there is no such run, but the disk takes its id for another
            self._forget(run_id)
        except StorageError as error:
            self._forget(run_id)
            self._warnings.append(f"run {run_id!r} is left out: {error}")

    def _look(self, runs: RunIds) -> None:
        """Bring what is known of these runs up to date, as far as the pace allows."""
        index, pace, thread = self._index, self._pace, self._thread
        if runs is None and thread.has_looked and self._listed is not None:
            return
        is_listing = runs is None and (not pace or pace.wants_listing())
        run_ids = (
            self._folders.run_ids() if is_listing else sorted(filter(naming.is_id, runs or ()))
        )
        if len(run_ids) >= MIN_INDEXED and not self._has_index:
            self._load_index()
        if is_listing and run_ids is not self._listed:
            self._listed = run_ids
            for run_id in (index.runs.keys() | self._active.keys()).difference(run_ids):
                self._forget(run_id)
        if pace:
            if is_listing:
                pace.note_listing(run_ids)
            running = {run_id for run_id, active in self._active.items() if active.is_running}
            run_ids = pace.due(None if runs is None else run_ids, running)
        for run_id in self._folders.changed(run_ids, index.runs):
            with self._leaving_out(run_id):
                self._refresh(run_id)
        thread.has_looked |= thread.is_sharing and runs is None

    def _load_index(self) -> None:
        self._has_index = True
        if self._index.load():
            self._distrust()
            for run_id in self._active:
                self._index.drop(run_id)

    def _cost(self, run_id: str) -> int:
        """Return about how many metadata calls it takes to look at a run."""
        return 4 + 2 * len(active.snapshot.liveness) if (active := self._active.get(run_id)) else 1

    def _refresh(self, run_id: str) -> None:
        # Both before the run is read, so that a change meanwhile shows at the next look.
        folders, folder = self._folders, self._runs + run_id
        stamp = folders.stamp_of(run_id)
        try:
            names = summary_index.names_hash(regular.names_in(folder))
        except (FileNotFoundError, NotADirectoryError):
            self._forget(run_id)
            return
        idle = self._index.runs.get(run_id)
        if idle and idle.names == names and self._pace and run_id in folders.checked:
            return
        if not (
            idle and idle.names == names and idle.stamp == folders.commit_stamp(run_id, idle.commit)
        ):
            reader = self._reader_of(run_id)
            snapshot = reader.read()
            if snapshot and snapshot.liveness:
                self._index.drop(run_id)
                folders.checked.pop(run_id, None)
                self._active.setdefault(run_id, ActiveRun(reader, snapshot)).snapshot = snapshot
                self._warnings += snapshot.damage_reports()
                return
            idle = self._idle(snapshot, names)
            self._index.put(run_id, idle, summary_views.tables_of(snapshot) if snapshot else {})
            self._active.pop(run_id, None)
        if idle.damage:  # which each look reports
            folders.checked.pop(run_id, None)
            self._warnings += (f"{folder}{os.sep}{each.file}: {each.what}" for each in idle.damage)
        else:
            folders.checked[run_id] = stamp
            self._index.note_folder(run_id, stamp)

    def _idle(self, snapshot: Snapshot | None, names: str) -> IdleRun:
        if snapshot is None:
            return IdleRun(names)
        commit = snapshot.files.commit(snapshot.commit.number).name
        parts = tuple(IdlePart(p.name, p.table, p.rows, p.digest) for p in snapshot.commit.parts)
        stamp = self._folders.commit_stamp(snapshot.run_id, commit)
        renamed = snapshot.metadata.key_names.as_shown()
        return IdleRun(names, commit, stamp, parts, tuple(snapshot.damage), renamed)

    def _has(self, run_id: str) -> bool:
        """Whether the run existed at the last look."""
        idle = self._index.runs.get(run_id)
        return run_id in self._active or bool(idle and idle.commit)

    def _forget(self, run_id: str) -> None:
        self._index.drop(run_id)
        self._folders.checked.pop(run_id, None)
        self._active.pop(run_id, None)

    def _reader_of(self, run_id: str) -> RunReader:
        active = self._active.get(run_id)
        return active.reader if active else self._reader(run_id)

    def _active_among(self, runs: RunIds) -> list[tuple[str, ActiveRun]]:
        return sorted(item for item in self._active.items() if runs is None or item[0] in runs)

    def _summary_view(self, name: str, runs: RunIds) -> pa.Table:
        pieces = []
        for run_id, active in self._active_among(runs):
            with self._leaving_out(run_id):
                pieces += [own[name]] if name in (own := active.summary_views()) else []
        return pa.concat_tables([self._index.tables()[name], *pieces])

    def _resumes(self, runs: RunIds) -> pa.Table:
        rows: list[summary_views.Row] = []
        for run_id in sorted(self._summary_view("resumed", runs)["run_id"].to_pylist()):
            if runs is None or run_id in runs:
                with self._leaving_out(run_id):
                    if snapshot := self._reader_of(run_id).read():
                        rows += self._resume_rows.of(snapshot)
        return summary_views.table_of("resumes", rows)

    def _aliases(self) -> pa.Table:
        entries = self.store_log.entries(Aliased)
        with self._reporting():
            self._warnings += (self.store_log.report(entry) for entry in entries if entry.fault)
        return summary_views.aliases_in(entries)

    def _sources(self, table: Table, runs: RunIds, packed: bool) -> Sources:
        idle = self._index.runs
        wanted = idle if runs is None else {run_id: idle[run_id] for run_id in runs & idle.keys()}
        return self._locator.sources(table, wanted, dict(self._active_among(runs)), packed)
