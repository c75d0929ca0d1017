"""Keeping TensorBoard's folders up to date with runs that are being written. It only reads them."""

import time
from collections import Counter
from pathlib import Path

from runstore import naming
from runstore.errors import NotFoundError, StorageError, storage_errors, suggestion, warn, warn_once
from runstore.interchange.exports.tensorboard import RunFolder
from runstore.query.cache.run_cache import RunCache
from runstore.query.runs.following import Follower
from runstore.storage import fs
from runstore.values import output_files

INTERVAL = 1.0  # seconds between looks
REST = 4  # times as long as writing a whole run took, before that run is looked at again


class LiveExport:
    """Keeps a TensorBoard folder up to date for each of some runs, or of all."""

    def __init__(
        self, run_cache: RunCache, target: Path, run_ids: list[str] | None, keys: list[str] | None
    ) -> None:
        self._run_cache, self._target, self._keys = run_cache, target, keys
        self._named = run_ids and list(map(naming.check_id, run_ids))
        with storage_errors(f"write to {target}"):
            fs.make_folders_unsynced(target)
        # Before any run is read, so that what is logged meanwhile counts as news.
        self._follower = Follower(run_cache.root, self._named, history=False, sync=run_cache.sync)
        known = run_cache.run_ids()
        self._stale = set(known if self._named is None else self._named)
        self._folders: dict[str, RunFolder] = {}
        self._rests: dict[str, float] = {}
        self._finished: set[str] = set()
        self._left_out, self._said = Counter[str](), set[str]()
        self._counts: dict[str, int] = {}
        for run_id in sorted(self._stale.difference(known)):
            warn(f"waiting for run {run_id!r}, which does not exist yet{suggestion(run_id, known)}")

    def follow(self) -> dict[str, int]:
        """Go on until the runs named have finished, and return the number of records of each."""
        while True:
            self.look()
            # A run that has failed or crashed may be resumed, so only a finished one is done.
            if self._named is not None and not self._stale and self._finished >= {*self._named}:
                return self._counts
            time.sleep(INTERVAL)

    def look(self) -> None:
        """Export what is new. A run that cannot be written now is tried again at the next look."""
        self._stale.update(event.run_id for event in self._follower.events(0, False))
        if not self._stale <= self._folders.keys():
            output_files.check_distinct(self._target, sorted({*self._folders, *self._stale}))
        for run_id in sorted(self._stale):
            if time.monotonic() >= self._rests.get(run_id, 0):
                try:
                    self._update(run_id)
                except StorageError as error:
                    warn_once(
                        self._said,
                        f"the export of run {run_id!r} lags, and will retry: {error}",
                        run_id,
                    )
                else:
                    self._stale.discard(run_id)
        for kind in self._left_out:
            warn_once(self._said, f"left out of the export to TensorBoard: {kind}")

    def _update(self, run_id: str) -> None:
        try:
            run = self._run_cache.snapshot(run_id)
        except NotFoundError:  # not yet, or no longer
            return
        if run_id not in self._folders:
            self._folders[run_id] = RunFolder(self._target / run_id, self._keys, self._left_out)
        start = time.monotonic()
        self._counts[run_id] = self._folders[run_id].update(run)
        if self._folders[run_id].has_rewritten:  # as at each look, while points are replaced
            self._rests[run_id] = start + (time.monotonic() - start) * (1 + REST)
        (self._finished.add if run.status == "finished" else self._finished.discard)(run_id)
        self._said.discard(run_id)
