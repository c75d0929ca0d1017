"""Where the rows of a Parquet table lie, for any engine to read."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from runstore.history.format import columns, parquet
from runstore.history.format.commit import Table
from runstore.history.format.rows import Ints

METRICS_COLUMNS = ("run_id", "key", "step", "value", "time", "rank", "attempt", "seq")

Renamed = tuple[tuple[str, str | None], ...]  # logged keys and what they are shown as, if at all


@dataclass
class Sources:
    """The places that hold a table's rows, each row once. The files match their hashes."""

    table: Table
    files: list[str] = field(default_factory=list)
    packs: dict[str, list[str]] = field(default_factory=dict)  # with the runs to leave out
    with_deletions: dict[str, Ints] = field(default_factory=dict)  # each part's deletion vector
    fresh: list[pa.Table] = field(default_factory=list)  # what is only in the logs
    # The runs with corrected keys lie apart, so that the others cost what they would without them.
    corrected: "Sources | None" = None
    renamed: dict[str, Renamed] = field(default_factory=dict)  # by run

    def names(self) -> pa.Table:
        """Return the corrected keys as rows: `run_id`, `key`, and `shown`, null if hidden."""
        rows = [(run_id, *pair) for run_id, pairs in self.renamed.items() for pair in pairs]
        arrays = [columns.of_values(column, pa.string()) for column in zip(*rows, strict=True)]
        return pa.Table.from_arrays(arrays, ["run_id", "key", "shown"])

    def logged(self) -> pa.Table:
        """Return the rows that are only in the logs, as one table."""
        batches = [batch for table in self.fresh for batch in table.to_batches()]
        return pa.Table.from_batches(batches, parquet.SCHEMAS[self.table])

    def superseded(self) -> pa.Table:
        """Return the deletion vectors as rows: `part` (its index) and the row's `number`."""
        vectors = list(self.with_deletions.values())
        part = np.repeat(np.arange(len(vectors)), [len(vector) for vector in vectors])
        arrays = [columns.of_numbers(c, pa.int64()) for c in (part, np.concatenate(vectors))]
        return pa.Table.from_arrays(arrays, ["part", "number"])

    def scan(self) -> pl.LazyFrame:
        """Return all the rows as a lazy frame, with `live` up to date and the keys as shown."""
        if not self.corrected:
            return self._scan()
        rows, names = self.corrected.scan(), pl.DataFrame(self.names()).lazy()
        on = ["run_id", "key"]
        renamed = rows.join(names.drop_nulls(), on).with_columns(key="shown").drop("shown")
        return pl.concat([self._scan(), rows.join(names, on, "anti"), renamed])

    def _scan(self) -> pl.LazyFrame:
        of = partial(pl.scan_parquet, glob=False, hive_partitioning=False)

        pieces = [of(self.files)] if self.files else []
        for path, left_out in self.packs.items():
            pack = of([path])
            pieces.append(pack.filter(~pl.col("run_id").is_in(left_out)) if left_out else pack)
        for path, numbers in self.with_deletions.items():
            superseded = pl.col("index").cast(pl.Int64).is_in(pl.Series(numbers).implode())
            numbered = of([path]).with_row_index()
            pieces.append(numbered.with_columns(pl.col("live") & ~superseded).drop("index"))
        fresh = (pl.DataFrame(table).lazy() for table in self.fresh or [self.logged()])
        return pl.concat([*pieces, *(rows.cast({pl.Categorical: pl.String}) for rows in fresh)])
