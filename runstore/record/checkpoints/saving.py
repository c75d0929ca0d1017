"""Saving checkpoints, in the caller's thread or behind it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runstore import events
from runstore.errors import (
    Error,
    InvalidError,
    StorageError,
    UnsupportedError,
    suggestion,
    type_name,
    warn,
)
from runstore.events import Checkpointed, Objective
from runstore.history.checkpoints import scoring
from runstore.history.checkpoints.catalog import RESERVED_NAMES, Catalog, Checkpoint, Which
from runstore.record.attempt.recorder import Recorder
from runstore.record.checkpoints.carry_over import CarryOver
from runstore.record.checkpoints.hyperparameters import Hyperparameters
from runstore.record.checkpoints.misuse import MisuseChecker
from runstore.record.checkpoints.pruner import Pruner
from runstore.record.logging.logger import Logger
from runstore.record.process import rehearsal
from runstore.record.process.background import BackgroundTask
from runstore.values.scalars import as_number, checked_text

if TYPE_CHECKING:
    from runstore.values.state.chunking import Stored, TreeWriter
    from runstore.values.state.tree import Encoded

RETRY_DELAYS = (0.1, 0.5, 2.0)  # seconds


class Saver:
    """Saves the checkpoints of one attempt, one at a time."""

    def __init__(self, recorder: Recorder, logger: Logger, objective: Objective | None) -> None:
        self._recorder, self._logger, self._objective = recorder, logger, objective
        self._pruner = Pruner(recorder)
        self._lock = threading.RLock()  # one save at a time; `_busy` catches a signal handler
        self._busy = False
        self._in_flight = BackgroundTask(recorder.lock, "runstore-save", daemon=False)
        self._failure: Error | None = None
        self._rehearsal = rehearsal.of(recorder.request)
        self.misuse_checker = MisuseChecker(recorder, self._rehearsal)
        self._cached_tree_writer: TreeWriter | None = None  # it loads NumPy
        self._nearby = scoring.Nearby()
        self.carry_over = CarryOver(recorder)
        self.hyperparameters = Hyperparameters()

    def save(
        self,
        objects: Mapping[str, Any],
        step: int,
        *,
        score: object,
        name: object,
        background: bool,
        all_ranks: bool,
        if_best: bool,
    ) -> bool:
        """Do the work of `Run.checkpoint`, and return whether the checkpoint is saved."""
        recorder = self._recorder
        name, score = _checked_name(name), _checked_score(score)
        ranks = recorder.request.world_size if all_ranks else 1
        if ranks is None:
            raise InvalidError("all_ranks=True needs the world size: pass it to init()")
        if recorder.disabled:
            return False
        with self._lock:
            if self._busy:
                raise InvalidError(
                    "checkpoint() was called from a signal handler in the middle of another: "
                    "use catch_preemption()"
                )
            try:
                self._busy = True
                self.wait()
                key = self._objective and self._objective.key
                nearby = self._nearby.score(step, *self._logger.last_call(key)) if key else None
                if if_best and not self._is_best(step, score, nearby):
                    return False
                event = Checkpointed(
                    time=0,  # this, the state and its size are known once it is stored
                    state="",
                    bytes=0,
                    step=step,
                    mark=recorder.mark(),
                    name=name,
                    score=score,
                    nearby_score=nearby,
                    ranks=ranks,
                    beside=recorder.beside(),
                )
                trees, plain = _encoded(objects, ranks == recorder.request.world_size)
                if background:
                    copies = self._tree_writer.snapshot(trees)
                    self._start(step, partial(self._save, copies, event, plain))
                else:
                    self._save(trees, event, plain)
                    self._pruner.wait_briefly()
            finally:
                self._busy = False
        self.misuse_checker.look(objects, step, trees)
        self.misuse_checker.check_classes(trees)
        if self._rehearsal:
            self.wait()
            self._rehearsal.saved(step)
        return True

    def drop(self, which: Checkpoint | Which) -> None:
        """Drop a checkpoint, after the background save has ended."""
        with self._lock:
            self._in_flight.wait()
            if not self._rehearsal:  # which will resume from the first
                self._pruner.drop(which)

    def wait(self) -> None:
        """Wait for the background save, and raise its failure, once."""
        self._in_flight.wait()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def wait_before_loading(self, *, rewinds: bool) -> None:
        """Wait for the background save before a load or a rewind. A failure is left for `wait`."""
        self._in_flight.wait()
        self.misuse_checker.loaded(rewinds)

    def warn_on_failure(self) -> None:
        """Turn a failure into a warning, so that it does not stand in the way of a last save."""
        try:
            self.wait()
        except Error as failure:
            warn(str(failure))

    def finish(self) -> Error | None:
        """Complete all that is under way, and return the failure that was not yet raised."""
        self._in_flight.wait()
        self._pruner.finish()
        self.misuse_checker.stop_watching()
        self._cached_tree_writer = None  # and with it the snapshot's memory
        failure, self._failure = self._failure, None
        return failure

    def after_fork(self) -> None:
        """Leave the background save, and its failure, to the parent."""
        self._in_flight.after_fork()
        self._failure = None
        self._lock = threading.RLock()
        self._pruner.after_fork()

    @property
    def _tree_writer(self) -> TreeWriter:
        from runstore.values.state.chunking import TreeWriter

        self._cached_tree_writer = self._cached_tree_writer or TreeWriter(scans=True)
        return self._cached_tree_writer

    def _is_best(self, step: int, given: float | None, nearby: float | None) -> bool:
        rank = self._recorder.request.rank
        catalog = Catalog(run) if (run := self._recorder.read()) else None
        score = catalog.scorer.score_if_saved(step, given, nearby, rank) if catalog else None
        if not (run and catalog) or score is None:
            keys = (key for key, _ in run.records.stats["metrics"]) if run else ()
            wanted = self._objective.key if self._objective else ""
            hint = suggestion(wanted, set(keys) - {wanted})
            raise InvalidError(
                f"if_best needs a score: pass score=, or log the objective first{hint}"
            )
        own = scoring.cost(score, objective := run.metadata.objective)

        def beats(ranked: list[Checkpoint]) -> bool:
            # Rank 0 may have saved this very step already.
            best = next((c.score for c in ranked if not rank or c.step < step), None)
            other = scoring.cost(best, objective)
            return own is not None and (other is None or own < other)

        # Most calls lose to a checkpoint that is kept, and need not score the dropped ones.
        return beats(catalog.rank(catalog.all)) and beats(catalog.ranked)

    def _start(self, step: int, save: Callable[[], None]) -> None:
        def work() -> None:
            try:
                save()
            except Exception as error:
                self._failure = StorageError(
                    f"the background checkpoint at step {step} has failed: {error}"
                )
                self._failure.__cause__ = error

        self._in_flight.start(work)

    def _save(self, trees: Mapping[str, Encoded], event: Checkpointed, plain: set[str]) -> None:
        recorder, blob_writer = self._recorder, self._recorder.blob_writer("state")
        self._pruner.make_room()
        try:
            event, carried = self.carry_over.take(event, trees, blob_writer)
            save = partial(self._tree_writer.save, hyperparameters=self.hyperparameters.to_save())
            stored: Stored = _retried(lambda: save(blob_writer, trees, carried))
            # Or else a power cut could keep the checkpoint and lose what led to it.
            _retried(recorder.sync)
        except BaseException as error:
            blob_writer.release()
            self._pruner.free(blob_writer.pinned)  # they may be what has filled the disk
            if isinstance(error, StorageError):
                self._pruner.wait_briefly()
                _say_what_is_unsaved(error, recorder.unsaved())
            raise
        event = replace(
            event,
            time=events.now(),
            state=stored.digest,
            bytes=stored.size,
            non_finite=stored.non_finite | (event.non_finite or {}),
        )
        try:
            recorder.write_control(event)
            _retried(recorder.sync)
        finally:
            recorder.release(blob_writer)
        self._pruner.saved()
        arrays = {name: stored.arrays[name] for name in trees if name}
        self.misuse_checker.saved(event, plain, arrays)


def _encoded(objects: Mapping[str, Any], sharded: bool) -> tuple[dict[str, Encoded], set[str]]:
    """The trees to save, and the names of the objects that are plain data."""
    from runstore.history.checkpoints.loading import GLOBALS
    from runstore.values.live import generators, live_objects
    from runstore.values.state import tree

    states = {name: live_objects.capture(value) for name, value in objects.items()}
    states[GLOBALS] = generators.global_state()
    trees = {name: tree.encode(name, state, sharded=sharded) for name, state in states.items()}
    return trees, {name for name, value in objects.items() if live_objects.is_plain(value)}


def _retried(write: Callable[[], Any]) -> Any:
    for delay in RETRY_DELAYS:
        try:
            return write()
        except StorageError:
            time.sleep(delay)
    return write()


def _say_what_is_unsaved(error: StorageError, events: int) -> None:
    rest = f"nor {'is 1 event' if events == 1 else f'are {events} events'}"
    error.args = (f"the checkpoint is not saved{f', {rest}' if events else ''}: {error}",)


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    text = checked_text(name, "a checkpoint's name")
    if not text or text in RESERVED_NAMES:
        raise InvalidError(
            f"a checkpoint cannot be named {text!r}: 'last' and 'best' are worked out from steps "
            "and scores"
        )
    return text


def _checked_score(score: object) -> float | None:
    try:
        number = None if score is None else as_number(score)
    except InvalidError as error:
        raise InvalidError(f"invalid score: {error}") from None
    if score is not None and number is None:
        raise UnsupportedError(f"score must be one number, not {type_name(score)}")
    return number
