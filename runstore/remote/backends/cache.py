"""The folder through which `open("s3://...")` reads a bucket. It can be deleted at any time."""

import os
import re
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from runstore.errors import storage_errors
from runstore.remote.backends import endpoints
from runstore.remote.backends.backend import Backend
from runstore.remote.backends.mirror import Mirror
from runstore.storage import blobs, host, layout, root
from runstore.values import output_files

FRESH = 1.0  # seconds for which a listing of the bucket is trusted
_FEW = 20  # up to this many runs are listed one by one, and more with the whole bucket


class BucketCache:
    """A lasting local store that mirrors a bucket, and fetches blobs as they are read."""

    def __init__(self, url: str) -> None:
        backend = endpoints.backend_at(url)
        version = endpoints.check_marker(backend)
        self._url, self._backend, self.root = url, backend, _folder_for(backend)
        self._mirror = Mirror(backend, self.root, parts=lambda _: True)
        self.store_log = endpoints.BucketStoreLog(backend, self.root)
        self._listed_at: dict[str | None, float] = {}  # None stands for all runs
        self._lock = threading.Lock()
        self._make()
        self._upgrade(version)

    def fetch_blob(self, area: layout.Area, digest: str) -> bytes | None:
        """Get a blob from the bucket, and keep it here for the next time."""
        stored = endpoints.fetch_blob(self._backend, area, digest)
        if stored and blobs.content_of(stored, digest) is not None:
            with suppress(OSError):  # a full disk costs only the next fetch
                output_files.write(layout.blob(self.root, area, digest), [stored])
        return stored

    def sync(self, run_ids: Collection[str] | None) -> None:
        """Bring these runs up to date, or all."""
        with self._lock:
            if not self._is_stale(None):
                return
            stale = None if run_ids is None else [i for i in run_ids if self._is_stale(i)]
            if stale == []:
                return
            stale = stale if stale and len(stale) <= _FEW else None
            self._make()
            with host.advisory_lock(self.root):
                self._mirror.refresh(stale)
            if root.format_of(self.root) < root.LATEST_FORMAT:
                # Asked after the listing, so the answer holds for all that was listed.
                self._upgrade(endpoints.check_marker(self._backend))
            for key in [None] if stale is None else stale:
                self._listed_at[key] = time.monotonic()

    def _is_stale(self, run_id: str | None) -> bool:
        return run_id not in self._listed_at or time.monotonic() - self._listed_at[run_id] >= FRESH

    def _upgrade(self, version: int) -> None:
        root.upgrade(self.root, version, say=lambda _: None)  # the bucket itself has not changed

    def _make(self) -> None:
        with storage_errors(f"make the cache {self.root}"):
            if not (self.root / layout.CACHE_OF).exists():
                self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.root.mkdir(exist_ok=True)
                root.rewrite_marker(self.root)
                output_files.write(self.root / layout.CACHE_OF, [self._url.encode()])


def _folder_for(backend: Backend) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    place = blobs.digest_of(f"{getattr(backend, 'server', '')}/{backend.name}".encode())
    readable = re.sub(r"[^A-Za-z0-9._]+", "-", backend.name)[:80]
    return home / "runstore" / f"{readable}-{place[:16]}"
