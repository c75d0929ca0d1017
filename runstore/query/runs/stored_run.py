"""One run of a store, for reading."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import polars as pl

from runstore import events
from runstore.errors import InvalidError, NotFoundError, StateError, check_known
from runstore.history.checkpoints import results
from runstore.history.checkpoints.catalog import Catalog, Checkpoint
from runstore.history.checkpoints.results import LatestValue
from runstore.history.maintenance import correcting, editing
from runstore.history.state.snapshot import Snapshot
from runstore.query.analysis import times
from runstore.query.cache.run_cache import RunCache
from runstore.query.runs import cards, event_stream, folder_export, provenance
from runstore.values import files, output_files
from runstore.values.config import config_files
from runstore.values.config.mapping import Config
from runstore.values.media import kinds
from runstore.values.scalars import as_path, as_step, checked_text, checked_texts


class Results(dict[str, Any]):
    """Values by key, with the `step` and `score` of the checkpoint that they go with."""

    step: int | None
    score: float | None


class StoredRun:
    """One run of a store. Each call shows it as it is at that moment, unless a time was given."""

    def __init__(self, run_cache: RunCache, run_id: str, at: datetime | str | None = None) -> None:
        self._run_cache, self._id = run_cache, run_id
        self._at = None if at is None else times.microseconds(at, "at")
        now = run_cache.snapshot(run_id)
        self._then = None if self._at is None else event_stream.until(now, self._at)

    @property
    def id(self) -> str:
        """The run's id, which never changes."""
        return self._id

    @property
    def project(self) -> str:
        """The project that it belongs to."""
        return self._now().metadata.project

    @property
    def name(self) -> str:
        """The name that it was given, or else its id."""
        return self._now().metadata.name or self._id

    @property
    def config(self) -> Config:
        """The config of all attempts, merged. It is a copy."""
        return Config(self._now().metadata.config)

    @property
    def tags(self) -> tuple[str, ...]:
        """Its tags, which `edit` can change."""
        return self._now().metadata.tags

    @property
    def group(self) -> str | None:
        """The group that it belongs to, or None."""
        return self._now().metadata.group

    @property
    def notes(self) -> str | None:
        """Its free-text notes, or None."""
        return self._now().metadata.notes

    @property
    def objective(self) -> tuple[str, str] | None:
        """What `init` was told to maximize or minimize, as in `("val/loss", "min")`."""
        objective = self._now().metadata.objective
        return (objective.key, objective.mode) if objective else None

    @property
    def corrected_keys(self) -> dict[str, str | None]:
        """The keys that `edit` has renamed or hidden, as logged, and what each is shown as."""
        return dict(self._now().metadata.key_names.as_shown())

    @property
    def status(self) -> str:
        """One of "queued", "running", "finished", "failed", "interrupted" and "crashed"."""
        return self._now().status

    def edit(
        self,
        *,
        name: str | None = None,
        tags: Iterable[str] | None = None,
        group: str | None = None,
        notes: str | None = None,
        project: str | None = None,
        config: object = None,
        keys: Mapping[str, str | None] | None = None,
    ) -> None:
        """Replace the labels that are given, and correct the record. The run may be running.

        `project` moves the run, and `config` is merged into its config. `keys={"old": "new",
        "junk": None}` renames and hides keys, in all that was logged and all that will be. The view
        `events` keeps the originals, and `keys={"new": "old", "junk": "junk"}` undoes it.
        """
        if self._then:
            raise StateError(f"the past cannot be edited: use store.run({self._id!r}) without at=")
        labels = editing.labels_of(name, group, notes, tags)
        correcting.apply(correcting.Edit.of(labels, project, config, keys), [self._now()])

    def metrics(self, keys: str | Iterable[str] | None = None) -> pl.DataFrame:
        """The run's rows of the view `metrics`: of the keys given, or of all."""
        return event_stream.metrics(self._now(), checked_texts(keys, "keys"))

    def results(self, which: str = "last") -> Results:
        """Each key's latest value: at the end ("last"), or at the best checkpoint ("best").

        In a run with no checkpoint, the best is where its objective peaked.
        """
        if which not in ("last", "best"):
            raise InvalidError(f"results are 'last' or 'best', not {which!r}")
        chosen = results.results(run := self._now(), which)
        values = Results({key: last.value(run.blobs) for key, last in chosen.values.items()})
        values.step, values.score = chosen.step, chosen.score
        return values

    def outputs(self, which: str | int = "last") -> dict[str, Any]:
        """All that was logged at a checkpoint's very step, such as the predictions that it made."""
        logged = results.at_step(run := self._now(), Catalog(run).find(which).step)
        return {key: last.value(run.blobs) for key, last in logged.items()}

    def checkpoint(self, which: str | int = "last") -> Checkpoint:
        """The checkpoint that is "last" or "best", or the one with that name or step."""
        return Catalog(self._now()).find(which)

    def load(self, key: str, step: int | None = None) -> Any:
        """The value logged at `step`, or else the latest. An image comes back as PIL's."""
        return self._find(run := self._now(), key, step).value(run.blobs)

    def provenance(self, attempt: int | None = None) -> dict[str, Any]:
        """The command, versions, git state and source files of an attempt, or of the latest."""
        return provenance.describe(self._now(), _optional(attempt, "attempt"))

    def source(self, attempt: int | None = None) -> dict[str, bytes]:
        """The content of each file that `export_source` would write, by its name."""
        return provenance.read_source(self._now(), _optional(attempt, "attempt"))

    def files(self) -> list[str]:
        """The names of the files that `Run.save` stored."""
        return sorted(self._now().metadata.files)

    def export_file(self, name: str, path: str | os.PathLike[str]) -> None:
        """Write the stored file `name` to `path`."""
        run, name = self._now(), checked_text(name, "name")
        check_known(f"run {self._id!r} has no file", [name], run.metadata.files)
        files.write_out(run.metadata.files[name][1], as_path(path), run.blobs)

    def export_value(self, key: str, path: str | os.PathLike[str], step: int | None = None) -> None:
        """Write a logged value as the kind of file that `path` ends in, such as .npz or .glb."""
        payload, target = self._find(run := self._now(), key, step).payload, as_path(path)
        if payload is None:
            raise InvalidError(f"{key!r} is a number, which has no file: load() gives it")
        _, content = kinds.file_of(events.from_json(payload.json), run.blobs, target.suffix)
        output_files.write(target, [content])

    def export_config(self, path: str | os.PathLike[str]) -> None:
        """Write the config as a .yaml or .json file."""
        config_files.write(self._now().metadata.config, as_path(path))

    def export_source(self, folder: str | os.PathLike[str], attempt: int | None = None) -> None:
        """Write out an attempt's source: by default as it was submitted, or else last run."""
        provenance.write_source(self._now(), as_path(folder), _optional(attempt, "attempt"))

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the config, logs, results, media, files and source into a new folder."""
        folder_export.export(self._now(), as_path(folder))

    def __repr__(self) -> str:
        return f"<StoredRun {self._label()}>"

    def _repr_html_(self) -> str:
        return cards.of_run(self._now(), f"Run {self._label()}")

    def _label(self) -> str:
        return self._id if self._at is None else f"{self._id} at {times.as_datetime(self._at)}"

    def _now(self) -> Snapshot:
        return self._then or self._run_cache.snapshot(self._id)

    def _find(self, run: Snapshot, key: str, step: int | None) -> LatestValue:
        key, step = checked_text(key, "key"), _optional(step, "step")
        if latest := results.latest(run, key, step=step):
            return latest
        known = {name for table in run.records.stats.values() for name, _ in table}
        check_known(f"run {self._id!r} has no key", [key], known)
        raise NotFoundError(f"run {self._id!r} has no value of {key!r} at step {step}")


def snapshot_of(run: StoredRun) -> Snapshot:
    """Return the snapshot that a stored run's calls would read now."""
    return run._now()


def _optional(number: object, what: str) -> int | None:
    return None if number is None else as_step(number, what)
