"""Adding and removing a bucket's checkpoint blobs, without the rename that a folder has.

A writer puts up its pin and then looks for notices. A collector puts up its notice and then reads
the pins. So one of them always sees the other. schemas/copies.md has the argument.
"""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runstore.errors import DamageError, StorageError
from runstore.remote.backends.backend import Backend
from runstore.storage import layout, workers
from runstore.storage.blobs import Blobs, content_of
from runstore.storage.trash import Needed

NOTICE_LEASE = 600.0  # seconds for which writers respect a notice
ACTING = 300.0  # seconds for which its collector starts removals
TRUST = 3600.0  # seconds for which a chunk is not read back again, as of weights that are frozen

_TOP = Path()
_NOTICES = layout.trash(_TOP, "state").as_posix()


def key_of(area: layout.Area, digest: str) -> str:
    """Return the key of a blob."""
    return layout.blob(_TOP, area, digest).as_posix()


class BucketBlobWriter:
    """Writes blobs to a bucket. Logged values are never removed there, so they need no pin."""

    def __init__(
        self, backend: Backend, run_id: str, area: layout.Area, checked: dict[str, float]
    ) -> None:
        """`checked`, which writers share, has when each chunk was last read back as valid."""
        self._backend, self._area, self._checked = backend, area, checked
        self._folder = layout.run_folder(_TOP, run_id)
        self._pins: list[Path] = []

    def pin(self, digests: Iterable[str]) -> None:
        """Pin blobs, and wait until no collector is about to remove any of them."""
        if self._area == "state" and (wanted := set(digests)):
            self._pins.append(pin := layout.new_copy_pin(self._folder, "state"))
            self._backend.put(pin.as_posix(), _lines(wanted))
            while self._is_being_freed(wanted, pin):
                time.sleep(0.5)

    def adopt(self, digest: str, source: Blobs) -> None:
        """Upload a blob of another store, unless the bucket has it."""
        if not self._is_in_place(key := key_of(self._area, digest), digest):
            if content_of(stored := source.stored(digest), digest) is None:
                raise DamageError(f"{source.path(digest)} is damaged")
            self._backend.put(key, stored)

    def sync(self) -> None:
        """Do nothing, since an upload is durable."""

    def release(self) -> None:
        """Remove this writer's pins."""
        with suppress(StorageError):  # then it lapses
            for pin in self._pins:
                self._backend.delete(pin.as_posix())

    def _is_in_place(self, key: str, digest: str) -> bool:
        """Whether the bucket has the blob. A chunk is read back, so that no damage is inherited."""
        now = time.monotonic()
        if self._area != "state" or now - self._checked.get(digest, -math.inf) < TRUST:
            return self._backend.has(key)
        stored = self._backend.get(key)
        if not stored or content_of(stored.data, digest) is None:
            return False
        self._checked[digest] = now
        return True

    def _is_being_freed(self, wanted: set[str], pin: Path) -> bool:
        for name, listed in self._backend.list(_NOTICES).items():
            key = f"{_NOTICES}/{name}"
            notice = self._backend.get(key) if name.endswith(".notice") else None
            if notice and not wanted.isdisjoint(notice.data.decode("latin-1").split()):
                self._backend.touch(pin.as_posix(), time.time())  # to learn the bucket's time
                now = self._backend.list(self._folder.as_posix())[pin.name].time
                if now - listed.time < NOTICE_LEASE:
                    return True
                self._backend.delete(key)  # its collector has died
        return False


def sweep(backend: Backend, chunks: set[str], manifests: set[str], needed: Needed) -> bool:
    """Remove those of the blobs that are not needed. False if time ran out first."""
    if not (doomed := (chunks | manifests) - needed(chunks | manifests)):
        return True
    notice, deadline = f"{_NOTICES}/{os.urandom(8).hex()}.notice", time.time() + ACTING
    backend.put(notice, _lines(doomed))

    def remove(digest: str) -> None:
        if time.time() < deadline:
            backend.delete(key_of("state", digest))

    try:
        doomed -= needed(doomed)
    except BaseException:
        backend.delete(notice)
        raise
    # After a failure the notice stays, since a removal may still be on its way.
    workers.each(remove, doomed - manifests)
    workers.each(remove, doomed & manifests)  # last, since they say what is left to remove
    backend.delete(notice)
    return time.time() < deadline


def _lines(digests: set[str]) -> bytes:
    return "\n".join(sorted(digests)).encode()
