"""The content-addressed store: each blob is one file, named by the BLAKE3 hash of its content."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from struct import Struct

from runstore.errors import DamageError, from_later_version, storage_errors
from runstore.storage import fs, layout, regular
from runstore.storage.zstd import unzstd

CHUNK_BYTES = 16 << 20  # what larger contents are cut into
MAX_BLOB = 1 << 30

_HEADER = Struct("<3sBQ")  # magic, codec, length of the content
_MAGIC = b"RSB"
_CODECS = _RAW, _ZSTD, _PLANES = 0, 1, 2
_SLACK = 64  # bytes by which a file may be longer than its content
_LOOKS = 5  # for a blob that collectors are moving to the trash and back

# Gets the stored form of a blob from another store, or None if that has none either.
Fetch = Callable[[layout.Area, str], bytes | None]
# Is shown all of a blob's content, block by block and in order, while each is in the CPU's cache.
Visit = Callable[[memoryview], object]


def digest_of(data: fs.Bytes) -> str:
    """Return the BLAKE3 hash of `data`, in hexadecimal."""
    from blake3 import blake3

    return blake3(data).hexdigest()


@dataclass(frozen=True)
class Blobs:
    """One area of a store's blobs, for reading. Writers go through a `BlobWriter`.

    A blob that is missing or damaged here is asked of `fetch`, if that is given.
    """

    root: Path
    area: layout.Area
    fetch: Fetch | None = None

    def path(self, digest: str) -> Path:
        """Return where the blob's file belongs."""
        return layout.blob(self.root, self.area, digest)

    def get(self, digest: str, into: memoryview | None = None, limit: int = MAX_BLOB) -> memoryview:
        """Read a blob and check its hash. A buffer `into` may be filled, if its size is exact."""
        data = content_of(self.stored(digest), digest, into, limit)
        if data is None and (stored := self._fetched(digest)):
            data = content_of(stored, digest, into, limit)
        if data is None:
            raise DamageError(
                f"{self.path(digest)} is damaged: its content does not match its hash"
            )
        return data

    def stored(self, digest: str) -> bytes:
        """Read a blob's file without decoding it, also while a collector has it in the trash."""
        with storage_errors(f"read {self.path(digest)}"):
            for path in self._places(digest):
                with suppress(FileNotFoundError):
                    return regular.read(path, MAX_BLOB + _SLACK)
        if (stored := self._fetched(digest)) is None:
            raise DamageError(f"{self.path(digest)} is missing")
        return stored

    def has(self, digest: str) -> bool:
        """Whether there is a file for the blob, valid or not."""
        try:
            self.stored(digest)
        except DamageError:
            return False
        return True

    def in_trash(self) -> dict[Path, str]:
        """Return the digest of each file in the trash, by its path."""
        folder = layout.trash(self.root, self.area)
        try:
            names = os.listdir(folder)
        except FileNotFoundError:
            return {}
        return {folder / name: digest for name in names if (digest := layout.trashed_digest(name))}

    def _fetched(self, digest: str) -> bytes | None:
        return self.fetch(self.area, digest) if self.fetch else None

    def _places(self, digest: str) -> Iterator[Path]:
        for _ in range(_LOOKS):
            yield self.path(digest)
            yield from (path for path, trashed in self.in_trash().items() if trashed == digest)


def encode(
    data: fs.Bytes, compress: bool, width: int | None, visit: Visit | None = None
) -> tuple[str, Iterator[fs.Bytes]]:
    """Return a blob's digest, and the pieces of its file, which are compressed only on demand.

    `width` says that it holds numbers of that many bytes.
    """
    from blake3 import blake3

    hasher = blake3()

    def take(block: memoryview) -> None:
        hasher.update(block)
        if visit:
            visit(block)

    if width:
        from runstore.storage import planes

        header = _HEADER.pack(_MAGIC, _PLANES, len(data))
        pieces = chain([header], planes.encode(planes.split(data, width, take)))
        return hasher.hexdigest(), pieces
    take(memoryview(data))
    return hasher.hexdigest(), _encode_whole(data, compress)


def _encode_whole(data: fs.Bytes, compress: bool) -> Iterator[fs.Bytes]:
    codec, payload = _RAW, data
    if compress:
        import zstandard

        if len(packed := zstandard.ZstdCompressor(level=1).compress(data)) < len(data):
            codec, payload = _ZSTD, packed
    yield _HEADER.pack(_MAGIC, codec, len(data))
    yield payload


def content_of(
    stored: bytes, digest: str, into: memoryview | None = None, limit: int = MAX_BLOB
) -> memoryview | None:
    """Return the content of a blob's file, or None if that is damaged.

    It raises for a codec of a later version, which must not pass for damage.
    """

    def checked(stored: bytes) -> memoryview | None:
        content, actual = decode(stored, into, limit) or (None, None)
        return content if actual == digest else None

    magic, codec, length = _HEADER.unpack(stored[: _HEADER.size].ljust(_HEADER.size, b"\xff"))
    if magic != _MAGIC or codec in _CODECS or length > MAX_BLOB:
        return checked(stored)
    # If one of our codecs gives the right content, then only the codec's byte is damaged.
    payload = stored[_HEADER.size :]
    if all(checked(_HEADER.pack(magic, known, length) + payload) is None for known in _CODECS):
        raise from_later_version(f"blob {digest}", f"the codec {codec}")
    return None


def decode(
    stored: bytes, into: memoryview | None = None, limit: int = MAX_BLOB
) -> tuple[memoryview, str] | None:
    """Return the content of a blob's file and its actual digest, or None if it is malformed."""
    if len(stored) < _HEADER.size:
        return None
    magic, codec, length = _HEADER.unpack_from(stored)
    payload = memoryview(stored)[_HEADER.size :]
    if magic != _MAGIC or length > limit:
        return None
    if codec == _RAW:
        return (payload, digest_of(payload)) if len(payload) == length else None
    if codec == _ZSTD and (content := unzstd(payload, length)) is not None:
        return memoryview(content), digest_of(content)
    if codec == _PLANES:
        import numpy as np
        from blake3 import blake3

        from runstore.storage import planes

        out = into if into is not None and len(into) == length else np.empty(length, np.uint8).data
        hasher = blake3()
        return (out, hasher.hexdigest()) if planes.decode(payload, out, hasher.update) else None
    return None
