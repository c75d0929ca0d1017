"""One run of a store, for reading."""

import os
from typing import Any

from runstore.errors import InvalidError, NotFoundError, not_found
from runstore.history import results
from runstore.history.checkpoints import Catalog, Checkpoint
from runstore.history.snapshot import Snapshot
from runstore.query.survey import Survey
from runstore.values import files
from runstore.values.config_dict import Config
from runstore.values.scalars import as_path, as_step, checked_text


class StoredRun:
    """One run of a store. Each call shows it as it is at that moment."""

    def __init__(self, survey: Survey, run_id: str) -> None:
        self._survey, self._id = survey, run_id
        self._now()

    @property
    def id(self) -> str:
        return self._id

    @property
    def config(self) -> Config:
        """The config of all attempts, merged. It is a copy."""
        return Config(self._now().journal.config)

    @property
    def status(self) -> str:
        """One of "running", "finished", "failed", "interrupted" and "crashed"."""
        return self._now().status

    def results(self, which: str = "last") -> dict[str, Any]:
        """Each key's latest value: at the end ("last"), or at the best checkpoint ("best")."""
        if which not in ("last", "best"):
            raise InvalidError(f"results are 'last' or 'best', not {which!r}")
        run = self._now()
        if which == "last":
            return results.at_the_end(run)
        return results.at_checkpoint(run, Catalog(run).best())

    def checkpoint(self, which: str | int = "last") -> Checkpoint:
        """The checkpoint that is "last" or "best", or the one with that name or step."""
        return Catalog(self._now()).find(which)

    def load(self, key: str, step: int | None = None) -> Any:
        """The number, text, image, array or histogram logged at `step`, or else the latest."""
        run, key = self._now(), checked_text(key, "key")
        step = None if step is None else as_step(step)
        if found := results.latest(run, key, step=step):
            return found.value(run.blobs)
        known = {name for table in run.records.stats.values() for name, _ in table}
        if key in known:
            raise NotFoundError(f"run {self._id!r} has no value of {key!r} at step {step}")
        raise not_found(f"run {self._id!r} has no key {key!r}", key, known)

    def files(self) -> list[str]:
        """The names of the files that `Run.save` stored."""
        return sorted(self._now().journal.files)

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write the stored file `name` to `path`."""
        run, name = self._now(), checked_text(name, "name")
        if name not in run.journal.files:
            raise not_found(f"run {self._id!r} has no file {name!r}", name, run.journal.files)
        files.write_out(run.journal.files[name][1], as_path(path), run.blobs)

    def __repr__(self) -> str:
        return f"<StoredRun {self._id}>"

    def _now(self) -> Snapshot:
        return self._survey.snapshot(self._id)
