"""Compacting the runs that were killed, and so could not do it. Other runs do it as they end."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from runstore import naming
from runstore.history.format import commit as commits
from runstore.history.format.generations import Generations
from runstore.history.maintenance import compaction
from runstore.history.state.reader import RunReader
from runstore.storage import fs, layout
from runstore.storage.log import lease

PATIENCE = 1.0  # seconds after which the compaction of no further run is begun
MAX_LOOKS = 200  # in a larger store, each run that ends looks at some others, by chance
QUIET = 2 * lease.HEARTBEAT  # seconds; a log that was touched since is not worth reading


def tidy(root: Path, own_id: str) -> None:
    """Compact one run, and then the others that need it."""
    compaction.compact(root, own_id)
    deadline, run_ids = time.monotonic() + PATIENCE, os.listdir(root / layout.RUNS)
    start = int.from_bytes(os.urandom(4)) % max(len(run_ids), 1)
    for run_id in (run_ids[start:] + run_ids[:start])[:MAX_LOOKS]:
        if time.monotonic() > deadline:
            return
        with suppress(OSError):  # another user's, or damaged, which readers report
            if run_id != own_id and naming.is_id(run_id) and _is_untidy(root, run_id):
                compaction.compact(root, run_id)


def _is_untidy(root: Path, run_id: str) -> bool:
    listing = Generations.of(layout.run_folder(root, run_id)).listing
    files = listing.files
    if listing.segments:
        lasts = (files.segment(log, firsts[-1]) for log, firsts in listing.segments.items())
        if min(map(fs.age_of, lasts)) < QUIET or not os.access(files.folder, os.W_OK):
            return False
        run = RunReader(root, run_id, control_only=True).read()
        if not run or any(liveness.running for liveness in run.liveness.values()):
            return False
        return run.cursors != run.commit.cursor_by_log or any(map(run.is_over, run.liveness))
    # Parts that the last compaction replaced, once no reader can be holding them.
    if len(listing.parts) > 2 and fs.age_of(files.commit(listing.commit)) > commits.GRACE:
        return len(listing.parts) > len(commits.read(files.commit(listing.commit)).parts)
    return False


if __name__ == "__main__":  # started by a run whose segment is full, or whose Python is exiting
    tidy(Path(sys.argv[1]), sys.argv[2])
