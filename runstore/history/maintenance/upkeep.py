"""The compaction at the end of a run, and that of the runs that were killed and could not do it."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom

from runstore import naming
from runstore.history.format import commit as commits
from runstore.history.format.generations import Generations
from runstore.history.maintenance import compaction, worklist
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, layout
from runstore.storage.log import lease
from runstore.storage.run_files import Listing

PATIENCE = 1.0  # seconds after which the compaction of no further run is begun
MAX_LOOKS = 4  # at listed runs, by chance, that turn out to have to wait
MAX_SCANNED = 200  # runs, by chance, in one search for those that the worklist lacks
QUIET = 2 * lease.HEARTBEAT  # seconds; a log that was touched since is not worth reading


def tidy(root: Path, own_id: str, earlier: Snapshot | None = None) -> None:
    """Compact one run, and then the others that need it. `earlier` is as for `compact`."""
    own = _compact(root, own_id, earlier)
    # A rank that has ended meanwhile has left its log to us.
    if own.segments and _is_due(root, own, quiet=0):
        _compact(root, own_id)

    deadline, looks = time.monotonic() + PATIENCE, 0
    if worklist.is_scan_due(root):
        for run_id in _rotated(os.listdir(root / layout.RUNS))[:MAX_SCANNED]:
            with suppress(OSError):
                if run_id != own_id and naming.is_id(run_id) and _has_work(_list(root, run_id)):
                    worklist.add(root, run_id)
    for run_id in _rotated([each for each in worklist.run_ids(root) if each != own_id]):
        if looks >= MAX_LOOKS or time.monotonic() > deadline:
            return
        looks += not _attend_to(root, run_id)


def _attend_to(root: Path, run_id: str) -> bool:
    """Compact a listed run if that is due. Returns whether it is off the list now."""
    try:
        if not _has_work(listing := _list(root, run_id)):
            return not _has_work(_update_worklist(root, run_id))
        is_ours = _is_due(root, listing, QUIET) and worklist.take(root, run_id)
        return is_ours and not _has_work(_compact(root, run_id))
    except OSError:  # another user's, or damaged, which readers report
        return False


def _compact(root: Path, run_id: str, earlier: Snapshot | None = None) -> Listing:
    try:
        compaction.compact(root, run_id, earlier)
    finally:
        listing = _update_worklist(root, run_id)
    return listing


def _update_worklist(root: Path, run_id: str) -> Listing:
    """Leave a run listed, and not taken, only if work is left. Returns its files.

    A writer creates its log and then lists the run, so one of us sees what the other did.
    """
    worklist.remove(root, run_id)
    if _has_work(listing := _list(root, run_id)):
        worklist.add(root, run_id)
    return listing


def _has_work(listing: Listing) -> bool:
    """Whether the run has a segment, or files that its commit has replaced."""
    if listing.segments or len(listing.commits) > 1:
        return True
    if all(origin.commit == listing.commit for origin in listing.parts.values()):
        return False
    try:
        return len(listing.parts) > len(commits.read(listing.files.commit(listing.commit)).parts)
    except OSError:  # a later commit has replaced it, or it is lost
        return True


def _is_due(root: Path, listing: Listing, quiet: float) -> bool:
    """Whether the work that a run has can be done now."""
    files = listing.files
    if not listing.segments:  # replaced parts go once no reader can be holding them
        return fs.age_of(files.commit(listing.commit)) > commits.GRACE
    lasts = (files.segment(log, firsts[-1]) for log, firsts in listing.segments.items())
    if quiet and any(fs.age_of(last) < quiet for last in lasts):
        return False
    if not os.access(files.folder, os.W_OK):
        return False
    run = RunReader(root, files.folder.name, control_only=True).read()
    if not run or any(liveness.running for liveness in run.liveness.values()):
        return False
    return run.cursors != run.commit.cursor_by_log or any(map(run.is_over, run.liveness))


def _list(root: Path, run_id: str) -> Listing:
    return Generations.of(layout.run_folder(root, run_id)).listing


def _rotated(run_ids: list[str]) -> list[str]:
    """Start the list at a random place, so that each run that ends looks at different ones."""
    start = SystemRandom().randrange(len(run_ids) or 1)
    return run_ids[start:] + run_ids[:start]


if __name__ == "__main__":  # started by a run whose segment is full, or whose Python is exiting
    tidy(Path(sys.argv[1]), sys.argv[2])
