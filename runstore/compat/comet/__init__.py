"""A drop-in for comet_ml. API keys are ignored, and kept out of the store."""

import os
from typing import Any

from runstore.compat import api_keys
from runstore.compat.comet import base
from runstore.compat.comet.base import CometExperiment
from runstore.compat.unsupported import missing
from runstore.errors import InvalidError

__all__ = [
    "CometExperiment",
    "ExistingExperiment",
    "ExistingOfflineExperiment",
    "Experiment",
    "ExperimentConfig",
    "OfflineExperiment",
    "end",
    "flush",
    "get_global_experiment",
    "get_running_experiment",
    "init",
    "login",
    "start",
]
__version__ = "3.59.1"  # whose interface this follows

_MODES = {"get_or_create": "allow", "get": "must", "create": "never"}


class Experiment(CometExperiment):
    """A new experiment. With an `experiment_key` that the store has, it continues that one."""

    def __init__(
        self,
        api_key: str | None = None,
        project_name: str | None = None,
        workspace: str | None = None,
        log_code: bool = True,
        *rest: Any,
        experiment_key: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"workspace": workspace, "log_code": log_code}
        super().__init__(api_key, project_name, experiment_key, "allow", options)


class ExistingExperiment(Experiment):
    """Continues the experiment with that key, which must be in the store."""

    def __init__(
        self, api_key: str | None = None, previous_experiment: str | None = None, **options: Any
    ) -> None:
        key = previous_experiment or options.get("experiment_key")
        if not (key or os.environ.get("COMET_EXPERIMENT_KEY") or options.get("disabled")):
            raise InvalidError("ExistingExperiment needs previous_experiment=KEY")
        CometExperiment.__init__(self, api_key, options.get("project_name"), key, "must", options)


class OfflineExperiment(Experiment):
    """The same as `Experiment`."""

    def __init__(
        self,
        project_name: str | None = None,
        *rest: Any,
        api_key: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(api_key, project_name, *rest, **options)


class ExistingOfflineExperiment(ExistingExperiment):
    """The same as `ExistingExperiment`."""

    def __init__(self, project_name: str | None = None, *rest: Any, **options: Any) -> None:
        super().__init__(project_name=project_name, **options)


class ExperimentConfig:
    """Options for `start`. Those that count are `name`, `tags`, `disabled` and what is logged."""

    def __init__(self, disabled: bool | None = None, *rest: Any, **options: Any) -> None:
        vars(self).update({"tags": [], **options}, disabled=disabled)

    def __getattr__(self, name: str) -> None:
        """An option that was not given."""
        if name.startswith("_"):
            raise AttributeError(name)


def start(
    api_key: str | None = None,
    workspace: str | None = None,
    project: str | None = None,
    project_name: str | None = None,
    experiment_key: str | None = None,
    mode: str | None = None,
    online: bool | None = None,
    source: str | None = None,
    experiment_config: ExperimentConfig | None = None,
) -> CometExperiment:
    """Return the running experiment, the one with that key, or a new one.

    `mode` is "get_or_create", "get" or "create".
    """
    api_keys.note(api_key)
    mode = mode or os.environ.get("COMET_START_MODE") or "get_or_create"
    if mode not in _MODES:
        raise InvalidError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    running = get_running_experiment()
    key = experiment_key or os.environ.get("COMET_EXPERIMENT_KEY")
    if running and mode != "create" and key in (None, running.id):
        return running
    if mode == "get" and not key:
        raise InvalidError("mode='get' needs an experiment_key")
    options = {**(vars(experiment_config) if experiment_config else {}), "workspace": workspace}
    return CometExperiment(api_key, project or project_name, key, _MODES[mode], options)


get_running_experiment = get_global_experiment = base.running


def login(
    api_key: str | None = None, *rest: Any, project_name: str | None = None, **_: Any
) -> None:
    """Make `project_name` the default project. There is nothing to log in to."""
    api_keys.note(api_key)
    if project_name:
        os.environ["COMET_PROJECT_NAME"] = project_name


init = login


def end() -> None:
    """End the running experiment, if there is one."""
    if running := get_running_experiment():
        running.end()


def flush() -> bool | None:
    """Flush the running experiment, if there is one."""
    running = get_running_experiment()
    return running.flush() if running else None


def __getattr__(name: str) -> Any:
    known = {own: globals()[own] for own in __all__}
    known |= {"BaseExperiment": CometExperiment, "get_config": lambda *_, **__: None}
    known |= {"generate_guid": lambda: os.urandom(16).hex()}
    return missing("comet_ml", name, known)
