"""A snapshot of source files in a few blobs, and out again.

A blob for each file would use up inodes, and one for all would change with any edit. So files
are dealt into bundles by the hash of their names.
"""

import stat
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from zlib import crc32

import msgspec

from runstore.errors import DamageError, InvalidError, storage_errors
from runstore.storage import layout
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values import output_files

_BUNDLE_BYTES = 1 << 20
_MAX_BUNDLES = 16


class File(msgspec.Struct, array_like=True):
    """One source file in a bundle."""

    content: bytes
    executable: bool = False


class Details(msgspec.Struct):
    """The part of an attempt's provenance that is too large for its event."""

    packages: dict[str, str]
    git_diff: str | None = None
    source_files: tuple[str, ...] = ()
    source_left_out: dict[str, str] = {}  # and why


def store(files: Mapping[str, File], blob_writer: BlobWriter) -> tuple[str, ...]:
    """Stage the files as bundles, and return the bundles' digests."""
    size = sum(len(file.content) for file in files.values())
    count = min(1 << (size // _BUNDLE_BYTES).bit_length(), _MAX_BUNDLES)
    bundles: list[dict[str, File]] = [{} for _ in range(count)]
    for name in sorted(files):
        bundles[crc32(name.encode()) % count][name] = files[name]
    encoded = (msgspec.msgpack.encode(bundle) for bundle in bundles if bundle)
    return tuple(blob_writer.stage(content, compress=True) for content in encoded)


def read(bundles: Iterable[str], blobs: Blobs) -> dict[str, File]:
    """The files in these bundles, by name."""
    files: dict[str, File] = {}
    for digest in bundles:
        try:
            bundle = msgspec.msgpack.decode(blobs.get(digest), type=dict[str, File])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise DamageError(f"{blobs.path(digest)} is not a bundle of files: {error}") from None
        for name in bundle:  # git would run a hook or a command in its settings
            if ".git" in PureWindowsPath(name.lower()).parts:
                raise InvalidError(f"the name {name!r} is of git's own files, and no source")
        files |= bundle
    return files


def write_out(bundles: Iterable[str], folder: Path, blobs: Blobs) -> None:
    """Write the files of these bundles into a folder."""
    stored = read(bundles, blobs)
    files = {layout.inside(folder, name): file for name, file in stored.items()}
    output_files.check_distinct(folder, stored)
    for path, file in files.items():
        output_files.write(path, [file.content])
        if file.executable:
            with storage_errors(f"write {path}"):
                mode = stat.S_IMODE(path.stat().st_mode)
                path.chmod(mode | (mode & 0o444) >> 2)
