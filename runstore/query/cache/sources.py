"""Where the rows of a Parquet table lie, for any engine to read."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl
import pyarrow as pa

from runstore.history.format import columns, parquet
from runstore.history.format.commit import Table
from runstore.history.format.rows import Ints

METRICS_COLUMNS = ("run_id", "key", "step", "value", "time", "rank", "attempt", "seq")


@dataclass
class Sources:
    """Each row is in exactly one of them. The files have been checked against their hashes."""

    table: Table
    files: list[str] = field(default_factory=list)
    packs: dict[str, list[str]] = field(default_factory=dict)  # with the runs to leave out
    with_deletions: dict[str, Ints] = field(default_factory=dict)  # with the rows superseded since
    fresh: list[pa.Table] = field(default_factory=list)  # what is only in the logs

    def logged(self) -> pa.Table:
        batches = [batch for table in self.fresh for batch in table.to_batches()]
        return pa.Table.from_batches(batches, parquet.SCHEMAS[self.table])

    def superseded(self) -> pa.Table:
        """Of the revised parts: the `part`, as its place among them, and the row's `number`."""
        part = np.repeat(
            np.arange(len(self.with_deletions)), [len(n) for n in self.with_deletions.values()]
        )
        both = part, np.concatenate(list(self.with_deletions.values()))
        arrays = [columns.of_numbers(values, pa.int64()) for values in both]
        return pa.Table.from_arrays(arrays, ["part", "number"])

    def scan(self) -> pl.LazyFrame:
        def of(paths: list[str]) -> pl.LazyFrame:
            return pl.scan_parquet(paths, glob=False, hive_partitioning=False)

        pieces = [of(self.files)] if self.files else []
        for path, left_out in self.packs.items():
            pack = of([path])
            pieces.append(pack.filter(~pl.col("run_id").is_in(left_out)) if left_out else pack)
        for path, numbers in self.with_deletions.items():
            gone = pl.col("index").cast(pl.Int64).is_in(pl.Series(numbers).implode())
            judged = of([path]).with_row_index().with_columns(pl.col("live") & ~gone)
            pieces.append(judged.drop("index"))
        for table in self.fresh or [self.logged()]:
            pieces.append(pl.DataFrame(table).lazy().cast({pl.Categorical: pl.String}))
        return pl.concat(pieces)
