"""Putting a segment together in memory, to publish it whole."""

from collections.abc import Callable
from pathlib import Path

from runstore.storage import fs
from runstore.storage.log import frames
from runstore.storage.run_files import Log, RunFiles


class SegmentBuilder:
    """The frames of a new segment of one log, from the seq `first_seq` on."""

    def __init__(self, files: RunFiles, log: Log, first_seq: int = 0) -> None:
        self.files, self.log, self.salt = files, log, files.salt(log)
        self.first_seq = self.next_seq = first_seq
        self.data = bytearray()

    @property
    def path(self) -> Path:
        """Where the segment belongs."""
        return self.files.segment(self.log, self.first_seq)

    def add(self, body: bytes, *, twice: bool, seq: int | None = None) -> None:
        """Frame a record. A copy gives `seq`, since damage may have left gaps in its source."""
        self.next_seq = self.next_seq if seq is None else seq
        frame = frames.frame_twice if twice else frames.frame
        self.add_frames(frame(self.salt, self.next_seq, body), 1)

    def add_frames(self, data: bytes, count: int) -> None:
        """Take `count` frames that were made with `salt`, numbered from `next_seq` on."""
        self.data += data
        self.next_seq += count

    def publish(self, counts: Callable[[], bool]) -> bool:
        """Create the segment. Returns False, and leaves nothing, if another writer was first.

        `counts` says whether the run's history now has these records, and not the other writer's.
        """
        outcome = fs.publish_and_confirm(self.path, [self.data], counts)
        if outcome is fs.Outcome.REPLACED:
            fs.remove(self.path)
        return outcome is fs.Outcome.WON

    def successor(self) -> "SegmentBuilder":
        """Start the segment that follows this one."""
        return SegmentBuilder(self.files, self.log, self.next_seq)
