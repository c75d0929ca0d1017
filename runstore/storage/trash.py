"""Removing blobs in two steps, beside writers that may want them again at any moment."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from runstore import progress
from runstore.storage import fs, layout, regular
from runstore.storage.blobs import Blobs

# Returns those of the digests that a pin or an event names. It must look anew at each call.
Needed = Callable[[set[str]], set[str]]


def sweep(
    blobs: Blobs, candidates: Iterable[str], needed: Needed, shown: bool = False
) -> list[int]:
    """Remove the candidates that are not needed, in their order. Returns their sizes."""
    ordered = list(dict.fromkeys(candidates))
    spared = needed(set(ordered)) if ordered else set()
    for digest in (digest for digest in ordered if digest not in spared):
        condemned = layout.new_trashed(blobs.root, blobs.area, digest)
        fs.make_folders_unsynced(condemned.parent)
        with suppress(FileNotFoundError):
            fs.rename(blobs.path(digest), condemned)

    # Whatever is in the trash by now, whoever put it there, is judged by a later look.
    trashed, sizes = blobs.in_trash(), []
    try:
        spared = needed(set(trashed.values())) if trashed else set()
    except OSError:
        for path, digest in trashed.items():
            _put_back(path, blobs.path(digest))
        raise
    for path, digest in progress.each("Removing", trashed.items(), shown):
        if digest in spared:
            _put_back(path, blobs.path(digest))
            continue
        with suppress(FileNotFoundError):  # another collector was quicker
            size = regular.status_of(path).st_size
            fs.unlink(path)
            sizes.append(size)
    return sizes


def stored_files(blobs: Blobs) -> Iterable[os.DirEntry[str]]:
    """Yield every file of the area that is not in the trash: blobs, and temporary files."""
    for folder in layout.blob_folders(blobs.root, blobs.area):
        with suppress(PermissionError), os.scandir(folder) as entries:  # or it is private
            yield from entries


def _put_back(path: Path, place: Path) -> None:
    """Move a blob out of the trash. A copy that a writer has just checked and stored stays."""
    fs.make_folder(place.parent)
    with suppress(FileNotFoundError):
        with suppress(FileExistsError):
            if not (fs.try_link(path, place) or place.exists()):
                fs.rename(path, place)
        fs.sync_folder(place.parent)
        fs.unlink(path)
