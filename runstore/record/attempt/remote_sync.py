"""`init(remote=...)`: starting the process that syncs the run, and reading its reports."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from threading import Event, RLock, Thread
from typing import TYPE_CHECKING, Any

from runstore import errors
from runstore.errors import Error, StorageError, warn
from runstore.events import Checkpointed
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.record.process import background
from runstore.record.request import Request
from runstore.storage import layout, run_files

if TYPE_CHECKING:
    from subprocess import Popen

    from runstore.remote.backends.backend import Backend

PATIENCE = 300.0  # seconds for which `finish` waits for a sync that sends nothing
WARNING_INTERVAL = 600.0  # seconds
RESTART_DELAY = 10.0  # seconds
CLAIM_PATIENCE = 20.0  # seconds for which `init` waits for the first push


class RemoteSync:
    """Runs the sync worker for one attempt. For a run without a remote, it does nothing."""

    def __init__(self, request: Request) -> None:
        self._request, self._remote = request, request.remote
        self._attempt = 0
        self._backend: Backend | None = None
        self._process: Popen[bytes] | None = None
        self._listener: Thread | None = None
        self._ending, self._lock = Event(), RLock()
        self._sent: dict[str, int] = {}  # the next seq at the remote, by attempt
        self._outcome: dict[str, Any] = {}
        self._task = "follow"
        self._is_at_remote = False  # the fetch has seen the run there
        self._answered = Event()  # the first push has got through, or failed
        self._may_withdraw = self._is_withdrawn = False
        self._reported_at = 0.0
        self._warned_at: dict[str, float] = {}

    def fetch(self) -> None:
        """Pull what the remote has of the run, or raise: without it, the run might start afresh."""
        request = self._request
        if self._remote is None or request.has_new_id:
            return
        process = self._spawn("fetch", request.resume)
        try:
            self._read_reports(process)
        except BaseException:
            process.kill()
            raise
        finally:
            process.wait()
        if not (failure := self._failure()):
            return
        is_outage = self._outcome.get("error") in ("UnreachableError", "NoFileError")
        # A pull that broke off may have left only the start of the run here.
        pulling = run_files.pulling(layout.run_folder(request.root, request.run_id))
        local = is_outage and not (self._is_at_remote or pulling.exists()) and self._read()
        # With several ranks, the others' shards of a checkpoint may be only at the remote.
        last = local.metadata.newest(0) if local else None
        if not (last and request.world_size == 1 == (last.started or request).world_size):
            kind = getattr(errors, self._outcome.get("error", ""), None)
            kind = kind if isinstance(kind, type) and issubclass(kind, Error) else StorageError
            raise kind(f"cannot open run {request.run_id!r} with remote={self._remote}: {failure}")
        self._task = "alone"
        warn(f"run {request.run_id!r} goes on from {request.root} alone: {failure}")

    def start(self, attempt: int) -> bool:
        """Start pushing. False if another disk has taken the attempt's number since the fetch."""
        request = self._request
        if self._remote is None:
            return True
        self._attempt = attempt
        self._answered.clear()
        # Other ranks do not wait: they push one by one, and no evaluator takes their numbers.
        may_collide = request.attached or not request.rank
        self._may_withdraw = may_collide and self._task == "follow" and not request.has_new_id
        self._start_worker()  # here, where the script cannot fork between its pipes
        self._listener = Thread(target=self._supervise, name="runstore-remote", daemon=True)
        self._listener.start()
        if self._may_withdraw:
            self._answered.wait(CLAIM_PATIENCE)
        with self._lock:
            self._may_withdraw = False
            return not self._is_withdrawn

    def finish(self) -> None:
        """Wait for the last push, and warn of what it has not sent."""
        if not (listener := self._listener):
            return
        with self._lock:
            self._ending.set()
            self._listener, self._reported_at = None, time.monotonic()
            self._tell_to_end()
        listener.join(2)
        if listener.is_alive():
            self._request.notify(
                f"sending the rest of run {self._request.run_id} to {self._remote}"
            )
        while listener.is_alive() and time.monotonic() - self._reported_at < PATIENCE:
            listener.join(1)
        failure = self._failure()
        if listener.is_alive() and self._process:
            self._process.kill()
            failure = f"nothing has gone through for {PATIENCE:.0f} s"
        if failure:
            request = self._request
            warn(
                f"run {request.run_id!r} is saved in {request.root}, but {self._unsent()} been "
                f"sent: {failure}. Later: runstore push {self._remote} --run {request.run_id} "
                f"--store {request.root}"
            )

    def fetch_blob(self, area: layout.Area, digest: str) -> bytes | None:
        """Get a blob from the remote, if the run has one."""
        if self._remote is None:
            return None
        from runstore.remote.backends import endpoints

        self._backend = self._backend or endpoints.backend_at(self._remote)
        if (stored := endpoints.fetch_blob(self._backend, area, digest)) is None:
            endpoints.check_marker(self._backend)  # a folder that is not mounted has lost nothing
        return stored

    def after_fork(self) -> None:
        """Forget the thread, which a forked child does not have."""
        self._listener = None

    def _supervise(self) -> None:
        """Read the worker's reports, and replace it if it ends early. One always sees the end."""
        is_last = False
        while True:
            if process := self._process:
                self._read_reports(process)
                process.wait()
            with self._lock:
                is_taken = self._outcome.get("error") == "TakenError"
                self._is_withdrawn = self._may_withdraw and is_taken
            self._answered.set()
            if self._is_withdrawn:
                return
            if is_last or "done" in self._outcome or (self._ending.is_set() and self._outcome):
                return
            self._warn_held_up(self._failure() or "its process has ended")
            self._ending.wait(RESTART_DELAY)
            with self._lock:
                self._start_worker()
                if is_last := self._ending.is_set():
                    self._tell_to_end()

    def _start_worker(self) -> None:
        try:
            self._process = self._spawn(self._task, str(self._attempt))
        except (OSError, RuntimeError) as error:
            self._process, self._outcome = None, {"message": f"its process did not start: {error}"}

    def _tell_to_end(self) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, ValueError):
                self._process.stdin.write(b"\n")

    def _read_reports(self, process: Popen[bytes]) -> None:
        assert process.stdin
        assert process.stdout
        self._outcome = {}
        with process.stdin, process.stdout:
            for line in process.stdout:
                self._reported_at = time.monotonic()
                with suppress(ValueError):  # a line that is no report
                    match json.loads(line):
                        case {"sent": sent}:
                            self._sent = sent
                            self._answered.set()
                        case {"found": _}:
                            self._is_at_remote = True
                        case {"warning": reason}:
                            self._warn_held_up(reason)
                            self._answered.set()
                        case {"note": note}:
                            self._request.notify(note)
                        case {"done": _} | {"error": _} as outcome:
                            self._outcome = outcome
                            return

    def _failure(self) -> str | None:
        if "done" in self._outcome:
            return None
        return str(self._outcome.get("message", "the process that syncs it has died"))

    def _unsent(self) -> str:
        events, steps, run = 0, set[int](), None
        with suppress(OSError):
            run = self._read()
        for log, cursor in run.cursors.items() if run else ():
            if run and log.rank == self._request.rank:
                first = self._sent.get(str(log.attempt), 0)
                events += max(cursor.seq - first, 0)
                late = (e for seq, e in run.metadata.attempts[log].control_events if seq >= first)
                steps.update(event.step for event in late if isinstance(event, Checkpointed))
        if events < 2:
            return "its end has not"
        last = f", with the checkpoint at step {max(steps)}," if steps else ""
        return f"its last {events:,} events{last} have not"

    def _read(self) -> Snapshot | None:
        return RunReader(self._request.root, self._request.run_id, control_only=True).read()

    def _warn_held_up(self, reason: str) -> None:
        kind = reason.rpartition(": ")[2]  # the file that it names differs from try to try
        if time.monotonic() - self._warned_at.get(kind, -WARNING_INTERVAL) >= WARNING_INTERVAL:
            self._warned_at[kind] = time.monotonic()
            with suppress(Warning):  # raised under -W error, and must not end the listening
                warn(f"the sync of run {self._request.run_id!r} is held up: {reason}")

    def _spawn(self, task: str, detail: str) -> Popen[bytes]:
        from subprocess import DEVNULL, PIPE

        request = self._request
        return background.start_process(
            "runstore.remote.sync.worker",
            *(task, request.root, self._remote, request.run_id, request.rank, detail),
            stdin=PIPE,
            stdout=PIPE,
            stderr=None if task == "fetch" and request.speaks else DEVNULL,  # for its progress bar
        )
