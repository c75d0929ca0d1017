"""How an attempt ended, and ending the ones that are still open when the process does."""

import atexit
import os
import sys
from typing import Protocol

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
_hooked_pid: int | None = None


def by_exit_code(code: int | None) -> Ended:
    """Make the event that ends an attempt with this exit code. None is for an unknown one."""
    return Ended(events.now(), "failed" if code else "finished", code)


def by_exception(error: BaseException | None) -> Ended:
    """Make the event that ends an attempt with this exception, or with none."""
    if error is None:
        return by_exit_code(0)
    if isinstance(error, KeyboardInterrupt):
        return Ended(events.now(), "interrupted", 130)
    if isinstance(error, SystemExit):
        if error.code is None or (isinstance(error.code, int) and abs(error.code) < 2**31):
            return by_exit_code(int(error.code or 0))
    try:
        message = as_text(f"{type_name(error)}: {error}"[:_MAX_ERROR])
    except Exception:
        message = type_name(error)
    import traceback

    trace = as_text("".join(traceback.format_exception(error))[-_MAX_TRACEBACK:])
    return Ended(events.now(), "failed", 1, message, trace)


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
        error = sys.exception() or _uncaught()
        # What sys.exit() was given cannot be known from here.
        ended = by_exit_code(None) if error is None or error is earlier else by_exception(error)
        try:
            run._end(ended)
        except Error as failure:
            notify(str(failure))


def _after_fork_all() -> None:
    for run in _open:
        run._after_fork()
    _open.clear()
