"""Listing the runs' folders, and telling from their stamps which idle runs may have changed."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runstore.errors import storage_errors
from runstore.query.cache.summary_index import IdleRun
from runstore.storage import host, layout, stamps
from runstore.storage.stamps import Stamp


class Folders:
    """The folders in `runs/`. Their stamps are trusted only on a local disk."""

    def __init__(self, root: Path) -> None:
        self._root, self.is_local = root, host.is_local(root)
        self.prefix = f"{root / layout.RUNS}{os.sep}"
        self._listed: tuple[Stamp | None, list[str]] = None, []
        # The idle runs with no damage that this process has checked, and their stamps by then.
        self.checked: dict[str, Stamp | None] = {}

    def run_ids(self) -> list[str]:
        """Return the name of each folder, in order. It is the same list while nothing changes."""
        with storage_errors(f"read the store at {self._root}"):
            stamp = self.stamp_of("")
            if not stamp or stamp != self._listed[0]:
                self._listed = stamp, layout.run_ids(self._root)
        return self._listed[1]

    def stamp_of(self, run_id: str) -> Stamp | None:
        """Return a folder's stamp, or None if a change of its names might not change that."""
        return stamps.settled(stamps.at(self.prefix + run_id)) if self.is_local else None

    def commit_stamp(self, run_id: str, name: str) -> tuple[int, int]:
        """Return what `IdleRun` keeps of the stamp of a run's commit, or zeros if it has none."""
        with suppress(ValueError):
            if name and (stamp := stamps.at(f"{self.prefix}{run_id}{os.sep}{name}")):
                return stamps.portable(stamp)
        return 0, 0

    def changed(self, run_ids: list[str], idle: Mapping[str, IdleRun]) -> list[str]:
        """Return the runs that may have changed. Every query pays this for every run."""
        if not (self.is_local and idle):
            return run_ids
        try:
            runs = os.open(self.prefix, os.O_RDONLY)
        except OSError:
            return run_ids
        changed, checked, stat, of = [], self.checked, os.stat, stamps.of
        try:
            for run_id in run_ids:
                try:
                    if known := checked.get(run_id):
                        if known == of(stat(run_id, dir_fd=runs)):
                            continue
                    elif (own := idle.get(run_id)) and own.folder:  # as another process saw it
                        commit = stat(f"{run_id}/{own.commit}", dir_fd=runs)
                        if not own.commit or own.stamp == stamps.portable(of(commit)):
                            if own.folder == of(stat(run_id, dir_fd=runs)):
                                checked[run_id] = own.folder
                                continue
                except (OSError, ValueError):
                    pass
                changed.append(run_id)
        finally:
            os.close(runs)
        return changed
