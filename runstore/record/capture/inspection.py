"""Reading what provenance needs from the disk: the packages, git's state and the source.

This runs in a bare process (`background.call_in_process`), whose start is most of its time. So it
and all that it imports load nothing but the standard library until they must.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from runstore.record.capture import git
from runstore.values.scalars import as_text

_METADATA = re.compile(r"([^-]+)-([^-]+?)(-py.*)?\.(dist|egg)-info")


def inspect(
    wanted: frozenset[str],
    import_path: list[str],
    top: str | None,
    is_repository: bool,
    source_ignore: tuple[str, ...],
    open_files: set[str],
) -> dict[str, Any]:
    """Return what is `wanted` of the packages, and of the project in the folder `top`, if any."""
    found: dict[str, Any] = {}
    if top:
        from runstore.record.capture.selection import Selection

        folder = Path(top)
        selection = Selection(folder, source_ignore, git.ignored(folder) if is_repository else None)
        if "source" in wanted:  # first, since the files may be edited at any time
            found |= {"files": selection.read(open_files), "left_out": selection.left_out}
        if is_repository and "provenance" in wanted:
            is_dirty, found["diff"] = git.diff(folder, selection.may_show)
            found["git"] = {**git.facts(folder), "git_dirty": is_dirty}
    if "provenance" in wanted:
        found["packages"] = _packages(import_path)
    return found


def _packages(import_path: list[str]) -> dict[str, str]:
    """Read versions from the names of metadata folders: opening each is 100 times slower."""
    versions: dict[str, str] = {}
    for folder in reversed(import_path):
        with suppress(OSError):
            matches = filter(None, map(_METADATA.fullmatch, os.listdir(folder or ".")))
            versions |= {as_text(m[1].lower().replace("_", "-")): as_text(m[2]) for m in matches}
    return dict(sorted(versions.items()))
