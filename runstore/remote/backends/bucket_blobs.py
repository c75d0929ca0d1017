"""Adding and removing a bucket's blobs, without the rename that a folder has.

A writer puts up its pin and then looks for notices. A collector puts up its notice and then reads
the pins. So one of them always sees the other. schemas/copies.md has the argument.
"""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from runstore.errors import DamageError, StorageError
from runstore.remote.backends.backend import Backend, Listed
from runstore.storage import layout, run_files, workers
from runstore.storage.blobs import Blobs, content_of, digest_of
from runstore.storage.trash import Needed

NOTICE_LEASE = 600.0  # seconds for which writers respect a notice
ACTING = 300.0  # seconds for which its collector starts removals
TRUST = 3600.0  # seconds for which a chunk is not read back again, as of weights that are frozen

_TOP = Path()
REFERENCES = layout.references(_TOP).as_posix()


def key_of(area: layout.Area, digest: str) -> str:
    """Return the key of a blob."""
    return layout.blob(_TOP, area, digest).as_posix()


def stored_in(backend: Backend, area: layout.Area) -> dict[str, int]:
    """Return the size of each blob of an area, by its digest."""
    folder = f"{layout.BLOBS}/{area}"
    return {
        digest: listed.size
        for name, listed in backend.list(folder).items()
        if layout.is_digest(digest := name.rpartition("/")[2])
        if key_of(area, digest) == f"{folder}/{name}"
    }


def notices_in(backend: Backend, area: layout.Area) -> dict[str, Listed]:
    """List the notices of an area, by their keys."""
    listed = backend.list(folder := layout.trash(_TOP, area).as_posix())
    return {f"{folder}/{name}": file for name, file in listed.items() if name.endswith(".notice")}


def hash_of_run(run_id: str) -> str:
    """Return what stands for a run's own files in a notice or a pin."""
    return digest_of(layout.run_folder(_TOP, run_id).as_posix().encode())


class BucketBlobWriter:
    """Pins blobs in a bucket, and writes them there."""

    def __init__(
        self, backend: Backend, run_id: str, area: layout.Area, checked: dict[str, float]
    ) -> None:
        """`checked`, which writers share, has when each chunk was last read back as valid."""
        self._backend, self._area, self._checked = backend, area, checked
        self._folder = layout.run_folder(_TOP, run_id)
        self._pins: list[Path] = []

    def pin(self, digests: Iterable[str]) -> None:
        """Pin blobs, and wait until no collector is about to remove any of them."""
        if wanted := set(digests):
            self._pins.append(pin := run_files.new_copy_pin(self._folder, self._area))
            self._backend.put(pin.as_posix(), _lines(wanted))
            # A reference index that is begun later will find the pin.
            if self._area == "state" and self._backend.list(REFERENCES, 1):
                self._backend.put(f"{REFERENCES}/{layout.new_change_flag(self._folder.name)}", b"")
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
        for key, listed in notices_in(self._backend, self._area).items():
            notice = self._backend.get(key)
            if notice and not wanted.isdisjoint(notice.data.decode("latin-1").split()):
                self._backend.touch(pin.as_posix(), time.time())  # to learn the bucket's time
                now = self._backend.list(self._folder.as_posix())[pin.name].time
                if now - listed.time < NOTICE_LEASE:
                    return True
                self._backend.delete(key)  # its collector has died
        return False


def sweep(
    backend: Backend,
    chunks: set[str],
    manifests: set[str],
    needed: Needed,
    area: layout.Area = "state",
    removed: Callable[[str], None] = lambda key: None,
) -> bool:
    """Remove those of the blobs that are not needed. False if time ran out first."""
    if not (doomed := (chunks | manifests) - needed(chunks | manifests)):
        return True

    def choose() -> list[list[str]]:
        unneeded = doomed - needed(doomed)
        # The manifests go last, since they say what is left to remove.
        batches = (unneeded - manifests, unneeded & manifests)
        return [[key_of(area, digest) for digest in batch] for batch in batches]

    return remove_under_notice(backend, area, doomed, choose, removed)


def remove_under_notice(
    backend: Backend,
    area: layout.Area,
    hashes: set[str],
    choose: Callable[[], list[list[str]]],
    removed: Callable[[str], None],
) -> bool:
    """Put up a notice, and then remove the batches of keys that `choose` gives, one after another.

    `removed` is given each key that has gone. It returns False if time ran out first.
    """
    notice = (layout.trash(_TOP, area) / f"{os.urandom(8).hex()}.notice").as_posix()
    deadline = time.time() + ACTING
    backend.put(notice, _lines(hashes))

    def remove(key: str) -> None:
        if time.time() < deadline:
            backend.delete(key)
            removed(key)

    try:
        batches = choose()
    except BaseException:
        backend.delete(notice)
        raise
    # After a failure the notice stays, since a removal may still be on its way.
    for keys in batches:
        workers.each(remove, keys)
    backend.delete(notice)
    return time.time() < deadline


def _lines(digests: set[str]) -> bytes:
    return "\n".join(sorted(digests)).encode()
