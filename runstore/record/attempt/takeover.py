"""Whether an earlier attempt stands in the way of a new one."""

import math
import time
from contextlib import suppress
from weakref import WeakValueDictionary

from runstore.errors import StateError
from runstore.history.state.attempts import Attempt
from runstore.history.state.liveness import Liveness, this_process
from runstore.history.state.snapshot import Snapshot
from runstore.printing import notify
from runstore.record.request import Request
from runstore.storage import fs
from runstore.storage.log import background_sync, lease, wal
from runstore.storage.run_files import Log

# The writers that this process has opened, by the token of their first event.
writers_here: WeakValueDictionary[str, wal.LogWriter] = WeakValueDictionary()


class BeingWrittenError(StateError):
    """Another process, which is alive, has the run open."""


def needs_fencing(request: Request, snapshot: Snapshot, attempt: Attempt) -> bool:
    """Return whether the attempt is only presumed dead. Raises if it is running."""
    liveness = snapshot.liveness.get(attempt.log, Liveness.DEAD)
    if liveness is Liveness.DEAD or attempt.fence is not None:
        return False
    run, started = f"run {request.run_id!r}", attempt.started
    if started and started.process == this_process():
        writer = writers_here.get(started.token)
        if writer and not writer.closed:
            raise StateError(f"{run} is open in this process: finish() it first")
        return True  # as after os.execv, which keeps the pid
    holder = "another process"
    if started:
        holder = f"process {started.process.pid} on {started.process.host}"
    if liveness is not Liveness.ALIVE:
        if liveness is Liveness.BEATING and not request.quiet:
            notify(
                f"{run} was last written by {holder}; "
                f"waiting up to {lease.LEASE:.0f} s to see whether it has stopped"
            )
        if _lapses(snapshot, attempt.log):
            return True
    raise BeingWrittenError(
        f"{run} (rank {attempt.log.rank}) is being written by {holder}: stop it, "
        "choose another id or rank, or pass resume='attach' to add records beside it"
    )


def _lapses(snapshot: Snapshot, log: Log) -> bool:
    """Wait out what is left of the lease. False as soon as the writer proves to be alive.

    One change to its segment is no proof: an NFS client writes back a stopped process's last
    events up to half a minute later. So that only starts the lease again.
    """
    segment = snapshot.last_segment(log)

    def has_moved_on() -> bool:
        return max(snapshot.files.list().segments.get(log, [0])) > snapshot.cursors[log].segment

    with suppress(FileNotFoundError):
        seen, alive_from = fs.modified_at(segment), math.inf
        # Both by the file system's clock, because this host's may be wrong.
        age = max(fs.clock(segment.parent) - seen, 0)
        deadline = time.monotonic() + lease.LEASE - age
        while not has_moved_on():
            now, modified = time.monotonic(), fs.modified_at(segment)
            if modified != seen:
                if now >= alive_from:
                    break
                alive_from = min(alive_from, now + lease.HEARTBEAT / 2)
                seen, deadline = modified, now + lease.LEASE
            elif now >= deadline:
                return True
            time.sleep(background_sync.SYNC_INTERVAL)
    return False
