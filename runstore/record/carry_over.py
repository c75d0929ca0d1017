"""Saving a step again without losing what its earlier checkpoint held.

A script that reopens a run may register fewer objects than the training did. Its save takes the
place of the training's, so what it lacks is carried over into it.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runstore.errors import DamageError, StateError, warn
from runstore.history.checkpoints import Catalog, Checkpoint, assembled
from runstore.record.recorder import Recorder

if TYPE_CHECKING:
    from collections.abc import Collection

    from runstore.storage.holds import Hold
    from runstore.values.nodes import Node


@dataclass(frozen=True)
class Carried:
    """Stored trees for a new checkpoint, by name, and their counts of non-finite arrays."""

    trees: dict[str, Node] = field(default_factory=dict)
    non_finite: dict[str, int] = field(default_factory=dict)


class CarryOver:
    """Finds what each save of one attempt has to carry over."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._earlier_steps: set[int] | None = None if recorder.has_past else set()
        self.loaded_step: int | None = None  # by load_state(), which leaves the generators alone

    def take(self, step: int, names: Collection[str], ranks: int, hold: Hold) -> Carried:
        """Pin and return what the step's checkpoint has beyond `names`, for a save by `ranks`."""
        if not (old := self._checkpoint_at(step)):
            return Carried()
        request, saved = self._recorder.request, assembled(old)
        if not request.rank and max(saved.parts) >= (request.world_size or len(saved.parts)):
            loss = f"{old!r} has the state of {len(saved.parts)} ranks"
            if saved.lead.event.ranks > 1 and saved.name is None:
                raise StateError(
                    f"{loss}, and saving its step from {request.world_size} would replace it: "
                    "export() or fork it, or else drop_checkpoint() it first"
                )
            warn(f"{loss}, and the new one at that step only that of {request.world_size}")
        with suppress(DamageError), self._recorder.syncer.lending():  # then it holds nothing
            return self._from(old, names, ranks, hold)
        return Carried()

    def _from(self, old: Checkpoint, names: Collection[str], ranks: int, hold: Hold) -> Carried:
        from runstore.history.loading import GLOBALS
        from runstore.values import nodes
        from runstore.values.manifest import Manifest

        saved = assembled(old)
        if not (part := saved.parts.get(self._recorder.request.rank)):
            return Carried()
        stored = Manifest(hold.blobs, part.event.state).trees
        lacking = [name for name in stored if name not in names]
        if not (lacking or old.step == self.loaded_step):
            return Carried()
        if lacking and saved.lead.event.ranks not in (1, ranks):
            raise StateError(
                f"{old!r} also holds {', '.join(lacking)}, in a part for each rank: register "
                "that too, or save its step with all_ranks=True"
            )
        trees = {name: stored[name] for name in stored if name in lacking or name == GLOBALS}
        for digest in {extent.blob for tree in trees.values() for extent in nodes.extents_in(tree)}:
            hold.adopt(digest, hold.blobs)
        if lacking and not self._recorder.request.rank:
            warn(
                f"{old!r} also holds {', '.join(lacking)}, which is not registered. The new "
                "checkpoint at that step carries it over, as it was."
            )
        return Carried(trees, {n: c for n, c in part.event.non_finite.items() if n in lacking})

    def _checkpoint_at(self, step: int) -> Checkpoint | None:
        """The run is read only for a step that may hold more than this attempt has registered."""
        if self._earlier_steps is None:
            self._earlier_steps = {checkpoint.step for checkpoint in self._checkpoints()}
        if step not in self._earlier_steps and step != self.loaded_step:
            return None
        return next((c for c in reversed(self._checkpoints()) if c.step == step), None)

    def _checkpoints(self) -> list[Checkpoint]:
        return Catalog(run).all if (run := self._recorder.read()) else []
