"""Copying one run. Push and pull are this, with the sides swapped."""

from collections.abc import Callable
from contextlib import suppress

from runstore.errors import ExistsError, StorageError, decoding, storage_errors
from runstore.history.format.generations import GenerationPointer, Generations
from runstore.history.state.snapshot import Snapshot
from runstore.remote.replicate import generation_replication
from runstore.remote.replicate.replicator import Replicator, Route, StaleError
from runstore.storage.layout import run_folder

_TRIES = 100


class Copier:
    """It may be used again and again. A conflict raises ExistsError, and changes nothing."""

    def __init__(self, route: Route, run_id: str, count: Callable[[int], None]) -> None:
        """`count` is given the size of each file that is written."""
        self._route, self._source, self._dest = route, route.source, route.dest
        self._run_id, self._count = run_id, count
        self._replicators: dict[int, Replicator] = {}

    def copy(
        self,
        advance: Callable[[float], None] = lambda _: None,
        *,
        revive: bool = False,
        announce: bool = False,
    ) -> Replicator | None:
        """Returns what has shipped the run's history, unless one side has deleted it.

        With `revive`, a run that the destination has deleted comes back. With `announce`, a
        deletion goes even to a destination that never had the run. `advance` gets shares of 1.
        """
        with decoding("its history"), storage_errors(f"copy to {self._dest.name}"):
            for _ in range(_TRIES):
                with suppress(StaleError):
                    return self._copy(advance, revive, announce)
        raise StorageError("it keeps changing: try again")

    def replicator(self, generation: int) -> Replicator:
        if generation not in self._replicators:
            self._replicators[generation] = Replicator(
                self._route, self._run_id, generation, self._count
            )
        return self._replicators[generation]

    def _copy(
        self, advance: Callable[[float], None], revive: bool, announce: bool
    ) -> Replicator | None:
        if not (ours := self._source.look(self._run_id)).top:
            return None
        replicator = self.replicator(ours.current) if ours.current else None
        run = replicator.read() if replicator else None
        theirs = self._dest.look(self._run_id)
        outdated = ours.current != theirs.current and ours.decided <= theirs.decided
        if outdated:
            if not (run and self._may_revive(run, theirs, revive)):
                return None
        elif theirs.current not in (0, ours.current):
            generation_replication.check_may_hide(self._source, ours, self._dest, theirs.current)
            self._dest.fence_silent_writers(self._run_id, theirs.current)
        if replicator and run:
            self._make_room(ours.current, theirs)
            replicator.replicate(run, advance)
        now = Generations.of(run_folder(self._dest.root, self._run_id))
        if now.current not in (theirs.current, ours.current):
            raise StaleError
        if outdated:
            self._decide(now, generation_replication.reviving(now, ours.current))
        elif ours.decided > now.decided and (ours.current, ours.top) != (now.current, now.top):
            if now.top or announce:
                self._decide(now, generation_replication.follow(self._source, ours, now))
                self._check_nothing_has_begun(ours, now.current)
        return replicator

    def _may_revive(self, run: Snapshot, theirs: Generations, wanted: bool) -> bool:
        """For a run that the destination has given up. Raises if its news would go unsaid."""
        if wanted and not theirs.current:
            return True
        if not wanted and generation_replication.is_within(
            run, generation_replication.dropped_logs(self._dest, theirs)
        ):
            return False
        hint = "" if theirs.current else ": to bring it back, name it in runs= (--run)"
        raise ExistsError(f"its id was deleted or overwritten in {self._dest.name}{hint}")

    def _make_room(self, generation: int, theirs: Generations) -> None:
        if generation in theirs.pointer.purged:
            if theirs.contents.paths_of(generation):
                raise StorageError(
                    f"gc is removing it from {self._dest.name}: run gc, and try again"
                )
            generation_replication.publish(
                self._dest, theirs, generation_replication.unpurging(theirs, generation)
            )
            raise StaleError

    def _decide(self, theirs: Generations, pointer: GenerationPointer) -> None:
        if not generation_replication.publish(self._dest, theirs, pointer):
            raise StaleError
        self._count(0)

    def _check_nothing_has_begun(self, ours: Generations, hidden: int) -> None:
        """A writer claims its log and then reads the decision, so one of us sees the other."""
        if hidden not in (0, ours.current):
            now = self._dest.look(self._run_id)
            try:
                generation_replication.check_may_hide(self._source, ours, self._dest, hidden)
            except ExistsError:
                generation_replication.publish(
                    self._dest, now, generation_replication.reviving(now, hidden)
                )
                raise
