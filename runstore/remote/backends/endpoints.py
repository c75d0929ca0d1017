"""The two ends of a copy. Each is read through a folder, and written through its back end."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

from runstore.errors import NoFileError, StorageError, storage_errors
from runstore.history.format.generations import Generations
from runstore.history.maintenance import deletion
from runstore.history.maintenance.reachability import Reachability
from runstore.remote.backends import bucket_blobs
from runstore.remote.backends.address import Address
from runstore.remote.backends.backend import Backend, Folder
from runstore.remote.backends.bucket_blobs import BucketBlobWriter
from runstore.remote.backends.mirror import Mirror
from runstore.storage import fs, layout, root, trash
from runstore.storage.blobs import Blobs, Fetch
from runstore.storage.pins import BlobWriter


class Endpoint:
    """A store in a folder, where it may have writers, compactions and collectors of its own."""

    def __init__(self, backend: Backend, folder: Path) -> None:
        self.backend, self.root, self.name = backend, folder, backend.name
        self._spelled_alike: set[str] = set()  # the ids whose folders have just that name
        self.fetch: Fetch | None = None

    def blobs(self, area: layout.Area) -> Blobs:
        """Return one area of its blobs, for reading."""
        return Blobs(self.root, area, self.fetch)

    def check(self) -> None:
        root.check(self.root)

    def create(self) -> None:
        root.create(self.root)

    def run_ids(self) -> list[str]:
        with storage_errors(f"read the store at {self.root}"):
            return layout.run_ids(self.root)

    def look(self, run_id: str) -> Generations:
        """After it, the run's folder under `root` is as it is now."""
        folder = layout.run_folder(self.root, run_id)
        with storage_errors(f"read {folder}"):
            self._check_spelling(run_id)
            return Generations.of(folder)

    def blob_writer(self, run_id: str, area: layout.Area) -> BlobWriter | BucketBlobWriter:
        with storage_errors(f"write {(folder := layout.run_folder(self.root, run_id))}"):
            fs.make_folder(folder)
            self._check_spelling(run_id)
        return BlobWriter(Blobs(self.root, area), layout.new_copy_pin(folder, area))

    def free(self, chunks: set[str], manifests: set[str]) -> bool:
        """Remove those blobs of checkpoints that no run needs. False if it must be done again."""
        with storage_errors(f"free the old checkpoints in {self.root}"):
            trash.sweep(
                Blobs(self.root, "state"),
                [*chunks - manifests, *manifests],
                self._reachability.among,
            )
        return True

    def fence_silent_writers(self, run_id: str, generation: int) -> None:
        """Stop the suspended jobs of a generation that is about to be hidden."""
        deletion.fence_silent_writers(self.root, run_id, generation)

    def key(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def worded(self, problem: object) -> str:
        return str(problem).replace(str(self.root), self.name)

    def _check_spelling(self, run_id: str) -> None:
        if run_id not in self._spelled_alike and layout.run_folder(self.root, run_id).exists():
            layout.check_spelling(self.root, run_id)
            self._spelled_alike.add(run_id)

    @cached_property
    def _reachability(self) -> Reachability:
        return Reachability(self.blobs("state"), refresh=self.look)


class BucketEndpoint(Endpoint):
    """A store in object storage. `root` is its mirror."""

    def __init__(self, backend: Backend, folder: Path) -> None:
        super().__init__(backend, folder)
        self._mirror = Mirror(backend, folder, parts=False)
        self._checked: dict[str, float] = {}
        self.fetch = partial(fetch_blob, backend)

    def check(self) -> None:
        check_marker(self.backend)

    def create(self) -> None:
        if not self.backend.has(layout.MARKER):
            for _ in range(2):
                created = self.backend.create(layout.MARKER, root.marker() + b"\n")
            if created:
                self.backend.delete(layout.MARKER)
                raise StorageError(
                    f"{self.name} cannot hold a store: its server ignores If-None-Match, so "
                    "one push could overwrite another"
                )
        self.check()

    def run_ids(self) -> list[str]:
        return sorted(self._mirror.list())

    def look(self, run_id: str) -> Generations:
        self._mirror.refresh([run_id])
        return super().look(run_id)

    def fence_silent_writers(self, run_id: str, generation: int) -> None:
        """No job writes its log in a bucket."""

    def blob_writer(self, run_id: str, area: layout.Area) -> BucketBlobWriter:
        return BucketBlobWriter(self.backend, run_id, area, self._checked)

    def free(self, chunks: set[str], manifests: set[str]) -> bool:
        def needed(some: set[str]) -> set[str]:
            self._mirror.refresh()
            return self._reachability.among(some)

        return bucket_blobs.sweep(self.backend, chunks, manifests, needed)


def check_marker(backend: Backend) -> None:
    if not (found := backend.get(layout.MARKER)):
        raise NoFileError(f"no store at {backend.name}: it has no {layout.MARKER}")
    root.check_marker(found.data, backend.name)


def fetch_blob(backend: Backend, area: layout.Area, digest: str) -> bytes | None:
    found = backend.get(bucket_blobs.key_of(area, digest))
    return found.data if found else None


def backend_at(address: Address) -> Backend:
    if isinstance(address, Path):
        return Folder(address)
    from runstore.remote.backends.s3 import S3

    return S3(address)


@contextmanager
def endpoint_at(address: Address) -> Iterator[Endpoint]:
    backend = backend_at(address)
    if isinstance(address, Path):
        yield Endpoint(backend, address)
        return
    with tempfile.TemporaryDirectory(prefix="runstore-", ignore_cleanup_errors=True) as name:
        yield BucketEndpoint(backend, Path(name))
