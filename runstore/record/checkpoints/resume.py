"""The registered objects: restoring them, and the rewinds that go with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runstore import events
from runstore.errors import (
    DamageError,
    InvalidError,
    MismatchError,
    NotFoundError,
    StorageError,
    check_type,
    warn,
)
from runstore.events import Dropped, Position, Restored, Rewound
from runstore.history.checkpoints.catalog import Catalog, Checkpoint, Which, assembled, reading
from runstore.history.state.snapshot import Snapshot
from runstore.record.attempt.claim import seen_of
from runstore.record.attempt.recorder import Recorder
from runstore.record.checkpoints import absent_ranks
from runstore.record.checkpoints.carry_over import Loaded
from runstore.record.checkpoints.saving import Saver
from runstore.record.logging.logger import Logger
from runstore.record.process import accelerators
from runstore.storage import fs
from runstore.values.scalars import as_step, checked_text, checked_texts

if TYPE_CHECKING:
    from runstore.history.checkpoints.loading import ReadState
    from runstore.record.checkpoints.resizing import Resize

# Up to these limits, each rank checks the shards of all others.
CHECK_ALL_BYTES = 2 << 30  # beyond rank 0's
CHECK_ALL_RANKS = 64
CHECK_SHARDED_BYTES = 4 << 20  # in all, if each rank needs only its share of the tensors


class Resumer:
    """Keeps the registered objects of one attempt, and loads checkpoints into them."""

    def __init__(self, recorder: Recorder, logger: Logger, saver: Saver) -> None:
        self._recorder, self._logger, self._saver = recorder, logger, saver
        self._rank = recorder.request.rank
        self.objects: dict[str, Any] = {}
        self._hyperparameters = saver.hyperparameters
        self._restored_step: int | None = None
        self._has_restored = False
        # Of the last restore that found no checkpoint: the top step, and the objects not replaced.
        self._top_at_start: int | None = None
        self._same_since_start: set[str] = set()
        self._resize: Resize | None = None  # of the last read, if the world size has changed
        self._step_at_load: int | None = None  # the run's, at the last load_state()

    @property
    def step(self) -> int:
        """The highest live step, or the restored one if that is higher."""
        known = (self._logger.top, self._restored_step)
        return max((step for step in known if step is not None), default=0)

    def step_to_save(self, step: object) -> int:
        """Return the step of a checkpoint: the one that is given, or else the default."""
        if step is not None:
            return as_step(step)
        loaded = self._saver.carry_over.loaded
        if loaded and not loaded.by_restore and self.step == self._step_at_load:
            return loaded.step  # the objects are of that step, and would overwrite the last
        if self._rank and not self._logger.has_logged:
            warn(f"rank {self._rank} has logged nothing, so it cannot know the step: pass step=")
        return self.step

    def register(self, objects: dict[str, Any]) -> None:
        """Check that objects can be saved and restored, and add them to `objects`."""
        from runstore.values.live import live_objects

        objects = {checked_text(k, "a name"): v for k, v in objects.items() if v is not None}
        for name, value in objects.items():
            if not name:
                raise InvalidError("a registered object needs a name")
            live_objects.check_restorable(name, value)
            live_objects.check_storable(name, value)
        self._saver.misuse_checker.note_classes(objects)
        late = [name for name in objects if name not in self.objects and self._has_restored]
        self._same_since_start.difference_update(
            name for name, value in objects.items() if value is not self.objects.get(name)
        )
        self.objects.update(objects)
        self._hyperparameters.note(self.objects)
        if late:
            names = ", ".join(late)
            warn(f"{names} is registered after restore(), so a resume will not restore it")

    def restore(self, rewind_to: Which | None, new_hyperparameters: bool) -> int:
        """Do the work of `Run.restore`: load a checkpoint, rewind to it and return its step."""
        check_type(new_hyperparameters, bool, "new_hyperparameters must be True or False")
        self._prepare_to("restore")
        self._saver.misuse_checker.look(self.objects)
        self._hyperparameters.note(self.objects, untrained=not self._logger.has_logged)
        self._saver.misuse_checker.note_classes(self.objects)
        if not (snapshot := self._read()):
            return 0
        snapshot = self._void_what_is_pending(snapshot)
        catalog, top = Catalog(snapshot, scored=rewind_to == "best"), self._logger.top
        if rewind_to in (None, "last") and not catalog.all:
            self._warn_if_trained(top)
            self._resume(Restored(events.now(), 0, seen=self._seen()))
            self._top_at_start, self._same_since_start = self._logger.top, set(self.objects)
            self._has_restored = True
            if top is not None and self._recorder.resumed:
                self._recorder.request.notify(
                    f"no checkpoint, so the earlier steps up to {top} are superseded"
                )
            return 0
        if rewind_to in (None, "last"):
            checkpoint, state = self._newest_valid(snapshot, catalog)
        else:
            checkpoint = catalog.find(rewind_to)
            state = self._read_to_restore(snapshot, checkpoint)
        if state.unclaimed:
            names = ", ".join(state.unclaimed)
            if not self.objects:
                raise MismatchError(f"{checkpoint!r} holds {names}: register() before restore()")
            warn(f"{checkpoint!r} also holds {names}, which is not registered and not restored")
        changes = self._put_back(state, checkpoint, new_hyperparameters)
        own, leader = assembled(checkpoint).shards.get(self._rank), assembled(checkpoint).leader.at
        if self._resize:
            self._resize.announce()
        elif not own and any(shard.rank == self._rank for shard in snapshot.assembly.needed):
            warn(f"rank {self._rank} has no shard in {checkpoint!r}: it gets rank 0's state")
        mark = own.mark if own else None
        how = accelerators.in_use(), bool(changes)
        self._resume(Restored(events.now(), checkpoint.step, leader, mark, self._seen(), *how))
        self._restored_step, self._has_restored = checkpoint.step, True
        self._saver.carry_over.loaded = Loaded(checkpoint.step, by_restore=True)
        cut = top is not None and top > checkpoint.step
        self._recorder.request.notify(
            f"restored the checkpoint at step {checkpoint.step}"
            + (f" and changed {changes}" if changes else "")
            + (f"; the steps after it, up to {top}, are superseded" if cut else "")
        )
        if len(assembled(checkpoint).shards) < (self._recorder.request.world_size or 1):
            self._say_that_ranks_share()
        return checkpoint.step

    def load_state(self, which: Which) -> int:
        """Do the work of `Run.load_state`, which leaves history alone."""
        self._saver.wait_before_loading(rewinds=False)
        while snapshot := self._recorder.read():
            if not self.objects:
                raise MismatchError("there is nothing to load into: register() before load_state()")
            checkpoint = Catalog(snapshot, scored=which == "best").find(which)
            try:
                with reading(checkpoint) as source:
                    state = source.read(self.objects, self._rank, with_globals=False)
            except NotFoundError:
                continue  # the training has freed it while we were reading, so ask again
            self._hyperparameters.note(self.objects, untrained=not self._logger.has_logged)
            state.put_back()
            self._hyperparameters.loaded(state.hyperparameters)
            self._saver.carry_over.loaded = Loaded(checkpoint.step, by_restore=False)
            self._step_at_load = self.step
            return checkpoint.step
        return 0

    def rewind(self, step: object, keys: object) -> None:
        """Do the work of `Run.rewind`, which loads nothing."""
        self._prepare_to("rewind")
        step, named = as_step(step), checked_texts(keys, "keys")
        self._recorder.catch_up()  # or what waits for the disk would come after the rewind
        if named is not None:
            self._supersede(Rewound(events.now(), step, tuple(named), self._seen()))
            return
        # The script may not have put its model on the GPU yet.
        self._resume(Rewound(events.now(), step, None, self._seen(), accelerators.in_use() or None))
        if self._restored_step is not None:
            self._restored_step = min(self._restored_step, step)

    def _warn_if_trained(self, top: int | None) -> None:
        """Warn if a loop starts again from 0, as in a notebook, with what it has trained."""
        if (names := self._same_since_start) and top != self._top_at_start:
            warn(
                f"there is no checkpoint to go back to, so {', '.join(sorted(names))} stays as it "
                f"was trained up to step {top}, though restore() returns 0. To start over, make "
                "the objects anew and call init() again"
            )

    def _say_that_ranks_share(self) -> None:
        if not self._resize:
            self._recorder.request.notify(
                "not every rank saved that checkpoint. The others get rank 0's objects and no "
                "generators, so if they draw random numbers, the resume is not exact: call "
                "checkpoint() on every rank"
            )

    def _put_back(self, state: ReadState, checkpoint: Checkpoint, new: bool) -> str | None:
        """Load the objects, and describe the `new` hyperparameters that have replaced others."""
        if new:
            self._hyperparameters.note_changes_by_hand()
        state.put_back()
        self._hyperparameters.loaded(state.hyperparameters)
        if new:
            return self._hyperparameters.put_back()
        if not self._rank:
            self._hyperparameters.warn_if_replaced(repr(checkpoint))
        return None

    def _read(self) -> Snapshot | None:
        self._recorder.sync()  # what a refusing disk has held up is not in the log yet
        return self._recorder.read()

    def _seen(self) -> tuple[Position, ...]:
        snapshot = self._recorder.read()
        return seen_of(snapshot, self._rank) if snapshot else ()

    def _supersede(self, event: Restored | Rewound | Dropped) -> None:
        """Write an event that changes what is live, durably."""
        if not (self._rank or isinstance(event, Dropped)) and (run := self._recorder.read()):
            event = absent_ranks.speaking_for_them(event, run, self._recorder.request.world_size)
        self._recorder.write_control(event)
        self._logger.forget()
        self._recorder.sync()

    def _resume(self, event: Restored | Rewound) -> None:
        """Write the event that takes training back, and check the steps that it logs again."""
        from runstore.history.checkpoints.overlap import is_resume
        from runstore.record.checkpoints.resume_check import ResumeCheck

        self._logger.observe_with(None)
        self._supersede(event)
        if is_resume(event) and self._recorder.request.check_resume and not self._recorder.disabled:
            try:
                check = ResumeCheck(self._recorder)
            except StorageError as error:  # which must not keep the training from going on
                warn(f"this resume cannot be checked: {error}")
            else:
                self._logger.observe_with(None if check.is_done else check)

    def _newest_valid(self, snapshot: Snapshot, catalog: Catalog) -> tuple[Checkpoint, ReadState]:
        errors = []
        for checkpoint in reversed(catalog.all):
            try:
                state = self._read_to_restore(snapshot, checkpoint)
            except DamageError as error:
                has_earlier = checkpoint is not catalog.all[0]
                if has_earlier and self._others_blobs(snapshot, checkpoint) is None:
                    leader = assembled(checkpoint).leader.at
                    self._supersede(Dropped(events.now(), (leader,), void=True))
                    raise DamageError(
                        f"{checkpoint!r} is damaged: {error}. The other ranks cannot know, so "
                        "start the job again: it will resume from the checkpoint before."
                    ) from error
                errors.append(f"step {checkpoint.step}: {error}")
                continue
            if errors:
                reasons = "; ".join(errors)
                warn(f"falling back to the checkpoint at step {checkpoint.step}. {reasons}")
            return checkpoint, state
        raise DamageError(
            f"no checkpoint of run {snapshot.run_id!r} is valid ({'; '.join(errors[:3])}). "
            "Put the files back from a backup or with `runstore pull --run`, or start again with "
            "resume='overwrite'."
        )

    def _read_to_restore(self, snapshot: Snapshot, checkpoint: Checkpoint) -> ReadState:
        from runstore.record.checkpoints.resizing import Resize, world_size_of

        request, self._resize = self._recorder.request, None
        before = world_size_of(assembled(checkpoint), snapshot.metadata)
        with reading(checkpoint) as source:
            for digest in self._others_blobs(snapshot, checkpoint) or ():
                snapshot.state.get(digest)  # so that all ranks fall back alike
            state = source.read(self.objects, self._rank, with_globals=True)
            if before and request.world_size not in (None, before):
                self._resize = Resize(source, request, before)
                self._resize.adapt(state)
        return state

    def _others_blobs(self, snapshot: Snapshot, checkpoint: Checkpoint) -> set[str] | None:
        """The blobs that other ranks load and this may not. None if they are too many to check."""
        from runstore.values.live import live_objects
        from runstore.values.state.manifest import blobs_of

        shards, blobs = assembled(checkpoint).shards, snapshot.state
        if self._recorder.request.world_size == 1:
            return set()
        is_sharded = live_objects.are_sharded(self.objects)
        if len(shards) == 1 and not is_sharded:
            return set()
        if len(shards) > CHECK_ALL_RANKS:
            return None
        if is_sharded and sum(s.event.bytes for s in shards.values()) > CHECK_SHARDED_BYTES:
            return None
        try:
            used = {rank: set(blobs_of(blobs, shard.event.state)) for rank, shard in shards.items()}
        except DamageError:  # which every rank will find
            return {shard.event.state for shard in shards.values()}
        every = set().union(*used.values())
        if sum(fs.size_of(blobs.path(digest)) for digest in every - used[0]) > CHECK_ALL_BYTES:
            return None
        return every if is_sharded else every - used.get(self._rank, set())

    def _void_what_is_pending(self, snapshot: Snapshot) -> Snapshot:
        """Void this rank's checkpoints that are not whole, and return the run as it is then.

        A rank of the old job might yet make one whole, and then the ranks would restore
        differently.
        """
        attempt, pending = self._recorder.attempt, snapshot.assembly.pending
        own = {leader: s[self._rank] for leader, s in pending.items() if self._rank in s}
        stale = [leader for leader, shard in own.items() if shard.at.attempt < attempt]
        if len(stale) > 1 and not snapshot.assembly.whole:
            warn(f"none of the run's {len(stale)} checkpoints is whole: some rank did not save")
        if not (void := stale if self._rank else list(own)):
            return snapshot
        self._supersede(Dropped(events.now(), tuple(leader.at for leader in void), void=True))
        return self._recorder.read() or snapshot

    def _prepare_to(self, call: str) -> None:
        self._recorder.check_may_control(call)
        self._saver.wait_before_loading(rewinds=True)
