import csv
import shutil
from pathlib import Path

import pytest

from tests.support import curve
from tests.system.trainings.forking import ERRORS, KILLED, STOPPED, Scripts, points

TOP_2 = {"monitor": "score", "save_top_k": 2}
FOLDER = Path("lightning_logs/default/r/checkpoints")


@pytest.fixture(scope="module")
def script():
    yield (started := Scripts("with_lightning"))
    started.close()


def kept(store, run="r"):
    query = "select name, step from checkpoints where run_id = ? order by step, name"
    return store.sql(query, [run]).rows()


@pytest.mark.parametrize(
    "setting",
    [
        {"noisy": True},
        {"in_store": False},
        {"two": True},
        {"two": True, "in_store": False},
        {"accumulate_grad_batches": 2, "noisy": True},
        {"saving": {"save_on_train_epoch_end": False}},
        {"saving": {"save_last": "link", "save_top_k": -1}},
        {"ranks": 2},
    ],
    ids=str,
)
def test_a_killed_training_ends_with_the_curves_of_an_unbroken_one(script, store, setting):
    script("fit", id="whole", **setting)
    for batch in (2, 7) if "ranks" in setting else (2, 7, 14):
        script("fit", at=batch, ending=KILLED, **setting)
    script("fit", **setting)
    assert points(store, "r") == points(store, "whole")
    assert len(curve("val")) == 5
    assert store.run("r").status == "finished"
    assert store.sql("select distinct text from texts")["text"].to_list() == ["from rank 0"]
    assert sorted(store.runs()["run_id"]) == ["r", "whole"]


@pytest.mark.parametrize(("saves", "never_logged"), [(3, []), (4, [("loss_epoch", 7)])])
def test_a_kill_right_after_a_save_loses_nothing_that_was_logged(
    script, store, saves, never_logged
):
    """Each epoch saves twice. Lightning logs the epoch's means only after that."""
    script("fit", id="whole", epochs=3)
    script("fit_and_die_after_saving", saves=saves, ending=KILLED)
    script("fit", epochs=3)
    ours, whole = ([p for p in points(store, run) if p[0] != "epoch"] for run in ("r", "whole"))
    assert ours == [point for point in whole if point[:2] not in never_logged]


def test_a_disabled_run_leaves_ordinary_checkpoint_files(script, store):
    script("fit_disabled")
    assert store.runs().is_empty()


def test_the_points_are_those_of_lightnings_own_logger(script, store):
    script("fit", test=True, saving=TOP_2)
    with open("csv/r/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    theirs = [(k, int(r["step"]), float(v), 0) for r in rows for k, v in r.items() if v]
    assert sorted(points(store, "r")) == sorted(point for point in theirs if point[0] != "step")
    assert store.run("r").config == {"lr": 0.01, "noisy": False, "extra": None}


@pytest.mark.parametrize("in_store", [True, False])
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 3}], ids=str)
def test_what_came_after_the_checkpoint_is_superseded_at_once(script, in_store, saving):
    script("fit", at=11, ending=KILLED, in_store=in_store, saving=saving)
    done = 9 if saving else 8
    script("fit", at=done, ending=KILLED, in_store=in_store, saving=saving)
    assert [step for step, _ in curve("loss_step")] == list(range(done))


def test_top_k_and_last_are_kept_and_the_rest_is_freed(script, store):
    script("fit", at=10, ending=KILLED, saving=TOP_2)
    script("fit", saving=TOP_2, test=True)
    names = [("epoch=1-step=8.ckpt", 7), ("epoch=3-step=16.ckpt", 15), ("last.ckpt", 15)]
    assert kept(store) == names
    assert sorted(path.name for path in FOLDER.iterdir()) == [name for name, _ in names]
    assert all(path.stat().st_size < 200 for path in FOLDER.iterdir())
    assert store.gc(dry_run=True).files == 0
    best = store.run("r").checkpoint("best")
    assert (best.load()["lightning"]["global_step"], best.score) == (16, pytest.approx(0.1))
    assert store.run("r").results("best")["epoch"] == 3
    assert curve("test")[0][1] == dict(curve("val"))[15]
    assert len(curve("loss_step")) == 20, "testing the best is no resume"


def test_resuming_from_an_earlier_checkpoint_abandons_the_later(script, store):
    script("fit", saving={"save_top_k": -1})
    script("fit", ckpt=str(FOLDER / "epoch=1-step=8.ckpt"), saving={"save_top_k": -1}, epochs=3)
    assert [step for step, _ in curve("val")] == [3, 7, 11]
    assert store.run("r").checkpoint().step == 11
    script("fit", ckpt=str(FOLDER / "epoch=4-step=20.ckpt"), ending=1)
    assert "names a checkpoint that is gone" in ERRORS.read_text()


def test_an_ordinary_checkpoint_file_still_resumes(script, store):
    script("fit", id="whole")
    script("fit", at=10, ending=KILLED, in_store=False)
    script("fit")
    assert points(store, "r") == points(store, "whole")
    assert ("last.ckpt", 19) in kept(store)


def test_a_project_that_was_moved_resumes(script, tmp_path, monkeypatch):
    script("fit", at=10, ending=KILLED)
    (moved := tmp_path / "moved").mkdir()
    for name in ("store", "lightning_logs"):
        shutil.move(name, moved)
    monkeypatch.chdir(moved)
    monkeypatch.setenv("RUNSTORE_DIR", str(moved / "store"))
    script("fit", at=8, ending=KILLED)
    assert len(curve("loss_step")) == 8


def test_a_stale_copy_is_refused_and_never_loads_other_weights(script):
    script("fit", epochs=1)
    shutil.copy(FOLDER / "last.ckpt", "early.ckpt")
    script("fit", epochs=2)
    script("fit", ckpt="early.ckpt", ending=1)
    assert "early.ckpt is a copy of last.ckpt" in ERRORS.read_text()


def test_a_forgotten_ckpt_path_costs_no_checkpoint(script, store):
    script("fit")
    before = kept(store)
    script("fit_forgetting_to_resume")
    assert set(before) < set(kept(store))


@pytest.mark.parametrize(
    ("by", "code", "status"),
    [("error", 1, "failed"), ("SIGINT", 1, "interrupted"), ("SIGTERM", 0, "interrupted")],
)
def test_the_status_says_how_training_ended(script, store, by, code, status):
    script("fit", at=5, by=by, ending=code)
    assert store.run("r").status == status


def test_hyperparameters_that_need_pickle_are_left_out(script, store):
    script("fit_with_odd_hyperparameters")
    assert store.run("r").results()["after"] == 1


def test_a_cell_can_be_run_again(script):
    script("fit_twice_as_in_a_notebook")
    assert [step for step, _ in curve("loss_step")] == list(range(20))


def test_the_parent_of_spawned_ranks_does_not_open_the_run(script, store):
    script("hand_over_as_ddp_spawn_does")
    assert store.runs().is_empty()


def test_misuse_gets_a_clear_error(script):
    script("misuse")


@pytest.mark.parametrize("in_store", [True, False])
def test_a_stopped_training_leaves_the_last_checkpoint_file(script, store, in_store):
    setting = {"in_store": in_store, "epochs": 2, "saving": {"save_last": None}}
    script("fit", at=5, ending=STOPPED, **setting)
    assert store.run("r").status == "interrupted"
    script("fit", **setting)
    assert store.sql("select step from resumes").item() == 5
