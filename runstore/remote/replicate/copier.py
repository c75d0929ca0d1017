"""Copying one run: which of its generations goes, and what the destination's pointer says."""

from contextlib import suppress
from functools import cache

from runstore.errors import ExistsError, StorageError, decoding, storage_errors
from runstore.history.format.generations import GenerationPointer, Generations
from runstore.history.state.snapshot import Snapshot
from runstore.remote.replicate import generation_replication as generations
from runstore.remote.replicate.blob_replication import Advance, Count
from runstore.remote.replicate.replicator import Replicator, Route, StaleError
from runstore.storage.layout import run_folder

_TRIES = 100


class Copier:
    """Copies one run, as often as asked. A conflict raises ExistsError, and changes nothing."""

    def __init__(self, route: Route, run_id: str, count: Count = lambda _: None) -> None:
        """`count` is given the size of each file that is written."""
        self._source, self._dest = route.source, route.dest
        self._run_id, self._count = run_id, count
        # One for each generation, since it remembers what it has read and sent.
        self.replicator = cache(lambda generation: Replicator(route, run_id, generation, count))

    def copy(
        self, advance: Advance = lambda _: None, *, revive: bool = False, announce: bool = False
    ) -> Replicator | None:
        """Copy the run, and return the replicator that did it. None if either store has deleted it.

        With `revive`, a run that the destination has deleted comes back. With `announce`, a
        deletion goes even to a destination that never had the run.
        """
        with decoding("its history"), storage_errors(f"copy to {self._dest.name}"):
            for _ in range(_TRIES):
                with suppress(StaleError):
                    return self._copy(advance, revive, announce)
        raise StorageError("it keeps changing: try again")

    def _copy(self, advance: Advance, revive: bool, announce: bool) -> Replicator | None:
        if not (at_source := self._source.look(self._run_id)).top:
            return None
        current = at_source.current  # 0 if the run is deleted
        replicator = self.replicator(current) if current else None
        run = replicator.read() if replicator else None
        at_dest = self._dest.look(self._run_id)
        # The destination has deleted or overwritten the run since the source last decided.
        outdated = current != at_dest.current and at_source.decided <= at_dest.decided
        if outdated:
            if not (run and self._may_revive(run, at_dest, revive)):
                return None
        elif at_dest.current not in (0, current):
            generations.check_may_hide(self._source, at_source, self._dest, at_dest.current)
            self._dest.fence_silent_writers(self._run_id, at_dest.current)
        if replicator and run:
            self._undo_purge(current, at_dest)
            replicator.replicate(run, advance)
        now = Generations.of(run_folder(self._dest.root, self._run_id))
        # A gc there may have purged the generation while it was still hidden.
        if now.current not in (at_dest.current, current) or (run and current in now.pointer.purged):
            raise StaleError
        if outdated:
            self._publish(now, generations.reviving(now, current))
        elif at_source.decided > now.decided and (current, at_source.top) != (now.current, now.top):
            if now.top or announce:
                self._publish(now, generations.following(self._source, at_source, now))
                self._check_nothing_has_begun(at_source, now.current)
        return replicator

    def _may_revive(self, run: Snapshot, at_dest: Generations, wanted: bool) -> bool:
        """Whether to bring back a run that the destination hides. Raises if it has new events."""
        if wanted and not at_dest.current:
            return True
        if not wanted and generations.is_within(run, generations.hidden_logs(self._dest, at_dest)):
            return False
        hint = "" if at_dest.current else ": to bring it back, name it in runs= (--run)"
        raise ExistsError(f"its id was deleted or overwritten in {self._dest.name}{hint}")

    def _undo_purge(self, generation: int, at_dest: Generations) -> None:
        if generation in at_dest.pointer.purged:
            if at_dest.contents.paths_of(generation):
                where = self._dest.name
                raise StorageError(f"gc is removing it from {where}: run gc, and try again")
            self._dest.await_purge(self._run_id)
            generations.publish(self._dest, at_dest, generations.unpurging(at_dest, generation))
            raise StaleError

    def _publish(self, at_dest: Generations, pointer: GenerationPointer) -> None:
        if not generations.publish(self._dest, at_dest, pointer):
            raise StaleError
        self._count(0)

    def _check_nothing_has_begun(self, at_source: Generations, hidden: int) -> None:
        """Bring back the generation that was just hidden, and raise, if a writer has opened it.

        A writer claims its log and then reads the pointer, so one of us sees the other.
        """
        if hidden not in (0, at_source.current):
            now = self._dest.look(self._run_id)
            try:
                generations.check_may_hide(self._source, at_source, self._dest, hidden)
            except ExistsError:
                generations.publish(self._dest, now, generations.reviving(now, hidden))
                raise
