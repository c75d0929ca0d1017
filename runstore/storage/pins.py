"""Writing blobs so that no collector can take them before an event names them.

A writer pins a digest and then looks for the blob. A collector moves a blob away and then reads
the pins. So one of them always sees what the other did. schemas/blobs.md has the argument.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runstore.errors import DamageError, InvalidError, storage_errors
from runstore.storage import blobs as codec
from runstore.storage import fs, host, layout, regular, stamps
from runstore.storage.blobs import MAX_BLOB, Blobs, Visit


class BlobWriter:
    """Pins and stores the blobs of one save. Threads may share it."""

    def __init__(self, blobs: Blobs, pin: Path) -> None:
        self.blobs = blobs
        self.pinned: set[str] = set()
        self._pin = pin
        self._has_pin = False
        self._must_flag = blobs.area == "state"
        self._taken: set[str] = set()  # stored, or being stored by some thread
        self._unsynced: set[Path] = set()
        self._lock = threading.Lock()

    def put(self, data: fs.Bytes, *, compress: bool = False) -> str:
        """Store `data` durably, once, and return its digest."""
        digest = self.stage(data, compress=compress)
        self.sync()
        return digest

    def stage(
        self,
        data: fs.Bytes,
        *,
        compress: bool = False,
        width: int | None = None,
        visit: Visit | None = None,
    ) -> str:
        """Like `put`, but it is durable only after `sync`."""
        if len(data) > MAX_BLOB:
            raise InvalidError(f"a value of {len(data)} bytes is over the limit of {MAX_BLOB}")
        digest, pieces = codec.encode(data, compress, width, visit)
        self._ensure(digest, pieces)
        return digest

    def adopt(self, digest: str, source: Blobs) -> None:
        """Stage a blob that `source` has. It is copied only if it is not in place here."""

        def copy() -> Iterable[bytes]:
            stored = source.stored(digest)
            if codec.content_of(stored, digest) is None:
                raise DamageError(f"{source.path(digest)} is damaged")
            yield stored

        self._ensure(digest, copy())

    def pin(self, digests: Iterable[str]) -> None:
        """Keep blobs from collectors, without looking for them."""
        with storage_errors(f"write {self._pin}"):
            for digest in filter(self._take, digests):
                self._taken.discard(digest)

    def sync(self) -> None:
        """Make all the blobs that were staged durable."""
        # Also the folders of blobs that were there: their writers may have died before this.
        with storage_errors(f"write to {self.blobs.root}"):
            for folder in sorted(self._unsynced, reverse=True):
                fs.sync_folder(folder)
                self._unsynced.discard(folder)

    def release(self) -> None:
        """Remove the pin, once the events that name the blobs are durable or will never be."""
        if self._has_pin:
            fs.discard(self._pin)  # if it stays, it lapses with its attempt

    def _ensure(self, digest: str, pieces: Iterable[fs.Bytes]) -> None:
        path = self.blobs.path(digest)
        with storage_errors(f"write {path}"):
            if not self._take(digest):
                return
            try:
                fs.make_folders_unsynced(path.parent)
                if not _is_in_place(path, digest):
                    fs.place(path, pieces)
            except BaseException:
                self._taken.discard(digest)
                raise
        self._unsynced.update(path.parents[:4])  # up to the root

    def _take(self, digest: str) -> bool:
        with self._lock:
            if digest in self._taken:
                return False
            if digest not in self.pinned:
                if not self._has_pin:
                    # Now, because a full disk could not be freed without it.
                    fs.make_folders_unsynced(layout.trash(self.blobs.root, self.blobs.area))
                    fs.close(fs.create(self._pin))
                    self._has_pin = True
                if self._must_flag:
                    flag_change(self.blobs.root, self._pin.parent.name)
                    self._must_flag = False
                fs.append(self._pin, f"\n{digest}".encode())
                self.pinned.add(digest)
            self._taken.add(digest)
            return True


def flag_change(root: Path, run_id: str) -> None:
    """Have collectors read a run again, if the store has a reference index. The pin comes first."""
    folder = layout.references(root)
    with suppress(FileNotFoundError):  # an index that is begun later will find the pin
        host.refresh(folder.parent)  # or NFS may remember that there was no folder
        if stamps.at(folder):
            fs.close(fs.create(folder / layout.new_change_flag(run_id)))
            fs.sync_folder(folder)


def pinned_in(pin: Path) -> list[str]:
    """List the digests in a pin.

    One that is cut short can be left out, since its writer has not looked for that blob yet.
    """
    try:
        return list(filter(layout.is_digest, regular.read(pin).decode("latin-1").split()))
    except FileNotFoundError:
        return []


def _is_in_place(path: Path, digest: str) -> bool:
    # Existing is not enough: a new checkpoint must not inherit a damaged chunk.
    try:
        host.refresh(path.parent)
        return codec.content_of(regular.read(path), digest) is not None
    except OSError:
        return False
