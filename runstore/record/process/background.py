"""Work that goes on behind the training, in a thread or in a process of its own."""

from __future__ import annotations

import marshal
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from runstore.storage import host

if TYPE_CHECKING:
    from subprocess import Popen

_Result = TypeVar("_Result")

_PACKAGE = Path(__file__).parents[2]
# The program of a bare process. An empty module stands for the package, which is slow to import.
_CALLER = """
import importlib, marshal, sys, types
package, import_path, module, name, arguments = marshal.loads(bytes.fromhex(sys.argv[1]))
sys.path += import_path
sys.modules["runstore"] = types.ModuleType("runstore")
sys.modules["runstore"].__path__ = [package]
result = getattr(importlib.import_module(module), name)(*arguments)
sys.stdout.buffer.write(marshal.dumps(result))
"""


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

    package = str(_PACKAGE.parent)  # the script may have put us on sys.path itself
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package]))
    options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path},
        bufsize=0,
        **(options | streams),
        **host.detached(),
    )


def call_in_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call one of runstore's functions in a bare new process, off our GIL, and wait for it.

    Its arguments and result must be of built-in types, and the arguments small and no secret. If
    the process cannot start or fails, the function is called here, so it must be safe to repeat.
    """
    import subprocess

    import_path = [folder for folder in sys.path if type(folder) is str]
    call = str(_PACKAGE), import_path, function.__module__, function.__name__, arguments
    if sys.executable and not hasattr(sys, "frozen"):  # whose executable is the script itself
        python = [sys.executable, "-SP", f"-Xutf8={sys.flags.utf8_mode}", "-c", _CALLER]
        with suppress(OSError, subprocess.CalledProcessError, EOFError, ValueError, TypeError):
            output: Any = subprocess.check_output(
                [*python, marshal.dumps(call).hex()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                **host.detached(),
            )
            result: _Result = marshal.loads(output)
            return result
    return function(*arguments)
