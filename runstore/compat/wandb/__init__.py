"""A drop-in for wandb. `init` opens a run in the default store, and nothing goes to a server."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from runstore.compat import api_keys
from runstore.compat.unsupported import missing
from runstore.compat.wandb import current, plot
from runstore.compat.wandb.artifacts import Artifact
from runstore.compat.wandb.live_run import AlertLevel, Run
from runstore.compat.wandb.opening import Settings, generate_id, init
from runstore.compat.wandb.run_config import Config
from runstore.compat.wandb.values import (
    Audio,
    Histogram,
    Html,
    Image,
    Object3D,
    Plotly,
    Table,
    Video,
)
from runstore.errors import Error, NotFoundError
from runstore.printing import notify

__all__ = [
    "AlertLevel",
    "Artifact",
    "Audio",
    "Config",
    "Error",
    "Histogram",
    "Html",
    "Image",
    "Object3D",
    "Plotly",
    "Run",
    "Settings",
    "Table",
    "Video",
    "alert",
    "config",
    "define_metric",
    "finish",
    "init",
    "join",
    "link_model",
    "log",
    "log_artifact",
    "log_model",
    "login",
    "plot",
    "restore",
    "save",
    "summary",
    "unwatch",
    "use_artifact",
    "use_model",
    "watch",
]
__version__ = "0.32.0"  # whose interface this follows

# `init` and `finish` assign these three.
run: Run | None = None
config: Any = current.Forwarder("config")
summary: Any = current.Forwarder("summary")


def _of_the_current_run(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return getattr(current.needed(f"{name}()"), name)(*arguments, **keywords)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`Run.{name}` of the current run."
    return call


alert = _of_the_current_run("alert")
define_metric = _of_the_current_run("define_metric")
link_model = _of_the_current_run("link_model")
log_artifact = _of_the_current_run("log_artifact")
log_model = _of_the_current_run("log_model")
restore = _of_the_current_run("restore")
save = _of_the_current_run("save")
unwatch = _of_the_current_run("unwatch")
use_artifact = _of_the_current_run("use_artifact")
use_model = _of_the_current_run("use_model")
watch = _of_the_current_run("watch")


def log(
    data: Mapping[str, Any], step: int | None = None, commit: bool | None = None, sync: Any = None
) -> None:
    """`Run.log` of the current run."""
    current.needed("log()").log(data, step, commit)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """Finish the current run, if there is one."""
    if run:
        run.finish(exit_code)


join = finish


def login(key: str | None = None, *rest: Any, **ignored: Any) -> bool:
    """Remember the key, to keep it out of the store. There is nothing to log in to."""
    api_keys.note(key)
    return True


def _attach(attach_id: Run) -> Run:
    """Make the run the current one. Lightning calls it in each process that it spawns."""
    current.choose(attach_id)
    return attach_id


def _say(string: str = "", *rest: Any, **ignored: Any) -> None:
    notify(string, "wandb")


def _pass(*arguments: Any, **keywords: Any) -> None:
    pass


class _Module(ModuleType):
    """The type of this module, which answers for unknown names and sees `wandb.config = ...`."""

    def __getattr__(self, name: str) -> Any:
        return missing("wandb", name, _KNOWN)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and run and value is not run.config:  # as W&B's guides once taught
            run.config.update(value)
            value = run.config
        super().__setattr__(name, value)


# Scripts find these in many submodules, which differ between versions.
_KNOWN = {name: globals()[name] for name in __all__ if name[0].isupper()}
_KNOWN |= {"RunDisabled": Run, "UsageError": Error, "generate_id": generate_id}
_KNOWN |= {"CommError": NotFoundError}  # as which W&B reports a missing artifact or run
_KNOWN |= dict.fromkeys(("termlog", "termwarn", "termerror"), _say)
_KNOWN |= dict.fromkeys(("require", "setup", "teardown", "mark_preempting"), _pass)
sys.modules[__name__].__class__ = _Module
