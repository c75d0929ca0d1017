"""Keeping the bytes of a damaged file, under a name that nothing reads or removes."""

import filecmp
import itertools
from pathlib import Path

from runstore.storage import fs, layout, regular


def add(path: Path) -> None:
    """Give the file, if there is one, a second name, so that the first may be replaced or go.

    It is not moved, since a writer may be putting a valid blob in its place at this moment.
    """
    if not path.is_file():
        return
    for count in itertools.count():
        kept = layout.quarantined(path.with_name(f"{path.name}.{count}") if count else path)
        if not kept.exists():
            break
        if filecmp.cmp(path, kept, shallow=False):
            return
    if not fs.try_link(path, kept):
        fs.place(kept, [regular.read(path)], exclusive=True)
    fs.sync_folder(path.parent)
