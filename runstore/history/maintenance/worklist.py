"""The runs that may need a compaction, so that nobody has to look at all the others.

A run is listed when a log of it is opened, and stays listed until there is nothing left to do. An
entry is an empty folder, which one call makes. Renaming it takes the work, which only one process
can do. All of this only saves effort: an entry that is lost or cannot be made delays a compaction
or doubles it, and so raises no error.
"""

from contextlib import suppress
from pathlib import Path

from runstore import naming
from runstore.storage import fs, layout, regular

STALE = 600.0  # seconds after which whoever took a run is presumed dead
SCAN_EVERY = 86400.0  # seconds between searches for runs that the list lacks

_TAKEN, _SCANNED = "+", "+scanned"  # no id has that sign


def add(root: Path, run_id: str) -> None:
    """List a run, unless it is listed."""
    _create(layout.worklist(root) / run_id)


def remove(root: Path, run_id: str) -> None:
    """Take a run off the list."""
    for name in (run_id, run_id + _TAKEN):
        _remove(layout.worklist(root) / name)


def run_ids(root: Path) -> list[str]:
    """List the runs, taken or not."""
    with suppress(OSError):
        names = {name.removesuffix(_TAKEN) for name in regular.names_in(layout.worklist(root))}
        return sorted(filter(naming.is_id, names))
    return []


def take(root: Path, run_id: str) -> bool:
    """Return whether the caller should compact the run, which it should unless another does."""
    path = layout.worklist(root) / run_id
    try:
        fs.touch(path)
        fs.rename(path, path.with_name(run_id + _TAKEN))
    except OSError:
        return not is_taken(root, run_id)
    return True


def is_taken(root: Path, run_id: str) -> bool:
    """Whether some process has taken the run, and may still be at work."""
    taken = layout.worklist(root) / (run_id + _TAKEN)
    with suppress(OSError):  # a `stat` alone may be answered from a cache
        return taken.name in regular.names_in(taken.parent) and fs.age_of(taken) <= STALE
    return False


def is_scan_due(root: Path) -> bool:
    """Return whether it is time to look for runs that the list lacks, and note that it is done."""
    path = layout.worklist(root) / _SCANNED
    with suppress(OSError):
        if path.exists() and fs.age_of(path) < SCAN_EVERY:
            return False
    _remove(path)
    _create(path)
    return True


def _create(path: Path) -> None:
    with suppress(OSError):
        try:
            fs.mkdir(path)
        except FileNotFoundError:
            fs.make_folders_unsynced(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        fs.rmdir(path)
