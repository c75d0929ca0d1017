"""The two stores of a copy. Each is read through a folder, and written through its backend."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from runstore.errors import NoFileError, StorageError, storage_errors, warn
from runstore.history.format.generations import Generations
from runstore.history.format.store_log import StoreLog
from runstore.history.maintenance import deletion, reference_index
from runstore.history.maintenance.reachability import Reachability
from runstore.history.maintenance.reference_index import (
    IndexFolder,
    ReferenceIndex,
    UnfinishedError,
)
from runstore.printing import notify
from runstore.remote.backends import bucket_blobs
from runstore.remote.backends.address import Address
from runstore.remote.backends.backend import Backend, Folder
from runstore.remote.backends.bucket_blobs import REFERENCES, BucketBlobWriter
from runstore.remote.backends.mirror import PAGE, Mirror, WantsPart
from runstore.storage import fs, layout, root, run_files, trash, workers
from runstore.storage.blobs import Blobs, Fetch
from runstore.storage.pins import BlobWriter


class Endpoint:
    """A store in a folder, where it may have writers, compactions and collectors of its own."""

    def __init__(self, backend: Backend, folder: Path) -> None:
        self.backend, self.root, self.name = backend, folder, backend.name
        self._spelled_alike: set[str] = set()  # the ids whose folders have just that name
        self.fetch: Fetch | None = None
        self.store_log = StoreLog(folder)
        # For `free`: what tells the user, and how many runs that are new to the index it may read.
        self.say: Callable[[str], None] = notify
        self.warn: Callable[[str], None] = warn
        self.index_limit: int | None = None

    def blobs(self, area: layout.Area) -> Blobs:
        """Return one area of its blobs, for reading."""
        return Blobs(self.root, area, self.fetch)

    def check(self) -> None:
        """Raise unless it is a store that this version can read."""
        root.check(self.root)

    def create(self) -> None:
        """Make the store, if there is none."""
        root.create(self.root)

    def format(self) -> int:
        """Return the store's format as it is now."""
        return root.format_of(self.root)

    def upgrade(self, version: int, say: Callable[[str], None]) -> None:
        """Raise the store's format to at least `version`, and `say` so if that is a change."""
        root.upgrade(self.root, version, say)

    def run_ids(self) -> list[str]:
        """List the ids of its runs, deleted ones included."""
        return root.run_ids(self.root)

    def look(self, run_id: str) -> Generations:
        """Bring a run's folder under `root` up to date, and return the run's generations."""
        folder = layout.run_folder(self.root, run_id)
        with storage_errors(f"read {folder}"):
            self._check_spelling(run_id)
            return Generations.of(folder)

    def blob_writer(self, run_id: str, area: layout.Area) -> BlobWriter | BucketBlobWriter:
        """Return a writer of blobs, which pins them in the run's folder."""
        with storage_errors(f"write {(folder := layout.run_folder(self.root, run_id))}"):
            fs.make_folder(folder)
            self._check_spelling(run_id)
        return BlobWriter(Blobs(self.root, area), run_files.new_copy_pin(folder, area))

    def free(self, chunks: set[str], manifests: set[str]) -> bool:
        """Remove those blobs of checkpoints that no run needs. False if it must be done again."""
        with storage_errors(f"free the old checkpoints in {self.name}"), suppress(UnfinishedError):
            return self._sweep(chunks, manifests)
        return False

    def index_folder(self) -> IndexFolder:
        """Return the place of its reference index."""
        return IndexFolder(self.root, self.say)

    def await_purge(self, run_id: str) -> None:
        """Wait for a `gc` that may still remove files of the run. Only a bucket's can tell."""

    def fence_silent_writers(self, run_id: str, generation: int) -> None:
        """Stop the suspended jobs of a generation that is about to be hidden."""
        deletion.fence_silent_writers(self.root, run_id, generation)

    def key(self, path: Path) -> str:
        """Return the backend's key for a path under `root`."""
        return path.relative_to(self.root).as_posix()

    def worded(self, problem: object) -> str:
        """Return a message that names the store in place of the folder it is read through."""
        return str(problem).replace(str(self.root), self.name)

    def _check_spelling(self, run_id: str) -> None:
        if run_id not in self._spelled_alike and layout.run_folder(self.root, run_id).exists():
            layout.check_spelling(self.root, run_id)
            self._spelled_alike.add(run_id)

    def _sweep(self, chunks: set[str], manifests: set[str]) -> bool:
        candidates = [*chunks - manifests, *manifests]
        trash.sweep(Blobs(self.root, "state"), candidates, self._references.among)
        return True

    @cached_property
    def _references(self) -> ReferenceIndex:
        runs = Reachability(self.blobs("state"), refresh=self.look, store_log=self.store_log)
        return ReferenceIndex(self.index_folder(), runs, self.warn, self.index_limit)


class BucketEndpoint(Endpoint):
    """A store in object storage. `root` is its mirror."""

    def __init__(self, backend: Backend, folder: Path, parts: WantsPart = lambda _: False) -> None:
        super().__init__(backend, folder)
        self.mirror = Mirror(backend, folder, parts=parts)
        self._checked: dict[str, float] = {}
        self.fetch = partial(fetch_blob, backend)
        self.store_log = BucketStoreLog(backend, folder)

    def check(self) -> None:
        """Raise unless the bucket has a store that this version can read."""
        check_marker(self.backend)

    def create(self) -> None:
        """Make the store if there is none, and test that the server can create exclusively."""
        if not self.backend.has(layout.MARKER):
            for _ in range(2):  # the second must be refused
                created = self.backend.create(layout.MARKER, root.marker() + b"\n")
            if created:
                self.backend.delete(layout.MARKER)
                raise StorageError(
                    f"{self.name} cannot hold a store: its server ignores If-None-Match, so "
                    "one push could overwrite another"
                )
        self.check()

    def format(self) -> int:
        """Return the format that the bucket's marker names now."""
        return check_marker(self.backend)

    def upgrade(self, version: int, say: Callable[[str], None]) -> None:
        """Raise the bucket's format. Its first marker is created exclusively, so none goes back."""
        if version > root.FIRST_FORMAT and version > self.format():
            if self.backend.create(self.key(layout.format_flag(self.root, version)), b""):
                say(root.upgrade_notice(self.name, version))
            self.backend.put(layout.MARKER, root.marker(version) + b"\n")

    def run_ids(self) -> list[str]:
        """List the ids of the bucket's runs."""
        return sorted(self.mirror.list())

    def look(self, run_id: str) -> Generations:
        """Refresh the run's mirror, and return its generations."""
        self.mirror.refresh([run_id])
        return super().look(run_id)

    def fence_silent_writers(self, run_id: str, generation: int) -> None:
        """Do nothing, since no job writes its log in a bucket."""

    def blob_writer(self, run_id: str, area: layout.Area) -> BucketBlobWriter:
        """Return a writer of the bucket's blobs."""
        return BucketBlobWriter(self.backend, run_id, area, self._checked)

    def index_folder(self) -> IndexFolder:
        """Return the place of the bucket's reference index."""
        return _BucketIndexFolder(self)

    def await_purge(self, run_id: str) -> None:
        """Wait while a notice names the run."""
        blob_writer = self.blob_writer(run_id, "state")
        try:
            blob_writer.pin([bucket_blobs.hash_of_run(run_id)])
        finally:
            blob_writer.release()

    def _sweep(self, chunks: set[str], manifests: set[str]) -> bool:
        return bucket_blobs.sweep(self.backend, chunks, manifests, self._references.among)


class _BucketIndexFolder(IndexFolder):
    """The reference index of a bucket, which is read from there and not through the mirror."""

    def __init__(self, bucket: BucketEndpoint) -> None:
        self._bucket, self._backend = bucket, bucket.backend

    def names(self) -> set[str]:
        return set(self._backend.list(REFERENCES))

    def read(self, name: str) -> bytes | None:
        fetched = self._backend.get(f"{REFERENCES}/{name}")
        return fetched.data if fetched else None

    def write(self, name: str, data: bytes) -> None:
        self._backend.put(f"{REFERENCES}/{name}", data)

    def remove(self, names: Collection[str]) -> None:
        keys = [f"{REFERENCES}/{name}" for name in names]
        workers.each(self._backend.delete, keys, alone=len(keys) < 4)

    def create(self) -> None:
        self._bucket.upgrade(reference_index.FORMAT, self._bucket.say)

    def run_ids(self) -> list[str]:
        return self._bucket.run_ids()

    def version_of_runs(self) -> object:
        return None  # only a listing could tell, so each process lists them once

    def refresh(self, run_ids: Collection[str] | None) -> None:
        self._bucket.mirror.refresh(None if len(run_ids or ()) > PAGE else run_ids)

    def stored(self) -> Iterable[str]:
        return bucket_blobs.stored_in(self._backend, "state")


class BucketStoreLog(StoreLog):
    """The store log of a bucket, which is read from there and not through the mirror."""

    def __init__(self, backend: Backend, mirror: Path) -> None:
        super().__init__(mirror)
        self._backend, self.place = backend, f"{backend.name}/{layout.STORE_LOG}"

    def names(self) -> frozenset[str]:
        """List the bucket's files."""
        return frozenset(self._backend.list(layout.STORE_LOG))

    def content(self, file: layout.EventFile) -> bytes | None:
        """Download a file."""
        fetched = self._backend.get(f"{layout.STORE_LOG}/{file.name}")
        return fetched.data if fetched else None


def check_marker(backend: Backend) -> int:
    """Return the format of the backend's store. Raises unless this version can read it."""
    if not (marker := backend.get(layout.MARKER)):
        raise NoFileError(f"no store at {backend.name}: it has no {layout.MARKER}")
    return root.check_marker(marker.data, backend.name)


def fetch_blob(backend: Backend, area: layout.Area, digest: str) -> bytes | None:
    """Return a blob's file, unchecked, or None if there is none."""
    fetched = backend.get(bucket_blobs.key_of(area, digest))
    return fetched.data if fetched else None


def backend_at(address: Address) -> Backend:
    """Return the backend for a folder or an s3:// URL."""
    if isinstance(address, Path):
        return Folder(address)
    from runstore.remote.backends.s3 import S3

    return S3(address)


@contextmanager
def endpoint_at(address: Address, parts: WantsPart = lambda _: False) -> Iterator[Endpoint]:
    """Open a store as an endpoint. A bucket's mirror lasts as long as the `with` block.

    The mirror has only the parts that `parts` accepts.
    """
    backend = backend_at(address)
    if isinstance(address, Path):
        yield Endpoint(backend, address)
        return
    with tempfile.TemporaryDirectory(prefix="runstore-", ignore_cleanup_errors=True) as name:
        yield BucketEndpoint(backend, Path(name), parts)
