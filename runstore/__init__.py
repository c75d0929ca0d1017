"""Record machine-learning runs: lose nothing, resume exactly, query in SQL.

`init` opens a run to write to, and `open` opens a store to read.
"""

import os as _os
from typing import TYPE_CHECKING

from runstore.errors import Error, RunstoreWarning
from runstore.history.checkpoints.catalog import Checkpoint
from runstore.history.checkpoints.retention import Keep
from runstore.integrations import by_name as _by_name
from runstore.record.checkpoints.cycling import cycle
from runstore.record.opening import init, prepare
from runstore.record.run import Run

if TYPE_CHECKING:
    from runstore.store import Store
    from runstore.values.media.animation import Animation
    from runstore.values.media.array import Arrays
    from runstore.values.media.audio import Audio
    from runstore.values.media.geometry import Mesh, PointCloud
    from runstore.values.media.histogram import Histogram
    from runstore.values.media.image import Image
    from runstore.values.media.table import Table
    from runstore.values.media.tensor_stats import Stats

__version__ = "0.1.0"
__all__ = [
    "Animation",
    "Arrays",
    "Audio",
    "Checkpoint",
    "Error",
    "Histogram",
    "Image",
    "Keep",
    "Mesh",
    "PointCloud",
    "Run",
    "RunstoreWarning",
    "Stats",
    "Store",
    "Table",
    "cycle",
    "init",
    "open",
    "prepare",
]

# Loaded on demand, because they need NumPy, PIL, DuckDB or Polars.
_HOMES = {
    "Animation": "values.media.animation",
    "Arrays": "values.media.array",
    "Audio": "values.media.audio",
    "Histogram": "values.media.histogram",
    "Image": "values.media.image",
    "Mesh": "values.media.geometry",
    "PointCloud": "values.media.geometry",
    "Stats": "values.media.tensor_stats",
    "Store": "store",
    "Table": "values.media.table",
}

_by_name.register()


def open(path: str | _os.PathLike[str] | None = None) -> "Store":
    """Open a store for queries. The default is $RUNSTORE_DIR, or else ./runstore-data.

    It shows runs that are still being written too, and needs no write access.
    "s3://bucket/prefix" opens a store in object storage, which only `gc` can change.
    """
    from runstore.store import Store

    return Store(path)


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'runstore' has no attribute {name!r}")
    return getattr(import_module(f"runstore.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
