import shutil
from pathlib import Path

import pytest
import torch

import runstore
from tests.support import curve
from tests.system.trainings.forking import KILLED, STOPPED, Scripts, points


@pytest.fixture(scope="module")
def script():
    yield (started := Scripts("with_lightning_ranks"))
    started.close()


def state(store, run):
    saved = store.run(run).checkpoint().load()["lightning"]
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


def assert_same_training(store):
    assert points(store, "r") == points(store, "whole")
    torch.testing.assert_close(state(store, "r"), state(store, "whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"every": 2, "data": "workers", "epochs": 2},
        {"every": 2, "data": "generator"},
        {"every": 2, "data": "stateful"},
        {"every": 1, "accumulate_grad_batches": 2, "val_check_interval": 2, "max_steps": 11},
        {"every": 2, "averages": True},
        {"every": 1, "accumulates": True},
        {"every": 2, "ranks": 2, "kind": "zero"},  # DDP, with its optimizer in shards
        {"every": 2, "ranks": 2, "kind": "fsdp1"},
        {"every": 2, "ranks": 2, "kind": "fsdp2", "data": "stateful"},
    ],
    ids=str,
)
def test_a_killed_training_ends_as_an_unbroken_one(script, store, setting):
    script("fit", id="whole", **setting)
    # With `every`, they resume in the first epoch, after an epoch, and in a later one.
    for batch in (3, 7, 9 if "epochs" in setting else 21):
        script("fit", at=batch, ending=KILLED, **setting)
    script("fit", **setting)
    assert_same_training(store)
    assert store.run("r").status == "finished"
    assert not Path("lightning_logs").exists()


def test_saving_does_not_change_what_is_trained(script, store):
    script("fit", id="whole", saves=False)
    script("fit", every=2)
    assert points(store, "r") == points(store, "whole")


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_ranks_resume_on_an_empty_disk_and_keep_the_last_and_best(script, store, tmp_path, kind):
    setting = {"ranks": 2, "kind": kind, "every": 4}
    script("fit", id="whole", epochs=3, **setting)
    setting["remote"] = str(tmp_path / "remote")
    script("fit", max_steps=8, **setting)
    shutil.move(store.path, "lost")
    script("fit", epochs=3, then="test", **setting)
    lost, store = runstore.open("lost"), runstore.open(tmp_path / "remote")
    trained = [
        [p for p in points(s, r) if p[0] == "loss_step"] for s, r in ((store, "r"), (lost, "whole"))
    ]
    assert trained[0] == trained[1]
    torch.testing.assert_close(state(store, "r"), state(lost, "whole"), rtol=0, atol=0)
    kept = runstore.open().sql("select distinct step from checkpoints order by step")
    assert kept["step"].to_list() == [11, 17]
    assert curve("test")[-1][1] == dict(curve("val"))[11], "it has tested the best"
    script("load_the_export")


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_sharded_state_is_restored_on_another_number_of_ranks(script, store, kind):
    script("fit", ranks=2, kind=kind, epochs=1)
    script("fit_and_compare_at_the_start", ranks=3, kind=kind, epochs=2)
    assert store.run("r").checkpoint().step == 9


def test_a_training_that_stopped_early_stays_stopped(script):
    for _ in range(2):
        script("fit", patience=1)
        assert len(curve("val")) == 3


def test_what_is_logged_before_the_ranks_are_known_stays(script, store):
    script("fit", ranks=2, kind="fsdp2", epochs=1, logs_first=True)
    assert curve("first") == [(0, 1)]
    assert state(store, "r")[0]["net.0.weight"].shape == (5, 4)


def test_misuse_gets_a_clear_error(script):
    script("misuse")
    script("fit_sharded_with_the_plugin", ranks=2)


@pytest.mark.parametrize("setting", [{}, {"ranks": 2, "kind": "fsdp2"}], ids=str)
def test_a_stopped_training_saves_at_once_and_ends_as_an_unbroken_one(script, store, setting):
    script("fit", id="whole", epochs=2, **setting)
    for batch in (2, 5):  # the second ends an epoch
        script("fit", at=batch, ending=STOPPED, epochs=2, **setting)
        assert (store.run("r").status, store.run("r").checkpoint().step) == ("interrupted", batch)
    script("fit", epochs=2, **setting)
    assert_same_training(store)
