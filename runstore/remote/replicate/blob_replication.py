"""Copying the blobs that a run's history names, and freeing those that it no longer needs."""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from runstore.errors import DamageError, StorageError
from runstore.history.maintenance.blob_refs import BlobRef
from runstore.history.state.assembly import Shard
from runstore.history.state.snapshot import Snapshot
from runstore.remote.backends.bucket_blobs import key_of
from runstore.remote.backends.endpoints import Endpoint
from runstore.storage import workers
from runstore.storage.blobs import Blobs
from runstore.storage.layout import Area
from runstore.storage.run_files import Log
from runstore.values.state.manifest import blobs_of

Advance = Callable[[float], None]  # is given shares of the work as they are done, up to 1 in all
Count = Callable[[int], None]  # is given the size of each file that is written

_in_memory = threading.Semaphore(8)  # blobs, however many runs are being copied


def needed_by(run: Snapshot | None) -> set[str]:
    """Return the manifests of the checkpoints that can still be asked for."""
    return {shard.event.state for shard in run.assembly.needed} if run else set()


def nothing(run: Snapshot) -> set[str]:
    """Choose no manifest. It stands in for `needed_by` to leave checkpoints out."""
    return set()


def wanted_by(replica: Snapshot | None, run: Snapshot) -> set[str]:
    """Return the manifests that `run` needs, less those that its replica has since dropped."""
    if takes_over(run, replica):
        return needed_by(run)  # what the fenced attempt has dropped since may count again
    new = {shard.event.state for shard in run.assembly.needed if is_unsent(shard, replica)}
    return new | (needed_by(run) & needed_by(replica))


def is_unsent(shard: Shard, replica: Snapshot | None) -> bool:
    """Whether the replica's log ends before the event that saved this shard."""
    cursor = replica.cursors.get(Log(shard.rank, shard.at.attempt)) if replica else None
    return cursor is None or shard.at.seq >= cursor.seq


def takes_over(run: Snapshot, replica: Snapshot | None) -> bool:
    """Whether the run has fenced an attempt that still counts in its replica."""
    return bool(replica and _fences(run) - _fences(replica))


def _fences(run: Snapshot) -> set[Log]:
    return {log for log, attempt in run.metadata.attempts.items() if attempt.fence is not None}


def left_out(run: Snapshot, manifests: Iterable[str]) -> set[str]:
    """Return those of the manifests that an earlier copy left out of this run's store."""
    return {digest for digest in manifests if run.is_omitted(digest)}


@dataclass(frozen=True, kw_only=True)
class _CountedBlobs(Blobs):
    """Counts the bytes that are sent: a blob writer reads a file only in order to write it."""

    count: Count

    def stored(self, digest: str) -> bytes:
        """Return a blob's file, and count its size."""
        self.count(len(data := super().stored(digest)))
        return data


class BlobReplicator:
    """Sends the blobs of one run. They are pinned on arrival until `pins` is closed."""

    def __init__(
        self, source: Endpoint, dest: Endpoint, run_id: str, pins: ExitStack, count: Count
    ) -> None:
        self._source, self._dest, self._run_id = source, dest, run_id
        self._pins, self._count = pins, count
        self.errors: dict[str, DamageError] = {}  # by the blob or manifest that did not arrive

    def pin_at(self, endpoint: Endpoint, manifests: Collection[str]) -> set[str]:
        """Pin all the blobs of some checkpoints, there or not, and return their digests."""
        digests = set().union(*self._contents("state", of_checkpoints(manifests)).values())
        with suppress(StorageError):  # the store may not be ours to write to
            blob_writer = endpoint.blob_writer(self._run_id, "state")
            self._pins.callback(blob_writer.release)
            blob_writer.pin(digests)
        return digests

    def pin_absent(self, manifests: Collection[str]) -> None:
        """Pin manifests that are not sent, so that the destination's reference index has them."""
        if manifests:
            blob_writer = self._dest.blob_writer(self._run_id, "state")
            self._pins.callback(blob_writer.release)
            blob_writer.pin(manifests)

    def pin_and_look(self, manifests: Collection[str]) -> bool:
        """Pin the blobs of some checkpoints at the destination, and return whether it has all."""
        needs = self._contents("state", of_checkpoints(manifests))
        self._pins.callback((blob_writer := self._dest.blob_writer(self._run_id, "state")).release)
        blob_writer.pin(digests := set().union(*needs.values()))
        absent = set(manifests) - needs.keys()

        def look(digest: str) -> None:
            if not (absent or self._dest.backend.has(key_of("state", digest))):
                absent.add(digest)

        workers.each(look, digests, alone=len(digests) < 4)
        return not absent

    def send(self, area: Area, refs: Collection[BlobRef], advance: Advance) -> None:
        """Send the blobs of one area. A manifest goes only after all that it lists."""
        has = self._source.backend.has
        # A reference that is only a guess counts if the source has such a blob.
        guesses = {r.digest: r for r in refs if r.area == area and r.kind == "guess"}
        wanted = {digest: ref for digest, ref in guesses.items() if has(key_of(area, digest))}
        wanted |= {r.digest: r for r in refs if r.area == area and r.kind != "guess"}
        needs = self._contents(area, wanted.values())
        manifests = {d: n for d, n in needs.items() if wanted[d].kind == "manifest" or n != [d]}
        leaves = set().union(*needs.values()) - manifests.keys()
        if not (leaves or manifests):
            return
        self._pins.callback((blob_writer := self._dest.blob_writer(self._run_id, area)).release)
        blob_writer.pin([*leaves, *manifests])

        def send_one(digest: str) -> None:
            sizes: list[int] = []
            counted = _CountedBlobs(self._source.root, area, self._source.fetch, count=sizes.append)
            try:
                with _in_memory:
                    blob_writer.adopt(digest, counted)
                if sizes:
                    self._count(sizes[0])
            except DamageError as error:
                self.errors[digest] = error
            advance(1 / (len(leaves) + len(manifests)))

        workers.each(send_one, leaves, alone=len(leaves) < 2)
        blob_writer.sync()
        for manifest, digests in manifests.items():
            if lost := next((digest for digest in digests if digest in self.errors), None):
                self.errors[manifest] = self.errors[lost]
        workers.each(send_one, manifests.keys() - self.errors.keys(), alone=len(manifests) < 2)
        blob_writer.sync()

    def _contents(self, area: Area, refs: Collection[BlobRef]) -> dict[str, list[str]]:
        """Return the blobs that each reference needs, by its digest. Damage goes into `errors`."""
        contents = {}

        def read(ref: BlobRef) -> None:
            try:
                contents[ref.digest] = ref.expand(self._source.blobs(area))
            except DamageError as error:
                self.errors[ref.digest] = error

        workers.each(read, refs, alone=sum(ref.kind != "plain" for ref in refs) < 2)
        return contents


def of_checkpoints(manifests: Iterable[str]) -> list[BlobRef]:
    """Turn the digests of checkpoints' manifests into references."""
    return [BlobRef("state", digest, "manifest") for digest in manifests]


def free(endpoint: Endpoint, run_ids: Iterable[str]) -> bool:
    """Remove the checkpoints that copies have flagged as unfreed. False if some are left."""
    flags: dict[str, str] = {}
    chunks: set[str] = set()
    for contents in (endpoint.look(run_id).contents for run_id in run_ids):
        for name, manifest in contents.unfreed.items():
            flags[endpoint.key(contents.folder / name)] = manifest
            with suppress(DamageError):  # it has been freed, or never arrived
                chunks.update(blobs_of(endpoint.blobs("state"), manifest))
    if chunks and not endpoint.free(chunks, set(flags.values())):
        return False
    workers.each(endpoint.backend.delete, flags, alone=len(flags) < 4)
    return True
