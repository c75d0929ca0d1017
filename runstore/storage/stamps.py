"""Telling from `stat` whether a file or folder has changed since an earlier look."""

import os
import time
from contextlib import suppress

from runstore.storage import regular

GRANULARITY = 2.0  # seconds within which a folder may change twice and keep its timestamps

Stamp = tuple[int, int, int, int]


def of(status: os.stat_result) -> Stamp:
    """Return what differs once a file has been written, touched or replaced."""
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def at(path: str | os.PathLike[str]) -> Stamp | None:
    """Return the stamp of the file or folder at `path`, or None if there is none."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return of(regular.status_of(path))
    return None


def portable(stamp: Stamp) -> tuple[int, int]:
    """Return the part of a stamp that outlasts a move to another disk, for storing in a file."""
    return stamp[:2]


def age(stamp: Stamp, now: float) -> float:
    """Return the seconds since its last change. Until `GRANULARITY`, the next may not show."""
    return now - stamp[3] / 1e9


def settled(stamp: Stamp | None) -> Stamp | None:
    """Return the stamp if the next change is sure to show in it, or else None."""
    return stamp if stamp and age(stamp, time.time()) > GRANULARITY else None
