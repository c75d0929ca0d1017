"""Whether the writer of an attempt that has not ended is still there."""

import enum
import os
import time

from runstore.events import Process
from runstore.storage import host
from runstore.storage.log import lease


class Liveness(enum.Enum):
    """What a reader can tell of a log's writer."""

    ALIVE = "its process is running on this host"
    BEATING = "its heartbeat is fresh"
    LAPSED = "its heartbeat has lapsed, though it might only be paused"
    DEAD = "it is gone for certain"

    @property
    def running(self) -> bool:
        """Whether the writer is taken to be at work."""
        return self in (Liveness.ALIVE, Liveness.BEATING)


def this_process() -> Process:
    """Describe this process, for the `Started` event of a log that it writes."""
    pid = os.getpid()
    try:
        return Process(host.name(), host.scope(), pid, host.start_time(pid) or 0)
    except PermissionError:  # no /proc
        return Process(host.name(), "", pid, 0)


def liveness_of(process: Process | None, heartbeat: float) -> Liveness:
    """Judge a writer that last touched its segment at `heartbeat`, in seconds since the epoch."""
    if process and process.scope == host.scope():
        if (running := host.is_running(process.pid, process.start_time)) is not None:
            return Liveness.ALIVE if running else Liveness.DEAD
    elif process and process.host == host.name() and heartbeat < host.boot_time() - lease.HEARTBEAT:
        # Most likely this machine before a reboot. A name is too little to be certain.
        return Liveness.LAPSED
    return Liveness.BEATING if time.time() - heartbeat < lease.LEASE else Liveness.LAPSED
