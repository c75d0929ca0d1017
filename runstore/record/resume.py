"""The registered objects: restoring them, and the rewinds that go with it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from runstore import events
from runstore.errors import DamageError, InvalidError, MismatchError, NotFoundError, warn
from runstore.events import Dropped, Position, Restored, Rewound
from runstore.history.checkpoints import Catalog, Checkpoint, Which, assembled, reading
from runstore.history.snapshot import Snapshot
from runstore.record.claim import seen_of
from runstore.record.recorder import Recorder
from runstore.record.saving import Saver
from runstore.record.series import Series
from runstore.values.scalars import as_step, checked_text, checked_texts

if TYPE_CHECKING:
    from runstore.history.loading import ReadState

# Up to this size, each rank checks all parts of a checkpoint that needs them all.
CHECK_ALL_BYTES = 2 << 30


class Resumer:
    def __init__(self, recorder: Recorder, series: Series, saver: Saver) -> None:
        self._recorder, self._series, self._saver = recorder, series, saver
        self._rank = recorder.request.rank
        self.objects: dict[str, Any] = {}
        self._restored_step: int | None = None
        self._has_restored = False

    @property
    def step(self) -> int:
        known = (self._series.top, self._restored_step)
        return max((step for step in known if step is not None), default=0)

    def register(self, objects: dict[str, Any]) -> None:
        from runstore.values import state, tree

        objects = {checked_text(k, "a name"): v for k, v in objects.items() if v is not None}
        for name, value in objects.items():
            if not name:
                raise InvalidError("a registered object needs a name")
            state.check_restorable(name, value)
            if state.is_plain(value):  # objects may not be ready yet, as lazy modules are not
                tree.encode(name, value, sharded=True)
        late = [name for name in objects if name not in self.objects and self._has_restored]
        self.objects.update(objects)
        if late:
            warn(
                f"{', '.join(late)} is registered after restore(), so a resume will not restore it"
            )

    def restore(self, rewind_to: Which | None) -> int:
        self._prepare_to("restore")
        if not (snapshot := self._read()):
            return 0
        if self._rank == 0 and (pending := snapshot.assembly.pending):
            # A rank of the old job may yet make one whole, and then ranks would differ.
            self._turn(Dropped(events.now(), tuple(lead.at for lead in pending), void=True))
            snapshot = self._recorder.read() or snapshot
        catalog, top = Catalog(snapshot), self._series.top
        if rewind_to in (None, "last") and not catalog.all:
            self._turn(Restored(events.now(), 0, seen=self._seen()))
            self._has_restored = True
            if top is not None and self._recorder.resumed:
                self._say(f"no checkpoint, so the earlier steps up to {top} are superseded")
            return 0
        if rewind_to in (None, "last"):
            checkpoint, state = self._newest_sound(snapshot, catalog)
        else:
            checkpoint = catalog.find(rewind_to)
            state = self._read_to_restore(snapshot, checkpoint)
        if state.unclaimed:
            names = ", ".join(state.unclaimed)
            if not self.objects:
                raise MismatchError(f"{checkpoint!r} holds {names}: register() before restore()")
            warn(f"{checkpoint!r} also holds {names}, which is not registered and not restored")
        state.put_back()
        own, lead = assembled(checkpoint).parts.get(self._rank), assembled(checkpoint).lead.at
        if not own and any(part.rank == self._rank for part in snapshot.assembly.needed):
            warn(f"rank {self._rank} has no part in {checkpoint!r}: it gets rank 0's state")
        mark = own.mark if own else None
        self._turn(Restored(events.now(), checkpoint.step, lead, mark, self._seen()))
        self._restored_step, self._has_restored = checkpoint.step, True
        cut = top is not None and top > checkpoint.step
        self._say(
            f"restored the checkpoint at step {checkpoint.step}"
            + (f"; the steps after it, up to {top}, are superseded" if cut else "")
        )
        return checkpoint.step

    def load_state(self, which: Which) -> int:
        self._saver.settle()
        while snapshot := self._recorder.read():
            if not self.objects:
                raise MismatchError("there is nothing to load into: register() before load_state()")
            checkpoint = Catalog(snapshot).find(which)
            try:
                with reading(checkpoint) as source:
                    state = source.read(self.objects, self._rank, with_globals=False)
            except NotFoundError:
                continue  # the training has freed it while we were reading, so ask again
            state.put_back()
            return checkpoint.step
        return 0

    def rewind(self, step: object, keys: object) -> None:
        self._prepare_to("rewind")
        step, named = as_step(step), checked_texts(keys, "keys")
        self._turn(
            Rewound(events.now(), step, None if named is None else tuple(named), self._seen())
        )
        if named is None and self._restored_step is not None:
            self._restored_step = min(self._restored_step, step)

    def _say(self, message: str) -> None:
        if not (self._recorder.request.quiet or self._rank):
            print(f"runstore: {message}", file=sys.stderr)

    def _read(self) -> Snapshot | None:
        self._recorder.sync()  # what a refusing disk has held up is not in the log yet
        return self._recorder.read()

    def _seen(self) -> tuple[Position, ...]:
        snapshot = self._recorder.read()
        return seen_of(snapshot, self._rank) if snapshot else ()

    def _turn(self, event: Restored | Rewound | Dropped) -> None:
        self._recorder.steer(event)
        self._series.forget()
        self._recorder.sync()

    def _newest_sound(self, snapshot: Snapshot, catalog: Catalog) -> tuple[Checkpoint, ReadState]:
        faults = []
        for checkpoint in reversed(catalog.all):
            try:
                state = self._read_to_restore(snapshot, checkpoint)
            except DamageError as error:
                if _is_checked_apart(checkpoint):
                    self._turn(Dropped(events.now(), (assembled(checkpoint).lead.at,), void=True))
                    raise DamageError(
                        f"{checkpoint!r} is damaged: {error}. The other ranks cannot know, so "
                        "start the job again: it will resume from the checkpoint before."
                    ) from error
                faults.append(f"step {checkpoint.step}: {error}")
                continue
            if faults:
                warn(
                    f"falling back to the checkpoint at step {checkpoint.step}. {'; '.join(faults)}"
                )
            return checkpoint, state
        raise DamageError(
            f"no checkpoint of run {snapshot.run_id!r} is sound ({'; '.join(faults[:3])}). "
            "To start again, pass resume='overwrite'."
        )

    def _read_to_restore(self, snapshot: Snapshot, checkpoint: Checkpoint) -> ReadState:
        from runstore.values.manifest import blobs_of

        saved, world_size = assembled(checkpoint), self._recorder.request.world_size
        ranks = saved.lead.event.ranks
        if ranks > 1 and world_size != ranks:
            raise MismatchError(
                f"{checkpoint!r} is in {ranks} parts, one for each rank, and the world size is now "
                f"{world_size}: load_into() loads it as a whole"
            )
        with reading(checkpoint) as source:
            if ranks > 1 and not _is_checked_apart(checkpoint):  # so that all fall back alike
                for part in saved.parts.values():
                    for digest in blobs_of(snapshot.state, part.event.state):
                        snapshot.state.get(digest)
            return source.read(self.objects, self._rank, with_globals=True)

    def _prepare_to(self, call: str) -> None:
        self._recorder.check_may_steer(call)
        self._saver.settle()


def _is_checked_apart(checkpoint: Checkpoint) -> bool:
    """Whether it needs all ranks, and is too large for each to check the others' parts."""
    saved = assembled(checkpoint)
    size = sum(part.event.bytes for part in saved.parts.values())
    return saved.lead.event.ranks > 1 and size > CHECK_ALL_BYTES
