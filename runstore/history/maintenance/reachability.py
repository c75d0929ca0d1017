"""Which blobs a store needs: those that a pin or an event names, deleted runs' included."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runstore import progress
from runstore.errors import DamageError, decoding, storage_errors
from runstore.history.format.generations import Generations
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
    """Looks at every run each time, but reads only what has changed."""

    def __init__(
        self,
        blobs: Blobs,
        without: Collection[tuple[str, int]] = (),
        shown: bool = False,
        refresh: Callable[[str], object] = lambda run_id: None,
    ) -> None:
        """`without` names runs and generations to leave out, as if they were purged.

        `refresh` brings a run's folder up to date, if that is only a mirror.
        """
        self._refresh = refresh
        self._blobs, self._without, self._shown = blobs, without, shown
        self._idle: dict[str, tuple[int, _Prefixes]] = {}  # with the hash of the folder's names
        self._readers: dict[tuple[str, int], RunReader] = {}  # of runs that are being written
        self._manifests: dict[str, _Prefixes] = {}  # of those runs
        self._earlier: dict[str, _Prefixes] = {}

    def among(self, digests: set[str]) -> set[str]:
        """Raises if some run cannot be read, since it might need any of them."""
        self._earlier, self._manifests = self._manifests, {}
        prefixes = []
        run_ids = layout.run_ids(self._blobs.root)
        for run_id in progress.each("Finding what runs need", run_ids, self._shown):
            with decoding(f"run {run_id!r}"), storage_errors(f"read run {run_id!r}"):
                prefixes.append(self._of_readable_run(run_id))
        ordered = list(digests)
        found = np.isin(_prefixes(ordered), _joined(prefixes))
        return {digest for digest, needed in zip(ordered, found, strict=True) if needed}

    def _of_readable_run(self, run_id: str) -> _Prefixes:
        """A manifest may have been freed since its run was read, so it gets a second look."""
        missed: set[str] = set()
        while True:
            try:
                return self._of_run(run_id)
            except _UnreadableManifestError as unreadable:
                digest, error = unreadable.args
                if digest in missed:
                    raise DamageError(
                        f"run {run_id!r} needs a list of blobs that cannot be read: {error}. "
                        "Put that file back, or give it up with `runstore verify --repair`"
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
        found = Generations.of(first.folder)
        if found.pointer.purged:
            fs.sync_folder(found.contents.folder)  # the purge may be another's, and not durable yet
        for generation in found.contents.generations:
            name = run_id, generation
            if generation in found.pointer.purged or name in self._without:
                continue
            # The pins come first: a writer removes one only after it has written the event.
            pins = [
                (log, pinned_in(found.contents.folder / pin))
                for pin, (log, area) in found.contents.listing(generation).pins.items()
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
            if any(writer_state is not Liveness.DEAD for writer_state in run.liveness.values()):
                idle = False
                if self._blobs.area == "state":
                    self._readers[name] = reader
            if run.files.omitted(self._blobs.area).name in found.contents.names:
                idle = False  # a manifest may yet arrive, with no change of the names here
            pieces += [_prefixes(pinned) for log, pinned in pins if log in open_logs]
            pieces += self._named_in(run, remember=bool(open_logs))
        prefixes = np.unique(_joined(pieces))
        if idle and layout.Contents.of(first.folder) == found.contents == first:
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
            if (prefixes := self._earlier.get(digest)) is None:
                try:
                    prefixes = _prefixes(ref.expand(self._blobs))
                except DamageError as error:
                    if _may_come_back(run, ref):
                        raise _UnreadableManifestError(digest, error) from None
                    continue
            if remember and ref.kind == "manifest":
                self._manifests[digest] = prefixes
            yield prefixes


class _UnreadableManifestError(Exception):
    """Its arguments are the manifest's digest and the error in reading it."""


def _may_come_back(run: Snapshot, ref: BlobRef) -> bool:
    """Whether a manifest that cannot be read is a loss that nobody has accepted yet.

    Then a backup or a pull may bring it back, and the blobs that it lists must still be there.
    """
    if ref.area == "state":
        loadable = (found for found in run.assembly.whole if not found.dropped)
        is_wanted = any(p.event.state == ref.digest for c in loadable for p in c.shards.values())
    else:
        is_wanted = all(Path(damage.file).name != ref.digest for damage in run.commit.damage)
    return is_wanted and not run.is_omitted(ref.digest, ref.area)


def _prefixes(digests: Iterable[str]) -> _Prefixes:
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def _joined(pieces: list[_Prefixes]) -> _Prefixes:
    return np.concatenate([_prefixes([]), *pieces])


def state_blobs(blobs: Blobs, manifests: Iterable[str]) -> Iterator[str]:
    """The blobs of those manifests that are still there, each manifest after its own."""
    for digest in manifests:
        if blobs.path(digest).exists():
            with suppress(DamageError):
                yield from blobs_of(blobs, digest)


def dead_pins(run: Snapshot, rank: int | None = None) -> list[Path]:
    """They name what the run's attempts were saving when they died."""
    return [
        run.files.folder / name
        for name, (log, _) in run.files.list().pins.items()
        if rank in (None, log.rank) and log in run.cursors
        if log not in run.liveness or run.is_over(log)
    ]
