"""The rows of an active run, which is one that still has a segment."""

import pyarrow as pa

from runstore.history.format import parquet
from runstore.history.format.commit import Table
from runstore.history.format.segments import Batch
from runstore.history.state.reader import RunReader
from runstore.history.state.records import Piece
from runstore.history.state.snapshot import Snapshot
from runstore.query.cache import summary_views

_MAX_CHUNKS = 32


class ActiveRun:
    """Makes an active run's Arrow tables on demand, and converts only what is new each time."""

    def __init__(self, reader: RunReader, snapshot: Snapshot) -> None:
        self.reader, self.snapshot = reader, snapshot
        self._summary_views: tuple[Snapshot, dict[str, pa.Table]] | None = None
        self._pieces: dict[Table, dict[Piece, pa.Table]] = {}
        self._events: tuple[tuple[Batch, ...], list[pa.Table]] = (), []

    @property
    def is_running(self) -> bool:
        """Whether any writer was at work at the last look."""
        return any(liveness.running for liveness in self.snapshot.liveness.values())

    def summary_views(self) -> dict[str, pa.Table]:
        """Return the run's rows of each summary view in which it has any."""
        if not self._summary_views or self._summary_views[0] is not self.snapshot:
            self._summary_views = self.snapshot, summary_views.tables_of(self.snapshot)
        return self._summary_views[1]

    def fresh(self, table: Table) -> list[pa.Table]:
        """Return the rows of `table` that are only in the logs so far."""
        run = self.snapshot
        if table != "events":
            known = self._pieces.get(table, {})
            self._pieces[table] = {
                piece: known.get(piece) or parquet.records_table(run.run_id, table, piece.rows)
                for piece in run.records.pieces[table]
            }
            return list(self._pieces[table].values())
        converted, tables = self._events
        if not run.goes_on_from(converted):
            converted, tables = (), []
        if len(new := parquet.events_table(run.run_id, run.batches[len(converted) :])):
            tables = [*tables, new]
        if len(tables) > _MAX_CHUNKS:
            tables = [pa.concat_tables(tables).combine_chunks()]
        self._events = run.batches, tables
        return tables
