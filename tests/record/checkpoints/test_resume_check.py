import math
import random
import sys
import threading
import time
import warnings

import pytest
import torch
from torch import nn

import runstore
from runstore.record.process import accelerators
from tests.support import ours
from tests.training import MISTAKES, train

pytestmark = pytest.mark.usefixtures("checking")

TOLD = {
    "no scheduler": "`scheduler` (LambdaLR) changes in training",
    "no optimizer": "`optimizer` (AdamW) changes in training",
    "no model": "`model` (Sequential) changes in training",
    "no ema": "`ema` (Sequential) changes in training",
    "no batches": "'loss' at step 11 was",
    "no + 1": "at step 10 was",
    "before optimizer": "step 5 was saved before optimizer.step()",
    "before scheduler": "step 5 was saved before scheduler.step()",
    "before evaluation": "'loss' at step 11 was",
    "accumulating": "step 5 was saved while gradients were being accumulated",
}


def resumes(columns="verdict"):
    return runstore.open().sql(f"select {columns} from resumes order by rank, attempt").rows()


def told_by(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return ours(caught)


def attempt(init, values, until=12, rewind_to=None, **arguments):
    with init(**arguments) as run:
        for step in range(run.restore(rewind_to=rewind_to) + 1, until + 1):
            run.log(values(step), step=step)
            if step % 10 == 0:
                run.checkpoint(step)


def test_a_right_loop_is_verified(capsys):
    unbroken, weights = train(id="unbroken")
    unbroken.finish()
    train(until=12)[0].finish()
    run, resumed = train()
    run.finish()
    assert resumed.equal(weights)
    assert resumes("*") == [("r", 2, 0, 10, "identical", 4, None, None, None, None)]
    assert "the resume from step 10 is verified: 4 numbers" in capsys.readouterr().err


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_usual_mistake_is_told(mistake):
    told = told_by(lambda: [train(mistake, until)[0].finish() for until in (12, 13)])
    assert any(TOLD[mistake] in message for message in told), told
    differs = any("the resume from step 10 is not exact" in message for message in told)
    assert differs == (mistake not in ("no ema", "accumulating"))
    assert resumes() == [("differs" if differs else "identical",)]


def test_it_can_be_turned_off_and_the_view_still_knows(monkeypatch):
    train("no optimizer", 12, check_resume=False)[0].finish()
    monkeypatch.setenv("RUNSTORE_CHECK_RESUME", "0")
    train("no optimizer")[0].finish()
    assert resumes("verdict, first_step, key") == [("differs", 11, "lr")]


def test_the_warning_comes_from_the_call_and_loses_nothing(init, store):
    attempt(init, lambda step: {"a": 1.0, "loss": step / 8})
    run = init()
    run.restore()
    with pytest.raises(
        runstore.RunstoreWarning, match=r"'loss' at step 11 was 1.375, and is now 2"
    ):
        run.log({"a": 1.0, "loss": 2, "note": "kept"}, step=11)
    run.log({"a": 5.0, "loss": 3.0}, step=12)
    assert store.run("r").results() == {"a": 5, "loss": 3, "note": "kept"}
    assert resumes("compared, first_step, key, before, after") == [(2, 11, "loss", 1.375, 2)]


def test_a_resume_is_compared_with_the_unbroken_training_and_not_with_another_resume(init):
    attempt(init, lambda step: {"loss": 1.0})
    for _ in range(2):
        with pytest.warns(runstore.RunstoreWarning, match="was 1, and is now 2"):
            attempt(init, lambda step: {"loss": 2.0})
    assert resumes("attempt, verdict") == [(2, "differs"), (3, "differs")]


def test_a_loop_that_starts_early_is_told_after_a_preemption_too():
    train("no + 1", until=10)[0].finish()
    with pytest.warns(runstore.RunstoreWarning, match=r"go on from restore\(\) \+ 1"):
        train("no + 1")


def test_nothing_logged_twice_is_unchecked(init):
    attempt(init, lambda step: {"loss": random.random()}, until=10)
    attempt(init, lambda step: {"loss": random.random()})
    assert resumes("verdict, compared") == [("unchecked", 0)]


def test_the_view_follows_an_open_run_and_a_kill(spawn, store):
    first = spawn(id="r")
    first("run.checkpoint(1); [run.log({'x': 1 / n}, step=n) for n in (2, 3, 4)]")
    first.kill()
    second, query = spawn(id="r"), "select verdict, compared from resumes"
    second("run.restore()")
    assert store.sql(query).rows() == [("unchecked", 0)]
    second("run.log({'x': 1 / 2}, step=2)")
    assert store.sql(query).rows() == [("identical", 1)]
    store.compact()
    second("run.log({'x': 1.0}, step=3)")
    assert store.sql(query).rows() == [("differs", 2)]


def test_repeats_other_axes_and_nan_pair_up(init):
    for _ in range(2):
        with init() as run:
            for step in range(run.restore() + 1, 14):
                for batch in range(3):
                    run.log({"loss": batch / step, "scale": math.nan}, step=step)
                run.log({"by_epoch": step}, step=step // 4)
                if step == 10:
                    run.checkpoint(step)
    assert resumes("verdict, compared") == [("identical", 3 * 7)]


def test_a_rewind_to_a_checkpoint_of_the_scripts_own_is_checked(init):
    def go(start, loss):
        with init() as run:
            run.rewind(start)
            for step in range(start + 1, 13):
                run.log({"loss": loss}, step=step)

    go(0, 1.0)
    go(10, 1.0)
    with pytest.warns(runstore.RunstoreWarning, match="an object that is not saved"):
        go(10, 2.0)
    assert resumes("step, verdict") == [(10, "identical"), (10, "differs")]


def test_times_speeds_and_memory_are_no_alarm(init):
    def values(step):
        return {"loss": 1 / step} | {k: random.random() for k in ("dt", "tok/s", "gpu/mem_gb")}

    attempt(init, values)
    attempt(init, values)
    assert resumes("verdict, compared") == [("identical", 2)]


def test_noise_on_a_gpu_is_no_alarm(init, monkeypatch):
    monkeypatch.setattr(accelerators, "in_use", lambda: True)
    attempt(init, lambda step: {"loss": 1.0})
    attempt(init, lambda step: {"loss": 1.001})
    assert resumes("verdict, first_step, before, after") == [("close", 11, 1, 1.001)]


def test_another_config_is_no_alarm(init, capsys):
    attempt(init, lambda step: {"loss": 1.0}, config={"lr": 1})
    told = told_by(lambda: attempt(init, lambda step: {"loss": 2.0}, config={"lr": 2}, quiet=False))
    assert not any("not exact" in message for message in told)
    assert "is not checked, because of changes to lr" in capsys.readouterr().err
    assert resumes() == [("unchecked",)]


def test_another_world_size_is_no_alarm(init):
    attempt(init, lambda step: {"loss": 1.0})
    attempt(init, lambda step: {"loss": 2.0}, rank=0, world_size=2)
    assert resumes() == [("unchecked",)]


def test_a_config_that_training_updates_or_that_asks_to_resume_hides_nothing(init):
    with init(config={"epoch": 0, "resume": False}) as run:
        run.checkpoint(1)
        run.config.epoch = 1
        run.log({"loss": 1.0}, step=2)
    told = told_by(
        lambda: attempt(init, lambda step: {"loss": 2.0}, config={"epoch": 0, "resume": True})
    )
    assert any("not exact" in message for message in told)


def test_log_is_left_alone_after_the_overlap(init):
    attempt(init, lambda step: {"loss": 1.0})
    run = init()
    run.restore()
    for step in (11, 12):
        assert run._logger._log_quickly != run._logger._log_numbers
        run.log({"loss": 1.0}, step=step)
    assert run._logger._log_quickly == run._logger._log_numbers


class Saves:
    """Has the state of objects that are not registered themselves."""

    def __init__(self, *objects):
        self.state_dict = lambda: [each.state_dict() for each in objects]
        self.load_state_dict = lambda state: None


def tiny(optimizer=torch.optim.Adam):
    model = nn.Linear(2, 2)
    optimizer = optimizer(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)


@pytest.mark.parametrize("to_none", [True, False])
def test_a_gan_that_is_saved_through_state_dicts_is_no_alarm(run, to_none):
    maker, critic = tiny(), tiny()
    run.register(every=Saves(*maker, *critic))
    for step in range(run.restore() + 1, 6):
        for _, optimizer, scheduler in (critic, maker):  # the second leaves gradients in the first
            optimizer.zero_grad(to_none)
            critic[0](maker[0](torch.randn(2))).sum().backward()
            optimizer.step()
            scheduler.step()
        run.checkpoint(step)
    run.finish()
    assert not any(each._backward_hooks for each in critic[0].parameters())
    assert not critic[1]._optimizer_step_post_hooks


def test_a_closure_and_a_teacher_that_is_loaded_late_are_no_alarm(run):
    (model, optimizer, _), teacher = tiny(torch.optim.LBFGS), nn.Linear(2, 2)
    run.register(model=model, optimizer=optimizer)
    run.restore()
    teacher.reset_parameters()

    def closure():
        optimizer.zero_grad(set_to_none=False)
        (loss := (model(torch.ones(2)) - 9).pow(4).sum()).backward()
        return loss

    for step in range(1, 5):
        optimizer.step(closure)
        assert run.checkpoint(step)


def test_the_second_of_two_schedulers_is_missed_by_name(run):
    (a, first, kept), (b, second, forgotten) = tiny(), tiny()
    run.register(objects=[a, b, first, second, kept])
    run.restore()

    def steps():
        for step in (1, 2):
            [each.step() for each in (first, second, kept, forgotten)]
            run.checkpoint(step)

    (told,) = told_by(steps)
    assert told.startswith("runstore: `forgotten` (StepLR) changes")


def test_a_hook_of_the_scripts_own_still_runs(run):
    (model, optimizer, _), calls = tiny(), []
    run.register(model=model, optimizer=optimizer)
    for step in (1, 2, 3):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        run.checkpoint(step)
        optimizer.register_step_post_hook(lambda *_, step=step: calls.append(step))
    assert calls == [1, 1, 2]


def test_the_search_for_modules_spares_a_thread_that_is_filling_a_tuple(init):
    def prefetch():
        while not done.is_set():
            tuple(time.sleep(0) for _ in range(4))

    done, interval = threading.Event(), sys.getswitchinterval()
    (thread := threading.Thread(target=prefetch)).start()
    sys.setswitchinterval(1e-5)
    try:
        with init() as run:
            run.register(model=nn.Linear(1, 1))
            for step in range(run.restore() + 1, 4):
                run.checkpoint(step)
        assert thread.is_alive()
    finally:
        sys.setswitchinterval(interval)
        done.set()
        thread.join()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_registered_dict_that_the_script_replaces_is_told(init, is_replaced):
    def work():
        ema, fixed = {"w": torch.zeros(1)}, {"noise": torch.ones(1)}
        with init() as run:
            run.register(model=nn.Identity(), ema=ema, fixed=fixed, more={"x": torch.ones(1)})
            for step in range(run.restore() + 1, 6):
                if is_replaced:
                    ema = {"w": ema["w"] + 1}
                else:
                    ema.update(w=ema["w"] + 1)
                run.checkpoint(step)

    told = told_by(work)
    assert len(told) == is_replaced
    assert all("no longer has the object that it registered as 'ema'" in each for each in told)


@pytest.mark.parametrize("savers", [1, 2])
def test_a_restore_says_if_some_ranks_did_not_save(init, capsys, savers):
    runs = [init(rank=rank, world_size=2) for rank in range(2)]
    for run in runs[:savers]:
        run.checkpoint(1)
    for run in runs:
        run.finish()
    with init(rank=0, world_size=2, quiet=False) as run:
        assert run.restore() == 1
    assert ("not every rank saved" in capsys.readouterr().err) == (savers == 1)


@pytest.mark.parametrize("is_new", [False, True])
def test_a_loop_that_starts_again_with_trained_objects_and_no_checkpoint_is_told(init, is_new):
    with init() as run:
        run.register(model=(model := {"w": torch.ones(1)}))
        assert told_by(lambda: (run.restore(), run.restore())) == []
        run.log({"loss": 1}, step=3)
        run.register(model=dict(model) if is_new else model)
        told = told_by(run.restore)
    assert ["model stays as it was trained up to step 3" in each for each in told] == (
        [] if is_new else [True]
    )
