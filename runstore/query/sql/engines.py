"""The views for engines that have no runstore: plain DuckDB, and Spark.

They read the parts where they lie. What takes a replay of events to know, such as `runs`, and
what is still in a log, is written out for them as Parquet.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from runstore.errors import UnsupportedError, needs_extra, type_name
from runstore.history.format.parquet import bounded
from runstore.query.cache.run_cache import RunCache
from runstore.query.cache.sources import METRICS_COLUMNS, Sources
from runstore.query.sql import database
from runstore.storage import fs
from runstore.storage.blobs import digest_of
from runstore.values import output_files

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

SPARK_VIEWS = ("runs", "params", "summary", "metrics")

_HEADER = """\
-- The views of a runstore store, as it was when this was written. In DuckDB: .read views.sql
set TimeZone = 'UTC';
create schema if not exists raw;
"""


def write_views(run_cache: RunCache, folder: Path) -> Path:
    """Write `views.sql` and its small Parquet files into `folder`, and return its path."""
    rows = run_cache.gather(dict.fromkeys(database.raw_names(database.VIEWS)), packed=False)

    def write_table(name: str, table: pa.Table) -> str:
        return database.scan_of([str(_written(folder / f"{name}.parquet", _encoded(table)))])

    selects = database.selects_of(rows, write_table)
    views = [(f'raw."{name}"', select) for name, select in selects.items()]
    views += [(view, database.definition(view, selects)) for view in database.VIEWS]
    text = "".join(f"\ncreate or replace view {name} as\n{select};\n" for name, select in views)
    return _written(folder / "views.sql", (_HEADER + text).encode())


def register(run_cache: RunCache, session: Any, folder: Path) -> None:
    """Register `SPARK_VIEWS` in a Spark session, and write their small files into `folder`."""
    with needs_extra("spark", "Spark"):
        import pyspark  # noqa: F401
    if not hasattr(session, "sql") or not hasattr(session, "read"):
        raise UnsupportedError(f"spark() takes a SparkSession, not {type_name(session)}")

    def load(table: pa.Table) -> "DataFrame":
        # Named by its content, so that another session's views keep their files.
        data = _encoded(table)
        if not (path := folder / f"{digest_of(data)}.view").exists():
            _written(path, data)
        with suppress(OSError):
            fs.touch(path)  # it is kept for a while after its last use
        return _read(session, [str(path)])

    rows = run_cache.gather(dict.fromkeys(SPARK_VIEWS), packed=False)
    for name in SPARK_VIEWS:
        frame = _metrics(session, rows[name], load) if name == "metrics" else load(rows[name])
        frame.createOrReplaceTempView(name)


def _metrics(session: "SparkSession", sources: Sources, load: Any) -> "DataFrame":
    frame = load(sources.logged())
    if sources.files:
        frame = frame.unionByName(_read(session, sources.files))
    if sources.with_deletions:
        paths = [Path(path) for path in sources.with_deletions]
        known = [{"part": n, "run_id": p.parent.name, "file": p.name} for n, p in enumerate(paths)]
        placed = _read(session, list(sources.with_deletions)).selectExpr(
            "*", "_metadata.file_name as file", "_metadata.row_index as number"
        )
        superseded = load(sources.superseded()).join(load(pa.Table.from_pylist(known)), "part")
        left = placed.join(superseded, ["run_id", "file", "number"], "anti")
        frame = frame.unionByName(left.drop("file", "number"))
    frame = frame.where("live").select(*METRICS_COLUMNS)
    if sources.corrected:
        rows, names = _metrics(session, sources.corrected, load), load(sources.names())
        renamed = rows.join(names.dropna(), ["run_id", "key"]).drop("key")
        frame = frame.unionByName(rows.join(names, ["run_id", "key"], "anti"))
        frame = frame.unionByName(renamed.withColumnRenamed("shown", "key"))
    return frame


def _read(session: "SparkSession", paths: list[str]) -> "DataFrame":
    literal = (re.sub(r"[*?\[\]{}\\]", r"\\\g<0>", path) for path in paths)
    return session.read.parquet(*(f"file://{path}" for path in literal))


def _encoded(table: pa.Table) -> memoryview:
    sink, statistics = pa.BufferOutputStream(), bounded(table)
    pq.write_table(table, sink, compression="zstd", store_schema=False, write_statistics=statistics)
    return memoryview(sink.getvalue()).cast("B")


def _written(path: Path, data: fs.Bytes) -> Path:
    output_files.write(path, [data])
    return path
