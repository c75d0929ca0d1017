"""The Hydra job that is running, if there is one. Hydra is never imported from here.

Hydra publishes its own settings, but not the job's config or its end. Those are found in the frame
of the function that runs the job.
"""

import os
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

_RUNNER = "hydra.core.utils"
_RESOLVER = re.compile(r"\$\{[^}]*:")

_at_end: list[Callable[[BaseException | None], None]] = []


class Job:
    """One call of the function that `hydra.main` decorates."""

    def __init__(self, settings: Any, variables: dict[str, Any]) -> None:
        self._settings, self._variables = settings, variables

    @property
    def name(self) -> str:
        """Hydra's name for the job, which by default is the script's."""
        return str(self._settings.job.name)

    @property
    def overrides(self) -> list[str]:
        """The job's own overrides, as they were written."""
        return list(_container(self._settings.overrides.task))

    @property
    def sweep(self) -> str | None:
        """The folder of the multirun that the job is part of, or None for a single run."""
        is_swept = self._settings.job.get("num", None) is not None
        return os.path.normpath(self._settings.sweep.dir) if is_swept else None

    @property
    def script(self) -> str | None:
        """The file of the job's function. Under a launcher, `__main__` is the launcher's."""
        import inspect

        function = inspect.unwrap(self._variables["task_function"])
        return getattr(function, "__globals__", {}).get("__file__")  # pickling hides co_filename

    def config(self) -> Any:
        """Return a copy of the job's config, in which reading an entry has no side effect.

        An entry that calls a resolver, or is missing, stays as it was written. A resolver may draw
        a random number, or read a secret from the environment.
        """

        def inert(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: inert(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(inert, value))
            is_call = isinstance(value, str) and _RESOLVER.search(value)
            return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if is_call else value

        def resolved(node: Any, written: Any) -> Any:
            is_dict = isinstance(written, dict)
            entries = dict(written) if is_dict else dict(enumerate(written))
            for key, value in entries.items():
                with suppress(Exception):  # then it stays as written
                    if isinstance(value, dict | list):
                        entries[key] = resolved(node[key], value)
                    else:
                        entries[key] = _container(node[key], resolve=True)
            return entries if is_dict else list(entries.values())

        written = _container(self._variables["task_cfg"])
        omegaconf = sys.modules["omegaconf"].OmegaConf
        return resolved(omegaconf.create(inert(written), flags={"allow_objects": True}), written)

    def at_end(self, call: Callable[[BaseException | None], None]) -> None:
        """Have this called as the job ends, with its exception or None. The last comes first."""
        callbacks = self._variables["callbacks"]
        if not any(isinstance(each, _Callback) for each in callbacks.callbacks):
            # A new list, as Hydra may be going through the old one. The first hears the end last.
            callbacks.callbacks = [_Callback(), *callbacks.callbacks]
        _at_end.append(call)


class _Callback:
    """Hears of the end of each job. It has no state, since launchers pickle their callbacks."""

    def on_job_end(self, job_return: Any, **others: Any) -> None:
        """Make the calls that were registered with `at_end`."""
        # `return_value` would print, and raise the exception.
        error = job_return._return_value if job_return.status.name == "FAILED" else None
        with ExitStack() as calls:  # one that raises does not stop the others
            for call in _at_end:
                calls.callback(call, error)
            _at_end.clear()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: None


def current() -> Job | None:
    """Return the job that this process is running, or None."""
    holder = getattr(sys.modules.get(_RUNNER), "HydraConfig", None)
    if not (holder and holder.initialized()):
        return None
    frame: FrameType | None
    for frame in sys._current_frames().values():  # the caller may be a thread of the job's
        while frame:
            if frame.f_globals.get("__name__") == _RUNNER and "task_cfg" in frame.f_locals:
                return Job(holder.get(), dict(frame.f_locals))
            frame = frame.f_back
    return None


def command_folder() -> str | None:
    """Return where the command was given, if Hydra has moved from there to the job's folder.

    A process that the job has started knows no job, and goes by the settings that Hydra has saved.
    """
    with suppress(Exception):  # settings that cannot be read are not Hydra's
        if job := current():
            runtime = job._settings.runtime
        elif (saved := Path(".hydra", "hydra.yaml")).is_file():
            import yaml

            runtime = yaml.safe_load(saved.read_bytes())["hydra"]["runtime"]
        else:
            return None
        if os.path.samefile(runtime["output_dir"], os.curdir):
            return str(runtime["cwd"])
    return None


def _container(node: Any, resolve: bool = False) -> Any:
    omegaconf = sys.modules["omegaconf"].OmegaConf
    return omegaconf.to_container(node, resolve=resolve) if omegaconf.is_config(node) else node
