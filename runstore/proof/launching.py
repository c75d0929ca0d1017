"""Running a script in a scratch store until it has saved enough, and then killing it."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import msgspec
import psutil

from runstore.record.process import rehearsal
from runstore.record.process.rehearsal import Plan, Progress

DEFAULT_ID = "check-resume"

_GRACE = 60.0  # seconds that the other ranks get to save, once one waits


@dataclass(frozen=True)
class Outcome:
    """How far one start of the script got."""

    leader: Progress | None  # of the lowest rank that saved, in the run that saved most
    warnings: list[str]
    failure: str | None  # as in "exited with code 1"
    timed_out: bool = False


@dataclass(frozen=True)
class Launcher:
    """Starts one command again and again, in the scratch folder `folder`."""

    command: list[str]
    folder: Path
    timeout: float | None

    @property
    def store(self) -> Path:
        """The store that the script records in, whichever it names."""
        return self.folder / "store"

    def run(self, until: int | None = None) -> Outcome:
        """Run the script through its first checkpoints, or until the one at the step `until`."""
        reports = Path(mkdtemp(dir=self.folder))
        plan = msgspec.json.encode(Plan(str(self.store), str(reports), os.getpid(), until))
        variables = {"RUNSTORE_RUN_ID": DEFAULT_ID, **os.environ, rehearsal.VARIABLE: plan.decode()}
        # Its output goes to stderr, so that stdout has only the result.
        child = subprocess.Popen(self.command, env=variables, stdin=subprocess.DEVNULL, stdout=2)
        try:
            timed_out = not self._wait(child, reports)
            code = child.poll()
        finally:
            _kill(child)
        ranks = _read(reports)
        failure = f"exited with code {code}" if code else None
        return Outcome(
            max(ranks, key=lambda progress: len(progress.steps), default=None),
            list(dict.fromkeys(message for progress in ranks for message in progress.warnings)),
            f"did not get far enough in {self.timeout:g} seconds" if timed_out else failure,
            timed_out,
        )

    def _wait(self, child: subprocess.Popen[bytes], reports: Path) -> bool:
        """Wait until the script ends or its ranks wait. False if the time runs out first."""
        give_up = time.monotonic() + (self.timeout or sys.maxsize)
        go_on = float("inf")
        while child.poll() is None and time.monotonic() < go_on:
            waiting = [progress.is_waiting for progress in _read(reports)]
            if any(waiting):
                go_on = min(go_on, time.monotonic() + (0 if all(waiting) else _GRACE))
            elif time.monotonic() > give_up:
                return False
            time.sleep(0.05)
        return True


def _read(reports: Path) -> list[Progress]:
    paths = sorted(reports.glob("[0-9]*.json"))
    return [msgspec.json.decode(path.read_bytes(), type=Progress) for path in paths]


def _kill(child: subprocess.Popen[bytes]) -> None:
    """Kill a process and all below it, as a preemption does. torchrun's ranks leave its group."""
    below = []
    with suppress(psutil.NoSuchProcess):
        below = psutil.Process(child.pid).children(recursive=True) if child.poll() is None else []
    child.kill()  # first, or a launcher would start its ranks again
    child.wait()
    for process in below:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in below:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
