"""The pages on recording, resuming and clusters."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest

import runstore
from tests.docs.pages import reading
from tests.support import curve


def first_weight(model):
    return model["w"][0]


@pytest.mark.slow
def test_meters(init, model, store, capsys):
    with reading("docs/reference/recording.md", "Meters") as page, init(quiet=False) as run:
        page.python(run=run, model=model, optimizer={}, loss=0.2113, accuracy=0.942, batch=[0, 0])
    assert curve("train/acc") == [(step, pytest.approx(0.942)) for step in range(100, 10_001, 100)]
    assert store.run("r").checkpoint("final").step == 10_000
    printed = "".join(capsys.readouterr())
    assert "step   200/10000 | train: loss 0.2113 acc 94.2% | elapsed 0:" in printed


@pytest.mark.slow
def test_jax_state_in_a_dict(init, store):
    import jax

    def train_step(state):
        return {"params": state["params"] + 1}

    for steps in (2, 3):
        with reading("docs/how-to/resuming.md", "What a checkpoint holds") as page, init() as run:
            given = {"params": jax.numpy.zeros(2), "opt_state": (), "train_step": train_step}
            state = page.python(run=run, jax=jax, steps=steps, **given)["state"]
    assert (state["params"].tolist(), store.run("r").checkpoint().step) == ([3, 3], 3)


@pytest.mark.slow
def test_a_loader_resumes_in_mid_epoch(init, model):
    from torch.utils.data import DataLoader

    for steps in (2, 4):
        with reading("docs/how-to/resuming.md", "Data order") as page, init() as run:
            given = {"runstore": runstore, "run": run, "model": model, "optimizer": {}}
            scope = page.python(
                loader=DataLoader([(n, -n) for n in range(3)]), steps=steps, **given
            )
            run.checkpoint(steps)
    assert (scope["x"].item(), scope["batches"].epoch) == (0, 1)


def test_scoring_the_best_checkpoint(trained, init, model, store):
    trained("r")
    with reading("docs/how-to/resuming.md", "Loading") as page, init() as run:
        run.register(model=model, optimizer={})
        page.python(run=run, model=model, evaluate=first_weight)
    assert store.run("r").results("best")["test/acc"] == 2


@pytest.mark.slow
def test_a_fork(trained, model, store):
    trained("base")
    with reading("docs/how-to/resuming.md", "Forks") as page:
        assert page.python(runstore=runstore, model=model, optimizer={})["start"] == 2
    assert first_weight(model) == 2
    assert curve("val/acc", "tuned") == [(1, 0.5), (2, 0.8)]


@pytest.mark.slow
def test_another_learning_rate(init):
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with init() as run:
        run.register(model=model, optimizer=optimizer)
        model(torch.ones(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.checkpoint(1)
    with reading("docs/how-to/resuming.md", "Another learning rate") as page, init() as run:
        scope = page.python(torch=torch, model=model, run=run)
    assert (scope["start"], scope["optimizer"].param_groups[0]["lr"]) == (1, 0.001)
    moments = [each.state[model.weight]["exp_avg"] for each in (optimizer, scope["optimizer"])]
    assert torch.equal(*moments)


def test_preparing_a_job(store):
    with reading("docs/how-to/clusters.md", "Preparing a job") as page:
        scope = page.python(runstore=runstore, project="p", name="n", config={"lr": 0.1})
    run = store.run(scope["run_id"])
    assert (run.status, run.config, list(run.tags)) == ("queued", {"lr": 0.1}, ["sweep"])


def test_preemption(init, store):
    warned = SimpleNamespace(
        state_dict=lambda: {"w": np.zeros(2)},
        load_state_dict=lambda _: signal.raise_signal(signal.SIGUSR1),
    )
    with init() as run:
        run.register(model=warned)
        run.checkpoint(3)
    (run := init()).register(model=warned)
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        with (
            reading("docs/how-to/clusters.md", "Preemption") as page,
            pytest.raises(SystemExit) as ended,
        ):
            page.python(run=run, steps=10)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ended.value.code == 128 + signal.SIGUSR1
    assert (store.run("r").status, store.run("r").checkpoint().step) == ("interrupted", 4)


def test_stopping_a_run(init, store):
    (run := init(id="a")).exit_if_stopped(1)
    with reading("docs/how-to/clusters.md", "Stopping a run") as page:
        page.command()
    with pytest.raises(SystemExit, match="3"):
        run.exit_if_stopped(2)
    assert (store.run("a").status, store.run("a").checkpoint().step) == ("interrupted", 2)


def test_an_evaluator_beside_the_training(init, model, store):
    (run := init(maximize="val/acc")).register(model={"w": np.full(2, 0.75)})
    run.checkpoint(5)
    with reading("docs/how-to/clusters.md", "An evaluator beside the training") as page:
        given = {"project": "default", "run_id": "r", "evaluate": first_weight}
        page.python(runstore=runstore, model=model, **given)
    assert (store.run("r").status, store.run("r").checkpoint().score) == ("running", 0.75)
