"""Workers of one Optuna study, which is kept in the working directory."""

import signal

import optuna

from runstore.integrations.optuna import optimize
from tests.system.trainings.forking import die

optuna.storages.RDBStorage("sqlite://")  # its imports, once for all forks


def load_study():
    return optuna.create_study(study_name="s", storage="sqlite:///study.db", load_if_exists=True)


def sweep(n_trials, signal_in=None, number=None):
    """The trial `signal_in` gets a signal in step 3, after a checkpoint at step 2."""

    def objective(trial, run):
        x = trial.suggest_int("x", 1, 10**6)
        run.register(state=(state := {"sum": 0}))
        run.catch_preemption()
        for step in range(run.restore() + 1, 6):
            state["sum"] += x
            run.log(state, step)
            if (trial.number, step) == (signal_in, 3):
                signal.raise_signal(number)
            trial.report(state["sum"], step)
            if step == 2:
                run.checkpoint(step)
            run.exit_if_preempted(step)
        return state["sum"]

    optimize(load_study(), objective, n_trials, capture=False)


def crash():
    optimize(load_study(), lambda trial, run: die(), 1, capture=False)


def hang(store):
    def objective(trial, run):
        run.log({"before": 42})
        signal.pause()

    optimize(load_study(), objective, 1, capture=False, store=store)
