"""Running a notebook's cell again, which ends the attempt that it had opened before."""

import sys
from typing import NamedTuple
from weakref import WeakKeyDictionary

from runstore.progress import ipython_shell
from runstore.record.process import exits
from runstore.record.request import Request
from runstore.record.run import Run


class _Execution(NamedTuple):
    """One execution of a cell, or of a line at IPython's prompt."""

    number: int
    cell: str | None  # its id, or its code if the front end sends no id


_opened_in: WeakKeyDictionary[Run, _Execution | None] = WeakKeyDictionary()


def note(run: Run) -> None:
    """Remember which cell has opened the run. In a script it does nothing."""
    if ipython_shell() or hasattr(sys, "ps1"):
        _opened_in[run] = _execution()


def end_replaced(request: Request) -> None:
    """End the attempts that this request takes the place of.

    Runs that were opened since the cell began are left alone, as they are in a script.
    """
    now = _execution()
    for run, then in list(_opened_in.items()):
        if not run.is_open or (now and now == then):
            continue
        is_rerun = now and then and now.cell and now.cell == then.cell and _is_variable(run)
        if is_rerun or _is_in_the_way(run._recorder.request, request):
            run._end(exits.by_exit_code(None))
            request.notify(f"finished the attempt of run {run.id} that was still open")


def _execution() -> _Execution | None:
    if not (shell := ipython_shell()):
        return None
    message = getattr(shell, "parent_header", None) or {}
    cell = message.get("metadata", {}).get("cellId") or message.get("content", {}).get("code")
    return _Execution(shell.execution_count, cell)


def _is_variable(run: Run) -> bool:
    """Whether the notebook has the run in a variable. One in a list or a logger may be in use."""
    return any(value is run for value in list(ipython_shell().user_ns.values()))


def _is_in_the_way(earlier: Request, new: Request) -> bool:
    same = ("root", "run_id", "project", "rank")
    if any(getattr(earlier, name) != getattr(new, name) for name in same):
        return False
    return new.resume == "overwrite" or (new.resume in ("allow", "must") and not earlier.attached)
