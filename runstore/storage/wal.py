"""Appending opaque records to one log: to the kernel at once, to the disk in the background.

A log is a series of segments, each named by its first sequence number. A segment counts only
up to the next one's first number. So one move serves both a full segment and a failed write or
fsync: publish a new segment that starts with all that is not yet known to be durable.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from runstore.errors import InvalidError, StateError, StorageError, warn
from runstore.storage import fs
from runstore.storage.frames import MAX_BODY, frame
from runstore.storage.layout import Log, RunFiles

SYNC_INTERVAL = 0.5  # seconds
HEARTBEAT = 5.0  # seconds between touches of the current segment
LEASE = 60.0  # seconds without a touch, after which other hosts presume the writer dead
SEGMENT_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # kept in memory while the disk refuses writes
WARNING_INTERVAL = 60.0  # seconds


class _Segment:
    """An open segment. After any failure it takes no more writes: its end is not to be trusted."""

    def __init__(self, path: Path, base: int) -> None:
        self.path = path
        self.base = base  # bytes of the log that came before it
        self.fd = fs.open_to_append(path)
        self.fault: OSError | None = None
        # One fsync at a time, because the kernel reports a failure to only one of them.
        self._syncing = threading.RLock()

    def sync(self) -> None:
        with self._syncing:
            if self.fault is None:
                try:
                    fs.sync(self.fd)
                except OSError as error:
                    self.fault = error

    def close(self) -> None:
        with self._syncing:
            fd, self.fd = self.fd, -1
            self.fault = self.fault or OSError("the segment is closed")
            with suppress(OSError):
                fs.close(fd)


class LogWriter:
    """The one writer of a log. It may be called from any thread, and from a signal handler."""

    def __init__(
        self, files: RunFiles, log: Log, opening: Sequence[bytes], on_full: Callable[[], None]
    ) -> None:
        """Claim the log with its first records, or raise FileExistsError if another has."""
        data = b"".join(frame(seq, body) * 2 for seq, body in enumerate(opening))
        fs.publish(files.segment(log, 0), [data], exclusive=True)
        self._files, self._log, self._on_full = files, log, on_full
        self._segment = _Segment(files.segment(log, 0), base=0)
        self.next_seq = len(opening)
        self._durable_seq, self._durable_bytes = self.next_seq, len(data)
        self._unsynced = bytearray()  # the frames from `_durable_seq` on
        self._refusal: str | None = None  # why nothing more may be appended
        self._warned_at = -WARNING_INTERVAL
        self._lock = threading.RLock()
        self._stop = threading.Event()
        threading.Thread(target=self._tend, name="runstore-sync", daemon=True).start()

    def append(self, body: bytes, copies: int = 1) -> None:
        """Hand a record to the kernel. If the disk refuses, hold it for a retry and warn."""
        if len(body) > MAX_BODY:
            raise InvalidError(f"an event of {len(body)} bytes is over the limit of {MAX_BODY}")
        with self._lock:
            if self._segment.fault and len(self._unsynced) > MAX_HELD_BYTES:
                raise StorageError(f"{self._trouble(self._segment.fault)}; no more can be held")
            while True:
                seq = self.next_seq
                data = frame(seq, body) * copies
                if seq == self.next_seq:  # else a signal handler appended in that call
                    break
            # No call stands between that test and the write, so no handler and no Ctrl-C does.
            if self._refusal:
                raise StateError(self._refusal)
            segment = self._segment
            self.next_seq = seq + 1
            self._unsynced += data
            if not segment.fault:
                try:
                    written = fs.write(segment.fd, data)
                    if written != len(data):
                        fs.write_all(segment.fd, data[written:])
                    return
                except OSError as error:
                    segment.fault = error
        self._warn_of(segment.fault)

    def sync(self) -> None:
        """Make all that was appended durable, or raise and say how much is not."""
        with self._lock:
            if self._stop.is_set():
                raise StateError(self._refusal)
            segment, seq = self._segment, self.next_seq
            size = self._durable_bytes + len(self._unsynced)
        if size > self._durable_bytes:
            segment.sync()
        if segment.fault:
            self._replace(segment)
        else:
            with self._lock:
                self._settle(seq, size)

    def check_open(self) -> None:
        if self._refusal:
            raise StateError(self._refusal)

    def seal(self, refusal: str) -> None:
        """Take no more records, and go on making the earlier ones durable."""
        with self._lock:
            self._refusal = self._refusal or refusal

    def close(self, refusal: str) -> None:
        """Stop, without syncing."""
        with self._lock:
            self.seal(refusal)
            self._stop.set()
        self._segment.close()

    def disown(self, refusal: str) -> None:
        """Stop in a forked child, where locks may be held by threads that do not exist."""
        self._lock = threading.RLock()
        self._refusal = refusal
        with suppress(OSError):
            fs.close(self._segment.fd)

    def check_fence(self) -> None:
        """Stop for good if this writer was presumed dead, or its log was removed."""
        with self._lock:
            path = self._segment.path
        if self._files.fence(self._log).exists() or (
            not path.exists() and path == self._segment.path
        ):
            self.close(
                f"attempt {self._log.attempt} at {self._files.folder} can no longer write: "
                "a later attempt has taken over, or its log was removed"
            )

    def _settle(self, seq: int, size: int) -> None:
        if size > self._durable_bytes:
            del self._unsynced[: size - self._durable_bytes]
            self._durable_seq, self._durable_bytes = seq, size

    def _replace(self, old: _Segment) -> None:
        with self._lock:
            if self._stop.is_set():
                raise StateError(self._refusal)
            if old is not self._segment:
                return
            # Once its successor may exist, what is appended to the old segment would not count.
            old.fault = old.fault or OSError("the segment is full")
            seq, held = self.next_seq, self._unsynced[:]
            path = self._files.segment(self._log, self._durable_seq)
            try:
                fs.publish(path, [held])
                new = _Segment(path, base=self._durable_bytes)
            except OSError as error:
                old.fault = error
                raise StorageError(self._trouble(error)) from error
            self._settle(seq, new.base + len(held))
            if self._unsynced:  # a signal handler appended meanwhile: the next sync repeats this
                new.fault = old.fault
            self._segment = new
        old.close()

    def _trouble(self, fault: OSError | None) -> str:
        unsaved = self.next_seq - self._durable_seq
        return f"cannot write to {self._files.folder} ({fault}): {unsaved} events are not saved"

    def _warn_of(self, fault: OSError | None) -> None:
        if time.monotonic() - self._warned_at >= WARNING_INTERVAL:
            self._warned_at = time.monotonic()
            warn(f"{self._trouble(fault)}. They are held in memory until the disk takes them.")

    def _tend(self) -> None:
        touched = time.monotonic()
        while not self._stop.wait(SYNC_INTERVAL):
            try:
                self.check_fence()
                self.sync()
                if self._durable_bytes - self._segment.base >= SEGMENT_BYTES and not self._refusal:
                    self._replace(self._segment)
                    self._on_full()
                if time.monotonic() - touched >= HEARTBEAT:
                    fs.touch(os.fspath(self._segment.path))
                    touched = time.monotonic()
            except StateError:
                return
            except OSError:
                if self._segment.fault:
                    with suppress(Warning):  # raised under -W error, and must not end the retries
                        self._warn_of(self._segment.fault)
