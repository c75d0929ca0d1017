"""Applying `Keep` to an open run, and freeing the disk that it no longer needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from runstore import events
from runstore.errors import DamageError, Error, InvalidError, warn_once
from runstore.events import Checkpointed, Dropped
from runstore.history.checkpoints import retention
from runstore.history.checkpoints.catalog import (
    Catalog,
    Checkpoint,
    Which,
    assembled,
    identity,
    is_aliased,
)
from runstore.history.format.store_log import StoreLog
from runstore.history.state.snapshot import Snapshot
from runstore.record.attempt.recorder import Recorder
from runstore.record.process.background import BackgroundTask
from runstore.storage import fs, trash
from runstore.storage.blobs import Blobs
from runstore.storage.pins import pinned_in
from runstore.storage.run_files import Log

if TYPE_CHECKING:
    from runstore.history.maintenance.reference_index import ReferenceIndex

# Freeing may have to look at every run, and then goes on behind the training.
PATIENCE = 1.0  # seconds
_UNSCORED = 4  # surplus checkpoints that may wait for a first evaluation without a warning


class Pruner:
    """Drops the checkpoints that `Keep` does not want, and frees their blobs on a thread."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._keep = recorder.request.keep if recorder.request.rank == 0 else None
        self._blobs = Blobs(recorder.request.root, "state")
        self._store_log = StoreLog(recorder.request.root)
        self._references: ReferenceIndex | None = None
        self._has_saved = False
        self._warned: set[str] = set()
        # As of the last look: the manifests that were needed, and each log's next seq.
        self._looked: tuple[set[str], dict[Log, int]] = set(), {}
        self._lock = recorder.lock
        self._waiting: list[str] = []
        self._sweeping = False
        self._sweeper = BackgroundTask(recorder.lock, "runstore-free")
        self._has_room = not recorder.resumed

    def make_room(self) -> None:
        """Before the first save, free what this rank's killed saves have left."""
        if self._has_room:
            return
        from runstore.history.maintenance import reachability

        self._has_room = True
        with suppress(OSError):
            if run := self._recorder.read():
                pins = reachability.dead_pins(run, self._recorder.request.rank)
                self.free(digest for pin in pins for digest in pinned_in(pin))
                self._sweeper.wait()
                for pin in pins:
                    fs.remove(pin)

    def saved(self) -> None:
        """Apply `Keep`, now that a shard of this rank has become durable."""
        self._has_saved = True
        self._apply(final=False)

    def drop(self, which: Checkpoint | Which) -> None:
        """Drop one checkpoint, and free its blobs."""
        if not (run := self._recorder.read()):
            return
        catalog = Catalog(run)
        chosen = which if isinstance(which, Checkpoint) else catalog.find(which)
        if chosen.run_id != run.run_id:
            raise InvalidError(f"{chosen!r} is not a checkpoint of run {run.run_id!r}")
        # One that a later save has replaced is no longer listed, but may still take up disk.
        if listed := [c for c in catalog.all if identity(c) == identity(chosen)]:
            self._drop(listed)
        self.free(self._unneeded(self._recorder.read() or run))
        self.wait_briefly()

    def finish(self) -> None:
        """Apply `Keep` a last time, and wait until all is freed."""
        if self._has_saved:
            self._has_saved = False
            self._apply(final=True)  # the newest may have got its score since
        self._sweeper.wait()

    def wait_briefly(self) -> None:
        """Wait for the freeing, but no longer than `PATIENCE`."""
        self._sweeper.wait(PATIENCE)

    def after_fork(self) -> None:
        """Leave the pruning to the parent."""
        self._has_saved = False
        self._sweeper.after_fork()

    def free(self, digests: Iterable[str]) -> None:
        """Remove those of these blobs that nothing needs."""
        digests = list(digests)
        with self._lock:
            self._waiting += digests
            if self._sweeping or not self._waiting:
                return
        self._sweeper.wait()  # the last one may not quite have ended
        self._sweeper.start(self._sweep)

    def _apply(self, final: bool) -> None:
        try:
            if self._keep and (run := self._recorder.read()):
                self._drop_surplus(self._keep, run, final)
                self.free(self._unneeded(self._recorder.read() or run))
        except Error as error:  # the checkpoint itself is saved
            warn_once(self._warned, f"old checkpoints are not freed: {error}")

    def _drop_surplus(self, keep: retention.Keep, run: Snapshot, final: bool) -> None:
        catalog = Catalog(run)
        self._explain(catalog)
        if not (surplus := retention.surplus(keep, catalog, final=final)):
            return
        if run.metadata.objective and not catalog.has_score:
            if final or len(surplus) > _UNSCORED:
                error = catalog.no_score("Keep removes nothing until a checkpoint has a score")
                warn_once(self._warned, str(error))
            return
        spared = [self._last_with_more(catalog, surplus)]
        has_alias = is_aliased(self._store_log)
        spared += [checkpoint for checkpoint in surplus if has_alias(checkpoint)]
        if self._recorder.uploads_late:
            spared += retention.last_uploaded_and_next(catalog)
        if surplus := [checkpoint for checkpoint in surplus if checkpoint not in spared]:
            run.sync_logs()  # the shards of other ranks, and the scores of an evaluator
            self._drop(surplus)

    def _last_with_more(self, catalog: Catalog, surplus: list[Checkpoint]) -> Checkpoint | None:
        """The last checkpoint with an object that the very last lacks. Training may need it."""
        # Within an attempt the registered objects only grow, so each attempt's last will do.
        lasts = {assembled(c).leader.at.attempt: c for c in catalog.all}.values()
        *earlier, last = sorted(lasts, key=lambda checkpoint: checkpoint.step)
        if set(earlier).isdisjoint(surplus):
            return None
        for checkpoint in reversed(earlier):
            if more := self._names_in(checkpoint) - self._names_in(last):
                if checkpoint in surplus:
                    warn_once(
                        self._warned,
                        f"Keep holds on to the checkpoint at step {checkpoint.step}, the last "
                        f"with {', '.join(sorted(more))}: drop_checkpoint() frees it",
                    )
                return checkpoint
        return None

    def _names_in(self, checkpoint: Checkpoint) -> set[str]:
        from runstore.values.state.manifest import Manifest

        with suppress(DamageError):  # or it is only at the remote
            return set(Manifest(self._blobs, assembled(checkpoint).leader.event.state).names)
        return set()

    def _explain(self, catalog: Catalog) -> None:
        """Say why more checkpoints stay than were asked for, once for each cause."""
        if not catalog.all:
            return
        last = catalog.all[-1]
        for before in retention.before_blow_ups(catalog)[:1]:
            now, then = (retention.non_finite_in(c) or Counter() for c in (last, before))
            warn_once(
                self._warned,
                f"the checkpoint at step {last.step} has NaN or infinite values in "
                f"{', '.join(now - then)} that the one at step {before.step} has not. Keep holds "
                f"on to that one, and restore(rewind_to={before.step}) goes back to it.",
                topic=f"not finite after step {before.step}",
            )
        saved = assembled(last)
        if saved.leader.at.attempt == self._recorder.attempt:
            if catalog.scorer.was_judged_otherwise(saved):
                warn_once(
                    self._warned,
                    "another process has changed the run's objective, so Keep frees none of the "
                    "checkpoints that this one saves: give both the same maximize= or minimize=",
                )

    def _drop(self, surplus: list[Checkpoint]) -> None:
        leaders = tuple(assembled(checkpoint).leader.at for checkpoint in surplus)
        self._recorder.write_control(Dropped(events.now(), leaders))
        self._recorder.sync()

    def _unneeded(self, run: Snapshot) -> list[str]:
        """List the blobs of the shards that have ceased to be needed since the last look."""
        from runstore.history.maintenance import reachability

        before, seqs = self._looked
        attempts = run.metadata.attempts.values()
        new = (event for a in attempts for _, event in a.since(seqs.get(a.log, 0)))
        manifests = before | {event.state for event in new if isinstance(event, Checkpointed)}
        needed = {shard.event.state for shard in run.assembly.needed}
        self._looked = needed, {log: cursor.seq for log, cursor in run.cursors.items()}
        return list(reachability.state_blobs(self._blobs, manifests - needed))

    def _sweep(self) -> None:
        from runstore.history.maintenance.reachability import Reachability
        from runstore.history.maintenance.reference_index import IndexFolder, ReferenceIndex

        self._references = self._references or ReferenceIndex(
            IndexFolder(self._blobs.root),
            Reachability(self._blobs, store_log=self._store_log),
            self._warn_from_thread,
        )
        while True:
            with self._lock:
                candidates, self._waiting = self._waiting, []
                self._sweeping = bool(candidates)
                if not candidates:
                    return
            try:
                trash.sweep(self._blobs, candidates, self._references.among)
            except Exception as error:
                self._looked = set(), {}  # so that the next checkpoint tries them again
                self._warn_from_thread(f"the disk of old checkpoints is not freed: {error}")

    def _warn_from_thread(self, message: str) -> None:
        with suppress(Warning):  # raised under -W error, and must not leave anyone waiting
            warn_once(self._warned, message)
