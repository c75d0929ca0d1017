"""Appending opaque records to one log: to the kernel at once, to the disk in the background.

A log is a series of segments, each named by its first sequence number. A segment need be valid
only up to the next one's first number. So one move serves both a full segment and a failed write
or fsync: publish a new segment that starts with all that is not yet known to be durable.
On a mount that uploads a file only once it is closed, the same move is how the log gets there.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runstore.errors import InvalidError, StateError, StorageError, storage_errors, warn
from runstore.storage import fs, host
from runstore.storage.log import back_pointers
from runstore.storage.log.frames import MAX_BODY, frame, frame_twice
from runstore.storage.log.segment_builder import SegmentBuilder

SEGMENT_BYTES = 32 << 20
# On a mount that may upload late:
UPLOAD_INTERVAL = 30.0  # seconds after which a segment with events is closed
UPLOAD_DELAY = 600.0  # seconds after which a closed file is taken to have arrived
MAX_SEGMENTS = 32  # that are closed before a compaction is asked for
MAX_HELD_BYTES = 256 << 20  # kept in memory while the disk refuses writes
WARNING_INTERVAL = 60.0  # seconds


class Segment:
    """An open segment. After any failure it takes no more writes: its end is not to be trusted."""

    def __init__(self, path: Path, first_seq: int, base: int) -> None:
        self.path, self.first_seq, self.opened_at = path, first_seq, time.monotonic()
        self.base = base  # bytes of the log that came before it
        self.fd = fs.open_to_append(path)
        self.status = os.fstat(self.fd)
        self.error: OSError | None = None
        self.is_rewritten = False  # its successor has its name, so a file there proves nothing
        # One fsync at a time, because the kernel reports a failure to only one of them.
        self._syncing = threading.RLock()

    def sync(self) -> None:
        """Sync the file. A failure is kept in `error`, and not raised."""
        with self._syncing:
            if self.error is None:
                try:
                    fs.sync(self.fd)
                except OSError as error:
                    if error.errno is None:  # a signal handler's, such as TimeoutError
                        raise
                    self.error = error

    def close(self) -> OSError | None:
        """Close it, and return the error that this gave, if any."""
        with self._syncing:
            fd, self.fd = self.fd, -1
            self.error = self.error or OSError("the segment is closed")
            try:
                fs.close(fd)
            except OSError as error:
                return error if fd >= 0 else None
        return None


def _is_absent(path: Path) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


class LogWriter:
    """The one writer of a log. It may be called from any thread, and from a signal handler."""

    def __init__(
        self,
        opening: SegmentBuilder,
        on_full: Callable[[], None],
        time_of: Callable[[bytes], int] | None = None,
    ) -> None:
        """Go on from the log's published first segment. `on_full` asks for a compaction.

        With `time_of`, which tells a record's time, the log gets back-pointers to the opening and
        to the records that are linked.
        """
        self.files, self.log, self._salt = opening.files, opening.log, opening.salt
        self.uploads_late = host.may_upload_late(self.files.folder)
        self.segment = Segment(opening.path, first_seq=0, base=0)
        self.check_lease: Callable[[], None] = lambda: None  # it may call `stop_for_good`
        self.after_sync: Callable[[], None] = lambda: None  # the owner's, for the background thread
        self._on_full = on_full
        self._closed_segments = self._closed_bytes = 0  # since `on_full` was last called
        self.next_seq = opening.next_seq
        self._durable_seq, self._durable_bytes = self.next_seq, len(opening.data)
        self._unsynced = bytearray()  # the frames from `_durable_seq` on
        self._time_of = time_of
        self._target = range(len(opening.data))  # the bytes of the log that pointers lead to
        self._refusal: str | None = None  # why nothing more may be appended
        self._warned_at = -WARNING_INTERVAL
        self._replacing = False
        # The owner may hold events back too: how many, why, and what tries to append them.
        self.waiting = 0
        self.waiting_error: OSError | None = None
        self.retry: Callable[[], None] = lambda: None
        # Callers that need a lock of their own around append() must use this one. With two, a
        # signal handler could take them in the wrong order.
        self.lock = threading.RLock()
        self._stop = threading.Event()

    def append(self, body: bytes, twice: bool = False, linked: bool = False) -> None:
        """Hand a record to the kernel. If the disk refuses, hold it for a retry and warn.

        Back-pointers lead to those that are `linked`.
        """
        if len(body) > MAX_BODY:
            raise InvalidError(f"an event of {len(body)} bytes is over the limit of {MAX_BODY}")
        with self.lock:
            if self.segment.error and len(self._unsynced) > MAX_HELD_BYTES:
                raise self.write_error(self.segment.error, "; no more can be held")
            while True:
                seq, target = self.next_seq, self._target
                data = (frame_twice if twice else frame)(self._salt, seq, body)
                if self._time_of:
                    at = self._durable_bytes + len(self._unsynced)
                    if linked or at % back_pointers.SPACING + len(data) >= back_pointers.SPACING:
                        data, target = self._with_pointers(
                            data, at, target, seq, self._time_of(body), linked
                        )
                if seq == self.next_seq:  # else a signal handler has appended meanwhile
                    break
            # There is no call between that test and the write, so no signal handler can run there.
            if self._refusal:
                raise StateError(self._refusal)
            segment = self.segment
            self.next_seq, self._target = seq + 1, target
            self._unsynced += data
            if not segment.error:
                try:
                    if fs.write(segment.fd, data) == len(data):
                        return
                except BaseException as error:
                    if not (isinstance(error, OSError) and error.errno):  # a signal handler's
                        self._write_the_rest(segment)
                        raise
                    segment.error = error
                else:
                    self._write_the_rest(segment)
        if segment.error:
            self.warn_of(segment.error)

    def sync(self) -> None:
        """Make all that was appended durable, or raise and say how much is not."""
        with self.lock:
            if self.closed:
                raise StateError(self._refusal)
            segment, seq = self.segment, self.next_seq
            size = self._durable_bytes + len(self._unsynced)
        if size > self._durable_bytes:
            segment.sync()
        # After the fsync, since on NFS that is when a later attempt can first read the events.
        self._check_not_fenced()
        if segment.error:
            self._replace(segment)
            self._check_not_fenced()
        else:
            with self.lock:
                self._note_durable(seq, size)

    def flush(self) -> None:
        """Like `sync`, and also let a mount that uploads late have all that was appended."""
        self.sync()
        if self.uploads_late:
            self._roll_over()
            self._check_not_fenced()

    def roll_over_if_due(self) -> None:
        """Go on in a new segment if this one is full, or has waited long enough for its upload."""
        segment = self.segment
        is_full = self._durable_bytes - segment.base >= SEGMENT_BYTES
        is_old = self.uploads_late and time.monotonic() - segment.opened_at >= UPLOAD_INTERVAL
        if (is_full or is_old) and not self._refusal:
            self._roll_over()

    def wait_until_closed(self, timeout: float) -> bool:
        """Wait for at most `timeout` seconds, and return whether it is closed."""
        return self._stop.wait(timeout)

    @property
    def is_leaving_segment(self) -> bool:
        """Whether the current segment may have a successor already, or may hold the log's end."""
        return bool(self.segment.error or self._refusal or self._replacing)

    @property
    def closed(self) -> bool:
        """Whether the writer has stopped, and will sync nothing more."""
        return self._stop.is_set()

    @property
    def unsaved(self) -> int:
        """How many events the disk has refused."""
        return self.waiting + (self.next_seq - self._durable_seq if self.segment.error else 0)

    def write_error(self, cause: OSError | None, more: str = "") -> StorageError:
        """Make the error that says why the disk refuses writes, and how many events wait."""
        count = "1 event is" if self.unsaved == 1 else f"{self.unsaved} events are"
        folder = self.files.folder
        error = StorageError(f"cannot write to {folder} ({cause}): {count} not saved{more}")
        error.errno = cause.errno if cause else None
        return error

    def warn_of(self, cause: OSError | None) -> None:
        """Warn that the disk refuses writes, at most once in `WARNING_INTERVAL`."""
        if time.monotonic() - self._warned_at >= WARNING_INTERVAL:
            self._warned_at = time.monotonic()
            # With the time, because Python shows the same text only once.
            when = f" as of {time.strftime('%H:%M:%S')}"
            warn(f"{self.write_error(cause, when)}. They wait in memory until the disk takes them.")

    def check_open(self) -> None:
        """Raise StateError if nothing more may be appended."""
        if self._refusal:
            raise StateError(self._refusal)

    def seal(self, refusal: str) -> None:
        """Take no more records, and go on making the earlier ones durable."""
        with self.lock:
            self._refusal = self._refusal or refusal

    def close(self, refusal: str) -> None:
        """Stop, without syncing."""
        with self.lock:
            self.seal(refusal)
            self._stop.set()
        self.segment.close()

    def after_fork(self, refusal: str) -> None:
        """Stop in a forked child, where locks may be held by threads that do not exist."""
        self.lock = threading.RLock()
        self._refusal = refusal
        with suppress(OSError):
            fs.close(self.segment.fd)

    def _check_not_fenced(self) -> None:
        with storage_errors(f"write to {self.files.folder}"):
            self.check_lease()
        if self.closed:
            raise StateError(self._refusal)

    def stop_for_good(self, reason: str) -> None:
        """Close it, and have every later call raise with this reason."""
        attempt = f"attempt {self.log.attempt} at {self.files.folder}"
        with self.lock:
            if not self.closed:  # it may be sealed, and must not say that it has finished
                self._refusal = f"{attempt} can no longer write: {reason}"
        self.close(reason)

    def _with_pointers(
        self, data: bytes, at: int, target: range, seq: int, time: int, linked: bool
    ) -> tuple[bytes, range]:
        """Add back-pointers to the frames for byte `at` of the log. Also returns their target."""
        if linked:
            data = back_pointers.frame(self._salt, seq - 1, time, at, target) + data
            target = range(at, at + len(data))
        return data + back_pointers.frame(self._salt, seq, time, at + len(data), target), target

    def _write_the_rest(self, segment: Segment) -> None:
        """Finish a write that was cut short or interrupted."""
        if not segment.error:
            try:
                landed = segment.base + os.fstat(segment.fd).st_size - self._durable_bytes
                fs.write_all(segment.fd, self._unsynced[landed:])
            except OSError as error:
                segment.error = error

    def _note_durable(self, seq: int, size: int) -> None:
        if size > self._durable_bytes:
            del self._unsynced[: size - self._durable_bytes]
            self._durable_seq, self._durable_bytes = seq, size

    def _replace(self, old: Segment) -> None:
        """Go on in a new segment, which starts with all that is not known to be durable."""
        with self.lock:
            if self.closed:
                raise StateError(self._refusal)
            if old is not self.segment:
                return
            if self._replacing:  # we are in a signal handler, and it would undo our work
                raise self.write_error(old.error)
            try:
                self._replacing = True
                self.segment = self._successor_of(old)
            finally:
                self._replacing = False
        had_events = self.segment.first_seq > old.first_seq
        if (error := old.close()) and self.uploads_late and had_events:
            self.stop_for_good(f"the mount has failed to store {old.path.name} ({error})")

    def _successor_of(self, old: Segment) -> Segment:
        seq, held = self.next_seq, self._unsynced[:]
        path = self.files.segment(self.log, self._durable_seq)
        old.is_rewritten |= path == old.path
        try:
            fs.publish(path, [held])
            new = Segment(path, self._durable_seq, self._durable_bytes)
        except OSError as error:
            # A segment that was only full can grow until the next try, unless its successor
            # may exist: a reader that has gone on to that would miss what is appended here.
            if old.error or not _is_absent(path):
                old.error = error
            raise self.write_error(error) from error
        self._note_durable(seq, new.base + len(held))
        if self._unsynced:  # a signal handler appended meanwhile: the next sync repeats this
            new.error = old.error
        return new

    def _roll_over(self) -> None:
        """Close the current segment, if it has synced events, and go on in a new one."""
        segment = self.segment
        if size := self._durable_bytes - segment.base:
            self._replace(segment)
            self._closed_segments += 1
            self._closed_bytes += size
            if self._closed_bytes >= SEGMENT_BYTES or self._closed_segments >= MAX_SEGMENTS:
                self._closed_segments = self._closed_bytes = 0
                if not self._refusal:  # else the attempt is ending, and compacts by itself
                    with suppress(OSError):  # the next call catches up
                        self._on_full()
