"""The run behind a drop-in's object, which scripts close, reuse, share and send to workers."""

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import runstore
from runstore.compat import api_keys
from runstore.compat.entries import File, adapted, as_json, leaves
from runstore.compat.names import as_id, as_name, slug
from runstore.compat.unsupported import warn_once
from runstore.errors import InvalidError, NoFileError, StateError, UnsupportedError
from runstore.values.config.plain import plain_config

_MAX_WRITERS = 1024  # processes that write one run without a launcher to number them


def stored(run_id: str) -> dict[str, Any] | None:
    """Look up the project and status of a run in the default store."""
    try:
        runs = runstore.open().sql("select project, status from runs where run_id = ?", [run_id])
    except FileNotFoundError:
        return None
    return next(runs.iter_rows(named=True), None)


class Link:
    """Holds a run, which it opens again after `finish` and attaches to from any other process."""

    def __init__(
        self,
        project: str | None,
        run_id: str | None,
        *,
        alone: bool = False,
        by_id_alone: bool = False,
        **arguments: Any,
    ) -> None:
        """Open it. The other arguments are those of `runstore.init`.

        With `alone`, a launcher's other ranks have runs of their own. If the id belongs to another
        project, it is that run without a `project` or with `by_id_alone`, and else a new one.
        """
        self.project = project or "default"
        self.disabled = bool(arguments.get("disabled"))
        self._lasting: dict[str, Any] = {
            name: arguments.pop(name) for name in ("capture", "disabled") if name in arguments
        }
        if alone:
            self._lasting["world_size"] = 1
        api_keys.note_those_in_the_script()
        if "config" in arguments:
            arguments["config"] = plain_config(arguments["config"])
        arguments = api_keys.hidden(arguments)
        try:
            self._run: runstore.Run | None = self._open(id=run_id, **arguments)
        except InvalidError:
            if not (run_id and (existing := stored(run_id))) or existing["project"] == self.project:
                raise
            if by_id_alone or not project:
                self.project = existing["project"]
            else:
                run_id = as_id(f"{run_id}.{slug(project)}")
            self._run = self._open(id=run_id, **arguments)
        self.id, self.name = self._run.id, self._run.name
        self.store = self._lasting["store"] = self._run.store_path  # which a chdir must not move
        self._pid, self._attached = os.getpid(), False
        self._folder: Path | None = None
        self._names: set[str] | None = None  # of the stored files, once somebody needs to know

    @property
    def run(self) -> runstore.Run:
        """The open run, which is opened if need be."""
        if self._pid != os.getpid():
            self._run, self._pid, self._attached = None, os.getpid(), True
        if self._run is None or not self._run.is_open:
            beside = {"resume": "attach", "capture": False} if self._attached else {}
            self._run = self._open(id=self.id, quiet=True, **beside)
        return self._run

    @property
    def is_open(self) -> bool:
        """Whether the run is open in this process."""
        return self._run is not None and self._run.is_open

    @property
    def is_owner(self) -> bool:
        """Whether this process opened it, and has not finished it."""
        return self.is_open and not self._attached

    @cached_property
    def _corrected_keys(self) -> dict[str, str | None]:
        return {} if self.disabled else runstore.open(self.store).run(self.id).corrected_keys

    def shown(self, key: str) -> str | None:
        """Return what the views call a key of the script, or None if a correction hides it."""
        return self._corrected_keys.get(key, key)

    def logged_as(self, name: str) -> list[str]:
        """List the keys of the script that the views show under this name."""
        return [key for key in sorted({*self._corrected_keys, name}) if self.shown(key) == name]

    def log(self, values: Mapping[Any, Any], step: int) -> dict[str, Any]:
        """Log values, and return them by key. What has no kind of its own is kept as text."""
        numbers, others = {}, []
        for key, value in leaves(values):
            if type(value) in (float, int, bool) and key not in numbers:
                numbers[key] = value
            else:
                others.append((key, value))
        run = self.run
        try:
            run.log(numbers, step)
        except InvalidError as error:  # raised after the others were logged
            warn_once(str(error))
        for key, value in others:
            self._log_other(run, key, value, step)
        return numbers | dict(others) if others else numbers

    def last(self, key: str) -> Any:
        """Return a key's latest value. Like `numbers`, it leaves a finished run finished."""
        if self.is_open or self.disabled:
            return self.run.last(key)
        with suppress(KeyError):
            if name := self.shown(key):
                return runstore.open(self.store).run(self.id).load(name)
        return None

    def numbers(self, key: str) -> list[float]:
        """List the numbers logged under a key, in order."""
        if self.is_open:
            return [value for _, value in self.run.history(key) if isinstance(value, float)]
        query = "select value from metrics where run_id = ? and key = ? order by attempt, seq"
        return [value for (value,) in self.sql(query, self.id, self.shown(key))]

    def folder(self) -> Path:
        """Return the run's own folder, which stays the same after `finish`."""
        self._folder = self._folder or self.run.path()
        return self._folder

    def top_step(self) -> int:
        """Return the run's highest step."""
        if self.is_open or self.disabled:
            return self.run.step
        return self.sql("select step from runs where run_id = ?", self.id)[0][0] or 0

    def edit(self, **labels: Any) -> None:
        """Change the run's labels."""
        self.run.edit(**api_keys.hidden(labels))
        self.name = self.run.name

    def configure(self, values: object) -> None:
        """Add to the run's config, without API keys."""
        self.run.config.update(api_keys.hidden(plain_config(values)))

    def save(self, source: str | os.PathLike[str] | bytes, name: str) -> None:
        """Store a file, a folder or bytes, as they are now."""
        if not isinstance(source, bytes):
            with suppress(NoFileError):  # a folder with nothing in it
                self.run.save(source, name=as_name(name))
            return
        import tempfile

        with tempfile.TemporaryDirectory(prefix="runstore-") as folder:
            (file := Path(folder, "content")).write_bytes(source)
            self.run.save(file, name=as_name(name))

    def free_name(self, name: str, overwrite: bool) -> str:
        """Reserve a file name: `name`, with a number in it if the run has that file already."""
        if self._names is None:
            resumed = self.run.resumed
            self._names = set(runstore.open(self.store).run(self.id).files() if resumed else ())
        path = PurePosixPath(free := as_name(name))
        for number in itertools.count(1):
            if overwrite or free not in self._names:
                break
            free = str(path.with_stem(f"{path.stem} ({number})"))
        self._names.add(free)
        return free

    def sql(self, query: str, *params: Any) -> list[tuple[Any, ...]]:
        """Return the rows of a query on the run's store."""
        return [] if self.disabled else runstore.open(self.store).sql(query, params).rows()

    def finish(self, exit_code: int = 0) -> None:
        """Finish the run, if it is open in this process."""
        if self.is_open:
            self.run.finish(exit_code)
            self._run = None

    def end_with(self, error: BaseException | None) -> None:
        """End the run as a `with` block would."""
        if self.is_open:
            self.run.__exit__(None, error, None)
            self._run = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None, "_attached": True}

    def _open(self, **given: Any) -> runstore.Run:
        arguments: dict[str, Any] = {"secrets": api_keys.known()}
        arguments |= self._lasting | given
        for rank in range(1, _MAX_WRITERS):
            try:
                return runstore.init(self.project, **arguments)
            except StateError:  # another process has that rank, and the real tools let both write
                arguments |= {"rank": rank, "world_size": None}
        return runstore.init(self.project, **arguments)

    def _log_other(self, run: runstore.Run, key: str, value: Any, step: int) -> None:
        if isinstance(value, File):
            self.save(value.content, f"media/{key}/{step}{value.suffix}")
            return
        try:
            value = adapted(value)
            run.log({key: api_keys.hidden(value, key) if isinstance(value, str) else value}, step)
        except (InvalidError, UnsupportedError):
            warn_once(f"{key!r} is a {type(value).__name__} that is kept only as text")
            run.log({key: api_keys.hidden(as_json(value))}, step, skip_invalid=True)
