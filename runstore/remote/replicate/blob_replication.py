"""The blobs that go ahead of a run's history, and those that it leaves with no use."""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from runstore.errors import DamageError, StorageError
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.history.state.snapshot import Snapshot
from runstore.remote.backends.bucket_blobs import key_of
from runstore.remote.backends.endpoints import Endpoint
from runstore.storage import workers
from runstore.storage.blobs import Blobs
from runstore.storage.layout import Area, Log
from runstore.values.state.manifest import blobs_of

_in_memory = threading.Semaphore(8)  # blobs, however many runs are being copied


def needed_by(run: Snapshot | None) -> set[str]:
    """The manifests of the checkpoints that can still be asked for."""
    return {part.event.state for part in run.assembly.needed} if run else set()


def nothing(run: Snapshot) -> set[str]:
    """In place of `needed_by`, to leave checkpoints out."""
    return set()


def wanted_by(there: Snapshot | None, run: Snapshot) -> set[str]:
    """Those that `run` needs, less the ones that its copy has seen the end of."""
    if takes_over(run, there):
        return needed_by(run)  # what the fenced attempt has dropped since may count again
    reached = {(log.rank, log.attempt): c.seq for log, c in there.cursors.items()} if there else {}
    new = (p for p in run.assembly.needed if p.at.seq >= reached.get((p.rank, p.at.attempt), 0))
    return {part.event.state for part in new} | (needed_by(run) & needed_by(there))


def takes_over(run: Snapshot, there: Snapshot | None) -> bool:
    """Whether it has fenced an attempt that still counts in the copy."""
    return bool(there and _fences(run) - _fences(there))


def _fences(run: Snapshot) -> set[Log]:
    return {log for log, attempt in run.metadata.attempts.items() if attempt.fence is not None}


def left_out(run: Snapshot, manifests: Iterable[str]) -> set[str]:
    return {digest for digest in manifests if run.is_omitted(digest)}


@dataclass(frozen=True, kw_only=True)
class _Counted(Blobs):
    """A hold asks for a blob's file only if it is going to write it."""

    count: Callable[[int], None]

    def stored(self, digest: str) -> bytes:
        self.count(len(data := super().stored(digest)))
        return data


class BlobReplicator:
    """Sends the blobs of one run. They are pinned on arrival until `pins` is closed."""

    def __init__(
        self,
        source: Endpoint,
        dest: Endpoint,
        run_id: str,
        pins: ExitStack,
        count: Callable[[int], None],
    ) -> None:
        self._source, self._dest, self._run_id = source, dest, run_id
        self._pins, self._count = pins, count
        self.errors: dict[str, DamageError] = {}  # by the blob or manifest that did not arrive

    def keep_at(self, endpoint: Endpoint, manifests: Collection[str]) -> set[str]:
        """Pin checkpoints, without looking for their blobs. Returns those."""
        digests = set().union(*self._contents("state", of_checkpoints(manifests)).values())
        with suppress(StorageError):  # the store may not be ours to write to
            self._pins.callback(
                (blob_writer := endpoint.blob_writer(self._run_id, "state")).release
            )
            blob_writer.pin(digests)
        return digests

    def send(self, area: Area, refs: Collection[BlobRef], advance: Callable[[float], None]) -> None:
        """Send the blobs of one area. A manifest goes only after all that it lists."""
        has = self._source.backend.has
        there = {r.digest: r for r in refs if r.area == area and r.kind == "guess"}
        there = {digest: ref for digest, ref in there.items() if has(key_of(area, digest))}
        there |= {r.digest: r for r in refs if r.area == area and r.kind != "guess"}
        needs = self._contents(area, there.values())
        contents = {d: own for d, own in needs.items() if there[d].kind == "manifest" or own != [d]}
        first = set().union(*needs.values()) - contents.keys()
        if not (first or contents):
            return
        self._pins.callback((blob_writer := self._dest.blob_writer(self._run_id, area)).release)
        blob_writer.pin([*first, *contents])

        def carry(digest: str) -> None:
            sizes: list[int] = []
            try:
                with _in_memory:
                    blob_writer.adopt(
                        digest,
                        _Counted(self._source.root, area, self._source.fetch, count=sizes.append),
                    )
                if sizes:
                    self._count(sizes[0])
            except DamageError as fault:
                self.errors[digest] = fault
            advance(1 / (len(first) + len(contents)))

        workers.each(carry, first, alone=len(first) < 2)
        blob_writer.sync()
        for manifest, digests in contents.items():
            if lost := next((digest for digest in digests if digest in self.errors), None):
                self.errors[manifest] = self.errors[lost]
        workers.each(carry, contents.keys() - self.errors.keys(), alone=len(contents) < 2)
        blob_writer.sync()

    def _contents(self, area: Area, refs: Collection[BlobRef]) -> dict[str, list[str]]:
        """All the blobs that each needs, by its digest. Those that are damaged go into `errors`."""
        found = {}

        def read(ref: BlobRef) -> None:
            try:
                found[ref.digest] = ref.expand(self._source.blobs(area))
            except DamageError as fault:
                self.errors[ref.digest] = fault

        workers.each(read, refs, alone=sum(ref.kind != "plain" for ref in refs) < 2)
        return found


def of_checkpoints(manifests: Iterable[str]) -> list[BlobRef]:
    """Turn the digests of checkpoints' manifests into references."""
    return [BlobRef("state", digest, "manifest") for digest in manifests]


def free(endpoint: Endpoint, run_ids: Iterable[str]) -> None:
    """Remove the checkpoints that copies have marked as unfreed, in one sweep."""
    marks: dict[str, str] = {}
    chunks: set[str] = set()
    for contents in (endpoint.look(run_id).contents for run_id in run_ids):
        for name, manifest in contents.unfreed.items():
            marks[endpoint.key(contents.folder / name)] = manifest
            with suppress(DamageError):  # it has been freed, or never came
                chunks.update(blobs_of(endpoint.blobs("state"), manifest))
    if not chunks or endpoint.free(chunks, set(marks.values())):
        workers.each(endpoint.backend.delete, marks, alone=len(marks) < 4)
