"""What `wandb.init` returns."""

import atexit
import enum
import glob as globs
import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, Self

import runstore
from runstore import hydra_jobs
from runstore.compat import api_keys
from runstore.compat.link import Link
from runstore.compat.unsupported import ignoring, missing_member, warn_once
from runstore.compat.wandb import artifacts, current
from runstore.compat.wandb.artifacts import Artifact
from runstore.compat.wandb.overlap import Overlap
from runstore.compat.wandb.run_config import Config
from runstore.compat.wandb.run_summary import Metric, Metrics, Summary
from runstore.compat.wandb.watching import CHOICES, Watches
from runstore.errors import InvalidError, StateError, UnsupportedError
from runstore.printing import notify
from runstore.values.config.plain import plain_config
from runstore.values.files import changed

_OTHERS = r"\w+_(artifact|model|url)"


class AlertLevel(enum.Enum):
    """How serious an alert is."""

    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


@dataclass(frozen=True)
class Labels:
    """What `wandb.init` was told about a run, as the script reads it back."""

    id: str
    tags: tuple[str, ...]
    entity: str | None
    group: str | None
    job_type: str | None
    notes: str | None


class Run:
    """Takes the calls of wandb's Run. Workers that inherit it, or are sent it, may log to it."""

    offline = True
    url = project_url = sweep_url = sweep_id = None
    settings: Any = None

    def __init__(
        self, link: Link, labels: Labels, config: dict[str, Any], resumed: bool, step: int
    ) -> None:
        self._link, self._labels, self.resumed = link, labels, resumed
        self._step = self.starting_step = step  # of the next log() that names none
        self._metrics, self._watches = Metrics(), Watches(self._log_now)
        self._given: set[tuple[int, str]] = set()  # the step metrics that open steps have
        self._owed: set[tuple[int, str]] = set()  # steps that lack one, and may yet be given it
        self._saved: dict[tuple[str, Path], dict[Path, object]] = {}  # by glob and base: stamps
        self._overlap: Overlap | None = None  # with the earlier attempts, in a resumed run
        self._alerted_at: dict[str, float] = {}  # by title
        self._finished = self._is_in_job = False
        self.config, self.summary = Config(config, link), Summary(link, self._metrics, resumed)
        self.id, self.project, self.disabled = labels.id, link.project, link.disabled
        self.entity, self.group, self.job_type = labels.entity or "", labels.group, labels.job_type
        self.start_time = time.time()

    @classmethod
    def opened(cls, link: Link, labels: Labels, config: dict[str, Any], resumed: bool) -> Self:
        """Make the object for a run that has just been opened, with its past if it resumes."""
        if link.run.resumed:
            query = "select tags, run_group, notes from runs where run_id = ?"
            ((tags, group, notes),) = link.sql(query, link.id)
            own = tuple(tag for tag in tags if tag != labels.job_type)
            labels = replace(labels, tags=own, group=group, notes=notes)
        if resumed:
            config = plain_config(link.run.config) | config
        run = cls(link, labels, config, resumed, 0)
        if resumed and (link.run.step or len(run.summary)):
            run._step = run.starting_step = link.run.step + 1
            run._overlap = Overlap(link, run._metrics, run.starting_step)
        if labels.job_type:
            run.tags = labels.tags
        return run

    @property
    def name(self) -> str:
        """The run's name."""
        return self._link.name

    @name.setter
    def name(self, name: str) -> None:
        self._live().edit(name=str(name))

    @property
    def notes(self) -> str | None:
        """The run's notes."""
        return self._labels.notes

    @notes.setter
    def notes(self, notes: str) -> None:
        self._live().edit(notes=notes)
        self._labels = replace(self._labels, notes=notes)

    @property
    def tags(self) -> tuple[str, ...]:
        """The run's tags, without the one for its job type."""
        return self._labels.tags

    @tags.setter
    def tags(self, tags: Iterable[str]) -> None:
        self._labels = replace(self._labels, tags=tuple(map(str, tags)))
        self._live().edit(tags=[*self.tags, *filter(None, [self.job_type])])

    @property
    def step(self) -> int:
        """The step that the next `log` goes to."""
        return self._step

    @property
    def dir(self) -> str:
        """The run's own folder. What is in it is stored when the run finishes."""
        return str(self._link.folder())

    @property
    def config_static(self) -> Config:
        """A copy of the config as it is now."""
        return Config(self.config.as_dict())

    @property
    def path(self) -> str:
        """ENTITY/PROJECT/ID."""
        return "/".join(filter(None, (self.entity, self.project, self.id)))

    def project_name(self) -> str:
        """Return the project."""
        return self.project

    def get_url(self) -> None:
        """A run has no address."""

    get_project_url = mark_preempting = get_url

    def log(
        self,
        data: Mapping[str, Any],
        step: int | None = None,
        commit: bool | None = None,
        sync: Any = None,
    ) -> None:
        """Record values at once, with `commit=False` too, which only keeps the step as it is.

        Values for a step that has passed, which wandb would drop, are kept at that step.
        """
        if not isinstance(data, Mapping):
            raise UnsupportedError(f"wandb.log() takes a dict, not {type(data).__name__}")
        at = self._step if step is None else int(step)
        self._record(data, at)
        commits = bool(step is None if commit is None else commit)
        if at >= self._step:
            self._step = at + commits
        if commits and self._metrics:
            self._repeat_axes(self._step)

    def define_metric(
        self,
        name: str,
        step_metric: str | Metric | None = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        overwrite: bool | None = None,
        goal: str | None = None,
    ) -> Metric:
        """Define a key's summary and its step metric, which is then logged beside each value."""
        axis = step_metric.name if isinstance(step_metric, Metric) else step_metric
        if goal and summary:
            summary = summary.replace("best", goal[:3])
        wanted = tuple(summary.lower().split(",")) if summary else ()
        if (old := self._metrics.get(name)) and not overwrite:
            axis, wanted = axis or old.step_metric, tuple(dict.fromkeys(old.summary + wanted))
        self._metrics[name] = Metric(name, axis, step_sync is not False, wanted, hidden)
        self._catch_up_at_exit()
        return self._metrics[name]

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Log histograms of torch modules' "gradients", "parameters" or "all"."""
        if log not in CHOICES:
            raise InvalidError(f"log is 'gradients', 'parameters', 'all' or None, not {log!r}")
        ignoring("wandb.watch", log_graph=log_graph)
        if not self.disabled:
            self._watches.add(_listed(models), log, max(log_freq, 1), idx)

    def unwatch(self, models: Any = None) -> None:
        """Stop watching these modules, or all."""
        self._watches.remove(None if models is None else _listed(models))

    def alert(self, title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
        """Print it, log it as text under `alerts`, and record it for `runstore watch`.

        As in wandb, a title alerts again only after `wait_duration`, by default a minute.
        """
        link, now = self._live(), time.monotonic()
        heading = f"{str(getattr(level, 'value', level) or 'INFO').upper()}: {title}"
        notify(line := f"{heading}: {text}")
        link.log({"alerts": line}, link.run.step)
        wait = 60 if wait_duration is None else wait_duration
        seconds = wait.total_seconds() if isinstance(wait, timedelta) else float(wait)
        if now - self._alerted_at.get(str(title), -math.inf) >= seconds:
            self._alerted_at[str(title)] = now
            link.run.alert(*api_keys.hidden([heading, str(text)]))

    def save(
        self,
        glob_str: str | os.PathLike[str] | None = None,
        base_path: str | os.PathLike[str] | None = None,
        policy: str = "live",
        glob: bool = True,
    ) -> list[str]:
        """Store the matching files now, and unless `policy` is "now" again at the end."""
        if glob_str is None:  # which once meant "save the run"
            return []
        named = Path(glob_str)
        if base_path is None and (named.is_absolute() or ".." in named.parts):
            base_path = self.dir if named.is_relative_to(self.dir) else named.parent
        pattern = os.fspath(named) if glob and not named.exists() else globs.escape(str(named))
        pattern = os.path.normpath(os.path.join(globs.escape(os.getcwd()), pattern))
        where = pattern, Path(os.path.abspath(base_path or "."))
        stamps = self._saved.get(where, {})
        if policy != "now":
            self._saved[where] = stamps
            self._catch_up_at_exit()
        return self._save(*where, stamps)

    def restore(
        self, name: str, run_path: str | None = None, replace: bool = False, root: Any = None
    ) -> IO[str] | None:
        """Write out a file that this run or another has saved, and open it."""
        if self.disabled:
            return None
        run_id = run_path.rpartition("/")[2] if run_path else self._link.id
        if replace or not Path(root or self.dir, name).exists():
            (target := Path(root or self.dir, name)).parent.mkdir(parents=True, exist_ok=True)
            if name not in (source := runstore.open(self._link.store).run(run_id)).files():
                raise InvalidError(f"run {run_id!r} has no file {name!r}")
            source.export_file(name, target)
        return Path(root or self.dir, name).open()

    def log_code(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing, since the run has taken its snapshot of the source already."""

    def log_artifact(
        self,
        artifact_or_path: Artifact | str | os.PathLike[str],
        name: str | None = None,
        type: str | None = None,
        aliases: Iterable[str] | None = None,
        tags: Iterable[str] | None = None,
    ) -> Artifact:
        """Store its files under `artifacts/NAME/vN/`."""
        if not isinstance(artifact := artifact_or_path, Artifact):
            path = Path(artifact)
            artifact = Artifact(name or f"run-{self.id}-{path.name}", type or "unspecified")
            artifact.add_dir(path) if path.is_dir() else artifact.add_file(path)
        artifacts.store(self._live(), artifact, aliases or ())
        return artifact

    def use_artifact(
        self, artifact_or_name: Artifact | str, type: str | None = None, *rest: Any, **ignored: Any
    ) -> Any:
        """Find one that a run in the store has logged, as "NAME:v0", "NAME:ALIAS" or "NAME"."""
        if self.disabled:
            return None
        if isinstance(artifact_or_name, Artifact):
            is_logged = artifact_or_name.version is not None
            artifact = artifact_or_name if is_logged else self.log_artifact(artifact_or_name)
        else:
            artifact = artifacts.find(self._link, artifact_or_name)
            if type not in (None, actual := artifact.type):
                raise InvalidError(f"{artifact.name!r} has the type {actual!r}, not {type!r}")
        if not self._finished:
            artifacts.use(self._link, artifact)
        return artifact

    def log_model(self, path: Any, name: str | None = None, aliases: Any = None) -> None:
        """Store a file or folder as an artifact of the type "model"."""
        self.log_artifact(path, name, "model", aliases)

    def link_artifact(
        self, artifact: Artifact, target_path: str, aliases: Iterable[str] | None = None
    ) -> Artifact:
        """Store it, unless it is logged already. There is no registry to link it to."""
        ignoring("wandb.Run.link_artifact", target_path=target_path)
        return self.log_artifact(artifact) if artifact.is_draft() else artifact

    def link_model(
        self, path: Any, registered_model_name: str, name: str | None = None, aliases: Any = None
    ) -> Artifact:
        """Store it as `log_model` does. There is no registry to link it to."""
        ignoring("wandb.Run.link_model", registered_model_name=registered_model_name)
        return self.log_artifact(path, name, "model")

    def use_model(self, name: str) -> str | None:
        """Write out a model artifact, and return its only file or else its folder."""
        if self.disabled:
            return None
        folder = Path(self.use_artifact(name).download())
        inside = list(folder.iterdir())
        return str(inside[0] if len(inside) == 1 and inside[0].is_file() else folder)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """Store what `save` is still to store, and finish the run."""
        try:
            self._wind_up()
        finally:
            self._link.finish(exit_code or 0)

    join = finish

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._wind_up()
        finally:
            self._link.end_with(error)

    def __getattr__(self, name: str) -> Any:
        return missing_member("wandb.Run", name, _OTHERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._link, self._labels, self.config.as_dict(), self.resumed, self._step)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<wandb drop-in for run {self._link.id}>"

    @property
    def _attach_id(self) -> Self:
        return self

    def _label(self, *arguments: Any, **keywords: Any) -> None:
        """Transformers calls it, to tell W&B who it is."""

    def _live(self) -> Link:
        if self._finished:
            raise StateError(f"run {self.id!r} is finished: wandb.init() opens another")
        return self._link

    def _log_now(self, data: Mapping[str, Any]) -> None:
        self._record(data, self._step)

    def _record(self, data: Mapping[str, Any], step: int) -> None:
        link = self._live()
        if self._metrics:
            self._repeat_axes(step, max(step, self._step))
            if self._overlap:
                self._overlap.supersede_before(data, step)
        self.summary._note(keys := link.log(data, step))
        if not self._metrics:
            return
        axes = (m.step_metric for m in self._metrics.values())
        self._given |= {(step, axis) for axis in axes if axis and axis in keys}
        defined = filter(None, map(self._metrics.of, keys))
        self._owed |= {(step, m.step_metric) for m in defined if m.step_metric and m.step_sync}

    def _repeat_axes(self, *open_steps: int) -> None:
        """Log the step metrics that steps lack. An open step may yet get a newer value."""
        for step, axis in sorted(self._owed - self._given):
            if step not in open_steps:
                self._link.log({axis: self._link.last(axis)}, step)
        self._owed = {pair for pair in self._owed if pair[0] in open_steps}
        self._given = {pair for pair in self._given if pair[0] in open_steps}

    def _save(self, pattern: str, base: Path, stamps: dict[Path, object]) -> list[str]:
        matches = map(Path, sorted(globs.glob(pattern, recursive=True, include_hidden=True)))
        files = [f for m in matches for f in (m, *sorted(m.rglob("*"))) if f.is_file()]
        for file in changed(files, stamps):
            self._live().save(file, os.path.relpath(file, base))
        return list(map(str, files))

    def _catch_up_at_exit(self) -> None:
        atexit.unregister(self._catch_up)
        atexit.register(self._catch_up)  # it runs before the run's own, which came first
        if not self._is_in_job and (job := hydra_jobs.current()):
            self._is_in_job = True
            job.at_end(lambda error: self._catch_up())

    def _catch_up(self) -> None:
        atexit.unregister(self._catch_up)
        if self._link.is_open:
            self._repeat_axes()
        while self._saved and self._link.is_open:
            (pattern, base), stamps = self._saved.popitem()
            if not (self._save(pattern, base, stamps) or stamps):
                warn_once(f"wandb.save({pattern!r}) has matched no file")

    def _wind_up(self) -> None:
        self.unwatch()
        if current.get() is self:
            current.choose(None)
        try:
            self._catch_up()
        finally:
            self._finished = True


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]
