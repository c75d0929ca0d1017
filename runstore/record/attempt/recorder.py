"""One open attempt: where its events go, and how it reads the run back."""

import itertools
import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from runstore import events
from runstore.errors import Error, StateError, StorageError, storage_errors, warn
from runstore.events import Configured, Described, Ended, Event
from runstore.history.state.corrections import KeyNames
from runstore.history.state.metadata import EDITS
from runstore.history.state.rank_reader import RankReader
from runstore.history.state.snapshot import Snapshot
from runstore.record.attempt.backlog import Backlog, BufferedBlobWriter
from runstore.record.attempt.claim import claim
from runstore.record.attempt.compactor import Compactor
from runstore.record.attempt.remote_sync import RemoteSync
from runstore.record.attempt.stop_listener import StopListener
from runstore.record.request import Request
from runstore.storage import fs, layout
from runstore.storage.blobs import Blobs
from runstore.storage.layout import Area
from runstore.storage.pins import BlobWriter
from runstore.storage.run_files import Log

# A second copy takes 4 kB. Updates beyond these come with the steps, and are kept as records are.
UPDATES_TWICE = 16


class WithdrawnError(Exception):
    """Another disk got this attempt's number to the remote first: pull, and open the next."""


class Recorder:
    """Takes the events of one attempt. This base serves a disabled run, and writes nothing."""

    disabled = True
    workspace: Path | None = None
    resumed = False
    uploads_late = False  # the store is on a mount that may upload files late
    has_past = False  # records from before this attempt: its own run's, or a parent's
    key_names = KeyNames()  # as of the last time that the run was read

    def __init__(self, request: Request) -> None:
        self.request = request
        self.attempt = 1
        self.remote_sync = RemoteSync(request)
        self.stop_listener = StopListener(request)
        self.lock = threading.RLock()

    def write(self, body: bytes) -> None:
        """Append an encoded record."""

    def write_control(self, event: Event) -> None:
        """Append an event that the rest of history depends on."""

    def mark(self) -> int:
        """Return the seq that the next event will get."""
        return 0

    def read(self) -> Snapshot | None:
        """Read the run as it is now, with the records of this rank. None for a disabled run."""
        return None

    def blob_writer(self, area: Area) -> BlobWriter:
        """Return a writer that pins its blobs until `release`. It costs nothing if unused."""
        raise StateError("a disabled run stores nothing")

    def blob_writer_for_log(self) -> BufferedBlobWriter | None:
        """Like `blob_writer`, for one log() call, whose values may wait for a full disk."""
        return None

    def release(self, blob_writer: BlobWriter) -> None:
        """Unpin a writer's blobs. Call it after writing the events that name them."""

    def catch_up(self) -> None:
        """Log the values that wait for the disk, or raise."""

    def unsaved(self) -> int:
        """Count the events that wait for the disk."""
        return 0

    def beside(self) -> tuple[int, ...]:
        """Return each rank's newest attempt: of all ranks for rank 0, and else of rank 0."""
        return ()

    def check_open(self) -> None:
        """Raise if nothing more can be written."""

    def check_may_control(self, call: str) -> None:
        """Raise if the attempt is closed, or is attached and so must not make this `call`."""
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

    def abandon(self, ended: Ended) -> None:
        """End the attempt if that can be done, and in any case let the run be opened again."""

    def after_fork(self) -> None:
        """Refuse all further writes. It is called in a forked child."""


class DiskRecorder(Recorder):
    """The recorder that writes to a store. Call `open` first."""

    disabled = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._new_reader = partial(
            RankReader, request.root, request.run_id, request.rank, self.remote_sync.fetch_blob
        )
        self._reader = self._new_reader()
        self._reading = threading.Lock()
        self._compactor = Compactor(request)
        self._updates = itertools.count()
        self._has_claimed = self._ended = self._closed = False

    def open(self) -> tuple[Snapshot | None, Snapshot]:
        """Start the attempt. Returns the run as it was just before and just after."""
        request = self.request
        had_folder = os.path.isdir(layout.run_folder(request.root, request.run_id))
        self._writer, log, before, after = claim(request, self._reader, self._compactor.start)
        self._has_claimed = True
        self._backlog = Backlog(self._writer, partial(self.blob_writer, "values"), self._unpin)
        self._files, self.lock = after.files, self._writer.lock
        self.attempt, self._known = log.attempt, list(after.cursors)
        has_trained = bool(before and before.metadata.newest(log.rank))
        self.resumed = request.resume == "attach" or has_trained
        self.has_past = before is not None or request.fork is not None
        self.key_names = after.metadata.key_names
        self.workspace = after.files.workspace()
        self.uploads_late = self._writer.uploads_late
        self.write = self._writer.append  # type: ignore[method-assign]  # a call less in log()
        self.stop_listener.open(after.files, log)
        self._writer.after_sync = self.stop_listener.look
        if not self.remote_sync.start(log.attempt):
            self._closed = True
            self._writer.close("the claim was withdrawn")
            with storage_errors(f"write to {self._files.folder}"):
                fs.remove(self._files.segment(log, 0))
            raise WithdrawnError
        if self.uploads_late and had_folder:
            self._warn_if_cut_short(before)
        return before, after

    def write_control(self, event: Event) -> None:
        """Append a control event: twice, unless it is one of many updates of config or labels."""
        twice = not isinstance(event, Configured | Described) or next(self._updates) < UPDATES_TWICE
        self._writer.append(events.encode(event), twice=twice, linked=True)

    def mark(self) -> int:
        """Log the values that wait, if the disk takes them, and return the next seq."""
        with suppress(StorageError):  # which the next sync raises
            self.catch_up()
        return self._writer.next_seq

    def read(self) -> Snapshot:
        """Read the run, and raise if it has been removed or overwritten."""
        # Never wait for the lock: its holder may be what a signal handler has interrupted.
        if self._reading.acquire(blocking=False):
            try:
                snapshot = self._reader.read()
            finally:
                self._reading.release()
        else:
            snapshot = self._new_reader().read()
        if snapshot is None or snapshot.files != self._files:
            raise StateError(f"run {self.request.run_id!r} was removed or overwritten")
        self.key_names = snapshot.metadata.key_names
        return snapshot

    def blob_writer(self, area: Area) -> BlobWriter:
        """Return a writer with a pin file of its own."""
        return BlobWriter(*self._blobs_and_pin(area))

    def blob_writer_for_log(self) -> BufferedBlobWriter:
        """Return a writer of values that falls back on the backlog."""
        return BufferedBlobWriter(*self._blobs_and_pin("values"), self._backlog)

    def release(self, blob_writer: BlobWriter) -> None:
        """Unpin the blobs, or hand the writer to the backlog if its events wait."""
        if isinstance(blob_writer, BufferedBlobWriter) and blob_writer.events:
            self._backlog.add(blob_writer)
        else:
            self._unpin(blob_writer)

    def catch_up(self) -> None:
        """Store the backlog."""
        if not self._closed:
            self._backlog.catch_up()

    def unsaved(self) -> int:
        """Count what the log's writer and the backlog keep in memory."""
        return self._writer.unsaved

    def beside(self) -> tuple[int, ...]:
        """Find the newest attempts by listing the run's segments."""
        if self.request.world_size == 1:
            return ()
        with storage_errors(f"read {self._files.folder}"):
            logs = [*self._known, *self._files.list().segments]
        newest = dict(sorted(log for log in logs if log.attempt not in EDITS))
        count = 1 if self.request.rank else max(newest, default=0) + 1
        return tuple(newest.get(rank, 0) for rank in range(count))

    def check_open(self) -> None:
        """Raise if the log's writer takes no more events."""
        self._writer.check_open()

    def sync(self) -> None:
        """Sync the log, with the backlog."""
        if not self._closed:
            if self._writer.waiting:
                self._writer.flush()  # the numbers, whether or not the values fit
                self.catch_up()
            self._writer.flush()

    def end(self, ended: Ended) -> None:
        """Write the end and close the log. Then compact, and wait for the last push."""
        if self._closed:
            return
        if not self._ended:
            with storage_errors(f"write to {self._files.folder}"):
                self._writer.check_lease()
            with self.lock:
                if self._writer.waiting:  # nothing can follow the end
                    self.sync()
                elif self._writer.unsaved:  # so that there is room to hold one more
                    with suppress(StorageError):
                        self._writer.sync()
                self.write_control(self.request.mask.ending(ended))
                self._ended = True
                self._writer.seal(f"run {self.request.run_id!r} is finished: init() opens it again")
        self.sync()
        self._closed = True
        self._writer.close("it is finished")
        if not self.request.temporary:
            self._compactor.finish(self._reader.latest)
        self.remote_sync.finish()

    def abandon(self, ended: Ended) -> None:
        """Try to end the attempt, and close the log whatever happens."""
        if self._has_claimed:
            try:
                with suppress(Exception):
                    self.end(ended)
            finally:
                self._closed = True
                self._writer.close("it failed to open")

    def after_fork(self) -> None:
        """Leave the log and the remote sync to the parent."""
        self._closed, self._reading = True, threading.Lock()
        self.remote_sync.after_fork()
        self.stop_listener.after_fork()
        self._writer.after_fork(
            f"run {self.request.run_id!r} belongs to the parent process: in a forked child, "
            "open a run of its own, or this one with resume='attach'"
        )

    def _warn_if_cut_short(self, before: Snapshot | None) -> None:
        """Warn if the mount may have lost the log's end, which looks just like a kill."""
        request = self.request
        if request.rank or request.attached or request.remote:
            return
        if before:
            if not (last := before.metadata.newest(0)) or last.ended:
                return
            seconds = before.cursors[last.log].time / 1e6
            symptom = f"a log that breaks off at {time.strftime('%F %T', time.localtime(seconds))}"
        elif self._files.generation == 1 and request.world_size == 1:
            symptom = "a folder and no log"
        else:
            return
        warn(
            f"run {request.run_id!r} has {symptom}, on a mount that may upload files late. If the "
            "mount went down too, what it had not uploaded is lost, checkpoints included."
        )

    def _blobs_and_pin(self, area: Area) -> tuple[Blobs, Path]:
        pin = self._files.new_pin(Log(self.request.rank, self.attempt), area)
        return Blobs(self.request.root, area), pin

    def _unpin(self, blob_writer: BlobWriter) -> None:
        with suppress(Error):  # then the pin stays for as long as the attempt
            if blob_writer.pinned:
                self._writer.sync()  # or another host might see neither the pin nor the event
            blob_writer.release()
