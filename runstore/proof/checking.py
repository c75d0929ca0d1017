"""Comparing a script's unbroken training with a resume from its first checkpoint.

The script trains through three checkpoints. Forks keep the later two, which are then dropped from
the run, so that the same command resumes from the first, just as it would after a kill. If that
resume differs, a second one shows whether the script repeats itself at all.
"""

import tempfile
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import runstore
from runstore import events
from runstore.errors import counted, first_few
from runstore.history.checkpoints.catalog import Catalog, assembled
from runstore.history.checkpoints.differences import GENERATORS
from runstore.history.checkpoints.verdicts import is_of_the_machine
from runstore.history.maintenance import editing
from runstore.history.state.reader import RunReader
from runstore.printing import notify
from runstore.proof.launching import DEFAULT_ID, Launcher, Outcome
from runstore.record.process.rehearsal import CHECKPOINTS

_NOT_REPEATABLE = (
    "Its kernels may not be deterministic (see torch.use_deterministic_algorithms), or it draws "
    "from something that is neither seeded nor registered, such as the clock or its own generator."
)
_WRONG = (
    "The script repeats itself, so the fault is in the resume. Register all that changes, make "
    "checkpoint() the last thing in its step, and go on from restore() + 1."
)


class Code(IntEnum):
    """The command's exit code."""

    EXACT = 0
    NOT_EXACT = 1
    UNKNOWN = 2


@dataclass
class Result(Exception):
    """What the check has found. It is raised to end the check early."""

    code: Code
    lines: list[str]


def check(command: list[str], timeout: float | None) -> Result:
    """Find out whether a command resumes exactly. Nothing is left on the disk."""
    with tempfile.TemporaryDirectory(prefix="runstore-", ignore_cleanup_errors=True) as folder:
        try:
            return _Check(Launcher(command, Path(folder), timeout)).run()
        except Result as result:
            return result


class _Check:
    """One check. Making it runs the unbroken training."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        notify(f"check-resume: training until the script has saved {CHECKPOINTS} checkpoints")
        outcome = launcher.run()
        steps = outcome.leader.steps if outcome.leader else []
        if outcome.failure or not outcome.leader or len(steps) < 2:
            saved = counted(len(steps), "checkpoint")
            raise _unknown(
                f"the script {outcome.failure or 'ended'}, after {saved} in the store. "
                "The check needs two or more, at steps above 0."
            )
        self._id, self._warnings = outcome.leader.run_id, outcome.warnings
        self._first, *self._later = sorted(steps)
        self._store = runstore.open(launcher.store)
        self._kept: dict[str, dict[int, str]] = {}  # by training and step: the id of a fork
        self._keep("unbroken")
        if list(self._kept["unbroken"]) != self._later:
            raise _unknown("its checkpoints are not whole: with all_ranks, every rank must save.")

    def run(self) -> Result:
        """Resume once or twice, and say what that has shown."""
        self._resume("resumed")
        differences, generators = self._compare("unbroken", "resumed")
        lacking = [f"runstore warned that {message}." for message in self._warnings]
        start = f"the resume from step {self._first}"
        if differences:
            self._resume("again")
            if not (unsteady := self._compare("resumed", "again")[0]):
                lines = [f"Not exact: {start} differs from the unbroken training.", *differences]
                return Result(Code.NOT_EXACT, [*lines, *(lacking or [_WRONG])])
            if not lacking:
                raise _unknown(
                    f"the script is not repeatable: two resumes from step {self._first} differ "
                    "from each other.",
                    *unsteady,
                    _NOT_REPEATABLE,
                )
        if lacking:
            return Result(
                Code.NOT_EXACT, [f"Not exact: {start} misses state.", *differences, *lacking]
            )
        if not (steps := self._common("unbroken", "resumed")):
            raise _unknown(f"{start} saved at other steps, so there is no state to compare.")
        lines = [
            f"Exact: after {start}, the curves and the state at step{'s' * (len(steps) > 1)} "
            f"{' and '.join(map(str, steps))} are those of the unbroken training."
        ]
        if generators:
            lines.append("A global random generator differs, which changed nothing in those steps.")
        if self._id == DEFAULT_ID:
            lines.append("The script gives init() no id, so the real job must set RUNSTORE_RUN_ID.")
        return Result(Code.EXACT, lines)

    def _resume(self, training: str) -> None:
        notify(f"check-resume: starting the script again, to resume from step {self._first}")
        query = "select coalesce(max(attempt), 0) from attempts where run_id = ? and not attached"
        earlier = self._store.sql(query, [self._id]).item()
        self._check_resumed(self._launcher.run(until=self._later[-1]), earlier)
        self._keep(training)

    def _check_resumed(self, outcome: Outcome, earlier: int) -> None:
        """Raise unless an attempt after `earlier` has restored the first checkpoint."""
        if outcome.failure:
            problem = f"when it was started again, the script {outcome.failure}."
            raise _unknown(problem) if outcome.timed_out else _not_exact(problem)
        if outcome.leader and outcome.leader.run_id != self._id:
            raise _not_exact(
                f"the script opened run {self._id!r}, and then {outcome.leader.run_id!r}. To "
                "resume, it must give init() the same id each time."
            )
        query = "select step from resumes where run_id = ? and rank = 0 and attempt > ?"
        steps = self._store.sql(query, [self._id, earlier])["step"].to_list()
        if not steps:
            raise _not_exact(
                "when it was started again, the script restored nothing. It must call restore(), "
                "and not overwrite its run."
            )
        if self._first not in steps:
            raise _unknown(f"the script went on from step {steps[0]}, and not from {self._first}.")

    def _keep(self, training: str) -> None:
        """Move the checkpoints after the first into forks, with the curves that led to them."""
        root, kept = self._launcher.store, self._kept.setdefault(training, {})
        run = RunReader(root, self._id).read()
        later = [each for each in Catalog(run).all if each.step > self._first] if run else []
        for step, checkpoint in {each.step: each for each in later}.items():
            kept[step] = f"{training}-at-{step}"
            runstore.init(
                id=kept[step], store=root, fork=checkpoint, world_size=1, capture=False, quiet=True
            ).finish()
        positions = tuple(assembled(checkpoint).leader.at for checkpoint in later)
        editing.edit(root, self._id, events.Dropped(events.now(), positions, void=True))

    def _common(self, one: str, other: str) -> list[int]:
        return [step for step in self._kept[one] if step in self._kept[other]]

    def _compare(self, one: str, other: str) -> tuple[list[str], bool]:
        """Describe where two trainings first part, and say whether their generators do."""
        forks, lines, generators = (self._kept[one], self._kept[other]), [], False
        ends = [list(each.values())[-1] if each else self._id for each in forks]
        has_curves = len(self._store.sql("from summary where run_id = ?", [ends[0]]))
        for key, step, *values in self._store.diverge(*ends).rows() if has_curves else ():
            if not is_of_the_machine(key):
                was, now = (f"{value:.9g}" for value in values)
                lines.append(f"The curves part at step {step}: {key!r} is {was}, and then {now}.")
                break
        for step in self._common(one, other):
            first, second = (self._store.run(each[step]).checkpoint() for each in forks)
            entries = first.diff(second).rows()
            generators |= any(path.startswith(GENERATORS) for path, *_ in entries)
            if telling := [entry for entry in entries if _is_telling(entry[0], entry[-1])]:
                path, rank, largest, detail = telling[0]
                objects = list(dict.fromkeys(path.partition(".")[0] for path, *_ in telling))
                lines.append(
                    f"The state differs at step {step}, in {first_few(objects, 8)}. The first "
                    f"entry is {path}{f' of rank {rank}' * bool(rank)}: {detail}"
                    + (f", by up to {largest:.3g}." if largest else ".")
                )
                break
        return lines, generators


def _is_telling(path: str, detail: str) -> bool:
    """Whether an entry must resume exactly. A generator shows in what is drawn from it."""
    is_array = detail.endswith("elements")  # such as the weights of a time embedding
    name = path.rpartition(".")[2] if is_array else path
    return not (path.startswith(GENERATORS) or is_of_the_machine(name))


def _unknown(problem: str, *more: str) -> Result:
    return Result(Code.UNKNOWN, [f"Could not tell: {problem}", *more])


def _not_exact(problem: str) -> Result:
    return Result(Code.NOT_EXACT, [f"Not exact: {problem}"])
