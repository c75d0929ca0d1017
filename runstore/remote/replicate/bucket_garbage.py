"""`gc` in a bucket. It decides as a folder's does, from the mirror, and removes under a notice."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from runstore import progress
from runstore.errors import DamageError, StorageError, storage_errors, warn
from runstore.history.format.generations import Generations
from runstore.history.maintenance import deletion, garbage
from runstore.history.maintenance.garbage import Collected
from runstore.history.maintenance.reachability import Reachability, has_old_writer
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import ABANDON_AFTER
from runstore.remote.backends import bucket_blobs
from runstore.remote.backends.backend import UnreachableError
from runstore.remote.backends.endpoints import BucketEndpoint, endpoint_at
from runstore.remote.replicate import generation_replication
from runstore.storage import fs, layout, workers
from runstore.storage.layout import Area
from runstore.storage.run_files import Contents
from runstore.storage.trash import Needed

VALUES_FORMAT = 2  # the copies of the first release do not pin logged values in a bucket
UPLOAD_LEASE = 86400.0  # seconds without a new piece, after which an upload is abandoned

_BATCH = 20_000  # hashes in one notice, which every writer has to download


def collect(url: str, dry_run: bool, shown: bool) -> Collected:
    """Remove a bucket's deleted runs, its abandoned uploads, and the blobs that nothing needs."""
    # The parts with numbers name no blobs.
    with endpoint_at(url, parts=lambda part: part.table != "metrics") as bucket:
        assert isinstance(bucket, BucketEndpoint)
        bucket.check()
        try:
            with storage_errors(f"collect the garbage of {url}"):
                return _Collector(bucket, dry_run, shown).collect()
        except StorageError as error:
            error.args = (bucket.worded(error),)
            raise


class _Collector:
    """One `gc` of a bucket."""

    def __init__(self, bucket: BucketEndpoint, dry_run: bool, shown: bool) -> None:
        self._bucket, self._backend, self._root = bucket, bucket.backend, bucket.root
        self._dry_run, self._shown = dry_run, shown
        self._sizes: dict[str, int] = {}  # of all that may be removed, by its key
        self._removed: set[str] = set()
        self._runs: set[str] = set()
        self._doomed: set[tuple[str, int]] = set()  # the generations that a dry run would purge

    def collect(self) -> Collected:
        """Purge runs first, so that their blobs go too."""
        self._bucket.mirror.refresh()
        run_ids = layout.run_ids(self._root)
        for run_id in progress.each("Looking for deleted runs", run_ids, self._shown):
            try:
                self._purge(run_id)
            except DamageError:  # which the sweep reports
                continue
        folders = [Contents.of(layout.run_folder(self._root, run_id)) for run_id in run_ids]
        self._remove_leftovers(folders)
        for area in layout.AREAS:
            self._sweep(area, folders)
        sizes = [*(self._sizes[key] for key in self._removed), *self._abort_uploads()]
        return Collected(tuple(sorted(self._runs)), len(sizes), sum(sizes))

    def _purge(self, run_id: str) -> None:
        generations = Generations.of(layout.run_folder(self._root, run_id))
        while doomed := deletion.purgeable(self._root, generations):
            if self._dry_run:
                self._runs.add(run_id)
                self._doomed.update((run_id, generation) for generation in doomed)
                self._removed.update(self._keys_of(generations, doomed))
                return
            if set(doomed) - set(generations.pointer.purged):
                current = generations.current
                logs = deletion.logs_of(self._root, run_id, generations.hidden)
                pointer = generations.next_pointer(
                    current, deleted=not current, purge=tuple(doomed), forget=logs
                )
                generation_replication.publish(self._bucket, generations, pointer)
            else:
                self._runs.add(run_id)
                self._in_rounds(partial(self._remove_purged, run_id))
                return
            generations = self._bucket.look(run_id)  # another decision may have come first

    def _remove_purged(self, run_id: str) -> bool:
        def choose() -> list[list[str]]:
            now = self._bucket.look(run_id)  # a copy waits for the notice before it undoes a purge
            return [self._keys_of(now, list(now.pointer.purged))]

        hashes = {bucket_blobs.hash_of_run(run_id)}
        return bucket_blobs.remove_under_notice(
            self._backend, "state", hashes, choose, self._removed.add
        )

    def _keys_of(self, generations: Generations, numbers: list[int]) -> list[str]:
        """List the files of some generations, and note their sizes."""
        folder = self._bucket.key(generations.contents.folder)
        listed = self._backend.list(folder)
        names = (path.name for number in numbers for path in generations.contents.paths_of(number))
        sizes = {f"{folder}/{name}": listed[name].size for name in names if name in listed}
        self._sizes |= sizes
        return list(sizes)

    def _remove_leftovers(self, folders: list[Contents]) -> None:
        """Remove the pins of copies that have died, and the notices of collectors that have."""
        if self._dry_run:
            return
        for area in layout.AREAS:
            pins = (pin for contents in folders for pin in contents.copy_pins(area))
            keys = [self._bucket.key(pin) for pin in pins if fs.age_of(pin) > ABANDON_AFTER]
            notices = bucket_blobs.notices_in(self._backend, area).items()
            keys += [key for key, listed in notices if time.time() - listed.time > ABANDON_AFTER]
            workers.each(self._backend.delete, keys)

    def _sweep(self, area: Area, folders: list[Contents]) -> None:
        bucket, stored = self._bucket, bucket_blobs.stored_in(self._backend, area)
        self._sizes |= {bucket_blobs.key_of(area, digest): size for digest, size in stored.items()}
        reachability = Reachability(
            bucket.blobs(area), self._doomed, self._shown, bucket.look, bucket.store_log
        )

        def needed(digests: set[str]) -> set[str]:
            bucket.mirror.refresh()
            return reachability.among(digests)

        try:
            unneeded = sorted(stored.keys() - needed(set(stored))) if stored else []
            if unneeded and area == "values" and not self._may_remove_values():
                return
            if self._dry_run:
                self._removed.update(bucket_blobs.key_of(area, digest) for digest in unneeded)
                return
            for start in range(0, len(unneeded), _BATCH):
                self._in_rounds(
                    partial(self._remove, area, unneeded[start : start + _BATCH], needed)
                )
        except UnreachableError:
            raise
        except StorageError as error:
            garbage.warn_of_doubt(area, bucket.worded(error))
            return
        if area == "state":
            flags = [bucket.key(c.folder / name) for c in folders for name in c.unfreed]
            workers.each(self._backend.delete, flags)
            garbage.reindex(bucket.index_folder(), reachability, bucket.format(), self._shown)

    def _remove(self, area: Area, digests: list[str], needed: Needed) -> bool:
        left = {d for d in digests if bucket_blobs.key_of(area, d) not in self._removed}
        return bucket_blobs.sweep(self._backend, left, set(), needed, area, self._removed.add)

    def _may_remove_values(self) -> bool:
        """Shut out the copies that pin no logged values. False if a sync of that kind goes on."""
        for run_id in layout.run_ids(self._root):
            run = RunReader(self._root, run_id, control_only=True).read()
            if run and has_old_writer(run):
                warn(
                    f"no blob of logged values is removed, since an earlier version of runstore "
                    f"may still be sending run {run_id!r}"
                )
                return False
        if not self._dry_run:
            self._bucket.upgrade(VALUES_FORMAT, self._bucket.say)
        return True

    def _in_rounds(self, remove: Callable[[], bool]) -> None:
        """Call `remove` until it has had enough time. Each call has a notice of its own."""
        count = len(self._removed)
        while not remove():
            if count == (count := len(self._removed)):
                raise UnreachableError(
                    f"{self._bucket.name} answers too slowly: nothing was removed within the "
                    f"{bucket_blobs.ACTING:.0f} s for which that is safe"
                )

    def _abort_uploads(self) -> Sequence[int]:
        try:
            return self._backend.abort_uploads(time.time() - UPLOAD_LEASE, self._dry_run)
        except StorageError as error:  # that takes permissions which nothing else needs
            warn(f"abandoned uploads are not removed: {error}")
            return ()
