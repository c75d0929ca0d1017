"""Logged values whose blobs the disk has refused. They wait in memory, and their events with them.

An event may enter the log only after its blobs. Numbers do not wait behind these, since a disk
that has no room for an array, or no inode for a new file, often still takes them.
"""

import errno
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

from runstore.errors import StorageError
from runstore.storage import fs
from runstore.storage.blobs import Blobs, Visit, digest_of
from runstore.storage.log import wal
from runstore.storage.pins import BlobWriter

_LASTING = (None, errno.EACCES, errno.EPERM)  # waiting will not cure these


class BufferedBlobWriter(BlobWriter):
    """Stores the blobs of one log() call. Once the disk refuses one, it keeps them in memory."""

    def __init__(self, blobs: Blobs, pin: Path, backlog: "Backlog") -> None:
        super().__init__(blobs, pin)
        self.error = backlog.error  # so that no value overtakes an earlier one
        self.waiting: dict[str, tuple[bytes, bool, int | None]] = {}  # content, compress, width
        self.events: deque[bytes] = deque()
        self.size = 0  # bytes of both
        self._backlog = backlog

    def stage(
        self,
        data: fs.Bytes,
        *,
        compress: bool = False,
        width: int | None = None,
        visit: Visit | None = None,
    ) -> str:
        """Stage a blob, on disk or else in memory, and return its digest."""
        if not self.error:
            try:
                return super().stage(data, compress=compress, width=width, visit=visit)
            except StorageError as error:
                self._refused(error)
        if visit:
            visit(memoryview(data))
        digest = digest_of(data)
        if digest not in self.waiting:
            self._reserve(len(data))
            self.waiting[digest] = bytes(data), compress, width
        return digest

    def sync(self) -> None:
        """Make the staged blobs durable, unless they have to wait."""
        if not self.error:
            try:
                super().sync()
            except StorageError as error:
                self._refused(error)

    def write(self, body: bytes) -> None:
        """Append an event that names these blobs, now or once they are stored."""
        if self.error:
            self._reserve(len(body))
            self.events.append(body)
        else:
            self._backlog.writer.append(body)

    def store_into(self, blob_writer: BlobWriter) -> None:
        """Store the blobs that wait through another writer, and make all of them durable."""
        for data, compress, width in self.waiting.values():
            blob_writer.stage(data, compress=compress, width=width)
        blob_writer.sync()
        super().sync()

    def _refused(self, error: StorageError) -> None:
        if error.errno in _LASTING:
            raise error
        self.error = _bare(error)

    def _reserve(self, size: int) -> None:
        if self._backlog.size + self.size + size > wal.MAX_HELD_BYTES:
            raise self._backlog.writer.write_error(self.error, "; no more can be held")
        self.size += size


class Backlog:
    """The log() calls that wait for the disk, in order.

    Any thread may catch up, and so may a signal handler: at worst, a blob is stored twice.
    """

    def __init__(
        self,
        writer: wal.LogWriter,
        blob_writer: Callable[[], BlobWriter],
        release: Callable[[BlobWriter], None],
    ) -> None:
        self.writer, self._blob_writer, self._release = writer, blob_writer, release
        self.size = 0  # bytes
        self._calls: deque[BufferedBlobWriter] = deque()
        writer.retry = self.catch_up

    @property
    def error(self) -> OSError | None:
        """Why calls are waiting, or None if none is."""
        return self.writer.waiting_error if self._calls else None

    def add(self, call: BufferedBlobWriter) -> None:
        """Queue a call whose blobs the disk has refused, and warn."""
        with self.writer.lock:
            self.writer.check_open()
            self.writer.waiting_error = call.error
            self.size += call.size
            self.writer.waiting += len(call.events)
            self._calls.append(call)
        self.writer.warn_of(call.error)

    def catch_up(self) -> None:
        """Store and log all that waits, or raise and say how much is not saved."""
        for call in self._calls.copy():
            self._store(call)

    def _store(self, call: BufferedBlobWriter) -> None:
        blob_writer = self._blob_writer()
        try:
            try:
                call.store_into(blob_writer)
            except StorageError as error:
                self.writer.waiting_error = _bare(error)
                raise self.writer.write_error(self.writer.waiting_error) from error
            self._log(call)
        finally:
            self._release(blob_writer)
        self._release(call)

    def _log(self, call: BufferedBlobWriter) -> None:
        writer = self.writer
        with writer.lock:
            while call.events:
                body, seq = call.events[0], writer.next_seq
                del call.events[0]  # first, or a signal handler could log it too
                try:
                    writer.waiting -= 1
                    writer.append(body)
                finally:
                    if writer.next_seq == seq:
                        writer.waiting += 1
                        call.events.appendleft(body)
            if self._calls and self._calls[0] is call:
                self.size -= call.size
                del self._calls[0]


def _bare(error: StorageError) -> OSError:
    """The system's own words, without a traceback that would keep the caller's arrays alive."""
    return OSError(error.errno, os.strerror(error.errno or errno.EIO))
