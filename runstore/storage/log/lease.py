"""A writer's right to its log: the heartbeat that keeps it, and the fence that ends it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runstore.storage import fs, host, regular
from runstore.storage.log.wal import LogWriter, Segment

HEARTBEAT = 5.0  # seconds between touches of the current segment
LEASE = 60.0  # seconds without a touch, after which other hosts presume the writer dead


class Lease:
    """Shows other hosts that a writer is alive, and stops it once one of them has fenced it."""

    def __init__(self, writer: LogWriter, still_counts: Callable[[int], bool]) -> None:
        """Have the writer check this lease whenever it has synced.

        `still_counts` says whether the run's history has this log, not fenced, up to the segment
        with that first seq. It is asked only when the files alone cannot tell.
        """
        self._writer, self._still_counts = writer, still_counts
        self._checked = writer.segment  # the current one at the last check
        self._renewed_at = time.monotonic()
        writer.check_lease = lambda: self.check_fence()

    def renew(self) -> None:
        """Touch the current segment, if a heartbeat is due."""
        if (now := time.monotonic()) - self._renewed_at >= HEARTBEAT:
            with suppress(OSError):
                fs.touch(os.fspath(self._writer.segment.path))
                self._renewed_at = now

    def check_fence(self) -> None:
        """Stop the writer for good if it has been fenced, or its log was removed.

        Compaction removes a fenced log's segments, and then its fence. So a writer that looks
        for them in the other order finds the fence, or misses the segment that it saw last.
        """
        writer = self._writer
        segment, checked = writer.segment, self._checked
        with suppress(FileNotFoundError, NotADirectoryError):
            regular.retry_if_stale(host.refresh, writer.files.folder)
        fence, reason = writer.files.fence(writer.log), ""
        if regular.retry_if_stale(Path.exists, fence):
            with suppress(OSError):
                reason = regular.read(fence).decode(errors="replace")
        elif self._is_there(checked) or self._may_go_on_without(checked):
            with writer.lock:
                if self._checked is checked:
                    self._checked = segment
            return
        writer.stop_for_good(reason or "a later attempt has taken over, or its log was removed")

    def _is_there(self, segment: Segment) -> bool:
        try:
            status = regular.status_of(segment.path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        # Mounts of cloud storage make up their inode numbers, and change them.
        is_same = self._writer.uploads_late or os.path.samestat(status, segment.status)
        return is_same and not segment.is_rewritten

    def _may_go_on_without(self, gone: Segment) -> bool:
        """Whether compaction may rightly have removed it: it has a successor, or its log ended."""
        with self._writer.lock:
            current = self._writer.segment
            if gone is current and not (gone.is_rewritten or self._writer.is_leaving_segment):
                return False
        return self._still_counts(current.first_seq)
