import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runstore
from tests.support import blob_files, curve, flip
from tests.system.trainings.forking import KILLED, STOPPED, Scripts, points


@pytest.fixture(scope="module")
def script():
    yield (started := Scripts("with_stored_checkpoints"))
    started.close()


def curves(run):
    rows = points(runstore.open(), run)
    rows = [row for row in rows if not row[0].endswith(("runtime", "per_second"))]
    # After a resume from a folder, this one is added up in another order.
    return [(k, step, round(v, 9) if k == "train/train_loss" else v, r) for k, step, v, r in rows]


def assert_same_weights(one, other):
    torch.testing.assert_close(torch.load(one), torch.load(other), rtol=0, atol=0)


def assert_as_unbroken():
    assert_same_weights("r.pt", "whole.pt")
    assert curves("r") == curves("whole") != []
    verdicts = runstore.open().sql("select verdict from resumes where rank = 0")["verdict"]
    assert "identical" in verdicts
    assert set(verdicts) <= {"identical", "unchecked"}


def saved_steps(store, run="r"):
    return store.sql(f"select step from checkpoints where run_id = '{run}' order by step")[
        "step"
    ].to_list()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_trainer_ends_as_one_that_kept_its_own_folders(script, store, ranks):
    script("train", id="whole", stored=False, ranks=ranks)
    for step in (3, 7, 11) if ranks == 1 else (7,):
        script("train", at=step, ending=KILLED, ranks=ranks)
    script("train", ranks=ranks)
    assert_as_unbroken()
    assert saved_steps(store) == [4, 8, 12]
    assert not list(Path("r").iterdir())
    assert store.runs().select("project", "status").rows() == [("huggingface", "finished")] * 2


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_collator_that_masks_at_random_resumes_in_mid_epoch(script, accumulation):
    settings = {"noisy": True, "gradient_accumulation_steps": accumulation}
    settings["save_steps"] = 4 if accumulation == 2 else 5  # the tenth batch is an epoch's first
    script("train", id="whole", stored=False, **settings)
    for step in (7, 11):
        script("train", at=step, ending=KILLED, **settings)
    script("train", **settings)
    assert_as_unbroken()


def test_the_trainer_goes_on_with_another_number_of_processes(script, store):
    script("train", at=7, ending=KILLED, ranks=2)
    script("train")
    assert store.metrics("train/loss")["attempt"].to_list() == [1, 2, 2, 2]


def test_a_save_at_an_epochs_end_comes_after_that_epochs_evaluation(script):
    settings = {"save_steps": 5, "eval_strategy": "epoch", "eval_on_start": True}
    script("train", id="whole", stored=False, **settings)
    script("train", at=7, ending=KILLED, **settings)
    script("train", **settings)
    assert_as_unbroken()


def test_a_finished_training_that_is_started_again_makes_no_update(script, store):
    script("train")
    shutil.copy("r.pt", "first.pt")
    script("train_and_load")
    assert_same_weights("r.pt", "first.pt")
    assert_same_weights("loaded.pt", "first.pt")
    assert saved_steps(store) == [4, 8, 12]


def test_early_stopping_keeps_its_count_and_the_best_model_is_kept_and_loaded(script, store):
    settings = {"patience": 3, "save_steps": 2, "save_total_limit": 1}
    script("train", id="whole", stored=False, **settings)
    script("train", at=9, ending=KILLED, **settings)
    for _ in range(2):
        script("train", **settings)
        assert_same_weights("r.pt", "whole.pt")
        assert curve("eval/score") == curve("eval/score", "whole")
        assert saved_steps(store) == [4, 10]
    assert store.run("r").checkpoint("best").step == 4


def test_the_trainer_resumes_on_an_empty_disk_from_its_remote(script, root):
    script("train", id="whole")
    script("train", at=7, ending=KILLED, init={"remote": "remote"})
    script("train", init={"remote": "remote", "store": "empty"})
    assert_same_weights("r.pt", "whole.pt")
    losses = runstore.open("remote").metrics("train/loss")
    assert losses.select("step", "value").rows() == curve("train/loss", "whole")
    assert losses["attempt"].to_list() == [1, 2, 2, 2]


def test_the_trainer_falls_back_from_a_damaged_checkpoint(script, root):
    script("train", id="whole", init={"store": "other"})
    script("train", at=5, ending=KILLED)
    before = set(blob_files(root))
    script("train", at=9, ending=KILLED)
    for path in set(blob_files(root)) - before:
        flip(path, 20)
    script("tolerant_train")
    assert_same_weights("r.pt", "whole.pt")


def test_a_folder_is_resumed_from_until_the_store_has_a_checkpoint(script, store):
    script("train", id="whole")
    script("train", at=7, ending=KILLED, stored=False)
    script("train", at=9, ending=KILLED, resume=True)
    script("train", resume=True)
    assert_as_unbroken()
    attempts = store.metrics("train/loss", runs="r")["attempt"].to_list()
    assert attempts == [1, 2, 3, 3]


@pytest.mark.parametrize("stored", [True, False], ids=["in the store", "in folders"])
def test_a_killed_lora_training_with_trl_ends_as_an_unbroken_one(script, store, stored):
    script("fine_tune", id="whole", stored=False)
    script("fine_tune", at=7, ending=KILLED, stored=stored)
    script("fine_tune", stored=stored)
    assert_as_unbroken()
    assert len(curve("train/num_tokens")) >= len(curve("train/mean_token_accuracy")) >= 4
    assert store.runs()["project"].to_list() == ["tuning"] * 2


@pytest.mark.parametrize("first", ["runstore", "transformers.trainer, accelerate"])
def test_the_names_are_known_in_either_order_of_imports(first):
    source = f"""
import sys, {first}
assert "{first}" != "runstore" or not {{"torch", "transformers", "accelerate"}} & set(sys.modules)
import runstore, accelerate
from transformers.integrations import get_reporting_integration_callbacks as chosen
assert "runstore.integrations.transformers" not in sys.modules
assert type(accelerate.tracking.__loader__).__name__ == "SourceFileLoader"
assert hasattr(chosen("runstore")[0](), "run")
assert accelerate.Accelerator(cpu=True, log_with="runstore").log_with == ["runstore"]
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", source], check=True, env=offline)


def test_report_to_gives_way_to_the_scripts_own_callback(script, store):
    script("with_both")
    assert store.runs().select("run_id", "project").rows() == [("r", "mine")]
    assert len(curve("train/loss")) == 1


def test_all_does_not_stand_for_runstore(script):
    script("with_all_trackers")


@pytest.mark.parametrize(
    "case",
    [
        {"because": "DeepSpeed", "kind": "DEEPSPEED"},
        {"because": "save_only_model", "save_only_model": True},
    ],
    ids=lambda case: case["because"],
)
def test_what_cannot_go_into_the_store_is_refused_before_training(script, case):
    script("refused", **case)


@pytest.mark.parametrize(
    "setting", [{}, {"stateful": True}, {"ranks": 2}, {"ranks": 2, "by_name": False}], ids=str
)
def test_a_killed_accelerate_loop_ends_as_an_unbroken_one(script, store, setting):
    script("loop", id="whole", **setting)
    for step in (5,) if "ranks" in setting else (1, 5, 7):
        script("loop", at=step, ending=KILLED, **setting)
    script("loop", **setting)
    assert_as_unbroken()
    assert saved_steps(store) == [10, 12]
    assert store.runs().select("project", "status").rows() == [("toy", "finished")] * 2
    store.run("r").checkpoint().export("exported.pt", only="model")
    assert_same_weights("exported.pt", "whole.pt")


@pytest.mark.parametrize("setting", [{}, {"ranks": 2}, {"stored": False, "resume": True}], ids=str)
def test_a_stopped_trainer_saves_at_once_and_ends_as_an_unbroken_one(script, store, setting):
    setting |= {"eval_strategy": "epoch"}
    script("train", id="whole", **setting | {"resume": None})
    for step, more in ((2, {"resume": None}), (4, {})):  # the second ends an epoch
        script("train", at=step, ending=STOPPED, **setting | more)
        assert store.run("r").status == "interrupted"
    script("train", **setting)
    assert store.sql("select step from resumes where rank = 0")["step"].to_list() == [3, 5]
    assert_same_weights("r.pt", "whole.pt")
    assert curves("r") == curves("whole")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stopped_accelerate_loop_ends_at_its_next_save(script, store, ranks):
    # Keep leaves one more checkpoint if rank 0 saves before the others.
    script("loop", at=4, ending=STOPPED, ranks=ranks, rank_0_last=True)
    assert (store.run("r").status, saved_steps(store)) == ("interrupted", [4, 6])
