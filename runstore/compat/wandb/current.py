"""The run that wandb.run is, and that the functions of the module act on."""

import sys
from collections.abc import Iterator
from typing import Any

from runstore.errors import NoAttributeError, StateError


def _names() -> dict[str, Any]:
    return vars(sys.modules[str(__package__)])


def get() -> Any:
    """Return the current run, or None."""
    return _names()["run"]


def needed(what: str) -> Any:
    """Return the current run, or raise that `what` needs one."""
    if (run := get()) is None:
        raise StateError(f"call wandb.init() before wandb.{what}")
    return run


def choose(run: Any) -> None:
    """Make a run, or None, the current one."""
    _names()["run"] = run
    for name in ("config", "summary"):
        _names()[name] = Forwarder(name) if run is None else getattr(run, name)


class Forwarder:
    """What `from wandb import config` gives before `init`: the current run's, at each use."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or get() is None:
            raise NoAttributeError(f"call wandb.init() before reading {key!r}")
        return getattr(self._target(), key)

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __getitem__(self, key: str) -> Any:
        return self._target()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._target()[key] = value

    def __iter__(self) -> Iterator[str]:
        yield from self._target()

    def _target(self) -> Any:
        return getattr(needed(self._name), self._name)
