"""Putting the shards that ranks have saved together into checkpoints.

Rank 0's shard is the leader. Ranks never wait for each other, so which shards join it is worked
out here, from the logs alone: every reader, and so every rank, comes to the same result.

An assembly goes on from an earlier one where it can, and then looks only at the new events and the
last few leaders. Whatever could change more than those makes it start from the beginning.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from runstore.events import Checkpointed, Dropped, Event, Position
from runstore.history.state.attempts import Attempt
from runstore.history.state.metadata import RunMetadata
from runstore.history.state.resume_rules import checkpoint_cut
from runstore.storage.run_files import Log

RECENT = 4  # saves of rank 0 that other ranks may lag behind, at no extra cost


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
                job = max(job, self._count(0, attempt.leader_seen))

    def is_like(self, other: "Jobs") -> bool:
        """Whether it has the same attempts as the other, in the same jobs."""
        return self._least == other._least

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


@dataclass
class _Saves:
    """One rank's shards in the order saved: either those that are superseded, or the others."""

    shards: list[Shard] = field(default_factory=list)
    places: dict[int, tuple[int, ...]] = field(default_factory=dict)  # their indexes, by step

    def extended(self, new: list[Shard]) -> "_Saves":
        places = self.places.copy()
        for index, shard in enumerate(new, start=len(self.shards)):
            places[shard.event.step] = (*places.get(shard.event.step, ()), index)
        return _Saves([*self.shards, *new], places)


class _Fold:
    """What rank 0's saves and cuts add up to. Its checkpoints are not marked as dropped."""

    def __init__(self) -> None:
        self.by_step: dict[int, tuple[AssembledCheckpoint, ...]] = {}
        self.steps: list[int] = []  # the keys of `by_step`, sorted
        self.kept_steps: set[int] = set()  # any other step has only dropped checkpoints
        self.marks: list[Position] = []  # of its leaders, sorted
        self.nearby_marks: list[Position] = []  # of those that have a nearby score
        self.named: dict[str, AssembledCheckpoint] = {}
        self.pending: dict[Shard, dict[int, Shard]] = {}
        # By rank, whether superseded, and rank 0's attempt: the first shard that is still free.
        self.floors: dict[tuple[int, bool, int], int] = {}

    def copied(self) -> Self:
        new = copy(self)
        vars(new).update({name: value.copy() for name, value in vars(self).items()})
        return new

    def add(self, new: AssembledCheckpoint) -> None:
        """Add a checkpoint. It takes its name from any other, and replaces its step's unnamed."""
        if new.name in self.named:
            old = self.named[new.name]
            step = old.leader.event.step
            peers = [replace(p, name=None) if p is old else p for p in self.by_step[step]]
            replaced = [peer for peer in peers if peer.name is None][:-1]
            self._set(step, [peer for peer in peers if peer not in replaced])
        step = new.leader.event.step
        peers = list(self.by_step.get(step, ()))
        for old in (peer for peer in peers if peer.name is None):
            if new.score is None and old.leader.at.attempt == new.leader.at.attempt:
                new = replace(new, score=old.score)  # as when the last step is saved as "final"
        self.kept_steps.add(step)
        self._set(step, [*(peer for peer in peers if peer.name is not None), new])
        if new.name is not None:
            self.named[new.name] = new

    def cut(self, step: int) -> None:
        """Remove the checkpoints above a step."""
        while self.steps and self.steps[-1] > step:
            self._set(self.steps[-1], [])
            del self.by_step[self.steps.pop()]
        self.named = {n: each for n, each in self.named.items() if each.leader.event.step <= step}

    def _set(self, step: int, peers: list[AssembledCheckpoint]) -> None:
        if step not in self.by_step:
            insort(self.steps, step)
        for old in self.by_step.get(step, ()):
            for marks in self._lists_for(old.leader):
                del marks[bisect_left(marks, old.leader.mark)]
        for new in peers:
            for marks in self._lists_for(new.leader):
                insort(marks, new.leader.mark)
        self.by_step[step] = tuple(peers)

    def _lists_for(self, leader: Shard) -> list[list[Position]]:
        has_nearby = leader.event.nearby_score is not None
        return [self.marks, self.nearby_marks] if has_nearby else [self.marks]


class Assembly:
    """A run's shards, sorted into the checkpoints that are whole and those that are pending."""

    def __init__(self, metadata: RunMetadata, earlier: "Assembly | None" = None) -> None:
        """`earlier`, of the same run, may save work. It makes no difference to the result."""
        self.metadata, self._jobs = metadata, Jobs(metadata)
        self._saves: dict[tuple[int, bool], _Saves] = {}  # by rank, and whether superseded
        self._cut: set[Shard] = set()  # superseded by a later restore or rewind
        self._dropped: dict[Position, bool] = {}  # by the leader's position: whether it is void
        self._recent: list[Shard | int] = []  # rank 0's last shards, and steps of cuts
        self._before_recent = _Fold()
        self._lone: set[Position] = set()  # leaders that are whole, and whose shards are not listed
        if earlier and (new := self._events_after(earlier)) is not None:
            self._saves, self._dropped = earlier._saves.copy(), earlier._dropped.copy()
            self._cut, self._recent = earlier._cut.copy(), earlier._recent.copy()
            self._before_recent, self._lone = earlier._before_recent, earlier._lone
            self._read(new)
        else:
            self._read({log: attempt.control_events for log, attempt in metadata.attempts.items()})
            self._lone = self._dropped.keys() & metadata.lone_leaders
        self._fold = self._assemble()
        self.pending = self._fold.pending  # not whole: the shards, by leader
        # The whole checkpoints that have not been dropped, in the order of `whole`.
        self.loadable = [
            saved
            for step in sorted(self._fold.kept_steps)
            for saved in self._fold.by_step.get(step, ())
            if saved.leader.at not in self._dropped
        ]

    @cached_property
    def whole(self) -> list[AssembledCheckpoint]:
        """The checkpoints that are not superseded: by step, and then in the order saved."""
        return [saved for step in self.steps for saved in self.at(step)]

    @property
    def steps(self) -> list[int]:
        """The steps of the whole checkpoints, ascending and each once."""
        return self._fold.steps

    def at(self, step: int) -> list[AssembledCheckpoint]:
        """List the whole checkpoints of one step, in the order saved."""
        peers = self._fold.by_step.get(step, ())
        return [replace(p, dropped=True) if p.leader.at in self._dropped else p for p in peers]

    def has_mark_between(self, after: Position, until: Position, *, nearby: bool = False) -> bool:
        """Whether a whole checkpoint, or one with a `nearby` score, was called for in between."""
        marks = self._fold.nearby_marks if nearby else self._fold.marks
        return bisect_right(marks, after) < bisect_right(marks, until)

    @cached_property
    def shards(self) -> list[Shard]:
        """All shards that were saved."""
        return [shard for saves in self._saves.values() for shard in saves.shards]

    @property
    def needed(self) -> list[Shard]:
        """The shards whose state can still be asked for."""
        ranks = self.metadata.ranks
        kept = (shard for saved in self.loadable for shard in saved.shards.values())
        waiting = (
            shard
            for leader, shards in self.pending.items()
            # A rank that has not been seen may always join.
            if all(
                rank in shards or rank >= leader.event.ranks or self._jobs.may_join(rank, leader)
                for rank in ranks
            )
            for shard in shards.values()
        )
        return [*kept, *waiting, *self._open()]

    def spent(self) -> dict[Position, list[Shard]]:
        """Return, by leader, the other shards of those dropped checkpoints that can do without.

        Leaving them out must not change how the rest are paired. So each has to be the only one
        of its step, and to lie between two that have found their leaders.
        """
        paired = {shard for saved in self.whole for shard in saved.shards.values()}

        def can_go(shard: Shard) -> bool:
            saves = self._of(shard.rank, cut=False)
            if len(places := saves.places.get(shard.event.step, ())) != 1:
                return False
            around = saves.shards[max(places[0] - 1, 0) : places[0] + 2]
            own = [each for each in around if each.at.attempt == shard.at.attempt]
            return own[-1] is not shard and paired.issuperset(own)

        return {
            saved.leader.at: [shard for shard in saved.shards.values() if shard.rank]
            for saved in self.whole
            if saved.dropped and len(saved.shards) > 1 and all(map(can_go, saved.shards.values()))
        }

    def _open(self) -> Iterable[Shard]:
        """Yield the shards that may yet join a checkpoint that rank 0 is to save."""
        newest = self.metadata.newest(0)
        for (rank, cut), saves in self._saves.items():
            if rank and not cut:
                floor = self._fold.floors.get((rank, cut, newest.log.attempt), 0) if newest else 0
                yield from filter(self._jobs.may_be_led, saves.shards[floor:])

    def _events_after(self, earlier: "Assembly") -> dict[Log, list[tuple[int, Event]]] | None:
        """Return the events that `earlier` lacks, or None if they could change what it has."""
        attempts, before = self.metadata.attempts, earlier.metadata.attempts
        if attempts.keys() != before.keys() or not self._jobs.is_like(earlier._jobs):
            return None
        new = {}
        for log, attempt in attempts.items():
            if attempt is before[log]:
                continue
            if not attempt.goes_on_from(before[log]):
                return None
            new[log] = attempt.control_events[len(before[log].control_events) :]
            if not all(earlier._can_take(log, seq, event) for seq, event in new[log]):
                return None
        return new

    def _can_take(self, log: Log, seq: int, event: Event) -> bool:
        """Whether an event leaves alone all that comes before the recent leaders."""
        cut = checkpoint_cut(event)
        if cut is None and not isinstance(event, Checkpointed):
            return not (isinstance(event, Dropped) and event.void)
        if self._last_to_act.get(log.rank, log) > log:
            return False  # it does not go to the end of its rank's saves
        if not isinstance(event, Checkpointed):
            return all(cut is not None and step <= cut for step in self._of(log.rank, False).places)
        shard, leaders = Shard(log.rank, Position(log.attempt, seq), event), self._of(0, False)
        return not log.rank or not any(
            leader not in self._recent and self._jobs.is_one(leader, shard)
            for leader in map(leaders.shards.__getitem__, leaders.places.get(event.step, ()))
        )

    @cached_property
    def _last_to_act(self) -> dict[int, Log]:
        """By rank, the last log that has saved a checkpoint or gone back."""
        metadata = self.metadata
        acts = (
            log for log, a in metadata.attempts.items() if a.rewinds or log in metadata.objectives
        )
        return {log.rank: log for log in acts}

    def _read(self, new: Mapping[Log, Collection[tuple[int, Event]]]) -> None:
        by_rank: dict[int, list[Shard | int]] = {}  # shards, and steps of cuts
        for log, control_events in new.items():
            saves = by_rank.setdefault(log.rank, [])
            for seq, event in control_events:
                if isinstance(event, Checkpointed):
                    saves.append(Shard(log.rank, Position(log.attempt, seq), event))
                elif isinstance(event, Dropped):
                    for at in event.checkpoints:
                        self._dropped[at] = event.void or self._dropped.get(at, False)
                elif (step := checkpoint_cut(event)) is not None:
                    saves.append(step)
        self._recent += by_rank.get(0, ())
        for rank, saves in by_rank.items():
            ceiling = float("inf")
            for save in reversed(saves):
                if isinstance(save, int):
                    ceiling = min(ceiling, save)
                elif save.event.step > ceiling:
                    self._cut.add(save)
            for cut in (False, True):
                if own := [s for s in saves if isinstance(s, Shard) and (s in self._cut) == cut]:
                    self._saves[rank, cut] = self._of(rank, cut).extended(own)

    def _assemble(self) -> _Fold:
        """Apply the recent saves, and count all but the last few as no longer recent."""
        fold, saves = self._before_recent.copied(), self._recent
        self._recent = saves[-RECENT:]
        if older := saves[:-RECENT]:
            self._apply(fold, older)
            fold.kept_steps = {
                step
                for step in fold.kept_steps
                if any(saved.leader.at not in self._dropped for saved in fold.by_step.get(step, ()))
            }
            self._before_recent = fold.copied()
        self._apply(fold, self._recent)
        return fold

    def _apply(self, fold: _Fold, saves: list[Shard | int]) -> None:
        for save in saves:
            if isinstance(save, int):
                fold.cut(save)
                continue
            event, cut, members = save.event, save in self._cut, {0: save}
            is_lone = save.at in self._lone
            for rank, is_cut in () if is_lone else self._saves:
                if rank and is_cut == cut and (shard := self._pair(fold, save, rank, cut)):
                    members[rank] = shard
            if self._dropped.get(save.at):
                continue
            if is_lone or all(rank in members for rank in range(event.ranks)):
                by_rank = dict(sorted(members.items()))
                fold.add(AssembledCheckpoint(by_rank, event.name, event.score, dropped=False))
                if event.ranks > 1 and not cut:
                    fold.pending.clear()  # every rank has gone past them
            elif not cut:
                fold.pending[save] = members

    def _of(self, rank: int, cut: bool) -> _Saves:
        return self._saves.get((rank, cut)) or _Saves()

    def _pair(self, fold: _Fold, leader: Shard, rank: int, cut: bool) -> Shard | None:
        """Take the rank's shard for a leader. Both ranks save in the same order."""
        saves, floor = self._saves[rank, cut], (rank, cut, leader.at.attempt)
        shards, needs_all = saves.shards, leader.event.ranks > 1
        places = saves.places.get(leader.event.step, ())
        matches = [
            index
            for index in places[bisect_left(places, fold.floors.get(floor, 0)) :]
            if (shards[index].event.ranks == leader.event.ranks or not needs_all)
            and self._jobs.is_one(leader, shards[index])
        ]
        if not matches:
            return None
        if needs_all:  # one to one, or saving a step twice could mix two states
            fold.floors[floor] = matches[0] + 1
            return shards[matches[0]]
        fold.floors[floor] = matches[0]
        in_a_row = [shards[i] for n, i in enumerate(matches) if i == matches[0] + n]
        namesakes = [shard for shard in in_a_row if shard.event.name == leader.event.name]
        return (namesakes or in_a_row)[-1]
