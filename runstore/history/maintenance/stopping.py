"""Asking a run to stop: the files of a request, and the side that asks.

A request is a file for each running attempt, so it never reaches a later one. Each writer replies
with the last step that it has passed, and passes no other until there is a decision. The lowest
rank then decides that all stop after the highest of those steps. A rank that waits too long decides
that none stops. Only one of them can create the decision's file, so all ranks do the same.
"""

import getpass
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from runstore.errors import StateError, first_few, storage_errors
from runstore.history.state.reader import RunReader
from runstore.history.state.snapshot import Snapshot
from runstore.storage import fs, host, regular
from runstore.storage.root import bucket_of
from runstore.storage.run_files import Log

PATIENCE = 15.0  # seconds for which anyone waits for the replies
POLL = 0.1  # seconds

_Message = TypeVar("_Message", bound=Struct)
_WITH_REMOTE = "A run with remote= is stopped through its own store, and not through the remote"


class StopRequest(Struct, frozen=True):
    """Asks these attempts to stop. After a refusal, the next request has the next `round`."""

    round: int
    by: str
    logs: tuple[Log, ...]


class Reply(Struct, frozen=True):
    """A writer has seen the request. `step` is the last that it passed, null until it listens."""

    round: int
    step: int | None


class Decision(Struct, frozen=True):
    """All ranks stop at their first step above `step`, unless there is a `refusal`."""

    step: int = 0
    refusal: str | None = None


def read(path: Path, kind: type[_Message]) -> _Message | None:
    """Read a request, reply or decision, or return None if there is no valid one."""
    with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(regular.read(path), type=kind)
    return None


def write(path: Path, message: Struct, *, exclusive: bool = False) -> None:
    """Write a request, reply or decision. With `exclusive`, one that is there already stays."""
    with suppress(FileExistsError):
        fs.place(path, [msgspec.json.encode(message)], exclusive=exclusive)


def running(run: Snapshot) -> list[Log]:
    """List the logs of the ranks that are training now."""
    newest = map(run.metadata.newest, run.metadata.ranks)
    return [each.log for each in newest if each and run.status_of(each) == "running"]


def ranks_of(logs: list[Log]) -> str:
    """Name the ranks of these logs, for a message."""
    return f"rank {first_few([str(log.rank) for log in logs], 5)}"


def stop(run: Snapshot, wait: bool) -> None:
    """Ask a run to stop, and return once it has agreed or ended. With `wait`, once it has ended."""
    if url := bucket_of(run.root):
        raise StateError(f"no run listens in the bucket {url}. {_WITH_REMOTE}")
    if not (logs := running(run)):
        raise StateError(f"run {run.run_id!r} is not running: its status is {run.status}")
    files, reader = run.files, RunReader(run.root, run.run_id, control_only=True)

    def goes_on() -> bool:
        now = reader.read()
        return now is not None and now.files == files and bool({*logs} & {*running(now)})

    with storage_errors(f"ask run {run.run_id!r} to stop"):
        number = 1
        while (old := read(files.stop_decision(logs[0], number), Decision)) and old.refusal:
            number += 1
        request = StopRequest(number, _this_user(), tuple(logs))
        for log in logs:
            write(files.stop_request(log), request)
        deadline = time.monotonic() + PATIENCE
        while (is_running := goes_on()) and not _has_agreed(run, request, deadline):
            time.sleep(POLL)
        while wait and (is_running := goes_on()):
            time.sleep(5 * POLL)
        for log in () if is_running else logs:  # it may have cleared up before they were written
            fs.discard(files.stop_request(log))


def remove_files(run: Snapshot, names: dict[str, Log]) -> None:
    """Remove the files of requests to these logs, unless some rank may still need them."""
    if names and run.whole and not running(run):
        for name, log in names.items():
            if log in run.cursors and (log not in run.liveness or run.is_over(log)):
                fs.remove(run.files.folder / name)


def _has_agreed(run: Snapshot, request: StopRequest, deadline: float) -> bool:
    """Whether the run has agreed to stop. Raises if it will not, or gives no answer in time."""
    files, label = run.files, f"run {run.run_id!r}"
    regular.retry_if_stale(host.refresh, files.folder)
    if decision := read(files.stop_decision(request.logs[0], request.round), Decision):
        if decision.refusal:
            raise StateError(f"{label} goes on: {decision.refusal}")
        return True
    replies = {log: read(files.stop_reply(log), Reply) for log in request.logs}
    steps = {log: r.step for log, r in replies.items() if r and r.round == request.round}

    def which(logs: list[Log]) -> str:
        return f"{ranks_of(logs)} of {label}" if 0 < len(logs) < len(replies) else label

    if deaf := [log for log, step in steps.items() if step is None]:
        if len(steps) == len(replies):
            raise StateError(
                f"{which(deaf)} does not listen so far. It stops if it comes to exit_if_stopped(), "
                "exit_if_preempted(), or the end of a step of its meters or its framework"
            )
    if time.monotonic() > deadline:
        raise StateError(
            f"{which([log for log in replies if log not in steps])} has not answered in "
            f"{PATIENCE:.0f} s. It may be suspended, or use an earlier version of runstore, which "
            f"does not listen. {_WITH_REMOTE}"
        )
    return False


def _this_user() -> str:
    with suppress(KeyError, OSError):  # a container may have no name for its user
        return f"{getpass.getuser()} on {host.name()}"
    return f"a user on {host.name()}"
