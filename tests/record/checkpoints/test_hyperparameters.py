"""`restore(new_hyperparameters=True)`, and the warning for a script that lacks it."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler as schedules

import runstore
from runstore import RunstoreWarning
from runstore.errors import MismatchError
from runstore.record.checkpoints.hyperparameters import Hyperparameters

pytestmark = pytest.mark.filterwarnings("ignore:.*no registered array has changed")


def warm_up(step, *, steps):
    return min(1, (step + 1) / steps)


class Holder(schedules.LRScheduler):
    """Its state holds another scheduler, which takes over after two steps."""

    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 2:
            self.after.step()
        return [group["lr"] for group in self.optimizer.param_groups]


# Each takes an optimizer and a number that changes its shape.
SCHEDULES = {
    "none": lambda o, n: [],
    "cosine": lambda o, n: [schedules.CosineAnnealingLR(o, T_max=4 * n)],
    "milestones": lambda o, n: [schedules.MultiStepLR(o, [n, 3 * n], 1 / n)],
    "restarts": lambda o, n: [schedules.CosineAnnealingWarmRestarts(o, n, 2)],
    "function": lambda o, n: [schedules.LambdaLR(o, functools.partial(warm_up, steps=4 * n))],
    "one cycle": lambda o, n: [schedules.OneCycleLR(o, o.defaults["lr"], total_steps=10 * n)],
    "side by side": lambda o, n: [
        schedules.CosineAnnealingLR(o, 5 * n, eta_min=1e-4),
        schedules.StepLR(o, n, 0.5),
    ],
    "sequence": lambda o, n: [
        schedules.SequentialLR(
            o, [schedules.LinearLR(o, total_iters=n), schedules.CosineAnnealingLR(o, 9)], [n]
        )
    ],
    "chain": lambda o, n: [
        schedules.ChainedScheduler([schedules.StepLR(o, n), schedules.ExponentialLR(o, 0.9)])
    ],
    "holder": lambda o, n: [Holder(o, schedules.StepLR(o, n, 0.5))],
    "plateau": lambda o, n: [schedules.ReduceLROnPlateau(o, factor=0.5, patience=n - 1)],
    "plateau and decay": lambda o, n: [
        schedules.ExponentialLR(o, 0.9),
        schedules.ReduceLROnPlateau(o, factor=0.5, patience=n - 1),
    ],
}
BY_STEPS = [name for name in SCHEDULES if "plateau" not in name]


class Script:
    """A tiny training, as a new process would build it."""

    def __init__(self, schedule="none", n=2, lr=0.1, **settings):
        self.weight = torch.ones(2, requires_grad=True)
        self.optimizer = torch.optim.AdamW([self.weight], lr=lr, **settings)
        self.schedulers = SCHEDULES[schedule](self.optimizer, n)

    def group(self):
        return {k: v for k, v in self.optimizer.param_groups[0].items() if k != "params"}

    def register(self, run):
        run.register(w={"w": self.weight}, optimizer=self.optimizer, schedulers=self.schedulers)
        return self

    def train(self, steps):
        for _ in range(steps):
            self.weight.grad = self.weight.detach().sin()
            self.optimizer.step()
            self.optimizer.zero_grad()
            for scheduler in self.schedulers:
                scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))
        return self

    @property
    def lr(self):
        return self.group()["lr"]

    def state(self):
        moments = {k: v.tolist() for k, v in self.optimizer.state[self.weight].items()}
        return self.weight.tolist(), moments


@pytest.fixture
def session(init):
    """Run a script from its last checkpoint for some steps, and save."""

    def session(script, steps=0, new=True, **arguments):
        with init(**arguments) as run:
            script.register(run)
            step = run.restore(new_hyperparameters=new)
            if steps:
                script.train(steps)
                run.checkpoint(step + steps)
        return script

    return session


def replaced(store, run_id="r"):
    query = """select coalesce((payload ->> 'new_hyperparameters')::boolean, false) from events
        where type = 'restored' and run_id = ? order by attempt, seq"""
    return store.sql(query, [run_id]).to_series().to_list()


@pytest.mark.parametrize("change", [{"lr": 0.001}, {"n": 3}], ids=str)
@pytest.mark.parametrize("schedule", BY_STEPS)
def test_the_schedule_is_the_scripts_and_the_moments_the_checkpoints(session, schedule, change):
    parent = session(Script(schedule), 5)
    script, expected = session(Script(schedule, **change)), Script(schedule, **change).train(5)
    assert script.state() == parent.state()
    for _ in range(5):
        assert script.group() == expected.group()
        script.train(1), expected.train(1)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_restarts_of_a_fork_stay_exact(checking, session, store, schedule):
    session(Script(schedule), 5, id="parent")
    parent, build = store.run("parent").checkpoint(), lambda: Script(schedule, 3, 0.001)
    unbroken = session(build(), 9, id="unbroken", fork=parent)
    for steps in (0, 5, 4):
        broken = session(build(), steps, fork=parent)
    assert (broken.state(), broken.group()) == (unbroken.state(), unbroken.group())
    assert broken.lr < 0.0011
    if schedule == "plateau and decay":
        assert replaced(store) == [True, True, False]


def test_a_plateau_keeps_its_progress_and_its_reductions_unless_the_rate_changes(session):
    parent = session(Script("plateau"), 4)
    assert parent.lr == 0.05
    script = session(Script("plateau", n=5, weight_decay=0.5, betas=(0.5, 0.6)))
    (plateau,) = script.schedulers
    assert (plateau.patience, plateau.best, plateau.num_bad_epochs) == (4, 1, 1)
    assert script.group() == parent.group() | {"weight_decay": 0.5, "betas": (0.5, 0.6)}
    script = session(Script("plateau", lr=0.001))
    assert (script.lr, script.schedulers[0].get_last_lr()) == (0.001, [0.001])
    assert script.schedulers[0].num_bad_epochs == 1


def test_another_kind_of_scheduler_or_none_takes_over(session):
    session(Script("chain"), 5)
    assert session(Script("cosine")).lr == Script("cosine").train(5).lr
    with runstore.init(id="r", quiet=True, capture=False) as run:
        run.register(optimizer=(script := Script()).optimizer)
        with pytest.warns(RunstoreWarning, match="not registered"):
            run.restore(new_hyperparameters=True)
    assert script.lr == 0.1


class Wrapper:
    def __init__(self, script):
        self.optimizer, (self.scheduler,) = script.optimizer, script.schedulers

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])


def test_optimizers_in_containers_and_wrappers_change_each_by_itself(init):
    for lr in (0.1, 0.001):
        changed, same = Script("cosine", lr=lr), Script("plateau")
        with init() as run:
            run.register(parts={"g": [Wrapper(changed)], "d": Wrapper(same)})
            if not run.restore(new_hyperparameters=True):
                changed.train(5), same.train(5)
                run.checkpoint(5)
    assert (changed.lr, same.lr) == (Script("cosine", lr=0.001).train(5).lr, 0.025)


@pytest.mark.parametrize("schedule", ["none", "cosine", "plateau"])
def test_without_the_argument_it_warns_until_the_argument_is_given(session, schedule):
    expected = session(Script(schedule), 5).train(2)
    for _ in range(2):
        with pytest.warns(RunstoreWarning, match=r"lr from 0.1 to 0.001, .*new_hyperparameters="):
            script = session(Script(schedule, lr=0.001), 1, new=False)
    assert script.state() == expected.state()
    assert session(Script(schedule, lr=0.001), 1).lr <= 0.001
    session(Script(schedule, lr=0.001), new=False)


def test_a_script_that_sets_its_own_rates_is_neither_warned_nor_changed(init, session, store):
    with init() as run:
        script = Script().register(run)
        for step in (1, 2):
            script.optimizer.param_groups[0].update(lr=step / 7, weight_decay=step / 9)
            script.train(1)
            run.checkpoint(step)
        run.restore(rewind_to=1)
    assert session(Script(), new=False).lr == session(Script()).lr == 1 / 7
    assert replaced(store) == [False] * 3


def test_a_rate_that_was_set_after_an_earlier_restore_is_no_cause_for_a_warning(init, session):
    session(Script(), 2)
    with init() as run:
        script = Script().register(run)
        run.restore()
        script.optimizer.param_groups[0]["lr"] = 0.001
        run.checkpoint(3)
    assert session(Script(lr=0.001), new=False).lr == 0.001


def test_in_one_process_the_argument_can_follow_the_warning_and_a_change_by_hand(init, session):
    session(Script(), 2)
    with init() as run:
        script = Script(lr=0.001).register(run)
        with pytest.warns(RunstoreWarning, match="new_hyperparameters"):
            run.restore()
        run.restore(new_hyperparameters=True)
        assert script.lr == 0.001
        script.train(2).optimizer.param_groups[0]["lr"] = 0.5
        run.restore(rewind_to=2, new_hyperparameters=True)
        assert script.lr == 0.5


def test_a_rate_that_is_set_by_hand_under_a_scheduler_is_not_dropped_in_silence(run):
    script = Script("cosine").register(run).train(2)
    run.checkpoint(2)
    run.restore(new_hyperparameters=True)
    script.train(1).optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(RunstoreWarning, match="set by hand"):
        run.restore(new_hyperparameters=True)


def test_a_checkpoint_with_no_record_of_its_settings_is_judged_by_its_state(session, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Hyperparameters, "to_save", lambda _: {})
        for schedule in ("cosine", "plateau"):
            session(Script(schedule), 5, id=schedule)
    for schedule in ("cosine", "plateau", "plateau"):
        session(Script(schedule), 1, new=False, id=schedule)
    with pytest.warns(RunstoreWarning, match="lr from 0.1 to 0.001"):
        session(Script("cosine", lr=0.001), new=False, id="cosine")
    expected = Script("cosine", 3, 0.001).train(6)
    assert session(Script("cosine", 3, 0.001), id="cosine").group() == expected.group()
    assert session(Script("plateau", lr=0.001), id="plateau").lr == 0.001


def test_a_rate_that_is_a_tensor_stays_one(session):
    session(Script("cosine", lr=torch.tensor(0.1)), 3)
    expected = Script("cosine", lr=torch.tensor(0.001)).train(3)
    assert session(Script("cosine", lr=torch.tensor(0.001))).lr.equal(expected.lr)


def test_the_meters_take_the_argument(init):
    for total, lr in ((2, 0.1), (4, 0.001)):
        with init() as run:
            script = Script(lr=lr).register(run)
            for _ in run.meters(total, checkpoint_every=2, new_hyperparameters=True):
                assert script.train(1).lr == lr


def test_what_it_cannot_do_is_said(init, session, store):
    session(Script("one cycle", n=3), 25)
    with pytest.raises(MismatchError, match="does not reach the checkpoint"):
        session(Script("one cycle", n=2))
    with init(id="plain") as run:
        run.register(state={"lr": 0.1})
        run.checkpoint(1)
        with pytest.warns(RunstoreWarning, match="no torch optimizer is registered"):
            run.restore(new_hyperparameters=True)


def test_a_changed_config_speaks_of_a_restore_only_if_there_is_a_checkpoint(init):
    init(config={"lr": 1}).finish()
    with pytest.warns(RunstoreWarning, match="has changed: lr$"):
        run = init(config={"lr": 2})
    run.checkpoint(1)
    run.finish()
    with pytest.warns(RunstoreWarning, match="has changed: lr. .*new_hyperparameters=True"):
        init(config={"lr": 3})
