"""Whether the writer of an attempt that has not ended is still there."""

import enum
import os
import time

from runstore.events import Process
from runstore.storage import host, lease


class Pulse(enum.Enum):
    ALIVE = "its process is running on this host"
    BEATING = "its heartbeat is fresh"
    LAPSED = "its heartbeat has lapsed, though it might only be paused"
    DEAD = "it is gone for certain"

    @property
    def running(self) -> bool:
        return self in (Pulse.ALIVE, Pulse.BEATING)


def this_process() -> Process:
    pid = os.getpid()
    try:
        return Process(host.name(), host.scope(), pid, host.birth(pid) or 0)
    except PermissionError:  # no /proc
        return Process(host.name(), "", pid, 0)


def pulse_of(process: Process | None, heartbeat: float) -> Pulse:
    """`heartbeat` is when the writer last touched its segment, in seconds since the epoch."""
    if process and process.scope == host.scope():
        if (running := host.is_running(process.pid, process.birth)) is not None:
            return Pulse.ALIVE if running else Pulse.DEAD
    elif process and process.host == host.name() and heartbeat < host.boot_time() - lease.HEARTBEAT:
        # Most likely this machine before a reboot. A name is too little to be certain.
        return Pulse.LAPSED
    return Pulse.BEATING if time.time() - heartbeat < lease.LEASE else Pulse.LAPSED
