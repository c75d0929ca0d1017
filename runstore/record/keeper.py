"""Applying `Keep` to an open run, and freeing the disk that it no longer needs."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from runstore import events
from runstore.errors import Error, warn
from runstore.events import Checkpointed, Dropped
from runstore.history import retention
from runstore.history.checkpoints import Catalog, assembled
from runstore.history.snapshot import Snapshot
from runstore.record.recorder import Recorder
from runstore.storage import trash
from runstore.storage.blobs import Blobs

if TYPE_CHECKING:
    from runstore.history.references import References

# Freeing has to look at every run. In a large store it goes on behind the training.
PATIENCE = 1.0  # seconds


class Keeper:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._keep = recorder.request.keep if recorder.request.rank == 0 else None
        self._blobs = Blobs(recorder.request.root, "state")
        self._references: References | None = None
        self._has_saved = False
        self._said: set[str] = set()
        self._offered: set[str] | None = None  # manifests whose blobs were handed to `free`
        self._lock = threading.RLock()
        self._waiting: list[str] = []
        self._sweeping = False
        self._idle = threading.Event()
        self._idle.set()

    def saved(self, event: Checkpointed) -> None:
        """A part of this rank has just become durable."""
        rank = self._recorder.request.rank
        if rank and not self._has_saved and event.beside == (0,):
            run = self._recorder.read()
            if run and not run.journal.newest(0):
                self._say(
                    f"rank {rank} has saved its part, but a checkpoint needs rank 0's, and rank 0 "
                    "has not opened this run. For a run of its own, pass world_size=1 to init()."
                )
        self._has_saved = True
        self._apply(final=False)

    def finish(self) -> None:
        if self._has_saved:
            self._has_saved = False
            self._apply(final=True)  # the newest may have got its score since
        self._idle.wait()

    def wait_briefly(self) -> None:
        self._idle.wait(PATIENCE)

    def disown(self) -> None:
        self._has_saved, self._idle = False, threading.Event()
        self._idle.set()

    def free(self, digests: Iterable[str]) -> None:
        """Remove those of these blobs that nothing needs."""
        with self._lock:
            self._waiting += digests
            if self._sweeping or not self._waiting:
                return
            self._sweeping = True
            self._idle.clear()
        try:
            threading.Thread(target=self._sweep, name="runstore-free", daemon=True).start()
        except RuntimeError:  # a limit on threads, or Python is exiting
            self._sweep()

    def _apply(self, final: bool) -> None:
        try:
            if self._keep and (run := self._recorder.read()):
                self._drop_surplus(self._keep, run, final)
                self.free(self._unneeded(self._recorder.read() or run))
        except Error as error:  # the checkpoint itself is saved
            self._say(f"old checkpoints are not freed: {error}")

    def _drop_surplus(self, keep: retention.Keep, run: Snapshot, final: bool) -> None:
        catalog = Catalog(run)
        if not (surplus := retention.surplus(keep, catalog, final=final)):
            return
        if run.journal.objective and not catalog.ranked:
            self._say(str(catalog.no_score("Keep removes nothing until a checkpoint has a score")))
            return
        run.sync_logs()  # the parts of other ranks, and the scores of an evaluator
        self._recorder.steer(Dropped(events.now(), tuple(assembled(c).lead.at for c in surplus)))
        self._recorder.sync()

    def _unneeded(self, run: Snapshot) -> list[str]:
        from runstore.history import references

        orphans = references.orphans_of(run) if self._offered is None else []
        gone = {part.event.state for part in run.assembly.parts}
        gone -= {part.event.state for part in run.assembly.needed}
        fresh, self._offered = gone - (self._offered or set()), gone
        return [*orphans, *references.state_blobs(self._blobs, fresh)]

    def _sweep(self) -> None:
        from runstore.history.references import References

        self._references = self._references or References(self._blobs)
        while True:
            with self._lock:
                candidates, self._waiting = self._waiting, []
                if not candidates:
                    self._sweeping = False
                    self._idle.set()
                    return
            try:
                trash.sweep(self._blobs, candidates, self._references.among)
            except Exception as error:
                self._offered = None  # so that the next checkpoint tries them again
                with suppress(Warning):  # raised under -W error, and must not leave anyone waiting
                    self._say(f"the disk of old checkpoints is not freed: {error}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
