"""Copying the store log: the files that the destination lacks, each after the blobs that it names.

The files of one subject go together, the last first. So a copy that breaks off never leaves an
earlier event in force, whose blobs were not sent. schemas/copies.md has the rules.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from runstore.history.checkpoints import aliases
from runstore.history.format.store_events import Aliased, Target
from runstore.history.format.store_log import Entry
from runstore.history.maintenance import blob_refs
from runstore.remote.backends.endpoints import BucketEndpoint
from runstore.remote.replicate import blob_replication
from runstore.remote.replicate.blob_replication import BlobReplicator, Count
from runstore.remote.replicate.replicator import Route, StaleError
from runstore.storage import layout, workers
from runstore.storage.layout import EventFile, Subject
from runstore.storage.run_files import RunFiles

_TRIES = 5
_NO_RUN = "_"  # in place of a run's id, for the pins of blobs that belong to none


@dataclass
class Outcome:
    """What is left to do or to say after a copy of the store log."""

    unfreed: set[str] = field(default_factory=set)  # runs with a checkpoint that an alias has left
    errors: list[str] = field(default_factory=list)  # damage that kept something from being copied
    warnings: list[str] = field(default_factory=list)


def replicate(route: Route, carries: Callable[[str], bool], count: Count, mends: bool) -> Outcome:
    """Send what the destination lacks. An alias goes only if `carries` accepts its run's id.

    With `mends`, the destination's files are read too, and the damaged ones count as lacking.
    """
    if not (at_source := route.source.store_log.subjects()):
        return Outcome()
    at_dest = route.dest.store_log.subjects()
    present = {file for files in at_dest.values() for file in files}
    if mends:
        present = {entry.file for entry in route.dest.store_log.read(present) if entry.event}
    due = [key for key, files in at_source.items() if route.heals or not present.issuperset(files)]
    copy = _Copy(route, carries, count, at_dest, present)
    workers.each(copy.send, due, alone=len(due) < 4)
    return copy.outcome


class _Copy:
    """One copy of the store log. `present` are the files that the destination need not be sent."""

    def __init__(
        self,
        route: Route,
        carries: Callable[[str], bool],
        count: Count,
        at_dest: dict[Subject, list[EventFile]],
        present: set[EventFile],
    ) -> None:
        self._route, self._source, self._dest = route, route.source, route.dest
        self._carries, self._count = carries, count
        self._at_source = self._source.store_log.subjects()
        self._at_dest, self._present = at_dest, present
        self.outcome = Outcome()

    def send(self, subject: Subject) -> None:
        """Copy the files of one subject, or none of them."""
        files = self._at_source[subject]
        for _ in range(_TRIES):
            with suppress(StaleError):
                self._send(files)
                return
            files = self._source.store_log.subjects()[subject]
        name = _label(self._source.store_log.last_of(files))
        self.outcome.warnings.append(f"{name} was not copied, since it keeps moving: try again")

    def _send(self, files: list[EventFile]) -> None:
        last, lacking = self._source.store_log.last_of(files), set(files) - self._present
        target = _target_of(last) or self._last_target(last, files)
        if target and not self._carries(target.run_id):
            return
        others = self._at_dest.get(last.file.subject)
        other = self._dest.store_log.last_of(others) if others else None
        # Whether it may come to count at the destination, where a damaged file may be mended.
        counts = not other or (
            other.file.clock <= last.file.clock if other.fault else other.order <= last.order
        )
        if counts and last.fault:
            if lacking:
                self._report(last)
            return
        self._dest.upgrade(self._source.format(), self._route.say)
        with ExitStack() as pins:
            run_id = target.run_id if target else _NO_RUN
            blobs = BlobReplicator(self._source, self._dest, run_id, pins, self._count)
            if counts and not self._send_checkpoint(last, blobs):
                return
            entries = self._source.store_log.read(lacking)
            guesses = [ref for entry in entries for ref in blob_refs.guessed_in(entry)]
            for area in layout.AREAS:
                blobs.send(area, guesses, lambda _: None)
            for entry in reversed(entries):
                self._put(entry)
        if other and last.file in lacking:
            if counts:
                self._flag_unfreed(other)
                self._tell_of_move(last, other)
            if other.file not in files or not counts:
                self._warn_if_overruled(last, other, counts)

    def _last_target(self, last: Entry, files: list[EventFile]) -> Target | None:
        """Return what an alias pointed to before it was removed."""
        entries = self._source.store_log.read(files) if isinstance(last.event, Aliased) else []
        return next(filter(None, map(_target_of, reversed(entries))), None)

    def _send_checkpoint(self, last: Entry, blobs: BlobReplicator) -> bool:
        """Send and pin what an alias points to. Returns whether the destination has all of it."""
        if not (target := _target_of(last)):
            return True
        manifests, is_bucket = aliases.manifests_of(target), isinstance(self._dest, BucketEndpoint)
        may_send = self._route.checkpoints is not blob_replication.nothing
        if is_bucket or not may_send:  # sending would read each blob back from the bucket
            if not (is_there := blobs.pin_and_look(manifests)) and not may_send:
                if last.file not in self._present:
                    self._route.say(f"{_label(last)} is not copied without its checkpoint")
                return False
            if is_there and is_bucket:
                return True
        blobs.send("state", blob_replication.of_checkpoints(manifests), lambda _: None)
        if error := next(iter(blobs.errors.values()), None):
            log = self._source.store_log
            if log.last_of(log.subjects()[last.file.subject]) != last:
                raise StaleError  # it has moved, and a collector has freed the checkpoint
            self.outcome.errors.append(f"{_label(last)} was not copied: {error}")
        return not error

    def _put(self, entry: Entry) -> None:
        if entry.event:
            self._dest.backend.put(f"{layout.STORE_LOG}/{entry.file.name}", data := entry.encoded())
            self._count(len(data))
        elif not entry.is_lost:
            self._report(entry)

    def _report(self, entry: Entry) -> None:
        said = self.outcome.warnings if entry.is_lost else self.outcome.errors
        said.append(f"an event was not copied, since {self._source.store_log.report(entry)}")

    def _flag_unfreed(self, replaced: Entry) -> None:
        """Have the checkpoint that an alias has left freed, unless something else needs it."""
        if old := _target_of(replaced):
            files = RunFiles(layout.run_folder(self._dest.root, old.run_id), old.generation)
            for manifest in aliases.manifests_of(old):
                self._dest.backend.put(self._dest.key(files.unfreed(manifest)), b"")
            self.outcome.unfreed.add(old.run_id)

    def _tell_of_move(self, last: Entry, replaced: Entry) -> None:
        if (old := _target_of(replaced)) and (new := _target_of(last)) != old:
            now = f"points to step {new.step} of run {new.run_id!r}" if new else "is removed"
            self._route.say(f"in {self._dest.name}, {_label(last)} now {now}")

    def _warn_if_overruled(self, last: Entry, other: Entry, counts: bool) -> None:
        """Warn if a move loses to one that seems earlier, and that was made without knowing it."""
        winner, loser = (last.event, other.event) if counts else (other.event, last.event)
        if isinstance(winner, Aliased) and isinstance(loser, Aliased):
            if loser.time > winner.time and loser.target != winner.target:
                store = (self._source if counts else self._dest).name
                self.outcome.warnings.append(
                    f"{_label(last)} was moved in both stores. The move in {store} counts, though "
                    "the other seems to be later: to overrule it, move the alias again"
                )


def _target_of(entry: Entry) -> Target | None:
    return entry.event.target if isinstance(entry.event, Aliased) else None


def _label(entry: Entry) -> str:
    return f"the alias {entry.event.name if entry.event else entry.file.name!r}"
