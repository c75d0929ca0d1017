"""The store as the dashboard reads it."""

from runstore.history.checkpoints.catalog import Catalog, Checkpoint
from runstore.query.sql import database
from runstore.store import Store


class DashboardStore(Store):
    """A `Store` with three more calls, which the dashboard needs and which are not public."""

    def checkpoints(self, run_id: str) -> list[Checkpoint]:
        """Return the checkpoints of a run that can be loaded, by step and then as saved."""
        return Catalog(self._run_cache.snapshot(run_id)).all

    def damage_reports(self) -> list[str]:
        """Return the damage that the queries so far have warned of."""
        return self._run_cache.reported()

    def connect_for(self, query: str) -> database.Connection:
        """Return a new connection with only the rows that `query` reads, for the sandbox."""
        return self._database.connect_for(query)
