import re
import weakref

import jax.numpy as jnp
import pytest
import torch

from tests.support import curve


def test_weighted_means_are_logged_printed_and_reset(init, capsys):
    meters = init(quiet=False).meters(12, log_every=5)
    for step in meters:
        meters.add(
            {"train": {"loss": torch.tensor(float(step)), "top1_acc": step % 2}}, weight=step
        )
        meters.add({"lr": jnp.ones(1), "val/loss": 2 if step == 3 else None})
    assert curve("train/loss") == [(5, 55 / 15), (10, 330 / 40), (12, 265 / 23)]
    assert (curve("val/loss"), curve("lr")[0]) == ([(5, 2)], (5, 1))
    first = re.sub(r"\d:\d\d:\d\d", "T", capsys.readouterr().out.splitlines()[0])
    assert (
        first
        == "step  5/12 | train: loss 3.667 top1_acc 60.0% | lr 1 | val: loss 2 | elapsed T | ETA T"
    )


def test_an_empty_meter_logs_nothing(init, store, capsys):
    assert list(init(quiet=False).meters(4, log_every=2)) == [1, 2, 3, 4]
    assert (len(store.metrics()), len(store.sql("from checkpoints")), capsys.readouterr().out) == (
        0,
        0,
        "",
    )


def test_adding_neither_reads_a_tensor_nor_keeps_its_graph(run):
    meters, source = run.meters(), torch.ones(1, requires_grad=True)
    meters.add({"on a device with no values": torch.ones((), device="meta")}, torch.tensor(2))
    meters.add({"loss": source * 2})
    alive = weakref.ref(source)
    del source
    assert alive() is None


@pytest.mark.parametrize("make", [torch.tensor, jnp.asarray, float])
def test_a_resume_in_mid_window_gives_the_unbroken_values(init, store, make):
    def train(run_id, stop=None):
        with init(id=run_id) as run:
            meters = run.meters(23, log_every=10, checkpoint_every=4)
            for step in meters:
                if step == stop:
                    break
                meters.add({"loss": make(1 / step)}, weight=step / 7)

    train("unbroken")
    for stop in (3, 11, 14, 22, None, None):
        train("r", stop)
    assert curve("loss") == curve("loss", "unbroken")
    assert [step for step, _ in curve("loss")] == [10, 20, 23]
    named = "select step, name from checkpoints where run_id = 'r' and name is not null"
    assert store.sql(named).rows() == [(0, "start"), (23, "final")]


def test_bad_use_is_named_and_adds_nothing(run):
    meters = run.meters(log_every=1)
    for call, kind, cause in [
        (lambda: meters.add({"a": 1, "b": torch.ones(2)}), ValueError, "'b' has shape"),
        (lambda: meters.add({"a": "text"}), TypeError, "'a' must be one number"),
        (lambda: meters.add(1), TypeError, "takes a dict"),
        (meters.end_step, RuntimeError, "call start"),
        (run.meters, RuntimeError, "has its meters already"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    meters.start()
    meters.end_step()
    assert run.last("a") is None
