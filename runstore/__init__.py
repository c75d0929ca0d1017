"""Record machine-learning runs: lose nothing, resume exactly, query in SQL.

`init` opens a run to write to, and `open` opens a store to read.
"""

import os as _os
from typing import TYPE_CHECKING

from runstore.errors import Error, RunstoreWarning
from runstore.history.checkpoints import Checkpoint
from runstore.history.retention import Keep
from runstore.record.cycling import cycle
from runstore.record.opening import init
from runstore.record.run import Run
from runstore.values.histogram import Histogram

if TYPE_CHECKING:
    from runstore.query.store import Store

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Error",
    "Histogram",
    "Keep",
    "Run",
    "RunstoreWarning",
    "Store",
    "cycle",
    "init",
    "open",
]


def open(path: str | _os.PathLike[str] | None = None) -> "Store":
    """Open a store for queries. The default is $RUNSTORE_DIR, or else ./runstore-data.

    It shows runs that are still being written too, and needs no write access.
    """
    from runstore.query.store import Store

    return Store(path)


def __getattr__(name: str) -> object:
    if name == "Store":  # on demand, because it loads DuckDB and Polars
        from runstore.query.store import Store

        return Store
    raise AttributeError(f"module 'runstore' has no attribute {name!r}")
