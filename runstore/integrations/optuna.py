"""Optuna's loop with a run for each trial, which carries on after it has been killed.

Optuna retries a trial by failing it and queueing a copy. The copy inherits the id of the run, and
so its checkpoints. Whether a trial's worker has died is told by that run's status.
"""

import copy
import datetime
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import runstore
from runstore.errors import InvalidError, StateError, UnsupportedError, needs_extra, warn
from runstore.integrations.opening import check_arguments
from runstore.values.scalars import as_count

with needs_extra("optuna", "runstore.integrations.optuna"):
    import optuna
    from optuna.trial import FrozenTrial, TrialState

_RUN = "runstore_id"  # among a trial's user attributes
_OPENED_BY = "runstore_opened_by"  # the number of the trial, since a retry inherits both
_MAX_CRASHES = 3  # since the last checkpoint, after which a trial is not tried again
_TIME_TO_OPEN = datetime.timedelta(minutes=2)
_STATUSES = """
    select r.run_id, r.status, r.exit_code, (
        select count(*) from attempts a
        where a.run_id = r.run_id and a.status = 'crashed' and a.attempt > (
            select coalesce(max(c.attempt), 0) from checkpoints c where c.run_id = r.run_id
        )
    ) from runs r where list_contains(?, r.run_id)
"""


def optimize(
    study: optuna.Study,
    objective: Callable[[optuna.Trial, runstore.Run], Any],
    n_trials: int | None = None,
    *,
    timeout: float | None = None,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[[optuna.Study, FrozenTrial], None]] = (),
    **arguments: Any,
) -> None:
    """Call `objective(trial, run)` for each trial, until the study has `n_trials` in all.

    The trial's parameters go into the run's config, its result is logged as "objective", and the
    study is its group. A trial whose worker has died is tried again first, with the same run.
    `timeout`, `catch` and `callbacks` are as for `study.optimize`, and the rest are for `init`.
    """
    if given := sorted({"id", "resume", "rank", "world_size"} & arguments.keys()):
        raise InvalidError(f"each trial has a run of its own, so optimize() takes no {given[0]}")
    if arguments.pop("n_jobs", 1) != 1:
        raise UnsupportedError(
            "optimize() takes no n_jobs, since threads share the random generators that a "
            "checkpoint restores: start the script several times"
        )
    check_arguments(arguments)  # now, or a trial would be used up
    wanted = None if n_trials is None else as_count(n_trials, "n_trials", least=0)
    catch, callbacks = tuple(catch) if isinstance(catch, Iterable) else (catch,), list(callbacks)
    began, is_stopped = time.monotonic(), False
    repeat_check = _RepeatCheck(study.get_trials(deepcopy=False))
    while timeout is None or time.monotonic() - began < timeout:
        _retry_dead_trials(study, arguments)
        trials = study.get_trials(deepcopy=False)
        has_retry = any(t.state == TrialState.WAITING and _run_id(t) for t in trials)
        if not has_retry and (is_stopped or (wanted is not None and _count(trials) >= wanted)):
            return
        _Turn(study, objective, arguments).take(catch, [repeat_check, *callbacks])
        is_stopped = is_stopped or study._stop_flag  # by study.stop(), as at the end of a grid


class _RepeatCheck:
    """Warns if the first trial that is sampled repeats an earlier one, as with a fixed seed."""

    def __init__(self, earlier: list[FrozenTrial]) -> None:
        self._earlier = list(earlier)

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if trial.system_attrs.keys() & {"failed_trial", "fixed_params", "grid_id"}:
            return
        earlier, self._earlier = self._earlier, []
        is_no_chance = any(
            space.step is None and space.low < trial.params[name] < space.high
            for name, space in trial.distributions.items()
            if isinstance(space, optuna.distributions.FloatDistribution)
        )
        if is_no_chance and (same := [t.number for t in earlier if t.params == trial.params]):
            warn(
                f"trial {trial.number} has the parameters of trial {same[0]}. Optuna does not "
                "store a sampler's state, so one with a fixed seed starts over: add "
                "len(study.trials) to the seed"
            )


class _Taken(BaseException):
    """Another worker has the trial's run. It is no Exception, so Optuna leaves the trial alone."""


class _Turn:
    """One trial and its run. The run ends last, so it is running for as long as the trial is."""

    def __init__(
        self, study: optuna.Study, objective: Callable[..., Any], arguments: dict[str, Any]
    ) -> None:
        self._study, self._objective, self._arguments = study, objective, arguments
        self._run: runstore.Run | None = None
        self._error: BaseException | None = None

    def take(self, catch: tuple[type[Exception], ...], callbacks: list[Any]) -> None:
        """Have Optuna run its next trial."""
        try:
            with suppress(_Taken):
                self._study.optimize(self._call, 1, catch=catch, callbacks=[self._end, *callbacks])
        except BaseException as error:
            self._error = error
            raise
        finally:
            self._end()
        if self._run is None and self._error:  # `catch` is for the objective, and not for init()
            raise self._error

    def _call(self, trial: optuna.Trial) -> Any:
        try:
            self._run = run = self._open(trial)
            result = self._objective(_Trial(trial, run), run)
            if run.is_open:
                run.log(_named(result, self._study), run.step)
            return result
        except (Exception, KeyboardInterrupt) as error:
            self._error = error
            raise

    def _open(self, trial: optuna.Trial) -> runstore.Run:
        name = self._study.study_name
        if earlier := _is_retry(trial._cached_frozen_trial) and _RUN in trial.user_attrs:
            labels = {}
        else:  # not from the study's name, which a new study with other parameters may have too
            trial.set_user_attr(_RUN, f"trial-{trial.number}-{os.urandom(4).hex()}")
            labels = {"name": f"{name}-{trial.number}", "group": name}
        arguments: dict[str, Any] = labels | self._arguments | {"world_size": 1}
        try:
            run = runstore.init(id=trial.user_attrs[_RUN], **arguments)
        except StateError:
            if earlier:  # two workers have both retried the trial, or both taken its retry
                raise _Taken from None
            raise
        try:
            trial.set_user_attr(_OPENED_BY, trial.number)
        except BaseException:
            self._run = run  # which must be ended
            raise
        return run

    def _end(self, study: object = None, told: FrozenTrial | None = None) -> None:
        if self._run is not None and self._run.is_open:
            error = self._error
            if error is None and told and told.state == TrialState.FAIL:
                error = InvalidError("Optuna has refused the objective's result")
            self._run.__exit__(None, error, None)


class _Trial(optuna.Trial):
    """A trial that writes each parameter into the run's config, as it is suggested."""

    __slots__ = ("_plain", "_run")

    def __init__(self, trial: optuna.Trial, run: runstore.Run) -> None:
        self.__dict__ = vars(trial)  # type: ignore[misc]  # the two share their state
        self._plain, self._run = trial, run

    def _suggest(self, name: str, distribution: Any) -> Any:
        value = super()._suggest(name, distribution)
        if name not in self._run.config or self._run.config[name] != value:
            self._run.config[name] = value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._plain,)  # a run cannot go to another process


def _is_retry(trial: FrozenTrial) -> bool:
    return "failed_trial" in trial.system_attrs


def _run_id(trial: FrozenTrial) -> str | None:
    """Return the id of a trial's run. One that was copied by hand does not count."""
    run_id: str | None = trial.user_attrs.get(_RUN)
    is_own = str(run_id).startswith(f"trial-{trial.number}-") and trial.state != TrialState.WAITING
    return run_id if is_own or _is_retry(trial) else None


def _count(trials: list[FrozenTrial]) -> int:
    """Count the trials that have begun, without their retries."""
    return len({_run_id(t) or t.number for t in trials if t.state != TrialState.WAITING})


def _named(result: Any, study: optuna.Study) -> dict[str, float]:
    """Return the objective's values by key. Optuna says what is wrong with any that are not."""
    count = len(study.directions)
    numbered = [f"objective/{n}" for n in range(count)] if count > 1 else ["objective"]
    with suppress(TypeError, ValueError):
        values = map(float, result if isinstance(result, Sequence) else [result])
        return dict(zip(study.metric_names or numbered, values, strict=True))
    return {}


def _unsettled(study: optuna.Study) -> dict[str, list[FrozenTrial]]:
    """Return the trials of each run that has neither a result nor a retry in the queue."""
    by_run: dict[str, list[FrozenTrial]] = {}
    for trial in study.get_trials(deepcopy=False):
        if run_id := _run_id(trial):
            by_run.setdefault(run_id, []).append(trial)
    states = {TrialState.RUNNING, TrialState.FAIL}
    return {key: tries for key, tries in by_run.items() if {t.state for t in tries} <= states}


def _retry_dead_trials(study: optuna.Study, arguments: dict[str, Any]) -> None:
    """Fail the trials whose workers are gone, and queue again those that were cut short."""
    if not (before := _unsettled(study)):
        return
    try:
        store = runstore.open(arguments.get("remote") or arguments.get("store"))
    except FileNotFoundError:
        return
    statuses, now = store.sql(_STATUSES, [list(before)]).rows(), _unsettled(study)
    for run_id, status, exit_code, crashes in statuses:
        is_pruned = status == "interrupted" and exit_code is None
        # If its trials have changed meanwhile, the status may be out of date.
        if status in ("running", "finished") or is_pruned or now.get(run_id) != before[run_id]:
            continue
        running = [trial for trial in before[run_id] if trial.state == TrialState.RUNNING]
        if any(map(_is_starting, running)):
            continue
        failed = [_fail(study, trial) for trial in running]
        if not all(failed) or status == "failed":
            continue
        if crashes < _MAX_CRASHES:
            _queue_again(study, before[run_id][-1])
        elif running:
            warn(
                f"trial {running[-1].number} is not tried again: its run {run_id!r} has crashed "
                f"{crashes} times without a new checkpoint"
            )


def _is_starting(trial: FrozenTrial) -> bool:
    """Whether a worker has just taken the trial, and is about to open its run."""
    if trial.user_attrs.get(_OPENED_BY) == trial.number or trial.datetime_start is None:
        return False
    return bool(datetime.datetime.now() - trial.datetime_start < _TIME_TO_OPEN)


def _fail(study: optuna.Study, trial: FrozenTrial) -> bool:
    """Fail a trial as Optuna's heartbeat does. Returns False if another worker was first."""
    with suppress(optuna.exceptions.UpdateFinishedTrialError):
        return bool(study._storage.set_trial_state_values(trial._trial_id, TrialState.FAIL))
    return False


def _queue_again(study: optuna.Study, trial: FrozenTrial) -> None:
    storages = optuna.storages
    retry = getattr(storages, "RetryHeartbeatStaleTrialCallback", None)  # its name since 4.9
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        callback = (retry or storages.RetryFailedTrialCallback)(inherit_intermediate_values=True)
        callback(study, copy.deepcopy(trial))
