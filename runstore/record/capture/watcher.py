"""The thread that does a run's capturing, so that init() need not wait for it."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from runstore import events, hydra_jobs
from runstore.errors import StateError, warn
from runstore.events import System
from runstore.record.attempt.recorder import Recorder
from runstore.record.process.background import BackgroundTask

TICK = 1.0  # seconds
SAMPLE_INTERVAL = 15.0  # seconds
FORK_PATIENCE = 20.0  # seconds

_starting: set[threading.Event] = set()  # each is set once a thread has done its imports


class Launch(NamedTuple):
    """How the process was started. It is noted at once: the script or Python may change it."""

    directory: str
    arguments: list[str]
    script: str | None

    @classmethod
    def now(cls) -> "Launch":
        """Note the working directory, the command line and the script."""
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = os.sep
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        if job := hydra_jobs.current():
            from runstore.record.capture.provenance import own_script

            script = script if own_script(script) else job.script
        return cls(directory, list(sys.orig_argv), script if isinstance(script, str) else None)


class Watcher:
    """Records provenance, console output and system metrics for one attempt."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._wanted = frozenset() if recorder.disabled else recorder.request.capture
        self._stop, self._task = threading.Event(), BackgroundTask(recorder.lock, "runstore-watch")
        self._started = threading.Event()

    def start(self) -> None:
        """Start capturing whatever the run was asked to capture."""
        if not self._wanted:
            return
        if "console" in self._wanted:
            from runstore.record.capture.console import tap

            tap.add(self._hear)
        _make_forks_wait()
        _starting.add(self._started)
        self._task.start(partial(self._watch, Launch.now(), threading.current_thread()))

    def stop(self) -> None:
        """Wait for the thread, and stop listening to the console."""
        self._stop.set()
        self._task.wait()
        if "console" in self._wanted:
            from runstore.record.capture.console import tap

            tap.remove(self._hear)

    def after_fork(self) -> None:
        """Leave the capturing to the parent."""
        if console := sys.modules.get("runstore.record.capture.console"):
            console.tap.after_fork()
        self._wanted, self._stop = frozenset(), threading.Event()
        self._task.after_fork()

    def memory(self, tag: str) -> dict[str, float]:
        """Record the memory in use under `tag`, and return the readings."""
        from runstore.record.capture import system

        self._record(readings := system.memory(), tag)
        return readings

    def _hear(self, line: bytes) -> None:
        self._recorder.write(self._recorder.request.mask.line(line))

    def _record(self, readings: dict[str, float], tag: str | None = None) -> None:
        values = {name: float(value) for name, value in readings.items()}
        self._recorder.write(events.encode(System(events.now(), "system", values, tag)))

    def _watch(self, launch: Launch, caller: threading.Thread) -> None:
        try:
            if self._wanted & {"provenance", "source"}:
                _guarded("its provenance", lambda: self._inspect(launch))
            if self._wanted & {"system", "console"} and threading.current_thread() is not caller:
                _guarded("its system metrics", self._sample_until_stopped)
        finally:
            self._allow_forks()

    def _allow_forks(self) -> None:
        self._started.set()
        _starting.discard(self._started)

    def _inspect(self, launch: Launch) -> None:
        from runstore.record.capture import provenance

        if "provenance" in self._wanted:
            arguments = list(map(self._recorder.request.mask.text, launch.arguments))
            self._recorder.write_control(provenance.launched(launch.directory, arguments))
        script = provenance.own_script(launch.script)
        provenance.inspect(self._recorder, Path(launch.directory), script)

    def _sample_until_stopped(self) -> None:
        from runstore.record.capture import console, system

        sampler, due = system.Sampler(self._recorder.request.root), 0.0
        while True:
            if "system" in self._wanted and time.monotonic() >= due:
                due = time.monotonic() + SAMPLE_INTERVAL
                with suppress(OSError):  # the disk is full, which the run says itself
                    self._record(sampler.sample())
            self._allow_forks()
            if self._stop.wait(TICK):
                return
            self._recorder.check_open()
            console.tap.tick()


@cache
def _make_forks_wait() -> None:
    """A child that is forked while our thread imports a module hangs when it imports that one."""
    import logging  # noqa: F401  (so that its hook takes its lock only after we have waited)

    def wait() -> None:
        for started in list(_starting):
            started.wait(FORK_PATIENCE)
            _starting.discard(started)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=wait)


def _guarded(what: str, work: Callable[[], None]) -> None:
    try:
        work()
    except StateError:
        pass  # the run is over
    except Exception as error:
        with suppress(Warning):
            warn(f"the run goes on without {what}: {error}")
