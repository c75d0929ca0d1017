"""The script's side of `runstore check-resume`, which runs it in a scratch store and stops it.

The command passes a `Plan` in the environment. Each rank that saves reports its `Progress` in a
file, and waits to be killed once it has saved enough.
"""

import os
import time
from pathlib import Path

import msgspec

from runstore.record.request import Request
from runstore.values import output_files

VARIABLE = "RUNSTORE_REHEARSAL"
CHECKPOINTS = 3


class Plan(msgspec.Struct, frozen=True):
    """Where the script records and reports, and the step at which it stops, if that is known."""

    store: str
    reports: str
    command_pid: int
    until: int | None = None


class Progress(msgspec.Struct):
    """What one rank has done so far."""

    run_id: str
    steps: list[int] = []  # of its checkpoints, above 0
    warnings: list[str] = []  # of what those lack
    is_waiting: bool = False


def plan() -> Plan | None:
    """Return the plan, if `runstore check-resume` has started this process."""
    text = os.environ.get(VARIABLE)
    return msgspec.json.decode(text, type=Plan) if text else None


def of(request: Request) -> "Rehearsal | None":
    """Return the rehearsal that a run is part of, if any."""
    own = None if request.temporary else plan()
    return Rehearsal(own, request.run_id, request.rank) if own else None


class Rehearsal:
    """Reports one rank's checkpoints to the command."""

    def __init__(self, plan: Plan, run_id: str, rank: int) -> None:
        self._plan, self._progress = plan, Progress(run_id)
        self._path = Path(plan.reports, f"{rank}-{run_id}.json")

    def warned(self, message: str) -> None:
        """Report a warning that a resume will not be exact."""
        self._progress.warnings.append(message)
        self._report()

    def saved(self, step: int) -> None:
        """Report a durable checkpoint. After the last that is needed, it never returns."""
        progress, until = self._progress, self._plan.until
        if step > 0 and step not in progress.steps:  # nothing has changed by step 0
            progress.steps.append(step)
        progress.is_waiting = len(progress.steps) >= CHECKPOINTS if until is None else step >= until
        self._report()
        if progress.is_waiting:
            import psutil

            while psutil.pid_exists(self._plan.command_pid):
                time.sleep(0.2)
            os._exit(1)

    def _report(self) -> None:
        output_files.write(self._path, [msgspec.json.encode(self._progress)])
