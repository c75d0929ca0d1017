"""The run behind a drop-in's object, which scripts close, reuse, share and send to workers."""

import hashlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import runstore
from runstore.compat import api_keys
from runstore.compat.unsupported import Nothing, warn_once
from runstore.errors import InvalidError, NoFileError, StateError, UnsupportedError
from runstore.values.config import plain_config

_MAX_WRITERS = 1024  # processes that write one run without a launcher to number them
_MAX_DEPTH = 32


@dataclass(frozen=True)
class File:
    """A logged value that is kept as the file that it came as."""

    content: bytes
    suffix: str


class Media:
    """A drop-in's value type."""

    def entries(self, key: str) -> dict[str, Any]:
        """What is logged for it, by key."""
        raise NotImplementedError


def default_store() -> Path:
    return Path(os.environ.get("RUNSTORE_DIR") or "runstore-data").expanduser().absolute()


def digest(text: str) -> str:
    return hashlib.blake2s(os.fsencode(text), digest_size=4).hexdigest()


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[-100:].strip(".-")


def as_id(text: str) -> str:
    """Other tools allow more in an id."""
    valid = re.fullmatch(r"[A-Za-z0-9._-]{1,128}", text) and text.strip(".")
    return text if valid else f"{slug(text)}-{digest(text)}"


def as_name(text: str) -> str:
    """A key or a path as the name of a stored file, which cannot lead out of a folder."""
    parts = re.split(r"[/\\]", re.sub(r"[:\0]", "_", text))
    return "/".join(part for part in parts if part not in ("", ".", "..")) or "file"


def stored(run_id: str) -> dict[str, Any] | None:
    """The project and status of a run in the default store."""
    if not default_store().is_dir():
        return None
    try:
        found = runstore.open().sql("select project, status from runs where run_id = ?", [run_id])
    except FileNotFoundError:
        return None
    return next(found.iter_rows(named=True), None)


class Link:
    """It opens the run again after `finish`, and attaches to it from any other process."""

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
        self.project, self.store = project or "default", default_store()
        self.disabled = bool(arguments.get("disabled"))
        self._lasting: dict[str, Any] = {
            name: arguments.pop(name) for name in ("capture", "disabled") if name in arguments
        }
        if alone:
            self._lasting["world_size"] = 1
        api_keys.note_those_in_the_script()
        arguments = api_keys.hidden(arguments)
        try:
            self._run: runstore.Run | None = self._open(id=run_id, **arguments)
        except InvalidError:
            if not (run_id and (found := stored(run_id))) or found["project"] == self.project:
                raise
            if by_id_alone or not project:
                self.project = found["project"]
            else:
                run_id = as_id(f"{run_id}.{slug(project)}")
            self._run = self._open(id=run_id, **arguments)
        self.id, self.name = self._run.id, self._run.name
        self._pid, self._attached = os.getpid(), False
        self._folder: Path | None = None
        self._names: set[str] | None = None  # of the stored files, once somebody needs to know

    @property
    def run(self) -> runstore.Run:
        if self._pid != os.getpid():
            self._run, self._pid, self._attached = None, os.getpid(), True
        if self._run is None:
            beside = {"resume": "attach", "capture": False} if self._attached else {}
            self._run = self._open(id=self.id, quiet=True, **beside)
        return self._run

    @property
    def is_open(self) -> bool:
        """In this process."""
        return self._run is not None and self._pid == os.getpid()

    @property
    def is_owner(self) -> bool:
        """Whether this process opened it, and has not finished it."""
        return self.is_open and not self._attached

    def log(self, values: Mapping[Any, Any], step: int) -> list[str]:
        """Returns the keys. No value raises: what has no kind of its own is kept as text."""
        numbers, others = {}, []
        for key, value in _leaves(values):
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
        return [*numbers, *(key for key, _ in others)]

    def last(self, key: str) -> Any:
        """This, `numbers` and `top_step` work after `finish` too, and leave the run finished."""
        if self.is_open or self.disabled:
            return self.run.last(key)
        with suppress(KeyError):
            return runstore.open(self.store).run(self.id).load(key)
        return None

    def numbers(self, key: str) -> list[float]:
        if self.is_open:
            return [value for _, value in self.run.history(key) if isinstance(value, float)]
        query = "select value from metrics where run_id = ? and key = ? order by attempt, seq"
        return [value for (value,) in self.sql(query, self.id, key)]

    def folder(self) -> Path:
        self._folder = self._folder or self.run.path()
        return self._folder

    def top_step(self) -> int:
        if self.is_open or self.disabled:
            return self.run.step
        return self.sql("select step from runs where run_id = ?", self.id)[0][0] or 0

    def edit(self, **labels: Any) -> None:
        self.run.edit(**api_keys.hidden(labels))
        self.name = self.run.name

    def configure(self, values: object) -> None:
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

    def free_name(self, name: str) -> str:
        """`name`, or with a number in it if a file of the run has it. It is then taken."""
        if self._names is None:
            resumed = self.run.resumed
            self._names = set(runstore.open(self.store).run(self.id).files() if resumed else ())
        path = PurePosixPath(free := as_name(name))
        for number in itertools.count(1):
            if free not in self._names:
                break
            free = str(path.with_stem(f"{path.stem} ({number})"))
        self._names.add(free)
        return free

    def sql(self, query: str, *params: Any) -> list[tuple[Any, ...]]:
        return [] if self.disabled else runstore.open(self.store).sql(query, params).rows()

    def finish(self, exit_code: int = 0) -> None:
        if self.is_open:
            self.run.finish(exit_code)
            self._run = None

    def end_with(self, error: BaseException | None) -> None:
        """As at the end of a `with` block."""
        if self.is_open:
            self.run.__exit__(None, error, None)
            self._run = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None, "_attached": True}

    def _open(self, **given: Any) -> runstore.Run:
        arguments: dict[str, Any] = {"store": self.store, "secrets": api_keys.known()}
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
            value = _adapted(value)
            run.log({key: api_keys.hidden(value, key) if isinstance(value, str) else value}, step)
        except (InvalidError, UnsupportedError):
            warn_once(f"{key!r} is a {type(value).__name__} that is kept only as text")
            run.log({key: api_keys.hidden(as_json(value))}, step, skip_invalid=True)


def _adapted(value: Any) -> Any:
    """The real tools take figures in any form, and data frames."""
    if hasattr(value, "to_plotly_json"):
        return value.to_json()
    if hasattr(value, "itertuples"):
        return runstore.Table(value)
    return figure_of(value) or value


def figure_of(value: Any) -> Any:
    """The Matplotlib figure that a figure, axes or pyplot itself stands for, or None."""
    if value is sys.modules.get("matplotlib.pyplot") and value is not None:
        return value.gcf()
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return getattr(value, "figure", None) if packages & {"matplotlib", "seaborn"} else None


def as_json(value: Any) -> str:
    return json.dumps(plain_config({"value": value})["value"], ensure_ascii=False)


def _leaves(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[Any]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if type(value) is float:
            yield key, value
        elif isinstance(value, Media):
            yield from _leaves(value.entries(key))
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from _leaves(value, f"{key}/", depth + 1)
        elif isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
            several = getattr(value[0], "entries_of_list", None)
            entries = several(key, value) if several else None
            yield from _leaves(entries or {key: dict(enumerate(value))})
        elif not (value is None or isinstance(value, Nothing)):
            yield key, value
