"""Which blobs a store needs: those that a pin, an alias or an event names, deleted runs' too."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runstore import progress
from runstore.errors import DamageError, decoding, storage_errors
from runstore.history.checkpoints import aliases
from runstore.history.format.generations import Generations
from runstore.history.format.store_log import StoreLog
from runstore.history.maintenance import blob_refs
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.history.state.liveness import Liveness
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import ABANDON_AFTER, Snapshot
from runstore.storage import fs, layout, run_files
from runstore.storage.blobs import Blobs
from runstore.storage.pins import pinned_in
from runstore.values.state.manifest import blobs_of

# The first 64 bits of digests. Two that collide only keep a blob for longer.
Prefixes = NDArray[np.uint64]

_REMEMBERED = 100  # runs that are being written, whose readers and manifests stay in memory


class Needs(NamedTuple):
    """The blobs that one run needs."""

    prefixes: Prefixes
    may_grow: bool  # it may come to need more, with no further change flag
    damage: DamageError | None = None  # of a manifest, which may list any other blob
    has_files: bool = True


@dataclass
class _Memory:
    """What the last look has read of a run that is being written, or of the store log."""

    readers: dict[int, RunReader] = field(default_factory=dict)  # by generation
    manifests: dict[str, Prefixes] = field(default_factory=dict)


class Reachability:
    """Finds the blobs that a store needs. It reads only what has changed since its last look."""

    def __init__(
        self,
        blobs: Blobs,
        without: Collection[tuple[str, int]] = (),
        shown: bool = False,
        refresh: Callable[[str], object] = lambda run_id: None,
        store_log: StoreLog | None = None,
    ) -> None:
        """Look at one area. The runs and generations in `without` count as if they were purged.

        If the folder is only a mirror, `refresh` brings a run up to date, and `store_log` reads
        the store's own.
        """
        self._refresh, self._store_log = refresh, store_log or StoreLog(blobs.root)
        self._synced: object = None  # the store log's listing, when it was last made durable
        self._blobs, self._without, self._shown = blobs, without, shown
        self._idle: dict[str, tuple[int, Needs]] = {}  # with the hash of the folder's names
        self._memories: dict[str | None, _Memory] = {}  # None stands for the store log
        self._earlier = self._memory = _Memory()  # of what is being read

    def among(self, digests: set[str]) -> set[str]:
        """Return the digests that are needed, by a look at every run.

        It raises if a run is unreadable, since that may need any.
        """
        prefixes = []
        run_ids = layout.run_ids(self._blobs.root)
        for run_id in progress.each("Finding what runs need", run_ids, self._shown):
            if (needs := self.of_run(run_id)).damage:
                raise needs.damage
            prefixes.append(needs.prefixes)
        # Last, since the pins of aliases lie with the runs.
        return found_in([*prefixes, self.of_store_log()], digests)

    def of_run(self, run_id: str) -> Needs:
        """Return what a run's pins and events name. Raises if its history cannot be read."""
        missed: set[str] = set()
        with decoding(f"run {run_id!r}"), storage_errors(f"read run {run_id!r}"):
            while True:
                unreadable: dict[str, DamageError] = {}
                with self._remembering(run_id):
                    needs = self._of_run(run_id, unreadable)
                if not unreadable:
                    return needs
                if missed.issuperset(unreadable):  # else it may just have been freed
                    break
                missed.update(unreadable)
                self._refresh(run_id)
        damage = DamageError(
            f"run {run_id!r} needs a list of blobs that cannot be read: "
            f"{unreadable[min(unreadable)]}. Put that file back, or accept its loss with "
            "`runstore verify --repair`"
        )
        return needs._replace(damage=damage)

    def of_store_log(self) -> Prefixes:
        """Return what the aliases point to, and what the events of later versions may name."""
        with self._remembering(None):
            return _joined(self._of_store_log())

    @contextmanager
    def _remembering(self, key: str | None) -> Iterator[None]:
        self._earlier, self._memory = self._memories.pop(key, _Memory()), _Memory()
        yield
        if self._memory != _Memory():
            self._memories[key] = self._memory
        if len(self._memories) > _REMEMBERED:
            del self._memories[next(iter(self._memories))]

    def _of_store_log(self) -> list[Prefixes]:
        log = self._store_log
        while True:
            subjects = log.subjects()
            entries = log.read(file for files in subjects.values() for file in files)
            if damaged := next((e for e in entries if e.fault and not e.is_lost), None):
                raise DamageError(
                    f"{log.report(damaged)}. Pull from a store that has that file, or accept its "
                    "loss with `runstore verify --repair`"
                )
            if subjects is not self._synced:  # or a power cut could undo the move that frees a blob
                with suppress(FileNotFoundError):
                    fs.sync_folder(log.folder)
                self._synced = subjects
            guesses = (ref for entry in entries for ref in blob_refs.guessed_in(entry))
            pieces = [self._expanded(ref) for ref in guesses if ref.area == self._blobs.area]
            if self._blobs.area != "state":
                return pieces
            try:
                for name, target in aliases.current_among(entries).items():
                    pieces += self._of_alias(name, aliases.manifests_of(target))
            except DamageError:
                if log.subjects() == subjects:  # else it may have moved, and just been freed
                    raise
            else:
                return pieces

    def _of_alias(self, name: str, manifests: list[str]) -> list[Prefixes]:
        try:
            return [self._expanded(BlobRef("state", digest, "manifest")) for digest in manifests]
        except DamageError as error:
            raise DamageError(
                f"the alias {name!r} needs a list of blobs that cannot be read: {error}. Put that "
                "file back, or move or remove the alias"
            ) from None

    def _expanded(self, ref: BlobRef, remember: bool = True) -> Prefixes:
        """Return all that a reference needs. Raises for a manifest that cannot be read."""
        if (prefixes := self._earlier.manifests.get(ref.digest)) is None:
            prefixes = prefixes_of(ref.expand(self._blobs))
        if remember and ref.kind == "manifest":
            self._memory.manifests[ref.digest] = prefixes
        return prefixes

    def _of_run(self, run_id: str, unreadable: dict[str, DamageError]) -> Needs:
        first = run_files.Contents.of(layout.run_folder(self._blobs.root, run_id))
        names = hash(first.names)
        if (known := self._idle.get(run_id)) and known[0] == names:
            return known[1]
        # A copy's pins come before the listing that counts: it removes them after its history.
        copies = [
            pin for pin in first.copy_pins(self._blobs.area) if fs.age_of(pin) < ABANDON_AFTER
        ]
        pieces, idle = [prefixes_of(pinned_in(pin)) for pin in copies], not copies
        generations = Generations.of(first.folder)
        if generations.pointer.purged:
            fs.sync_folder(
                generations.contents.folder
            )  # the purge may be another's, and not durable yet
        # A manifest that was left out may yet arrive with another run.
        may_grow = bool(first.copy_pins(self._blobs.area))
        if generations.contents.omits(self._blobs.area):
            idle, may_grow = False, True
        for generation in generations.contents.generations:
            if generation in generations.pointer.purged or (run_id, generation) in self._without:
                continue
            # The pins come first: a writer removes one only after it has written the event.
            pins = [
                (log, pinned_in(generations.contents.folder / pin))
                for pin, (log, area) in generations.contents.listing(generation).pins.items()
                if area == self._blobs.area
            ]
            reader = self._earlier.readers.get(generation) or RunReader(
                self._blobs.root,
                run_id,
                generation,
                control_only=self._blobs.area == "state",
                fetch=self._blobs.fetch,
            )
            if not (run := reader.read()):
                continue
            # Or else a power cut could bring back a checkpoint that we took for replaced.
            run.sync_logs()
            open_logs = {log for log in run.liveness if not run.is_over(log)}
            if undead := {log for log, now in run.liveness.items() if now is not Liveness.DEAD}:
                idle = False
                if self._blobs.area == "state":
                    self._memory.readers[generation] = reader
            may_grow |= any(log in undead for log, _ in pins) or has_old_writer(run)
            pieces += [prefixes_of(pinned) for log, pinned in pins if log in open_logs]
            pieces += self._named_in(run, bool(open_logs), unreadable)
        has_files = bool(first.names or generations.contents.names)
        needs = Needs(np.unique(_joined(pieces)), may_grow, has_files=has_files)
        idle = idle and not unreadable
        if idle and run_files.Contents.of(first.folder) == generations.contents == first:
            self._idle[run_id] = names, needs
        return needs

    def _named_in(
        self, run: Snapshot, remember: bool, unreadable: dict[str, DamageError]
    ) -> Iterator[Prefixes]:
        plain, listing = list[str](), dict[str, BlobRef]()
        for ref in blob_refs.of_run(run, self._blobs.area):
            if ref.kind == "plain":
                plain.append(ref.digest)
            elif ref.kind == "manifest" or ref.digest not in listing:
                listing[ref.digest] = ref
        yield prefixes_of([*plain, *listing])
        for digest, ref in listing.items():
            try:
                yield self._expanded(ref, remember)
            except DamageError as error:
                if _may_come_back(run, ref):
                    unreadable[digest] = error


def has_old_writer(run: Snapshot) -> bool:
    """Whether a process of the first release may still write to the run."""
    starts = (run.metadata.attempts[log].started for log in run.liveness if not run.is_over(log))
    return not all(started and started.flags_changes for started in starts)


def _may_come_back(run: Snapshot, ref: BlobRef) -> bool:
    """Whether a manifest that cannot be read is a loss that nobody has accepted yet.

    Then a backup or a pull may bring it back, and the blobs that it lists must still be there.
    """
    if ref.area == "state":
        shards = (shard for saved in run.assembly.loadable for shard in saved.shards.values())
        is_wanted = any(shard.event.state == ref.digest for shard in shards)
    else:
        is_wanted = all(Path(damage.file).name != ref.digest for damage in run.commit.damage)
    return is_wanted and not run.is_omitted(ref.digest, ref.area)


def found_in(pieces: list[Prefixes], digests: Iterable[str]) -> set[str]:
    """Return those of the digests that are among the prefixes."""
    ordered = list(digests)
    return set(compress(ordered, np.isin(prefixes_of(ordered), _joined(pieces))))


def prefixes_of(digests: Iterable[str]) -> Prefixes:
    """Return the first 64 bits of each digest."""
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def _joined(pieces: list[Prefixes]) -> Prefixes:
    return np.concatenate([prefixes_of([]), *pieces])


def state_blobs(blobs: Blobs, manifests: Iterable[str]) -> Iterator[str]:
    """Yield the blobs of those manifests that are still there, each manifest after its own."""
    for digest in manifests:
        if blobs.path(digest).exists():
            with suppress(DamageError):
                yield from blobs_of(blobs, digest)


def dead_pins(run: Snapshot, rank: int | None = None) -> list[Path]:
    """List the pins of attempts that are over. They name what those were saving as they died."""
    return [
        run.files.folder / name
        for name, (log, _) in run.files.list().pins.items()
        if rank in (None, log.rank) and log in run.cursors
        if log not in run.liveness or run.is_over(log)
    ]
