"""Studies of the real Optuna, with a run for each trial."""

import math
import pickle
import signal

import optuna
import pytest

import runstore
from runstore.integrations.optuna import optimize
from tests.support import wait_until
from tests.system.trainings.forking import KILLED, Scripts
from tests.system.trainings.with_optuna import load_study

QUIET = {"quiet": True, "capture": False}
REFUSED = "runstore.errors.InvalidError: Optuna has refused the objective's result"
ENDS = """
    select name, a.status, a.exit_code, error from attempts a join runs using (run_id)
    order by name, attempt
"""


@pytest.fixture(scope="module")
def script():
    yield (scripts := Scripts("with_optuna"))
    scripts.close()


@pytest.fixture
def study():
    return optuna.create_study(study_name="s", sampler=optuna.samplers.RandomSampler(0))


def states(study):
    return [trial.state.name for trial in study.trials]


def test_each_trial_is_a_run_with_its_parameters_its_result_and_its_end(study, store):
    def objective(trial, run):
        x = trial.suggest_float("x", 0, 1)
        trial.suggest_categorical("opt", ["sgd", None])
        assert pickle.loads(pickle.dumps(trial)).params["x"] == x
        run.log({"loss": x}, 7)
        if trial.number == 1:
            raise optuna.TrialPruned("too slow")
        return {2: math.nan}.get(trial.number) or x / (trial.number != 3)

    optimize(study, objective, 5, catch=ZeroDivisionError, project="p", **QUIET)
    assert states(study) == ["COMPLETE", "PRUNED", "FAIL", "FAIL", "COMPLETE"]
    assert store.sql(ENDS).rows() == [
        ("s-0", "finished", 0, None),
        ("s-1", "interrupted", None, "optuna.exceptions.TrialPruned: too slow"),
        ("s-2", "failed", 1, REFUSED),
        ("s-3", "failed", 1, "ZeroDivisionError: float division by zero"),
        ("s-4", "finished", 0, None),
    ]
    for trial in study.trials:
        run = store.run(trial.user_attrs["runstore_id"])
        assert (run.project, run.group, run.config) == ("p", "s", trial.params)
    assert store.best("objective", "min").select("value", "step").row(0) == (study.best_value, 7)
    optimize(study, objective, 5, project="p", **QUIET)
    assert len(study.trials) == 5


def test_a_with_block_in_a_plain_objective_records_the_pruning(study, store):
    def objective(trial):
        with runstore.init(name="own", **QUIET):
            raise optuna.TrialPruned

    study.optimize(objective, 1)
    assert store.sql(ENDS).rows() == [("own", "interrupted", None, "optuna.exceptions.TrialPruned")]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_several_results_are_numbered_or_named(store):
    study = optuna.create_study(directions=["minimize", "maximize"])
    optimize(study, lambda trial, run: (1, 2), 1, **QUIET)
    study.set_metric_names(["loss", "acc"])
    optimize(study, lambda trial, run: (3, 4), 2, **QUIET)
    logged = dict(store.metrics().select("key", "value").rows())
    assert logged == {"objective/0": 1, "objective/1": 2, "loss": 3, "acc": 4}


def test_it_ends_with_the_grid_or_the_time_and_calls_back(store):
    study, seen = optuna.create_study(sampler=optuna.samplers.GridSampler({"n": [1, 2]})), []

    def objective(trial, run):
        return trial.suggest_int("n", 1, 2)

    optimize(study, objective, timeout=0)
    assert study.trials == []
    optimize(study, objective, callbacks=[lambda _, trial: seen.append(trial.value)], **QUIET)
    assert sorted(seen) == sorted(store.runs()["n"]) == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "a"}, "takes no id"),
        ({"n_jobs": 2}, "start the script several times"),
        ({"project": "", "catch": Exception}, "project"),
    ],
)
def test_a_wrong_argument_raises_and_is_not_tried_again_and_again(study, arguments, message):
    with pytest.raises(runstore.Error, match=message):
        optimize(study, lambda trial, run: 0, **arguments)
    assert len(study.trials) <= 1


def test_a_misspelt_argument_uses_up_no_trial(study):
    with pytest.raises(TypeError, match="no argument 'show_progress_bar'"):
        optimize(study, lambda trial, run: 0, 1, n_jobs=1, show_progress_bar=True)
    assert study.trials == []


def test_a_trial_that_is_copied_into_another_study_gets_a_run_of_its_own(study, store):
    optimize(study, lambda trial, run: trial.suggest_float("x", 0, 1), 1, **QUIET)
    warm = optuna.create_study(study_name="warm")
    warm.enqueue_trial(study.best_params, user_attrs=study.best_trial.user_attrs)
    optimize(warm, lambda trial, run: trial.suggest_float("x", 0, 1), 1, **QUIET)
    runs = store.runs().select("name", "run_group").rows()
    assert sorted(runs) == [("s-0", "s"), ("warm-0", "warm")]


def test_a_seeded_sampler_that_starts_over_gets_a_warning(study):
    def objective(trial, run):
        return trial.suggest_float("x", 0, 1)

    optimize(study, objective, 1, **QUIET)
    optimize(study, objective, 2, **QUIET)
    study.sampler = optuna.samplers.RandomSampler(0)
    with pytest.warns(runstore.RunstoreWarning, match="trial 2 has the parameters of trial 0"):
        optimize(study, objective, 3, **QUIET)


@pytest.mark.parametrize(
    ("number", "ending", "status", "resumed_at"),
    [
        (signal.SIGKILL, KILLED, "crashed", 3),
        (signal.SIGINT, 1, "interrupted", 3),
        (signal.SIGUSR1, 138, "interrupted", 4),
    ],
)
def test_a_sweep_carries_on_and_its_unfinished_trial_resumes(
    script, store, checking, number, ending, status, resumed_at
):
    script("sweep", n_trials=3, signal_in=1, number=number, ending=ending)
    script("sweep", n_trials=3)
    study = load_study()
    assert states(study) == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    cut_short, again = study.trials[1:3]
    x = cut_short.params["x"]
    assert (again.params, again.value) == ({"x": x}, 5 * x)
    assert again.intermediate_values == {step: step * x for step in range(1, 6)}
    points = store.metrics("sum", again.user_attrs["runstore_id"]).select("value", "attempt")
    assert points.rows() == [(step * x, 1 + (step >= resumed_at)) for step in range(1, 6)]
    assert [row[:2] for row in store.sql(ENDS).rows()] == [
        ("s-0", "finished"),
        ("s-1", status),
        ("s-1", "finished"),
        ("s-3", "finished"),
    ]


def test_a_trial_that_always_crashes_is_given_up_with_a_warning(script, store):
    for _ in range(3):
        script("crash", ending=KILLED)
    with pytest.warns(runstore.RunstoreWarning, match="has crashed 3 times"):
        optimize(study := load_study(), lambda trial, run: 1, 2, **QUIET)
    assert states(study) == ["FAIL", "FAIL", "FAIL", "COMPLETE"]


def test_another_workers_trial_is_left_alone_while_it_lives_and_taken_over_after(spawn, store):
    study, worker = load_study(), spawn()
    worker("import os; os.chdir(root.parent); from tests.system.trainings.with_optuna import hang")
    worker.start("hang(root)")
    wait_until(lambda: len(store.metrics()))
    optimize(study, lambda trial, run: 1, 2, **QUIET)
    assert states(study) == ["RUNNING", "COMPLETE"]
    worker.kill()
    optimize(study, lambda trial, run: run.last("before"), 2, **QUIET)
    assert [trial.value for trial in study.trials] == [None, 1, 42]
