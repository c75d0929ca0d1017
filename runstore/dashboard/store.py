"""The store as the dashboard uses it."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import Any, NamedTuple

import polars as pl

from runstore import events
from runstore.errors import NotFoundError
from runstore.history.checkpoints import results
from runstore.history.checkpoints.catalog import Catalog, Checkpoint
from runstore.history.format import order
from runstore.history.format.rows import concat
from runstore.history.format.store_log import StoreLog
from runstore.query.sql.connections import Connection
from runstore.storage.blobs import Blobs
from runstore.store import PolledStore

# A request sets it to a function that raises once its page has gone, which ends the work for it.
before_query: ContextVar[Callable[[], None]] = ContextVar("before_query", default=lambda: None)


class Logged(NamedTuple):
    """One record that is not a number, and where to load its value from."""

    event: events.Event | None
    blobs: Blobs
    rank: int


class DashboardStore(PolledStore):
    """A `Store` with some calls that are not public. Its folder need not exist yet."""

    @property
    def store_log(self) -> StoreLog:
        """The store log, which is the bucket's for a store in a bucket."""
        return self._run_cache.store_log

    def sql(self, query: str, params: Any = None) -> pl.DataFrame:
        """Run a query, unless nobody is waiting for it any more."""
        before_query.get()()
        return self._database.sql_in_chunks(query, params)

    def checkpoints(self, run_id: str) -> list[Checkpoint]:
        """Return the checkpoints of a run that can be loaded, by step and then as saved."""
        return Catalog(self._run_cache.snapshot(run_id)).all

    def logged(self, run_id: str, key: str, step: int, number: int | None) -> Logged:
        """Return one of a key's values at a step, numbered from 0 by rank and then as logged.

        Without a `number` it is the one that `StoredRun.load` gives.
        """
        run = self._run_cache.snapshot(run_id)
        if number is None:
            if (latest := results.latest(run, key, step=step)) and latest.payload:
                return Logged(events.from_json(latest.payload.json), run.blobs, latest.stats.rank)
        else:
            pieces = list(run.records.live("values", key, steps=[step]))
            if number < len(rows := concat(pieces, "values")):
                at = order.as_logged(run.records.places(rows), by=[rows.rank])[number]
                return Logged(events.from_json(rows.value[at].json), run.blobs, int(rows.rank[at]))
        raise NotFoundError(f"run {run_id!r} has no such value of {key!r} at step {step}")

    def last_values(self, run_id: str) -> dict[str, results.LatestValue]:
        """Return each key's latest record, with no value loaded."""
        return results.results(self._run_cache.snapshot(run_id), "last").values

    def damage_reports(self) -> list[str]:
        """Return the damage that the queries so far have warned of."""
        return self._run_cache.reported()

    def show(self, run_ids: Collection[str]) -> None:
        """Note that these runs are on screen, though no query names them."""
        self._run_cache.show(run_ids)

    def staleness(self, *, renew: bool = False) -> float | None:
        """Return by how many seconds answers may be out of date, or None if they never are.

        With `renew`, it first looks at every run.
        """
        return self._run_cache.staleness(renew=renew)

    def connect_for(self, query: str) -> Connection:
        """Return a new connection with only the rows that `query` reads, for the sandbox."""
        return self._database.connect_for(query)

    def _check(self) -> None:
        if self.path.exists():
            super()._check()
