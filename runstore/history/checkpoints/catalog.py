"""A run's checkpoints: which there are, which is last and best, and loading them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from runstore.errors import (
    DamageError,
    InvalidError,
    NoFileError,
    NotFoundError,
    StorageError,
    UnsupportedError,
    not_found,
    type_name,
)
from runstore.history.checkpoints import scoring
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.values.scalars import as_count, as_path, as_step, checked_text

if TYPE_CHECKING:
    import polars as pl

    from runstore.history.checkpoints.loading import CheckpointReader
    from runstore.history.format.store_log import StoreLog
    from runstore.history.state.assembly import AssembledCheckpoint
    from runstore.storage.blobs import Blobs

Which = str | int
Sync = Callable[[Collection[str]], None]
RESERVED_NAMES = ("last", "best")


class Source(NamedTuple):
    """Where a checkpoint lies. The last two fields are for one that an alias has led to."""

    run_id: str
    generation: int
    blobs: Blobs
    store_log: StoreLog | None = None
    sync: Sync | None = None  # mirrors runs of a store in a bucket


class Checkpoint:
    """The state that a run's registered objects had at one step."""

    def __init__(self, source: Source, saved: AssembledCheckpoint, score: float | None) -> None:
        self._run_id, self._generation, self._blobs = source.run_id, source.generation, source.blobs
        self._source, self._saved, self._score = source, saved, score

    @property
    def run_id(self) -> str:
        """The id of the run that saved it."""
        return self._run_id

    @property
    def step(self) -> int:
        """The number of updates that were complete when it was saved."""
        return self._saved.leader.event.step

    @property
    def name(self) -> str | None:
        """The name that it was saved under, unless a later checkpoint has taken that."""
        return self._saved.name

    @property
    def score(self) -> float | None:
        """The score that it was given, or else the objective's value at its step."""
        return self._score

    def load(self) -> dict[str, Any]:
        """Return each registered object's state, by name. Tensors are whole, and on the CPU."""
        with reading(self) as source:
            return source.load()

    def load_into(self, **objects: Any) -> None:
        """Load the objects named, as in `load_into(model=model)`. The others are not read.

        A sharded model gets its own share, however the checkpoint was sharded.
        """
        if not objects:
            raise InvalidError("name what to load, as in load_into(model=model)")
        with reading(self) as source:
            state = source.read(objects, rank=0, with_globals=False)
        state.put_back()

    def alias(self, name: str) -> None:
        """Give it a name in its store, such as "sentiment/release", for `Store.checkpoint`.

        A name that is in use moves here. While the name points to it, its state is never freed,
        even if its run is rewound, overwritten or deleted. All of it is read and checked first.
        """
        from runstore.history.checkpoints import aliases

        name = aliases.checked_name(name)
        target = aliases.target_of(self._run_id, self._generation, self._saved, self._score)
        with reading(self):
            aliases.point(name, target, self._blobs)

    def diff(self, other: Checkpoint) -> pl.DataFrame:
        """A row for each entry of the state that differs from the other checkpoint's.

        The columns are `path`, `rank`, `max_difference` (of numbers and arrays) and `detail`. Each
        rank that has a shard in both is compared. Arrays that have the same hash are not read.
        """
        import polars as pl

        from runstore.history.checkpoints import differences

        if not isinstance(other, Checkpoint):
            raise UnsupportedError(f"diff() takes another checkpoint, not {type_name(other)}")
        with reading(self) as own, reading(other) as others:
            rows = list(differences.between(own, others))
        return pl.DataFrame(rows, differences.COLUMNS, orient="row")

    def export(
        self,
        path: str | os.PathLike[str],
        only: str | None = None,
        *,
        format: str | None = None,
        max_file_size: int = 2_000_000_000,
    ) -> None:
        """Write a .pt or .safetensors file, or a folder, which needs no runstore to load.

        It holds every object's state under its name. With `only="model"` it holds that state
        alone, ready for `model.load_state_dict`.

        With a `format`, `path` is a folder: "huggingface" for safetensors files with an index, or
        "dcp" for torch.distributed.checkpoint. Then tensors are read and written `max_file_size`
        bytes at a time, which bounds the memory. A tensor that is larger goes by itself.
        """
        from runstore.history.checkpoints import exporting
        from runstore.values.state import exports

        target, most = as_path(path), as_count(max_file_size, "max_file_size")
        only = None if only is None else checked_text(only, "only")
        if format is not None:
            with reading(self) as source:
                exporting.write(source, target, only, checked_text(format, "format"), most)
            return
        exports.check_target(target)
        with reading(self) as source:
            state = source.load(only)
        exports.write(state if only is None else state[only], target)

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        score = "" if self.score is None else f", score {self.score:.6g}"
        return f"<Checkpoint{name} of run {self._run_id} at step {self.step}{score}>"

    def _repr_html_(self) -> str:
        from rich.filesize import decimal

        from runstore import markup
        from runstore.history.checkpoints.loading import CheckpointReader

        size = sum(shard.event.bytes for shard in self._saved.shards.values())
        facts = {"step": self.step, "score": self.score, "name": self.name, "size": decimal(size)}
        with suppress(StorageError):  # it has been freed since
            facts["holds"] = ", ".join(CheckpointReader(self._blobs, self._saved, repr(self)).names)
        return markup.card(f"Checkpoint of run {self._run_id}", facts)


def assembled(checkpoint: Checkpoint) -> AssembledCheckpoint:
    """Return the shards and events behind a checkpoint."""
    return checkpoint._saved


def store_of(checkpoint: Checkpoint) -> Path:
    """Return the folder of the store that a checkpoint is in."""
    return checkpoint._blobs.root


def aliased(log: StoreLog, name: str, blobs: Blobs, sync: Sync | None) -> Checkpoint:
    """Return the checkpoint that an alias points to. Its run is not read, and may be gone."""
    from runstore.history.checkpoints import aliases

    target = aliases.find(log, aliases.checked_name(name))
    source = Source(target.run_id, target.generation, blobs, log, sync)
    return Checkpoint(source, aliases.assemble(target), target.score)


def identity(checkpoint: Checkpoint) -> tuple[int, int, str]:
    """Return what tells a checkpoint from all others: rank 0's time, step and manifest."""
    event = checkpoint._saved.leader.event
    return event.time, event.step, event.state


def is_aliased(log: StoreLog) -> Callable[[Checkpoint], bool]:
    """Return a test of whether some alias points to a checkpoint, as the aliases are now."""
    from runstore.history.checkpoints import aliases

    held = {
        (to.shards[0].time, to.step, to.shards[0].state) for to in aliases.current(log).values()
    }
    return lambda checkpoint: identity(checkpoint) in held


def refreshed(checkpoint: Checkpoint) -> tuple[Snapshot, Checkpoint]:
    """Read a checkpoint and its run again. Raises if the checkpoint is no longer there."""
    blobs, source = checkpoint._blobs, checkpoint._source
    if source.sync:
        source.sync([checkpoint.run_id])
    reader = RunReader(blobs.root, checkpoint.run_id, checkpoint._generation, fetch=blobs.fetch)
    if run := reader.read():
        for current in Catalog(run).all:
            if identity(current) == identity(checkpoint):
                return run, current
    if source.store_log and is_aliased(source.store_log)(checkpoint):
        raise NotFoundError(
            f"{checkpoint!r} is no longer in its run, and only its alias keeps it: it cannot be "
            "forked, but load_into() loads it"
        )
    raise NotFoundError(
        f"{checkpoint!r} is gone: Keep has freed it, or it was dropped, superseded or deleted"
    )


@contextmanager
def reading(checkpoint: Checkpoint) -> Iterator[CheckpointReader]:
    """Yield a checkpoint's reader. A missing blob is damage only if it should still be there."""
    from runstore.history.checkpoints.loading import CheckpointReader

    try:
        yield CheckpointReader(checkpoint._blobs, checkpoint._saved, repr(checkpoint))
    except DamageError:
        if (log := checkpoint._source.store_log) and is_aliased(log)(checkpoint):
            raise
        run, _ = refreshed(checkpoint)
        if any(run.is_omitted(shard.event.state) for shard in checkpoint._saved.shards.values()):
            raise NoFileError(
                f"{checkpoint!r} was left out when the run was copied: push or pull the run again, "
                "from a store that has it"
            ) from None
        raise


class Catalog:
    """The checkpoints of a run."""

    def __init__(self, snapshot: Snapshot, *, scored: bool = True) -> None:
        """Unless `scored`, the scores are left out if they might take another rank's records."""
        self._snapshot, self._has_scores = snapshot, scored or snapshot.rank is None
        self.assembly, self.scorer = snapshot.assembly, scoring.Scorer(snapshot)

    @cached_property
    def all(self) -> list[Checkpoint]:
        """The checkpoints that can be loaded: by step, and then in the order saved."""
        return self._scored(self.assembly.loadable)

    @cached_property
    def ever(self) -> list[Checkpoint]:
        """The whole checkpoints in the same order, dropped ones too. They may be very many."""
        whole = self.assembly.whole
        loadable, dropped = iter(self.all), iter(self._scored([s for s in whole if s.dropped]))
        return [next(dropped if saved.dropped else loadable) for saved in whole]

    @cached_property
    def ranked(self) -> list[Checkpoint]:
        """The checkpoints with a score, dropped or not, best first."""
        return self.rank(self.ever)

    def rank(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """List those of these that have a score, best first. A tie goes to the earlier."""
        objective = self._snapshot.metadata.objective
        costs = {
            c: cost for c in checkpoints if (cost := scoring.cost(c.score, objective)) is not None
        }
        # A step may be saved under two names, of which one is freed.
        return sorted(costs, key=lambda c: (costs[c], c.step, c._saved.dropped))

    @property
    def has_score(self) -> bool:
        """Whether any checkpoint has a score, even a dropped one."""
        return bool(self.rank(self.all) or self.ranked)

    def best(self) -> Checkpoint:
        """Return the checkpoint with the best score, even if it was dropped."""
        if self.ranked:
            return self.ranked[0]
        run = f"run {self._snapshot.run_id!r}"
        if not self.ever:
            raise NotFoundError(f"{run} has no checkpoint")
        raise self.no_score(f"{run} has no best checkpoint, because none has a score")

    def find(self, which: Which) -> Checkpoint:
        """Return the loadable checkpoint that "last", "best", a name or a step stands for."""
        run = f"run {self._snapshot.run_id!r}"
        if not isinstance(which, str):
            which = as_step(which, "a checkpoint that is not 'last', 'best' or a name")
        if not self.all:
            raise NotFoundError(f"{run} has no checkpoint")
        if which == "last":
            return self.all[-1]
        if which == "best":
            if (best := self.best()) in self.all:
                return best
            left = next((checkpoint for checkpoint in self.ranked if checkpoint in self.all), None)
            raise NotFoundError(
                f"Keep or drop_checkpoint() has freed the best checkpoint of {run}, at step "
                f"{best.step}" + (f"; the best that is left is at step {left.step}" if left else "")
            )
        for checkpoint in reversed(self.all):
            if which in (checkpoint.name, checkpoint.step):
                return checkpoint
        if isinstance(which, str):
            names = [*RESERVED_NAMES, *(c.name for c in self.all if c.name)]
            raise not_found(f"{run} has no checkpoint named {which!r}", which, names)
        nearest = min((c.step for c in self.all), key=lambda step: abs(step - which))
        raise NotFoundError(f"{run} has no checkpoint at step {which}; the nearest is {nearest}")

    def no_score(self, message: str) -> NotFoundError:
        """Make an error that adds to `message` why the checkpoints have no score."""
        objective = self._snapshot.metadata.objective
        if objective is None:
            return NotFoundError(f"{message}: pass maximize= or minimize= to init(), or score=")
        keys = {key for key, _ in self._snapshot.scored.records.stats["metrics"]}
        if objective.key in keys:
            return NotFoundError(f"{message}: {objective.key!r} has no number at their steps")
        return not_found(f"{message}: {objective.key!r} was not logged", objective.key, keys)

    def _scored(self, some: list[AssembledCheckpoint]) -> list[Checkpoint]:
        run = self._snapshot
        source = Source(run.run_id, run.files.generation, run.state)
        found = self.scorer.scores(some) if self._has_scores else [None] * len(some)
        scores = zip(some, found, strict=True)
        return [Checkpoint(source, saved, score) for saved, score in scores]
