"""Fingerprints of files and folders, and the cache that saves reading them again.

A file's fingerprint is the BLAKE3 hash of its content. A folder's is the hash of its files'
relative paths and hashes. So neither depends on the machine, the location or any time.
"""

import os
import re
import stat
import time
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from runstore.errors import InvalidError, NoFileError, storage_errors
from runstore.storage import fs, layout, regular, stamps, workers
from runstore.storage.blobs import digest_of
from runstore.storage.stamps import Stamp

# What tools and file systems leave beside data, and what differs between two copies of it.
_LITTER = re.compile(
    r"\.git|\.cache|\.ipynb_checkpoints|__pycache__|\.DS_Store|\._.*|Thumbs\.db|\.nfs[0-9a-f]+"
)
_READ_BYTES = 1 << 20
_DIGEST = 64  # bytes at the start of a cache file: the hash of the rest, in hex

_Hashes = dict[bytes, tuple[Stamp, str]]  # by relative path


class Artifact(NamedTuple):
    """A drop-in's artifact: the files that a run has saved under a folder, and its references."""

    root: Path
    run_id: str
    folder: str
    name: str
    references: Mapping[str, str]


def of_path(path: Path, root: Path) -> str:
    """Return the fingerprint of a file or folder. The store at `root` keeps the cache."""
    with storage_errors(f"fingerprint {path}"):
        real = Path(os.path.realpath(path))
        if real.is_file():
            return _hashes(real, {b"": stamps.of(regular.status_of(real))}, root)[b""]
        if not real.is_dir():
            if os.path.exists(path):
                raise InvalidError(f"cannot fingerprint {path}: it is no regular file or folder")
            raise NoFileError(f"cannot fingerprint {path}: there is no such file or folder")
        stores_own = {os.path.realpath(root / name) for name in layout.TOP_LEVEL}
        if not (files := dict(_files_in(str(real), b"", {str(real), *stores_own}))):
            raise NoFileError(f"cannot fingerprint {path}: the folder has no files")
        hashes = _hashes(real, files, root)
        return of_listing((name.decode(errors="surrogateescape"), hashes[name]) for name in hashes)


def of_listing(hashes: Iterable[tuple[str, str]]) -> str:
    """Return the fingerprint of a folder, given each file's relative path and hash."""
    # Some disks store an accent apart from its letter.
    lines = (f"{unicodedata.normalize('NFC', name)}\0{digest}\n" for name, digest in hashes)
    return digest_of(b"".join(sorted(line.encode(errors="surrogateescape") for line in lines)))


def _files_in(folder: str, prefix: bytes, avoided: set[str]) -> Iterator[tuple[bytes, Stamp]]:
    """Yield each file below a folder. Links are followed, unless they lead nowhere or back."""
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not _LITTER.fullmatch(entry.name)]
    for entry in entries:
        real = os.path.realpath(entry) if entry.is_symlink() else entry.path
        if real in avoided:
            continue
        try:
            status, name = regular.status_of(entry.path), prefix + os.fsencode(entry.name)
        except FileNotFoundError:
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _files_in(real, name + b"/", avoided | {real})
        elif stat.S_ISREG(status.st_mode):
            yield name, stamps.of(status)


def _hashes(top: Path, files: dict[bytes, Stamp], root: Path) -> dict[bytes, str]:
    """Return the hash of each file, and read only those that the cache does not vouch for."""
    cache = layout.hashes(root, digest_of(os.fsencode(top)))
    remembered = _load(cache)
    trusted = {name: known for name, known in remembered.items() if known[0] == files.get(name)}
    hashes = {name: digest for name, (_, digest) in trusted.items()}

    def read(name: bytes) -> None:
        from blake3 import blake3

        hasher, began = blake3(), time.time()
        with (top / os.fsdecode(name)).open("rb", buffering=0) as file:
            while chunk := file.read(_READ_BYTES):
                hasher.update(chunk)
            stamp = stamps.of(os.fstat(file.fileno()))
        hashes[name] = hasher.hexdigest()
        if stamp == files[name] and stamps.age(stamp, began) > stamps.GRANULARITY:
            trusted[name] = stamp, hashes[name]

    try:
        unknown = [name for name in files if name not in hashes]
        workers.each(read, unknown, alone=len(unknown) < 2)
    finally:  # so that a job that is interrupted goes on from here
        with suppress(OSError):
            if trusted != remembered:
                body = msgspec.msgpack.encode(trusted)
                fs.make_folders_unsynced(cache.parent)
                fs.place(cache, [digest_of(body).encode(), body])
            elif trusted:
                fs.touch(cache)  # one that is long unused gets removed
    return hashes


def _load(cache: Path) -> _Hashes:
    with suppress(OSError, msgspec.DecodeError):
        data = memoryview(regular.read(cache))
        if digest_of(data[_DIGEST:]).encode() == data[:_DIGEST]:
            return msgspec.msgpack.decode(data[_DIGEST:], type=_Hashes)
    return {}
