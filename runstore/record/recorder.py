"""One open attempt: where its events go, and how it reads the run back."""

import threading
from contextlib import suppress
from pathlib import Path

from runstore import events
from runstore.errors import Error, StateError, storage_errors
from runstore.events import Ended, Event
from runstore.history.reader import RunReader
from runstore.history.snapshot import Snapshot
from runstore.record.claim import claim
from runstore.record.compactor import Compactor
from runstore.record.request import Request
from runstore.storage.blobs import Blobs
from runstore.storage.holds import Hold
from runstore.storage.layout import Area, Log


class Recorder:
    """The interface, and the whole of a disabled run: it writes nothing and has no past."""

    disabled = True
    workspace: Path | None = None
    resumed = False
    has_past = False  # records from before this attempt: its own run's, or a parent's

    def __init__(self, request: Request) -> None:
        self.request = request
        self.attempt = 1
        self.lock = threading.RLock()

    def write(self, body: bytes) -> None:
        """Append an encoded record."""

    def steer(self, event: Event) -> None:
        """Append an event that the rest of history depends on. It is written twice."""

    def mark(self) -> int:
        """The sequence number that the next event will get."""
        return 0

    def read(self) -> Snapshot | None:
        return None

    def hold(self, area: Area) -> Hold:
        """A way to store blobs, which keeps them until `release`. It costs nothing if unused."""
        raise StateError("a disabled run stores nothing")

    def release(self, hold: Hold) -> None:
        """Call it after writing the events that name the blobs."""

    def beside(self) -> tuple[int, ...]:
        """By rank, the newest attempt so far: of all ranks for rank 0, else of rank 0."""
        return ()

    def check_open(self) -> None:
        """Raise if nothing more can be written."""

    def check_may_steer(self, call: str) -> None:
        self.check_open()
        if self.request.resume == "attach":
            raise StateError(
                f"an attached run only adds records, so it cannot {call}(); "
                "load_state() loads a checkpoint"
            )

    def sync(self) -> None:
        """Make all so far durable."""

    def end(self, ended: Ended) -> None:
        """Record the end and compact. After a failure it may be called again."""

    def disown(self) -> None:
        """Called in a forked child."""


class DiskRecorder(Recorder):
    disabled = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._reader = RunReader(request.root, request.run_id)
        self._reading = threading.Lock()
        self._compactor = Compactor(request.root, request.run_id)
        self._ended = self._closed = False

    def open(self) -> tuple[Snapshot | None, Snapshot]:
        """Start the attempt. Returns the run as it was just before and just after."""
        request = self.request
        self._writer, log, before, after = claim(request, self._reader, self._compactor.start)
        self._files, self.lock = after.files, self._writer.lock
        self.attempt, self._known = log.attempt, list(after.cursors)
        self.resumed = request.resume == "attach" or bool(
            before and before.journal.newest(log.rank)
        )
        self.has_past = before is not None or request.fork is not None
        self.workspace = after.files.workspace()
        self.write = self._writer.append  # type: ignore[method-assign]  # a call less in log()
        return before, after

    def steer(self, event: Event) -> None:
        self._writer.append(events.encode(event), twice=True)

    def mark(self) -> int:
        return self._writer.next_seq

    def read(self) -> Snapshot:
        # Never wait for the lock: its holder may be what a signal handler has interrupted.
        if self._reading.acquire(blocking=False):
            try:
                snapshot = self._reader.read()
            finally:
                self._reading.release()
        else:
            snapshot = RunReader(self.request.root, self.request.run_id).read()
        if snapshot is None or snapshot.files != self._files:
            raise StateError(f"run {self.request.run_id!r} was removed or overwritten")
        return snapshot

    def hold(self, area: Area) -> Hold:
        pin = self._files.new_pin(Log(self.request.rank, self.attempt), area)
        return Hold(Blobs(self.request.root, area), pin)

    def release(self, hold: Hold) -> None:
        if hold.pinned:
            with suppress(Error):  # then the pin stays for as long as the attempt
                self._writer.sync()  # or another host might see neither the pin nor the event
                hold.release()

    def beside(self) -> tuple[int, ...]:
        if self.request.world_size == 1:
            return ()
        with storage_errors(f"read {self._files.folder}"):
            newest = dict(sorted([*self._known, *self._files.list().segments]))
        count = 1 if self.request.rank else max(newest, default=0) + 1
        return tuple(newest.get(rank, 0) for rank in range(count))

    def check_open(self) -> None:
        self._writer.check_open()

    def sync(self) -> None:
        if not self._closed:
            self._check_fence()
            self._writer.sync()

    def end(self, ended: Ended) -> None:
        if self._closed:
            return
        if not self._ended:
            self._check_fence()
            with self.lock:
                self.steer(self.request.mask.ending(ended))
                self._ended = True
                self._writer.seal(f"run {self.request.run_id!r} is finished: init() opens it again")
        self.sync()
        self._closed = True
        self._writer.close("it is finished")
        if not self.request.temporary:
            self._compactor.finish()

    def disown(self) -> None:
        self._closed, self._reading = True, threading.Lock()
        self._writer.disown(
            f"run {self.request.run_id!r} belongs to the parent process: in a forked child, "
            "open a run of its own, or this one with resume='attach'"
        )

    def _check_fence(self) -> None:
        with storage_errors(f"write to {self._files.folder}"):
            self._writer.check_fence()
