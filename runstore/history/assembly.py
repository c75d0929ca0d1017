"""Putting the parts that ranks have saved together into checkpoints.

Rank 0's part leads. Ranks never wait for each other, so which other parts belong to it is worked
out here, from the logs alone: every reader, and so every rank, comes to the same result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from runstore.events import Checkpointed, Dropped, Position
from runstore.history.journal import Journal
from runstore.history.rules import checkpoint_cut


@dataclass(frozen=True, eq=False)
class SavedPart:
    rank: int
    at: Position
    event: Checkpointed

    @property
    def mark(self) -> Position:
        return Position(self.at.attempt, self.event.mark)


@dataclass(frozen=True, eq=False)
class Assembled:
    """A whole checkpoint, with the name and score that it has now."""

    parts: dict[int, SavedPart]  # by rank
    name: str | None
    score: float | None
    dropped: bool  # its state is gone

    @property
    def lead(self) -> SavedPart:
        return self.parts[0]


class Assembly:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._saves: dict[int, list[SavedPart | int]] = {}  # by rank: parts, and cuts at steps
        self._cut: set[SavedPart] = set()
        self._dropped: dict[Position, bool] = {}  # and whether it is void
        self._open: list[SavedPart] = []  # may yet join a checkpoint that rank 0 is to save
        self.pending: list[SavedPart] = []  # leads that wait for other ranks
        self.parts: list[SavedPart] = []  # all that were ever saved
        for rank in journal.ranks:
            self._read(rank)
        self.whole = self._assemble()  # not superseded: by step, and then in the order saved

    @property
    def needed(self) -> list[SavedPart]:
        """The parts whose state can still be asked for."""
        kept = (p for found in self.whole if not found.dropped for p in found.parts.values())
        return [*kept, *self.pending, *self._open]

    def _read(self, rank: int) -> None:
        saves = self._saves[rank] = []
        for attempt in self._journal.of_rank(rank):
            for seq, event in attempt.steering:
                if isinstance(event, Checkpointed):
                    self.parts.append(SavedPart(rank, Position(attempt.log.attempt, seq), event))
                    saves.append(self.parts[-1])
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

    def _assemble(self) -> list[Assembled]:
        members = {lead: {0: lead} for lead in self._of(0, cut=False) + self._of(0, cut=True)}
        for rank in (rank for rank in self._saves if rank):
            for cut in (False, True):
                for lead, part in self._pairs(rank, cut):
                    members[lead][rank] = part
        by_step: dict[int, list[Assembled]] = {}
        named: dict[str, Assembled] = {}
        for save in self._saves.get(0, ()):
            if isinstance(save, int):
                by_step = {step: found for step, found in by_step.items() if step <= save}
                named = {n: found for n, found in named.items() if found.lead.event.step <= save}
            elif self._dropped.get(save.at):
                continue
            elif all(rank in members[save] for rank in range(save.event.ranks)):
                event, dropped = save.event, save.at in self._dropped
                _add(by_step, named, Assembled(members[save], event.name, event.score, dropped))
                if event.ranks > 1 and save not in self._cut:
                    self.pending.clear()  # every rank has gone past them
            elif save not in self._cut:
                self.pending.append(save)
        return [found for step in sorted(by_step) for found in by_step[step]]

    def _of(self, rank: int, cut: bool) -> list[SavedPart]:
        parts = (save for save in self._saves.get(rank, ()) if isinstance(save, SavedPart))
        return [part for part in parts if (part in self._cut) == cut]

    def _pairs(self, rank: int, cut: bool) -> Iterator[tuple[SavedPart, SavedPart]]:
        """Each lead with the rank's part for it. Both ranks save in the same order."""
        parts, floor = self._of(rank, cut), 0
        places: dict[int, list[int]] = {}
        for index, part in enumerate(parts):
            places.setdefault(part.event.step, []).append(index)
        for lead in self._of(0, cut):
            found = [
                index
                for index in places.get(lead.event.step, ())
                if index >= floor and self._are_of_one_job(lead, parts[index])
            ]
            if found:
                floor = found[0]
                in_a_row = [parts[i] for n, i in enumerate(found) if i == floor + n]
                namesakes = [part for part in in_a_row if part.event.name == lead.event.name]
                yield lead, (namesakes or in_a_row)[-1]
        if not cut:
            self._open += parts[floor:]

    def _are_of_one_job(self, lead: SavedPart, part: SavedPart) -> bool:
        return not (self._outlived(lead, part) or self._outlived(part, lead))

    def _outlived(self, old: SavedPart, new: SavedPart) -> bool:
        """Whether the rank that saved `old` had been started again when `new` was saved."""
        seen = new.event.beside[old.rank] if old.rank < len(new.event.beside) else 0
        return seen > old.at.attempt and any(
            old.at.attempt < attempt.log.attempt <= seen and not attempt.attached
            for attempt in self._journal.of_rank(old.rank)
        )


def _add(by_step: dict[int, list[Assembled]], named: dict[str, Assembled], new: Assembled) -> None:
    """Using a name again moves the name. Saving a step again replaces its unnamed checkpoint."""
    if new.name in named:
        old = named[new.name]
        peers = by_step[old.lead.event.step]
        peers[peers.index(old)] = replace(old, name=None)
        for replaced in [found for found in peers if found.name is None][:-1]:
            peers.remove(replaced)
    peers = by_step.setdefault(new.lead.event.step, [])
    for replaced in [found for found in peers if found.name is None]:
        peers.remove(replaced)
        if new.score is None and replaced.lead.at.attempt == new.lead.at.attempt:
            new = replace(new, score=replaced.score)  # as when the last step is saved as "final"
    peers.append(new)
    if new.name is not None:
        named[new.name] = new
