"""How an attempt ended, and ending the ones that are still open when the process does."""

import atexit
import builtins
import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol

from runstore import events
from runstore.errors import Error, type_name
from runstore.events import Ended
from runstore.printing import notify
from runstore.values.scalars import as_text

_MAX_ERROR = 2000  # characters
_MAX_TRACEBACK = 20_000


class OpenRun(Protocol):
    """What this module needs of a `Run`."""

    def _end(self, ended: Ended) -> None: ...

    def _after_fork(self) -> None: ...


# With each, the last uncaught exception from before it was opened, which is not its own.
_open: dict[OpenRun, BaseException | None] = {}
_expected: dict[OpenRun, Ended] = {}  # how these end, whatever becomes of the process
_hooked_pid: int | None = None
_exit: SystemExit | None = None  # a copy of the one that has ended the process


def by_exit_code(code: int | None) -> Ended:
    """Make the event that ends an attempt with this exit code. None is for an unknown one."""
    return Ended(events.now(), "failed" if code else "finished", code)


def by_exception(error: BaseException | None) -> Ended:
    """Make the event that ends an attempt with this exception, or with none."""
    if error is None:
        return by_exit_code(0)
    if isinstance(error, KeyboardInterrupt):
        return Ended(events.now(), "interrupted", 130)
    if isinstance(error, getattr(sys.modules.get("optuna.exceptions"), "TrialPruned", ())):
        return Ended(events.now(), "interrupted", None, _message(error))
    if isinstance(error, SystemExit):
        if error.code is None or (isinstance(error.code, int) and abs(error.code) < 2**31):
            if error.code and isinstance(error.__context__, Exception):  # what made it exit
                return _failed(error.__context__, int(error.code))
            return by_exit_code(int(error.code or 0))
    return _failed(error, 1)


def _message(error: BaseException) -> str:
    try:
        return as_text(f"{type_name(error)}: {error}"[:_MAX_ERROR]).removesuffix(": ")
    except Exception:
        return type_name(error)


def _failed(error: BaseException, code: int) -> Ended:
    import traceback

    trace = as_text("".join(traceback.format_exception(error))[-_MAX_TRACEBACK:])
    return Ended(events.now(), "failed", code, _message(error), trace)


def watch(run: OpenRun) -> None:
    """End the run when the process exits, and detach it in forked children, until `release`."""
    global _hooked_pid
    _open[run] = _uncaught()
    if _hooked_pid is None:
        atexit.register(_end_all)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_after_fork_all)
    if _hooked_pid != os.getpid() and (util := sys.modules.get("multiprocessing.util")):
        if util.process.parent_process():  # a forked worker leaves without running atexit
            util.Finalize(None, _end_all, exitpriority=0)
    _hooked_pid = os.getpid()


def release(run: OpenRun) -> None:
    """Stop watching a run that has ended."""
    _open.pop(run, None)
    _expected.pop(run, None)


def expect(run: OpenRun, ended: Ended) -> None:
    """Have the run end in this way if it is still open when the process exits."""
    _expected[run] = ended


def is_watched(run: OpenRun) -> bool:
    """Whether the run is open in this process."""
    return run in _open


def count() -> int:
    """Count the runs that are open in this process."""
    return len(_open)


def _uncaught() -> BaseException | None:
    if hasattr(sys, "ps1"):  # at a prompt or in a notebook, an exception ends nothing
        return None
    return getattr(sys, "last_value", None)


def _end_all() -> None:
    for run, earlier in list(_open.items()):
        # A worker's finalizers run while its exception is still on its way out.
        error = sys.exception() or _exit or _uncaught()
        ended = by_exit_code(None) if error is None or error is earlier else by_exception(error)
        try:
            run._end(_expected.get(run, ended))
        except Error as failure:
            notify(str(failure))


def _after_fork_all() -> None:
    for run in _open:
        run._after_fork()
    _open.clear()
    _expected.clear()


class _Witness:
    """Travels with a SystemExit, to see whether that ends the process.

    Python tells exit handlers nothing of a SystemExit. But it frees one that nobody has caught when
    no Python code is running any more, and before it calls the handlers.
    """

    def __init__(self, error: SystemExit) -> None:
        self._copy = SystemExit(error.code)  # the original must not be kept alive
        self._copy.__context__ = error.__context__

    def __del__(self, frame: Callable[[], Any] = sys._getframe) -> None:
        global _exit
        if frame().f_back is None:
            _exit = self._copy

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # in another process there is nothing to see


def _witnessed(exit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(exit)
    def witnessed(*arguments: Any, **keywords: Any) -> Any:
        try:
            return exit(*arguments, **keywords)
        except SystemExit as error:
            if _open and threading.current_thread() is threading.main_thread():
                vars(error)["_runstore"] = _Witness(error)
            raise

    return witnessed


# At import, and not in `watch`: sys.exit(main()) looks the function up before main() opens a run.
if not hasattr(sys, "ps1"):
    for _module, _name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(_module, _name):
            setattr(_module, _name, _witnessed(getattr(_module, _name)))
