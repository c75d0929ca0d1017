"""Finding the run again when torchrun restarts its workers.

Each node has an *agent*, the torchrun process, which outlives the workers that it starts. Its
restart count cannot tell a restart from a new launch: it counts only failures on its own node, and
no change of membership. So a worker leaves the run's id in its agent's log folder, where the next
workers find it. A node without that file asks whether the run was written since its agent began.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from runstore import naming
from runstore.errors import StateError, StorageError, warn
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.printing import notify
from runstore.record.attempt import takeover
from runstore.record.request import Request
from runstore.storage import fs
from runstore.storage.blobs import digest_of
from runstore.storage.log import background_sync

PATIENCE = 30.0  # seconds that a new node waits for the others to reopen an unfinished run
MAX_PAUSE = 900.0  # seconds. By default an agent waits 600 for a lost node to be replaced.


class IdFile:
    """A file in the log folder of the node's agent, which keeps the id of one run."""

    def __init__(self, stem: Path, number: int) -> None:
        self._stem, self._path = stem, Path(f"{stem}-{number}")
        self.number = number  # of this run among the project's, since the workers last started

    @classmethod
    def for_next_run(cls, request: Request) -> "IdFile | None":
        """Return the file for the run that is being opened. None if the agent keeps no logs."""
        # AGENT/attempt_N/LOCAL_RANK/error.json. Every restart makes attempt_N anew.
        folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
        if len(folders) < 4 or not folders[1].name.startswith("attempt_"):
            return None
        name = "runstore-" + digest_of(ascii((str(request.root), request.project)).encode())[:16]
        own, agent = folders[0], folders[2]
        for number in count(1):  # on disk, since one worker may be a shell that runs many scripts
            try:
                fs.publish(own / f"{name}-{number}", [], exclusive=True)
            except FileExistsError:
                continue
            except OSError:
                break
            return cls(agent / f"{name}-worker-{own.name}", number)
        return None

    def of_run(self, number: int) -> "IdFile":
        """Return this worker's file for the run of another number."""
        return IdFile(self._stem, number)

    def read(self) -> str | None:
        """Return the id, or None if no earlier worker in this place has opened the run."""
        with suppress(OSError, ValueError):
            return naming.check_id(self._path.read_text())
        return None

    def write(self, run_id: str) -> None:
        """Keep the id for the agent's later workers."""
        with suppress(OSError):  # then they go by the time
            fs.publish(self._path, [run_id.encode()])


def agent_start() -> float | None:
    """Return when this worker's agent started, in seconds since 1970. None if it is not seen."""
    import psutil

    with suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():  # a shell script may stand between
            if "TORCHELASTIC_RESTART_COUNT" not in parent.environ():
                return parent.create_time() + 1  # Linux rounds the time of boot down
    return None


def try_read(root: Path, run_id: str) -> Snapshot | None:
    """Read a run's control events. None if there is no such run, or it cannot be read."""
    with suppress(StorageError):
        return RunReader(root, run_id, control_only=True).read()
    return None


def is_of_this_launch(request: Request, run: Snapshot, since: float, nodes: int) -> bool:
    """Whether a node with no id file, whose agent started at `since`, should open this run."""
    if _last_write(run) < since:
        # Either this launch is new, or this node replaces one and the others will reopen the run.
        if nodes == 1 or run.status == "finished" or since - _last_write(run) > MAX_PAUSE:
            return False
        if not request.quiet:
            notify(
                f"run {run.run_id!r} is unfinished; waiting up to {PATIENCE:.0f} s to see whether "
                "another node resumes it. If none does, a new run starts."
            )
        reopened = next((now for now in _watch(run) if _last_write(now) >= since), None)
        if reopened is None:
            return False
        run = reopened
    if _has_other_workers(request, run, since):
        return False
    attempts = run.metadata.trainings
    began = [(a.started.time / 1e6, run.status_of(a)) for a in attempts if a.started]
    is_open = any(when >= since and status == "running" for when, status in began)
    if not is_open and any(when < since for when, _ in began):
        warn(
            f"this node resumes run {run.run_id!r}, which was still being written when its "
            "torchrun started. If this is a new launch, give it another --rdzv-id."
        )
    return True


def _has_other_workers(request: Request, run: Snapshot, since: float) -> bool:
    """Whether a worker of another launch has the run open: a restart stops all of its own."""
    for attempt in run.metadata.trainings:
        is_older = attempt.started is not None and attempt.started.time / 1e6 < since
        if (is_older or attempt.log.rank == request.rank) and not attempt.ended:
            try:
                takeover.needs_fencing(request, run, attempt)
            except StateError:  # which it also raises if the log was archived while it waited
                now = try_read(run.root, run.run_id) or run
                if now.status_of(now.metadata.attempts.get(attempt.log, attempt)) == "running":
                    return True
    return False


def _watch(run: Snapshot) -> Iterator[Snapshot]:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        time.sleep(background_sync.SYNC_INTERVAL)
        yield try_read(run.root, run.run_id) or run


def _last_write(run: Snapshot) -> float:
    """When the training last wrote. An evaluator or an edit says nothing of the launch."""
    return max((run.cursors[a.log].time for a in run.metadata.trainings), default=0) / 1e6
