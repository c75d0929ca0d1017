"""Registered objects, through a real checkpoint and restore."""

import random
import warnings
from collections import deque

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR, AveragedModel

import runstore


@pytest.fixture
def carry_over(init):
    """Checkpoint some objects in one attempt, and restore others from them in the next."""

    def carry(saved, fresh):
        with init() as run:
            run.register(**saved)
            run.checkpoint(1)
        with init() as run:
            run.register(**fresh)
            assert run.restore() == 1

    return carry


SCHEDULERS = {
    "multistep": lambda o: schedulers.MultiStepLR(o, [2, 5, 5]),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "one-cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "swa": lambda o: SWALR(o, 0.05),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [4]
    ),
}
OPTIMIZERS = ["SGD", "AdamW", "Adafactor", "Adagrad", "ASGD", "NAdam", "RMSprop", "LBFGS"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "scheduler", "dtype"),
    [
        *((name, "multistep", torch.float32) for name in OPTIMIZERS),
        *(("AdamW", name, torch.bfloat16) for name in SCHEDULERS),
    ],
)
def test_real_training_goes_on_bit_for_bit(init, optimizer, scheduler, dtype):
    def build(seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
        model = torch.nn.Sequential(*layers).to(dtype)
        opt = getattr(torch.optim, optimizer)(model.parameters(), lr=0.01)
        scaler, average = torch.amp.GradScaler("cpu"), AveragedModel(model)
        return {"m": model, "o": opt, "s": SCHEDULERS[scheduler](opt), "g": scaler, "a": average}

    def train(objects):
        def loss():
            objects["o"].zero_grad()
            value = objects["m"](torch.randn(8, 3, dtype=dtype)).square().mean()
            value.backward()
            return value

        for _ in range(3):
            value = objects["o"].step(loss).item()
            objects["s"].step(*[value] * (scheduler == "plateau"))
            objects["a"].update_parameters(objects["m"])
        return {name: objects[name].state_dict() for name in "ma"}

    unbroken = build(0)
    train(unbroken)
    with init() as run:
        run.register(**unbroken)
        run.checkpoint(3)
    expected = train(unbroken)

    resumed = build(1)
    with init() as run, warnings.catch_warnings(action="ignore", category=UserWarning):
        run.register(**resumed)
        run.restore()
        torch.testing.assert_close(train(resumed), expected, rtol=0, atol=0)
    assert resumed["s"].get_last_lr() == unbroken["s"].get_last_lr()


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda g: g.gauss()),
        (np.random.default_rng, lambda g: g.random()),
        (np.random.RandomState, lambda g: g.randn()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
        (np.random.MT19937, lambda g: g.random_raw()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g)),
    ],
)
def test_generators_go_on_from_where_they_were(carry_over, make, draw):
    saved, fresh, nested = make(1), make(2), make(3)
    draw(saved)
    carry_over({"g": saved, "d": {"g": saved}}, {"g": fresh, "d": {"g": nested}})
    assert draw(saved) == draw(fresh) == draw(nested)


def test_only_a_restore_sets_the_global_generators(run):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    run.register(state={})
    run.checkpoint(1)
    expected = draw()
    run.load_state("last")
    assert not set(draw()) & set(expected)
    run.restore()
    assert draw() == expected


def test_a_dict_is_restored_in_place_with_all_that_it_holds(carry_over):
    def build(n):
        weights = torch.nn.Parameter(torch.full((2,), n))
        nested = {"array": np.full(2, n), "list": [n] * int(n)}
        return {"n": n, f"only {n}": n, "p": weights, "in": nested, "nets": [torch.nn.Linear(1, 1)]}

    saved, fresh = build(1.0), build(2.0)
    parameter, inner, net = fresh["p"], dict(fresh["in"]), fresh["nets"][0]
    carry_over({"state": saved}, {"state": fresh})
    assert list(fresh) == list(saved)
    assert (fresh["n"], parameter.tolist(), fresh["p"] is parameter) == (1, [1, 1], True)
    assert (inner["array"].tolist(), inner["list"]) == ([1, 1], [1])
    assert net.weight.equal(saved["nets"][0].weight)


@pytest.mark.parametrize(
    "full", [lambda n: np.full(2, n), lambda n: torch.full((2,), n), lambda n: [n] * 2]
)
def test_entries_that_start_as_one_object_are_told_apart(carry_over, full):
    start = full(0.0)
    fresh = {"weights": start, "average": start}
    carry_over({"s": {"weights": full(1.0), "average": full(2.0)}}, {"s": fresh})
    assert (list(fresh["weights"]), list(fresh["average"])) == ([1, 1], [2, 2])


def test_a_copy_of_the_best_weights_does_not_overwrite_the_model(carry_over):
    trained, best, model = (torch.nn.Linear(2, 2) for _ in range(3))
    kept = {"best": model.state_dict()}  # shares the model's memory until there is a best
    carry_over({"m": trained, "k": {"best": best.state_dict()}}, {"m": model, "k": kept})
    assert model.weight.equal(trained.weight)
    assert kept["best"]["weight"].equal(best.weight)


@pytest.mark.parametrize("value", [3, torch.ones(2), "text", (1, 2), torch.nn.Linear])
def test_what_cannot_be_restored_in_place_is_refused_at_register(run, value):
    with pytest.raises(TypeError, match=r"'thing' .* a dict that holds it"):
        run.register(thing=value)


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ({"model": torch.nn.Linear(2, 3)}, r"model does not fit(.|\n)*weight has shape"),
        ({"net": torch.nn.Linear(2, 2)}, "no state for 'net': it holds model"),
        ({}, r"register\(\) before restore\(\)"),
    ],
)
def test_a_failed_restore_names_its_cause_and_changes_no_history(init, objects, cause):
    with init() as run:
        run.register(model=torch.nn.Linear(2, 2), skipped=None)
        run.checkpoint(1)
        run.log({"x": 1}, step=2)
    with init() as run:
        run.register(**objects)
        with pytest.raises(RuntimeError, match=cause):
            run.restore()
    assert len(runstore.open().metrics()) == 1


def test_state_that_was_saved_and_is_not_registered_gets_a_warning(carry_over):
    with pytest.warns(runstore.RunstoreWarning, match="also holds optimizer"):
        carry_over({"model": {}, "optimizer": {}}, {"model": {}})


def test_buffers_are_restored_in_place_and_the_runs_config_is_left_alone(carry_over, init):
    with init(id="other", config={"a": 1}) as other:
        config = other.config
    recent, seen = deque([9], 3), {9}
    carry_over(
        {"s": {"recent": deque([1, 2], 3), "config": config}, "seen": {1}},
        {"s": {"recent": recent, "config": config}, "seen": seen},
    )
    assert (list(recent), seen, config) == ([1, 2], {1}, {"a": 1})


def test_an_objects_state_is_not_put_in_place_of_the_object(carry_over, store):
    with pytest.raises(RuntimeError, match="s held an object with state where it now has NoneType"):
        carry_over({"s": {"ema": torch.nn.Linear(1, 1)}}, {"s": {"ema": None}})
    assert list(store.run("r").checkpoint().load()["s"]["ema"]) == ["weight", "bias"]


def test_plain_state_that_cannot_be_stored_is_refused_at_register(run):
    with pytest.raises(TypeError, match=r"cannot store state\['f'\]"):
        run.register(state={"f": len})
    with pytest.raises(TypeError, match="pass the optimizer"):
        run.register(o=torch.optim.SGD([torch.zeros(1)]).state_dict())


def test_registering_after_the_restore_warns_on_the_first_run_already(run):
    run.restore()
    with pytest.warns(runstore.RunstoreWarning, match="model is registered after restore"):
        run.register(model={})


def test_a_registered_dict_that_training_has_left_behind_gets_a_warning(run):
    params = {"w": np.zeros(1)}
    run.register(params=params)
    run.checkpoint(1)
    params = {"w": params["w"] + 1}
    with pytest.warns(runstore.RunstoreWarning, match="no registered array has changed"):
        run.checkpoint(2)
