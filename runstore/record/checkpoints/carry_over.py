"""Saving a step again without losing what its earlier checkpoint held.

A script may load a checkpoint only to save it under a name, and may register fewer objects than the
training did. Its save takes the place of the training's, so the rest is carried over into it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from runstore.errors import DamageError, StateError, warn
from runstore.events import Checkpointed
from runstore.history.checkpoints.catalog import Catalog, Checkpoint, assembled
from runstore.record.attempt.recorder import Recorder
from runstore.storage.blobs import Blobs

if TYPE_CHECKING:
    from collections.abc import Collection

    from runstore.storage.pins import BlobWriter
    from runstore.values.state.nodes import Node


class Loaded(NamedTuple):
    """The step whose checkpoint the registered objects were last loaded from."""

    step: int
    by_restore: bool  # which loads the generators too, and rewinds history


class CarryOver:
    """Finds what each save of one attempt has to carry over."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._request = recorder, recorder.request
        self._earlier_steps: set[int] | None = None if recorder.has_past else set()
        self.loaded: Loaded | None = None

    def take(
        self, event: Checkpointed, names: Collection[str], blob_writer: BlobWriter
    ) -> tuple[Checkpointed, dict[str, Node]]:
        """Complete a save of the objects `names` from the step's earlier checkpoint, if any.

        Returns its event, and the stored trees to add to it, whose blobs are pinned.
        """
        if self._earlier_steps is None:
            catalog = self._read()
            self._earlier_steps = {c.step for c in catalog.all} if catalog else set()
        # At any other step, a checkpoint has only what this attempt registered: no need to read.
        if event.step in self._earlier_steps or self.loaded == Loaded(event.step, False):
            catalog = self._read()
            if catalog and (olds := [c for c in catalog.all if c.step == event.step]):
                self._check_ranks(olds[-1], event)
                with suppress(DamageError):  # then it holds nothing
                    return self._carry_from(olds[-1], catalog, event, names, blob_writer)
        return event, {}

    def _check_ranks(self, old: Checkpoint, event: Checkpointed) -> None:
        saved, size = assembled(old), self._request.world_size
        if self._request.rank or not size or max(saved.shards) < size:
            return
        if self.loaded == Loaded(old.step, by_restore=True):
            return  # the restore has spread its state over this job's ranks
        loss = f"{old!r} has the state of {len(saved.shards)} ranks"
        if saved.leader.event.ranks > 1 and old.name in (None, event.name):
            raise StateError(
                f"{loss}, and saving its step from {size} would replace it: export() or fork it, "
                "or else drop_checkpoint() it first"
            )
        warn(f"{loss}, and the new one at that step only that of {size}")

    def _carry_from(
        self,
        old: Checkpoint,
        catalog: Catalog,
        event: Checkpointed,
        names: Collection[str],
        blob_writer: BlobWriter,
    ) -> tuple[Checkpointed, dict[str, Node]]:
        from runstore.history.checkpoints.loading import GLOBALS
        from runstore.values.state import nodes
        from runstore.values.state.manifest import Manifest

        saved = assembled(old)
        if not (shard := saved.shards.get(self._request.rank)):
            return event, {}
        source = Blobs(self._request.root, "state", self._recorder.remote_sync.fetch_blob)
        stored = Manifest(source, shard.event.state).trees
        lacking = [name for name in stored if name not in names]
        message = f"{old!r} also holds {', '.join(lacking)}, which is not registered"
        if not (self.loaded and self.loaded.step == old.step):
            if lacking and old.name in (None, event.name):
                raise StateError(
                    f"{message}, and this save would replace it: load_state({old.step}) first, "
                    "save at another step, or drop_checkpoint() it"
                )
            return event, {}
        if self.loaded.by_restore and not lacking:
            return event, {}
        if lacking and saved.leader.event.ranks not in (1, event.ranks):
            raise StateError(f"{message}, in a shard for each rank: save with all_ranks=True")
        trees = {name: stored[name] for name in stored if name in (*lacking, GLOBALS)}
        for digest in {e.blob for tree in trees.values() for e in nodes.extents_in(tree)}:
            blob_writer.adopt(digest, source)
        if lacking and not self._request.rank:
            warn(f"{message}. The new checkpoint at that step carries it over, as it was.")
        given, nearby = catalog.scorer.stored(saved)
        return replace(
            event,
            origin=shard.mark,
            score=given if event.score is None else event.score,
            nearby_score=nearby,
            non_finite={n: c for n, c in (shard.event.non_finite or {}).items() if n in lacking},
        ), trees

    def _read(self) -> Catalog | None:
        return Catalog(run, scored=False) if (run := self._recorder.read()) else None
