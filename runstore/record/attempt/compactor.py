"""Compacting an open run: in the background while it is written, and once more at its end.

A compaction takes in the logs of all ranks, so one rank does it for the others. At the end, each
rank makes its own end durable and then looks whether another is running. So the last one out sees
none, and of several that see none, the worklist lets one go ahead. What that leaves undone, because
a rank has died, is done when some other run ends.
"""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from runstore.errors import warn
from runstore.history.maintenance import worklist
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.printing import notify
from runstore.record.process import background
from runstore.record.request import Request
from runstore.storage import root as store_root

if TYPE_CHECKING:
    from subprocess import Popen


class Compactor:
    """Compacts one open run, with at most one process at a time."""

    def __init__(self, request: Request) -> None:
        self._request, self._root, self._run_id = request, request.root, request.run_id
        self._process: Popen[bytes] | None = None
        self._format = store_root.LATEST_FORMAT  # the store's, before the first process began

    def start(self) -> None:
        """Compact in another process, where it holds neither our GIL nor our memory."""
        is_busy = self._process and self._process.poll() is None  # then it will catch up
        if not is_busy and self._take():
            if not self._process:
                with suppress(OSError):
                    self._format = store_root.format_of(self._root)
            self._process = self._spawn()

    def finish(self, earlier: Snapshot | None = None) -> None:
        """Compact what is left, unless another rank will. A failure only warns: the log has it."""
        if self._process:
            self._process.wait()
            self._tell_of_upgrade()
        if self._is_left_to_others() or not self._take():
            return
        try:
            if threading.main_thread().is_alive():
                from runstore.history.maintenance.upkeep import tidy

                tidy(self._root, self._run_id, earlier)
            # Python is exiting, and some of what PyArrow imports no longer loads.
            elif self._spawn().wait():
                warn("the run is saved in its log, but was not compacted: try `runstore compact`")
        except (OSError, ImportError) as error:
            warn(f"the run is saved in its log, but was not compacted: {error}")

    def _tell_of_upgrade(self) -> None:
        """Say so if the store's format has risen. The process that compacts has no stderr."""
        with suppress(OSError):
            if (version := store_root.format_of(self._root)) > self._format:
                notify(store_root.upgrade_notice(self._root, version))

    def _take(self) -> bool:
        """Whether the work falls to this rank. Its process, if that was killed, still has it."""
        has_it = self._request.world_size == 1 or (self._process and self._process.returncode)
        return bool(has_it) or worklist.take(self._root, self._run_id)

    def _is_left_to_others(self) -> bool:
        """Whether another rank of this job has yet to end, and will do so in this store."""
        request = self._request
        # Rank 0 may be the only one with a remote, which should get an archive.
        if request.world_size == 1 or (request.remote and not request.rank):
            return False
        with suppress(OSError):  # which the compaction reports
            if not (run := RunReader(self._root, self._run_id, control_only=True).read()):
                return False
            if request.remote:
                from runstore.remote.sync.ranks import span_disks

                if span_disks(run, ()):
                    return False
            return any(
                attempt.attached == request.attached and run.status_of(attempt) == "running"
                for attempt in run.metadata.opened
                if attempt.log.rank != request.rank
            )
        return False

    def _spawn(self) -> Popen[bytes]:
        module = "runstore.history.maintenance.upkeep"
        return background.start_process(module, self._root, self._run_id)
