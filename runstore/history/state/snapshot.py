"""A run at one moment: its archive, the log beyond it, and who was still writing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from runstore.history.format.commit import Commit, Cursor, Damage
from runstore.history.format.parts import PartChecker
from runstore.history.format.segments import Batch
from runstore.history.state import abridging
from runstore.history.state.attempts import Attempt
from runstore.history.state.liveness import Liveness
from runstore.history.state.metadata import RunMetadata
from runstore.storage import fs
from runstore.storage.blobs import Blobs, Fetch
from runstore.storage.layout import Area
from runstore.storage.run_files import Log, RunFiles

if TYPE_CHECKING:
    from runstore.history.state.assembly import Assembly
    from runstore.history.state.records import Records

ABANDON_AFTER = 7 * 86400.0  # seconds after which a silent writer on another host is gone for good

# Where ranks differ, the run has the first of these that any rank has.
_PRECEDENCE = ("running", "failed", "crashed", "interrupted", "finished")


@dataclass(eq=False, kw_only=True)
class Snapshot:
    """A run as a reader sees it at one moment. `RunReader` takes it."""

    root: Path
    run_id: str
    files: RunFiles
    commit: Commit
    batches: tuple[Batch, ...]  # what the commit does not cover
    cursors: dict[Log, Cursor]  # where the batches end
    metadata: RunMetadata
    liveness: dict[Log, Liveness]  # of the logs that still have a segment
    whole: bool  # False if reading stopped at a limit
    rank: int | None = None  # the only one whose records it has, if the run has others
    # With `rank`: reads the rank that the scores come from, or gives None if this one will do.
    find_scores: Callable[[Snapshot], Snapshot | None] = lambda run: None
    checker: PartChecker = field(default_factory=PartChecker)
    fetch: Fetch | None = None
    # By first seq, how far each segment that was read goes. Those of copies may overlap.
    reaches: dict[Log, dict[int, int]] = field(default_factory=dict)
    # This snapshot's records, once they are asked for. Until then, those of an earlier snapshot of
    # the same commit, which may save working out again which are live.
    latest_records: Records | None = None
    latest_assembly: Assembly | None = None  # likewise

    @cached_property
    def records(self) -> Records:
        """The run's records, and which of them are live."""
        from runstore.history.state.records import Records  # loads NumPy

        steps = self.assembly.steps
        records = Records(
            self.files, self.commit, self.batches, self.metadata, steps, self.checker, self.rank
        )
        earlier, self.latest_records = self.latest_records, None
        if earlier and self.goes_on_from(earlier.batches):
            records.go_on_from(earlier)
        self.latest_records = records
        return records

    @property
    def scored(self) -> Snapshot:
        """A snapshot whose records give the scores: this, or else a later one of another rank."""
        return self._of_objective or self

    @cached_property
    def _of_objective(self) -> Snapshot | None:
        return None if self.rank is None else self.find_scores(self)

    def has_objective(self, rank: int) -> bool:
        """Whether a rank has a live value of the objective, among the records that are here."""
        objective = self.metadata.logged_objective
        key = self.metadata.key_names.shown(objective.key) if objective else None
        return key is not None and (key, rank) in self.records.stats["metrics"]

    def goes_on_from(self, batches: tuple[Batch, ...]) -> bool:
        """Whether its batches start with these, which are an earlier snapshot's."""
        count = len(batches)
        return count <= len(self.batches) and (not count or self.batches[count - 1] is batches[-1])

    @cached_property
    def assembly(self) -> Assembly:
        """The run's checkpoints, put together from the shards of all ranks."""
        from runstore.history.state.assembly import Assembly

        earlier = self.latest_assembly
        if not (earlier and earlier.metadata is self.metadata):
            self.latest_assembly = earlier = Assembly(self.metadata, earlier)
        return earlier

    @cached_property
    def unabridged(self) -> Snapshot:
        """The run with the control events that its commit leaves out."""
        metadata = abridging.completed(self.metadata, self.files, self.commit, self.checker)
        return replace(self, metadata=metadata, latest_records=None)

    @cached_property
    def config_history(self) -> RunMetadata:
        """The metadata with all updates of the config, the overwritten ones too."""
        files, commit = self.files, self.commit
        return abridging.completed(self.metadata, files, commit, self.checker, ["configured"])

    @property
    def blobs(self) -> Blobs:
        """The blobs of logged values and saved files."""
        return self.blobs_in("values")

    @property
    def state(self) -> Blobs:
        """The blobs of checkpoints."""
        return self.blobs_in("state")

    def blobs_in(self, area: Area) -> Blobs:
        """Return one area of the store's blobs."""
        return Blobs(self.root, area, self.fetch)

    def is_omitted(self, digest: str, area: Area = "state") -> bool:
        """Whether a blob is not here because the run was copied without it."""
        return self.files.omitted(area).exists() and not self.blobs_in(area).has(digest)

    def is_over(self, log: Log) -> bool:
        """Whether nothing more can be written to a log that still has a segment."""
        liveness = self.liveness.get(log) if self.whole else None
        if liveness is not Liveness.LAPSED:
            return liveness is Liveness.DEAD
        # It may be a suspended job, which will wake and write on.
        fenced = self.metadata.attempts[log].fence is not None
        return fenced or fs.age_of(self.last_segment(log)) > ABANDON_AFTER

    def last_segment(self, log: Log) -> Path:
        """Return the path of the segment in which the reading of a log ended."""
        return self.files.segment(log, self.cursors[log].segment)

    def sync_logs(self, rank: int | None = None) -> None:
        """Make durable what was read from the logs, of which some may be only in the kernel."""
        for log in self.liveness:
            if rank in (None, log.rank):
                with suppress(FileNotFoundError):  # it has been archived
                    fs.sync_path(self.last_segment(log))

    @property
    def damage(self) -> list[Damage]:
        """What was found wrong in the logs, now or when they were compacted."""
        return [*self.commit.damage, *(d for batch in self.batches for d in batch.damage)]

    def damage_reports(self) -> list[str]:
        """Return a message for each item of `damage`."""
        return [f"{self.files.folder / damage.file}: {damage.what}" for damage in self.damage]

    def status_of(self, attempt: Attempt) -> str:
        """Return how an attempt has ended, or else "running" or "crashed"."""
        if attempt.ended:
            return "queued" if attempt.queued else attempt.ended.status
        running = attempt.fence is None and self.liveness.get(attempt.log, Liveness.DEAD).running
        return "running" if running else "crashed"

    @property
    def deciding_attempt(self) -> Attempt:
        """The attempt whose status is the run's."""
        metadata = self.metadata
        newest = [attempt for rank in metadata.ranks if (attempt := metadata.newest(rank))]
        last = [a for a in metadata.of_rank(0) if a.queued or not a.attached][-1:]
        if last and last[0].queued and "running" not in map(self.status_of, newest):
            return last[0]
        if not newest:
            return metadata.opened[0]
        if leader := newest[0].started:  # leave out ranks that were over before this job began
            newest[1:] = [
                attempt
                for attempt in newest[1:]
                if self.status_of(attempt) == "running"
                or self.cursors[attempt.log].time >= leader.time
            ]
        return min(newest, key=lambda attempt: _PRECEDENCE.index(self.status_of(attempt)))

    @property
    def status(self) -> str:
        """The run's status."""
        return self.status_of(self.deciding_attempt)
