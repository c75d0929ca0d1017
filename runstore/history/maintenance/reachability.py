"""Which blobs a store needs: those that a pin, an alias or an event names, deleted runs' too."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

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
from runstore.storage import fs, layout
from runstore.storage.blobs import Blobs
from runstore.storage.pins import pinned_in
from runstore.values.state.manifest import blobs_of

# The first 64 bits of digests. Two that collide only keep a blob for longer.
_Prefixes = NDArray[np.uint64]


class Reachability:
    """Finds the blobs that a store needs. It looks at every run, but reads only what changed."""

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
        self._idle: dict[str, tuple[int, _Prefixes]] = {}  # with the hash of the folder's names
        self._readers: dict[tuple[str, int], RunReader] = {}  # of runs that are being written
        self._manifests: dict[str, _Prefixes] = {}  # of those runs, and of aliases
        self._earlier: dict[str, _Prefixes] = {}

    def among(self, digests: set[str]) -> set[str]:
        """Return the digests that are needed. Raises if a run is unreadable: it may need any."""
        self._earlier, self._manifests = self._manifests, {}
        prefixes = []
        run_ids = layout.run_ids(self._blobs.root)
        for run_id in progress.each("Finding what runs need", run_ids, self._shown):
            with decoding(f"run {run_id!r}"), storage_errors(f"read run {run_id!r}"):
                prefixes.append(self._of_readable_run(run_id))
        prefixes += self._of_store_log()  # last, since the pins of aliases lie with the runs
        ordered = list(digests)
        is_needed = np.isin(_prefixes(ordered), _joined(prefixes))
        return {digest for digest, needed in zip(ordered, is_needed, strict=True) if needed}

    def _of_store_log(self) -> list[_Prefixes]:
        """Return what the aliases point to, and what the events of later versions may name."""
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

    def _of_alias(self, name: str, manifests: list[str]) -> list[_Prefixes]:
        try:
            return [self._expanded(BlobRef("state", digest, "manifest")) for digest in manifests]
        except DamageError as error:
            raise DamageError(
                f"the alias {name!r} needs a list of blobs that cannot be read: {error}. Put that "
                "file back, or move or remove the alias"
            ) from None

    def _expanded(self, ref: BlobRef, remember: bool = True) -> _Prefixes:
        """Return all that a reference needs. Raises for a manifest that cannot be read."""
        if (prefixes := self._earlier.get(ref.digest)) is None:
            prefixes = _prefixes(ref.expand(self._blobs))
        if remember and ref.kind == "manifest":
            self._manifests[ref.digest] = prefixes
        return prefixes

    def _of_readable_run(self, run_id: str) -> _Prefixes:
        """Like `_of_run`, with a second look if a manifest is missing: it may just be freed."""
        missed: set[str] = set()
        while True:
            try:
                return self._of_run(run_id)
            except _UnreadableManifestError as unreadable:
                digest, error = unreadable.args
                if digest in missed:
                    raise DamageError(
                        f"run {run_id!r} needs a list of blobs that cannot be read: {error}. "
                        "Put that file back, or accept its loss with `runstore verify --repair`"
                    ) from None
                missed.add(digest)
                self._refresh(run_id)

    def _of_run(self, run_id: str) -> _Prefixes:
        first = layout.Contents.of(layout.run_folder(self._blobs.root, run_id))
        names = hash(first.names)
        if (known := self._idle.get(run_id)) and known[0] == names:
            return known[1]
        # A copy's pins come before the listing that counts: it removes them after its history.
        copies = [
            pin for pin in first.copy_pins(self._blobs.area) if fs.age_of(pin) < ABANDON_AFTER
        ]
        pieces, idle = [_prefixes(pinned_in(pin)) for pin in copies], not copies
        generations = Generations.of(first.folder)
        if generations.pointer.purged:
            fs.sync_folder(
                generations.contents.folder
            )  # the purge may be another's, and not durable yet
        for generation in generations.contents.generations:
            name = run_id, generation
            if generation in generations.pointer.purged or name in self._without:
                continue
            # The pins come first: a writer removes one only after it has written the event.
            pins = [
                (log, pinned_in(generations.contents.folder / pin))
                for pin, (log, area) in generations.contents.listing(generation).pins.items()
                if area == self._blobs.area
            ]
            reader = self._readers.pop(name, None) or RunReader(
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
            if any(liveness is not Liveness.DEAD for liveness in run.liveness.values()):
                idle = False
                if self._blobs.area == "state":
                    self._readers[name] = reader
            if run.files.omitted(self._blobs.area).name in generations.contents.names:
                idle = False  # a manifest may yet arrive, with no change of the names here
            pieces += [_prefixes(pinned) for log, pinned in pins if log in open_logs]
            pieces += self._named_in(run, remember=bool(open_logs))
        prefixes = np.unique(_joined(pieces))
        if idle and layout.Contents.of(first.folder) == generations.contents == first:
            self._idle[run_id] = names, prefixes
        return prefixes

    def _named_in(self, run: Snapshot, remember: bool) -> Iterator[_Prefixes]:
        plain, listing = list[str](), dict[str, BlobRef]()
        for ref in blob_refs.of_run(run, self._blobs.area):
            if ref.kind == "plain":
                plain.append(ref.digest)
            elif ref.kind == "manifest" or ref.digest not in listing:
                listing[ref.digest] = ref
        yield _prefixes([*plain, *listing])
        for digest, ref in listing.items():
            try:
                yield self._expanded(ref, remember)
            except DamageError as error:
                if _may_come_back(run, ref):
                    raise _UnreadableManifestError(digest, error) from None


class _UnreadableManifestError(Exception):
    """Its arguments are the manifest's digest and the error in reading it."""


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


def _prefixes(digests: Iterable[str]) -> _Prefixes:
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def _joined(pieces: list[_Prefixes]) -> _Prefixes:
    return np.concatenate([_prefixes([]), *pieces])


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
