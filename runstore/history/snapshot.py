"""A run at one moment: its archive, the log beyond it, and who was still writing."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from runstore.history.commit import Commit, Cursor, Damage
from runstore.history.journal import Attempt, Journal
from runstore.history.liveness import Pulse
from runstore.history.tail import Batch
from runstore.storage.blobs import Blobs
from runstore.storage.layout import Log, RunFiles

if TYPE_CHECKING:
    from runstore.history.records import Records

# Where ranks differ, the run has the first of these that any rank has.
_PRECEDENCE = ("running", "failed", "crashed", "interrupted", "finished")


@dataclass(eq=False)
class Snapshot:
    root: Path
    run_id: str
    files: RunFiles
    commit: Commit
    batches: tuple[Batch, ...]  # what the commit does not cover
    cursors: dict[Log, Cursor]  # where the batches end
    journal: Journal
    pulses: dict[Log, Pulse]  # of the logs that still have a segment
    whole: bool  # False if reading stopped at a limit
    verified: set[object]  # the parts found sound, shared with later snapshots

    @cached_property
    def records(self) -> Records:
        from runstore.history.records import Records  # loads NumPy, which a new run does not need

        return Records(self.files, self.commit, self.batches, self.journal, self.verified)

    @property
    def blobs(self) -> Blobs:
        return Blobs(self.root)

    @property
    def damage(self) -> list[Damage]:
        """What was found wrong in the logs, now or when they were compacted."""
        return [*self.commit.damage, *(d for batch in self.batches for d in batch.damage)]

    def damage_reports(self) -> list[str]:
        return [f"{self.files.folder / found.file}: {found.what}" for found in self.damage]

    def status_of(self, attempt: Attempt) -> str:
        if attempt.ended:
            return attempt.ended.status
        running = attempt.fence is None and self.pulses.get(attempt.log, Pulse.DEAD).running
        return "running" if running else "crashed"

    @property
    def deciding_attempt(self) -> Attempt:
        """The attempt whose status is the run's."""
        journal = self.journal
        newest = [attempt for rank in journal.ranks if (attempt := journal.newest(rank))]
        if not newest:
            return next(iter(journal.attempts.values()))
        if lead := newest[0].started:  # leave out ranks that were over before this job began
            newest[1:] = [
                attempt
                for attempt in newest[1:]
                if self.status_of(attempt) == "running"
                or self.cursors[attempt.log].time >= lead.time
            ]
        return min(newest, key=lambda attempt: _PRECEDENCE.index(self.status_of(attempt)))

    @property
    def status(self) -> str:
        return self.status_of(self.deciding_attempt)
