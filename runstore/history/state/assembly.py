"""Putting the shards that ranks have saved together into checkpoints.

Rank 0's shard is the leader. Ranks never wait for each other, so which shards join it is worked
out here, from the logs alone: every reader, and so every rank, comes to the same result.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from runstore.events import Checkpointed, Dropped, Position
from runstore.history.state.metadata import Attempt, RunMetadata
from runstore.history.state.resume_rules import checkpoint_cut
from runstore.storage.layout import Log


@dataclass(frozen=True, eq=False)
class Shard:
    """What one rank has saved of a checkpoint, and the position of its event."""

    rank: int
    at: Position
    event: Checkpointed

    @property
    def mark(self) -> Position:
        """The position at which `checkpoint()` was called."""
        return self.event.origin or Position(self.at.attempt, self.event.mark)


@dataclass(frozen=True, eq=False)
class AssembledCheckpoint:
    """A whole checkpoint, with the name and score that it has now."""

    shards: dict[int, Shard]  # by rank
    name: str | None
    score: float | None
    dropped: bool  # its state is gone

    @property
    def leader(self) -> Shard:
        """Rank 0's shard."""
        return self.shards[0]


class Jobs:
    """Which attempts of different ranks ran together. Job n is rank 0's n-th attempt."""

    def __init__(self, metadata: RunMetadata) -> None:
        self._attempts: dict[int, list[Attempt]] = {}
        for attempt in metadata.trainings:
            self._attempts.setdefault(attempt.log.rank, []).append(attempt)
        self._numbers = {r: [a.log.attempt for a in own] for r, own in self._attempts.items()}
        # A rank that starts again is in a later job than before, and in any that it has seen.
        self._least: dict[Log, int] = {}
        for own in self._attempts.values():
            job = 0
            for attempt in own:
                job = self._least[attempt.log] = job + 1
                saves = (e for _, e in attempt.control_events if isinstance(e, Checkpointed))
                job = max([job, *(self._seen(0, event) for event in saves)])

    def earliest(self, log: Log) -> int:
        """Return the first job that an attempt can belong to: its own, if it saw no other start."""
        return self._least.get(log, 0)

    def is_one(self, leader: Shard, shard: Shard) -> bool:
        """Whether the two shards were saved by the same job."""
        leaders_job, job = self._count(0, leader.at.attempt), self._job_of(shard)
        own, seen = self._count(shard.rank, shard.at.attempt), self._seen(shard.rank, leader.event)
        if seen > own or self._seen(0, shard.event) > leaders_job:
            return False  # one of them had been started again when the other saved
        return job == leaders_job or (job > leaders_job and seen == own)

    def may_be_led(self, shard: Shard) -> bool:
        """Whether rank 0 may yet save a leader for this shard."""
        leaders = self._attempts.get(0, [])
        goes_on = bool(leaders) and not leaders[-1].ended
        return self._job_of(shard) >= len(leaders) + (not goes_on)

    def may_join(self, rank: int, leader: Shard) -> bool:
        """Whether the rank may yet save a shard for this leader."""
        if not (own := self._attempts.get(rank)) or not own[-1].ended:
            return True
        return self._least[own[-1].log] < self._count(0, leader.at.attempt)

    def _job_of(self, shard: Shard) -> int:
        return max(
            self._least.get(Log(shard.rank, shard.at.attempt), 0), self._seen(0, shard.event)
        )

    def _seen(self, rank: int, event: Checkpointed) -> int:
        return self._count(rank, event.beside[rank]) if rank < len(event.beside) else 0

    def _count(self, rank: int, attempt: int) -> int:
        """Count the rank's own attempts up to this number."""
        return bisect_right(self._numbers.get(rank, []), attempt)


class Assembly:
    """A run's shards, sorted into the checkpoints that are whole and those that are pending."""

    def __init__(self, metadata: RunMetadata) -> None:
        self._metadata = metadata
        self._saves: dict[int, list[Shard | int]] = {}  # by rank: shards, and steps of cuts
        self._cut: set[Shard] = set()  # superseded by a later restore or rewind
        self._dropped: dict[Position, bool] = {}  # by the leader's position: whether it is void
        self._jobs = Jobs(metadata)
        self._open: list[Shard] = []  # may yet join a checkpoint that rank 0 is to save
        self.pending: dict[Shard, dict[int, Shard]] = {}  # not whole: the shards, by leader
        self.shards: list[Shard] = []  # all that were ever saved
        for rank in metadata.ranks:
            self._read(rank)
        self.whole = self._assemble()  # not superseded: by step, and then in the order saved

    @property
    def loadable(self) -> list[AssembledCheckpoint]:
        """The whole checkpoints that have not been dropped."""
        return [saved for saved in self.whole if not saved.dropped]

    @property
    def needed(self) -> list[Shard]:
        """The shards whose state can still be asked for."""
        kept = (shard for saved in self.loadable for shard in saved.shards.values())
        waiting = (
            shard
            for leader, shards in self.pending.items()
            # A rank that has not been seen may always join.
            if all(
                rank in shards or rank >= leader.event.ranks or self._jobs.may_join(rank, leader)
                for rank in self._saves
            )
            for shard in shards.values()
        )
        return [*kept, *waiting, *self._open]

    def _read(self, rank: int) -> None:
        saves = self._saves[rank] = []
        for attempt in self._metadata.of_rank(rank):
            for seq, event in attempt.control_events:
                if isinstance(event, Checkpointed):
                    self.shards.append(Shard(rank, Position(attempt.log.attempt, seq), event))
                    saves.append(self.shards[-1])
                elif isinstance(event, Dropped):
                    for at in event.checkpoints:
                        self._dropped[at] = event.void or self._dropped.get(at, False)
                elif (step := checkpoint_cut(event)) is not None:
                    saves.append(step)
        ceiling = float("inf")
        for save in reversed(saves):
            if isinstance(save, int):
                ceiling = min(ceiling, save)
            elif save.event.step > ceiling:
                self._cut.add(save)

    def _assemble(self) -> list[AssembledCheckpoint]:
        members = {leader: {0: leader} for leader in self._of(0, cut=False) + self._of(0, cut=True)}
        for rank in (rank for rank in self._saves if rank):
            for cut in (False, True):
                for leader, shard in self._pairs(rank, cut):
                    members[leader][rank] = shard
        by_step: dict[int, list[AssembledCheckpoint]] = {}
        named: dict[str, AssembledCheckpoint] = {}
        for save in self._saves.get(0, ()):
            if isinstance(save, int):
                by_step = {step: peers for step, peers in by_step.items() if step <= save}
                named = {n: saved for n, saved in named.items() if saved.leader.event.step <= save}
            elif self._dropped.get(save.at):
                continue
            elif all(rank in members[save] for rank in range(save.event.ranks)):
                event, dropped = save.event, save.at in self._dropped
                new = AssembledCheckpoint(members[save], event.name, event.score, dropped)
                _add(by_step, named, new)
                if event.ranks > 1 and save not in self._cut:
                    self.pending.clear()  # every rank has gone past them
            elif save not in self._cut:
                self.pending[save] = members[save]
        return [saved for step in sorted(by_step) for saved in by_step[step]]

    def _of(self, rank: int, cut: bool) -> list[Shard]:
        shards = (save for save in self._saves.get(rank, ()) if isinstance(save, Shard))
        return [shard for shard in shards if (shard in self._cut) == cut]

    def _pairs(self, rank: int, cut: bool) -> Iterator[tuple[Shard, Shard]]:
        """Yield each leader with the rank's shard for it. Both ranks save in the same order."""
        shards = self._of(rank, cut)
        places: dict[int, list[int]] = {}
        for index, shard in enumerate(shards):
            places.setdefault(shard.event.step, []).append(index)
        floors: dict[int, int] = {}  # by rank 0's attempt: the first shard that is still free
        for leader in self._of(0, cut):
            needs_all = leader.event.ranks > 1
            matches = [
                index
                for index in places.get(leader.event.step, ())
                if index >= floors.get(leader.at.attempt, 0)
                and (shards[index].event.ranks == leader.event.ranks or not needs_all)
                and self._jobs.is_one(leader, shards[index])
            ]
            if matches and needs_all:  # one to one, or saving a step twice could mix two states
                floors[leader.at.attempt] = matches[0] + 1
                yield leader, shards[matches[0]]
            elif matches:
                floors[leader.at.attempt] = matches[0]
                in_a_row = [shards[i] for n, i in enumerate(matches) if i == matches[0] + n]
                namesakes = [shard for shard in in_a_row if shard.event.name == leader.event.name]
                yield leader, (namesakes or in_a_row)[-1]
        if not cut:
            newest = self._metadata.newest(0)
            free = shards[floors.get(newest.log.attempt, 0) :] if newest else shards
            self._open += filter(self._jobs.may_be_led, free)


def _add(
    by_step: dict[int, list[AssembledCheckpoint]],
    named: dict[str, AssembledCheckpoint],
    new: AssembledCheckpoint,
) -> None:
    """Add a checkpoint. It takes its name from any other, and replaces its step's unnamed one."""
    if new.name in named:
        old = named[new.name]
        peers = by_step[old.leader.event.step]
        peers[peers.index(old)] = replace(old, name=None)
        for replaced in [peer for peer in peers if peer.name is None][:-1]:
            peers.remove(replaced)
    peers = by_step.setdefault(new.leader.event.step, [])
    for replaced in [peer for peer in peers if peer.name is None]:
        peers.remove(replaced)
        if new.score is None and replaced.leader.at.attempt == new.leader.at.attempt:
            new = replace(new, score=replaced.score)  # as when the last step is saved as "final"
    peers.append(new)
    if new.name is not None:
        named[new.name] = new
