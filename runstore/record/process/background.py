"""Work that goes on behind the training, in a thread or in a process of its own."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runstore.storage import host

if TYPE_CHECKING:
    from subprocess import Popen


class BackgroundTask:
    """Runs one piece of work at a time on a thread, which even a signal handler can wait for.

    `lock` is the run's. A handler may wait while the code that it interrupted holds that lock,
    which the work needs too. So waiting lets go of it.
    """

    def __init__(self, lock: Any, name: str, *, daemon: bool = True) -> None:
        self._changed = threading.Condition(lock)
        self._name, self._daemon = name, daemon
        self._running = False

    def start(self, work: Callable[[], None]) -> None:
        """Start the work on a thread. If no thread can be had, do it here and now."""
        claims = [work]  # whoever takes it out must call _done

        def run() -> None:
            try:
                own = claims.pop()
            except IndexError:
                return
            try:
                own()
            finally:
                self._done()

        try:
            self._running = True
            threading.Thread(target=run, name=self._name, daemon=self._daemon).start()
        except RuntimeError:  # a limit on threads, or Python is exiting
            run()
        except BaseException:  # Ctrl-C, and the thread may or may not have started
            with suppress(IndexError):
                claims.pop()
                self._done()
            raise

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the work is done, or for at most `timeout` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout)

    def after_fork(self) -> None:
        """Forget the thread, which a forked child does not have."""
        self._changed, self._running = threading.Condition(), False

    def _done(self) -> None:
        with self._changed:
            self._running = False
            self._changed.notify_all()


def start_process(module: str, *arguments: object, **streams: Any) -> Popen[bytes]:
    """Run one of runstore's modules in a new process. Streams that are not given lead nowhere."""
    import subprocess

    package = str(Path(__file__).parents[3])  # the script may have put us on sys.path itself
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package]))
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        bufsize=0,
        **(options | streams),
        **host.detached(),
    )
