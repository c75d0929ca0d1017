"""The writer's side of a request to stop. `history/maintenance/stopping.py` has the protocol."""

import threading
import time
from contextlib import suppress

from runstore import events
from runstore.errors import warn
from runstore.events import Ended
from runstore.history.maintenance import stopping, worklist
from runstore.history.maintenance.stopping import Decision, Reply, StopRequest
from runstore.history.state.reader import RunReader
from runstore.record.attempt.compactor import Compactor
from runstore.record.process.ranks import number_in_env
from runstore.record.request import Request
from runstore.storage import host
from runstore.storage.run_files import Log, RunFiles

EXIT_CODE = 3
SAVE_PATIENCE = 600.0  # seconds for which a rank that has ended waits for the others

_AT_ONCE, _NEVER = -(2**63), 2**63 - 1  # as the step after which to stop


class StopListener:
    """Answers requests to stop in the background, and tells the training at which step to end."""

    def __init__(self, request: Request) -> None:
        self._opened = request
        self._files: RunFiles | None = None
        self._log = Log(request.rank, 0)
        self._lock, self._looking = threading.RLock(), threading.Lock()
        self._request: StopRequest | None = None
        self._warned_of: StopRequest | None = None
        self._reply: Reply | None = None
        self._decision: Decision | None = None
        self._passed: int | None = None  # the last step that went by; None until it listens
        self._calls = 0
        self._needs_all = self._is_collective = False

    def open(self, files: RunFiles, log: Log) -> None:
        """Take the requests to this log."""
        self._files, self._log = files, log

    def expect_calls(self) -> None:
        """Count as listening before the first step. Several ranks first have to say how."""
        if self._passed is None and self._opened.world_size == 1:
            self._passed = _AT_ONCE

    def is_requested(self) -> bool:
        """Whether this rank has seen a request, for a script that tells all ranks by itself."""
        self._is_collective = True
        if self._passed is None:
            self._passed = _AT_ONCE
        return self._request is not None

    def is_due(self, step: int | None, needs_all: bool) -> bool:
        """Whether to stop at this step. Once there is a request, it waits for the decision.

        With `needs_all`, the checkpoint needs a shard of every rank.
        """
        self._calls += 1
        step, self._needs_all = self._calls if step is None else step, needs_all
        while True:
            with self._lock:
                request, decision = self._request, self._decision
                if not request or (decision and decision.refusal):
                    self._passed = step
                    break
                if decision:
                    return step > decision.step
                if self._passed is None:
                    self._passed = step - 1
            self._await_decision(request)
        if request and decision and self._log == request.logs[0] and request is not self._warned_of:
            self._warned_of = request
            warn(f"{request.by} has asked the run to stop, but it goes on: {decision.refusal}")
        return False

    def look(self) -> None:
        """Look for a request and answer it. With none, that costs one failed `open`."""
        if self._files and self._looking.acquire(blocking=False):
            try:
                with suppress(OSError):  # the next look tries again
                    self._look(self._files)
            finally:
                self._looking.release()

    def ending(self) -> Ended:
        """Make the event that ends the attempt, and says who asked for that."""
        self.look()  # another rank may have been the first to see the request
        # torchrun would take any other code for a failure, and start the job again.
        has_restarts = number_in_env("TORCHELASTIC_MAX_RESTARTS")
        why = f"stopped by {self._request.by}" if self._request else "stopped on request"
        return Ended(events.now(), "interrupted", 0 if has_restarts else EXIT_CODE, why)

    def wait_for_other_ranks(self) -> None:
        """Wait until they have saved, ended and compacted: a launcher kills them when one exits."""
        root, run_id = self._opened.root, self._opened.run_id
        reader = RunReader(root, run_id, control_only=True)
        deadline = time.monotonic() + SAVE_PATIENCE
        with suppress(OSError):
            if self._request:
                logs = set(self._request.logs) - {self._log}
            else:
                logs = set(stopping.running(run) if (run := reader.read()) else ())
            while logs and time.monotonic() < deadline and (run := reader.read()):
                if logs := logs.intersection(stopping.running(run)):
                    time.sleep(5 * stopping.POLL)
                    continue
                if run.liveness:  # some log is not archived yet
                    Compactor(self._opened).finish()  # the last rank may be about to take that
                while worklist.is_taken(root, run_id) and time.monotonic() < deadline:
                    time.sleep(5 * stopping.POLL)

    def after_fork(self) -> None:
        """Leave requests to the parent."""
        self._files, self._request, self._lock = None, None, threading.RLock()

    def _look(self, files: RunFiles) -> None:
        if not self._request or (self._decision and self._decision.refusal):
            new = stopping.read(files.stop_request(self._log), StopRequest)
            if new and self._log in new.logs and new.round > getattr(self._request, "round", 0):
                with self._lock:  # from here on, `_passed` stays as it is
                    self._request, self._decision = new, None
        if not (request := self._request) or self._decision:
            return
        if (reply := Reply(request.round, self._passed)) != self._reply:
            stopping.write(files.stop_reply(self._log), reply)
            self._reply = reply
        self._decide(files, request, self._proposal(files, request))

    def _proposal(self, files: RunFiles, request: StopRequest) -> Decision | None:
        """Return what the lowest rank decides, once it knows enough."""
        size = self._opened.world_size or 1
        if self._log != request.logs[0] or self._passed is None:
            return None
        if self._is_collective:
            return Decision(_NEVER)
        if self._needs_all and len(request.logs) < size:
            return Decision(
                refusal=f"its checkpoint needs all {size} ranks, and only "
                f"{stopping.ranks_of(list(request.logs))} runs in this store"
            )
        if len(request.logs) == 1:
            return Decision(_AT_ONCE)
        steps = []
        for log in request.logs:
            if (step := _step_of(files, log, request)) is None:
                return None
            steps.append(step)
        return Decision(max(steps))

    def _await_decision(self, request: StopRequest) -> None:
        assert self._files
        files, deadline = self._files, time.monotonic() + stopping.PATIENCE
        while self._request is request and time.monotonic() < deadline:
            with suppress(OSError):
                host.refresh(files.folder)
            self.look()
            if self._decision:
                return
            time.sleep(stopping.POLL)
        with self._looking:
            if self._request is not request:  # it was refused, and the next has come
                return
            try:
                silent = [log for log in request.logs if _step_of(files, log, request) is None]
                who = stopping.ranks_of(silent or [request.logs[0]])
                self._decide(files, request, Decision(refusal=f"{who} does not listen"))
            except OSError as error:
                self._decision = self._decision or Decision(refusal=str(error))
            self._decision = self._decision or Decision(refusal="the decision cannot be read")

    def _decide(self, files: RunFiles, request: StopRequest, proposal: Decision | None) -> None:
        """Take the decision that there is, or else make this one."""
        path = files.stop_decision(request.logs[0], request.round)
        if proposal:
            stopping.write(path, proposal, exclusive=True)
        self._decision = stopping.read(path, Decision)


def _step_of(files: RunFiles, log: Log, request: StopRequest) -> int | None:
    reply = stopping.read(files.stop_reply(log), Reply)
    return reply.step if reply and reply.round == request.round else None
