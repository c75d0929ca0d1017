"""What a watcher remembers for one store and destination, in the user's state folder."""

import os
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct, field

from runstore.errors import storage_errors, warn
from runstore.storage import fs, regular
from runstore.storage.root import bucket_of
from runstore.watch.alert import Alert, id_of


class Pending(Struct):
    """An alert that is still to be delivered."""

    alert: Alert
    found_at: datetime


class State(Struct):
    """What has been told to one destination, and what has not yet."""

    since: datetime  # older trouble is not told, in a run that is examined for the first time
    versions: dict[str, str] = field(default_factory=dict)  # of the runs, when last examined
    examined: set[str] = field(default_factory=set)  # the ids of runs and of `--when` rules
    seen: set[str] = field(default_factory=set)  # ids of alerts: told, passed over or pending
    pending: list[Pending] = field(default_factory=list)  # in the order in which to try them


def folder_for(store: Path) -> Path:
    """Make the folder that has a store's state files, which only this user can read."""
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    folder = home / "runstore" / "watch" / id_of(bucket_of(store) or os.path.realpath(store))
    with storage_errors("keep what has been told (XDG_STATE_HOME chooses the folder)"):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder.absolute()


class StateFile:
    """Loads and saves one `State`. The caller has the lock on its folder."""

    def __init__(self, path: Path) -> None:
        self._path, self._saved = path, b""
        self._unsaved: State | None = None

    def load(self) -> State | None:
        """Return the state, which another watcher may have changed, or None if there is none."""
        if self._unsaved:
            return self._unsaved
        with storage_errors(f"read {self._path}"):
            try:
                self._saved = regular.read(self._path)
                return msgspec.json.decode(self._saved, type=State)
            except FileNotFoundError:
                self._saved = b""
            except (msgspec.DecodeError, UnicodeDecodeError):
                warn(f"{self._path} is damaged, so recent alerts may be told again")
        return None

    def save(self, state: State) -> None:
        """Write the state, whole or not at all. If that fails, `load` still returns it."""
        if (content := msgspec.json.encode(state, order="deterministic")) != self._saved:
            self._unsaved = state
            with storage_errors(f"write {self._path}"):
                fs.publish(self._path, [content])
        self._saved, self._unsaved = content, None
