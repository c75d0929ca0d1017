"""Making DuckDB databases that download nothing, and that a forked child leaves alone.

A database waits for its threads when it is freed. A child has none of them, so it would crash: a
DataLoader's worker as soon as it collects its parent's garbage, and any child as it exits.
"""

import ctypes
import os
import tempfile
import weakref
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection

_open: list[weakref.ref[Connection]] = []
_held: list[list[Connection | None]] = []  # for each fork that is under way


def new_database() -> Connection:
    """Return a connection to a new database in memory."""
    spill = Path(tempfile.gettempdir(), f"runstore-{os.urandom(8).hex()}")
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": str(spill)}
    )
    _open.append(weakref.ref(connection, _open.remove))
    connection.execute("set global TimeZone = 'UTC'; set global parquet_metadata_cache = true")
    return connection


def _hold() -> None:
    """Keep every database from the collector, which may run first thing in the child."""
    _held.append([reference() for reference in _open.copy()])


def _never_free() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held.copy()))
    _held.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_held.pop, after_in_child=_never_free)
