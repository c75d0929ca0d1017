"""A run's checkpoints: which there are, which is last and best, and loading them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from runstore.errors import InvalidError, MismatchError, NotFoundError, not_found
from runstore.events import Position
from runstore.history.commit import Score
from runstore.history.snapshot import Snapshot
from runstore.storage.blobs import Blobs
from runstore.storage.layout import Log
from runstore.values.scalars import as_step

if TYPE_CHECKING:
    from runstore.history.rules import SavedPart

Which = str | int
RESERVED_NAMES = ("last", "best")
GLOBALS = ""  # the name under which the global generators are stored; no keyword can be it


class Checkpoint:
    """The state that a run's registered objects had at one step."""

    def __init__(self, run_id: str, blobs: Blobs, part: SavedPart, score: float | None) -> None:
        self._run_id, self._blobs, self._part, self._score = run_id, blobs, part, score

    @property
    def step(self) -> int:
        """The number of updates that were complete when it was saved."""
        return self._part.event.step

    @property
    def name(self) -> str | None:
        return self._part.name

    @property
    def score(self) -> float | None:
        """The score that it was given, or else the objective's value at its step."""
        return self._score

    def load(self) -> dict[str, Any]:
        """The state of each registered object, by name. Tensors are on the CPU."""
        from runstore.values.tree import Manifest

        manifest = Manifest(self._blobs, self._part.event.state)
        return {name: manifest.load(name) for name in manifest.names if name != GLOBALS}

    def load_into(self, **objects: Any) -> None:
        """Load the objects named, as in `load_into(model=model)`. The others are not read."""
        if not objects:
            raise InvalidError("name what to load, as in load_into(model=model)")
        read_state(self, self._part, objects).put_back()

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        score = "" if self.score is None else f", score {self.score:.6g}"
        return f"<Checkpoint{name} of run {self._run_id} at step {self.step}{score}>"


class Catalog:
    """The checkpoints of a run. Rank 0's part is what makes one exist."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @cached_property
    def all(self) -> list[Checkpoint]:
        """By step, and then in the order saved."""
        snapshot = self._snapshot
        return [
            Checkpoint(snapshot.run_id, snapshot.blobs, part, self._score_of(part))
            for part in snapshot.records.saved(0)
        ]

    @cached_property
    def best(self) -> Checkpoint | None:
        objective = self._snapshot.journal.objective
        sign = -1 if objective and objective.mode == "min" else 1
        scored = [(c, sign * c.score) for c in self.all if c.score is not None]
        scored = [(checkpoint, merit) for checkpoint, merit in scored if not math.isnan(merit)]
        return max(scored, key=lambda pair: pair[1])[0] if scored else None  # the first of a tie

    def find(self, which: Which) -> Checkpoint:
        """By "last", "best", a name or a step."""
        run = f"run {self._snapshot.run_id!r}"
        if not isinstance(which, str):
            which = as_step(which, "a checkpoint that is not 'last', 'best' or a name")
        if not self.all:
            raise NotFoundError(f"{run} has no checkpoint")
        if which == "last":
            return self.all[-1]
        if which == "best":
            if self.best:
                return self.best
            raise self._no_best(f"{run} has no best checkpoint, because none has a score")
        for checkpoint in reversed(self.all):
            if which in (checkpoint.name, checkpoint.step):
                return checkpoint
        if isinstance(which, str):
            names = [*RESERVED_NAMES, *(c.name for c in self.all if c.name)]
            raise not_found(f"{run} has no checkpoint named {which!r}", which, names)
        nearest = min((c.step for c in self.all), key=lambda step: abs(step - which))
        raise NotFoundError(f"{run} has no checkpoint at step {which}; the nearest is {nearest}")

    def _no_best(self, message: str) -> NotFoundError:
        objective = self._snapshot.journal.objective
        if objective is None:
            return NotFoundError(f"{message}: pass maximize= or minimize= to init(), or score=")
        keys = {key for key, _ in self._snapshot.records.stats["metrics"]}
        if objective.key in keys:
            return NotFoundError(f"{message}: {objective.key!r} has no number at their steps")
        return not_found(f"{message}: {objective.key!r} was not logged", objective.key, keys)

    def _score_of(self, part: SavedPart) -> float | None:
        if part.score is not None:
            return part.score
        nearby, found = part.event.nearby_score, self._snapshot.records.scores.get(part.event.step)
        if found is None or (nearby is not None and self._is_on_another_axis(found, part)):
            return nearby
        return found.value

    def _is_on_another_axis(self, found: Score, part: SavedPart) -> bool:
        """Whether training was evaluated and saved again before this value was logged.

        With the objective by epoch and checkpoints by batch, the value of epoch 20 is no score
        for the checkpoint at batch 20.
        """
        if self._snapshot.journal.attempts[Log(found.rank, found.attempt)].attached:
            return False
        following = bisect_right(self._scored_nearby, part.at)
        later = self._scored_nearby[following : following + 1]
        return bool(later) and later[0] < Position(found.attempt, found.seq)

    @cached_property
    def _scored_nearby(self) -> list[Position]:
        saved = self._snapshot.records.saved(0)
        return sorted(part.at for part in saved if part.event.nearby_score is not None)


def lead_of(checkpoint: Checkpoint) -> SavedPart:
    """Rank 0's part."""
    return checkpoint._part


def part_of(snapshot: Snapshot, checkpoint: Checkpoint, rank: int) -> SavedPart | None:
    if rank == 0:
        return checkpoint._part
    parts = [part for part in snapshot.records.saved(rank) if part.event.step == checkpoint.step]
    namesakes = [part for part in parts if part.name == checkpoint.name]
    return (namesakes or parts)[-1] if parts else None


class ReadState:
    """State that has been read and verified, and has touched no object yet."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.objects = objects
        self.states: dict[str, tuple[Any, bool]] = {}  # and whether it is this rank's own
        self.unclaimed: list[str] = []  # saved by this rank, and not asked for
        self.globals: dict[str, Any] | None = None

    def put_back(self) -> None:
        from runstore.values import generators
        from runstore.values.state import Loader

        loader = Loader(self.objects)
        for name, (state, own) in self.states.items():
            loader.load(self.objects[name], state, name, with_generators=own)
        if self.globals:  # last, in case a load_state_dict() draws from them
            generators.set_global_state(self.globals)


def read_state(
    checkpoint: Checkpoint,
    own: SavedPart | None,
    objects: Mapping[str, Any],
    *,
    with_globals: bool = False,
) -> ReadState:
    """Read each object's state from the `own` part if it is there, else from rank 0's."""
    from runstore.values import state
    from runstore.values.tree import Manifest

    read = ReadState({name: value for name, value in objects.items() if value is not None})
    lead = Manifest(checkpoint._blobs, checkpoint._part.event.state)
    mine = lead if own == checkpoint._part else own and Manifest(checkpoint._blobs, own.event.state)
    for name, target in read.objects.items():
        state.check_restorable(name, target)
        source = mine if mine and name in mine.names else lead
        if name not in source.names:
            saved = ", ".join(n for n in source.names if n != GLOBALS) or "nothing"
            raise MismatchError(f"{checkpoint!r} has no state for {name!r}: it holds {saved}")
        read.states[name] = source.load(name, like=state.capture(target)), source is mine
    if mine:
        read.unclaimed = [n for n in mine.names if n != GLOBALS and n not in read.objects]
        read.globals = mine.load(GLOBALS) if with_globals else None
    return read
