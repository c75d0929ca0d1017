"""Following runs as they are written.

Each log is followed by sequence number, which compaction keeps, so no event is missed or
repeated. File events only shorten the wait between two looks: they do not cross NFS.
"""

import math
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from watchdog import events as files
from watchdog.observers import Observer

from runstore.errors import InvalidError, StorageError, warn_once
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.query.runs import event_stream
from runstore.query.runs.event_stream import Event
from runstore.storage import layout, stamps
from runstore.storage import root as roots
from runstore.storage.run_files import Log
from runstore.values.scalars import as_number

POLL = 0.5  # seconds between looks, if no file event comes

_GATHER = 0.05  # seconds between looks at the least, so that a busy writer does not spin us
_COARSE = stamps.GRANULARITY + 1  # seconds for which a changed folder is looked at again
_MAX_WATCHED = 1000  # folders; the system allows a user only so many
_WRITES: list[type[files.FileSystemEvent]] = [
    files.DirCreatedEvent,
    files.FileCreatedEvent,
    files.FileModifiedEvent,
    files.FileMovedEvent,
]


@dataclass
class _Followed:
    """What a `Follower` remembers of one run."""

    reader: RunReader | None = None  # only while the run may change
    firsts: dict[int, dict[Log, int]] = field(default_factory=dict)  # next seqs, by generation
    stamp: stamps.Stamp | None = None  # of its folder
    recheck_until: float = math.inf
    active: bool = False  # running or queued


class Follower:
    """Yields the new events of some runs, or of all. `sync` is as for `RunCache`."""

    def __init__(
        self,
        root: Path,
        run_ids: list[str] | None,
        history: bool,
        sync: Callable[[list[str] | None], None] = lambda _: None,
    ) -> None:
        self._root, self._named, self._sync = root, run_ids, sync
        self._runs: dict[str, _Followed] = {}
        self._reported: set[str] = set()
        if not history:  # what has been logged by now counts as seen
            for _ in self._changed():
                pass

    def events(self, timeout: float | None, until_done: bool) -> Generator[Event, None, None]:
        """Check `timeout` at once, and return the generator of `Store.follow`."""
        limit = math.inf if timeout is None else as_number(timeout)
        if limit is None or not limit >= 0:
            raise InvalidError(f"timeout must be a number of seconds or None, not {timeout!r}")
        return self._events(limit, until_done)

    def _events(self, timeout: float, until_done: bool) -> Generator[Event, None, None]:
        written, heard = threading.Event(), time.monotonic()
        with _watching(self._folder_to_watch() if timeout else None, written):
            while True:
                written.clear()
                began = time.monotonic()
                for run, firsts in self._changed():
                    for event in event_stream.since(run, firsts):
                        yield event
                        heard = time.monotonic()
                done = until_done and not any(run.active for run in self._runs.values())
                if done or not timeout or began - heard >= timeout:
                    return
                time.sleep(_GATHER)
                written.wait(min(POLL, heard + timeout - time.monotonic()))

    def _folder_to_watch(self) -> Path | None:
        if self._named and len(self._named) == 1:
            return layout.run_folder(self._root, self._named[0])
        return self._root / layout.RUNS if len(roots.run_ids(self._root)) <= _MAX_WATCHED else None

    def _changed(self) -> Iterator[tuple[Snapshot, dict[Log, int]]]:
        """Yield each run with new events, and the seq at which they start in each log."""
        self._sync(self._named)
        for run_id in roots.run_ids(self._root) if self._named is None else self._named:
            followed = self._runs.setdefault(run_id, _Followed())
            try:
                run = self._look(run_id, followed)
            except StorageError as error:
                followed.active = False
                warn_once(self._reported, f"run {run_id!r} is left out: {error}")
                continue
            if run:
                for report in sorted(run.damage_reports()):
                    warn_once(self._reported, report)
                firsts = followed.firsts.get(run.files.generation, {})
                ends = {log: max(c.seq, firsts.get(log, 0)) for log, c in run.cursors.items()}
                if ends != firsts:
                    followed.firsts[run.files.generation] = firsts | ends
                    yield run, firsts

    def _look(self, run_id: str, followed: _Followed) -> Snapshot | None:
        """Read a run if it may have changed. With no writer, its folder's stamp shows that."""
        now, stamp = time.monotonic(), None
        with suppress(OSError):
            stamp = stamps.at(layout.run_folder(self._root, run_id))
        if stamp != followed.stamp:
            followed.stamp, followed.recheck_until = stamp, now + _COARSE
        elif followed.reader is None:
            return None
        reader = followed.reader = followed.reader or RunReader(self._root, run_id)
        run = reader.read()
        followed.active = run is not None and run.status in ("running", "queued")
        if now > followed.recheck_until and (not run or all(map(run.is_over, run.liveness))):
            followed.reader = None
        return run


class _Waker(files.FileSystemEventHandler):
    """Sets a flag at each event of the file system."""

    def __init__(self, written: threading.Event) -> None:
        self._written = written

    def on_any_event(self, event: files.FileSystemEvent) -> None:
        self._written.set()


@contextmanager
def _watching(folder: Path | None, written: threading.Event) -> Iterator[None]:
    observer = Observer()
    if folder:
        with suppress(OSError):  # there is no run yet, or the user's watches are used up
            observer.schedule(_Waker(written), str(folder), recursive=True, event_filter=_WRITES)
            observer.start()
    try:
        yield
    finally:
        observer.stop()
