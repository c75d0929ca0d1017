"""The content-addressed store: each blob is one file, named by the BLAKE3 hash of its content."""

from pathlib import Path
from struct import Struct

from runstore.errors import DamageError, InvalidError, StorageError, storage_errors
from runstore.storage import fs, layout

CHUNK_BYTES = 16 << 20  # what larger contents are cut into
MAX_BLOB = 1 << 30

_HEADER = Struct("<3sBQ")  # magic, codec, length of the content
_MAGIC = b"RSB"
_RAW, _ZSTD = 0, 1


def digest_of(data: fs.Bytes) -> str:
    from blake3 import blake3

    return blake3(data).hexdigest()


class Blobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, data: fs.Bytes, *, compress: bool = False) -> str:
        """Store `data` durably, once, and return its digest."""
        if len(data) > MAX_BLOB:
            raise InvalidError(f"a value of {len(data)} bytes is over the limit of {MAX_BLOB}")
        digest = digest_of(data)
        path = layout.blob(self._root, digest)
        with storage_errors(f"write {path}"):
            if self._is_sound(digest):
                fs.sync_folder(path.parent)  # its writer may have died just after the rename
            else:
                fs.make_folder(path.parent.parent)
                fs.make_folder(path.parent)
                fs.publish(path, _encode(data, compress))
        return digest

    def get(self, digest: str) -> memoryview:
        """The content, checked against its digest."""
        path = layout.blob(self._root, digest)
        with storage_errors(f"read {path}"):
            try:
                stored = path.read_bytes()
            except FileNotFoundError:
                raise DamageError(f"{path} is missing") from None
        data = _decode(stored)
        if data is None or digest_of(data) != digest:
            raise DamageError(f"{path} is damaged: its content does not match its hash")
        return data

    def _is_sound(self, digest: str) -> bool:
        # Existing is not enough: a new checkpoint must not inherit a damaged chunk.
        try:
            self.get(digest)
        except StorageError:
            return False
        return True


def _encode(data: fs.Bytes, compress: bool) -> tuple[fs.Bytes, fs.Bytes]:
    if compress:
        import zstandard

        packed = zstandard.ZstdCompressor(level=1).compress(data)
        if len(packed) < len(data):
            return _HEADER.pack(_MAGIC, _ZSTD, len(data)), packed
    return _HEADER.pack(_MAGIC, _RAW, len(data)), data


def _decode(stored: bytes) -> memoryview | None:
    if len(stored) < _HEADER.size:
        return None
    magic, codec, length = _HEADER.unpack_from(stored)
    payload = memoryview(stored)[_HEADER.size :]
    if magic != _MAGIC or length > MAX_BLOB:
        return None
    if codec == _RAW:
        return payload if len(payload) == length else None
    if codec == _ZSTD:
        import zstandard

        try:
            if zstandard.frame_content_size(payload) == length:
                return memoryview(zstandard.ZstdDecompressor().decompress(payload))
        except zstandard.ZstdError:
            pass
    return None
