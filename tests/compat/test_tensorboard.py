import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from runstore import RunstoreWarning
from runstore.compat import tensorboardx
from runstore.compat.tensorboard import SummaryWriter
from tests.support import curve

WRITER = "from runstore.compat.tensorboard import SummaryWriter; writer = SummaryWriter(folder)"


def only(store):
    return store.run(store.runs()["run_id"].item())


def write(folder, steps, value, **arguments):
    with SummaryWriter(folder, **arguments) as writer:
        for step in steps:
            writer.add_scalar("loss", value, step)


def test_the_same_folder_continues_the_run_and_purge_step_cuts_its_tail(store, spawn, tmp_path):
    job = spawn()
    job(WRITER, folder=tmp_path / "logs/a")
    job("for step in range(6): writer.add_scalar('loss', 1, step)")
    job.kill()
    write("logs/a/", [4], 2)
    assert sorted(curve("loss", None)) == [(0, 1), (1, 1), (2, 1), (3, 1), (4, 2), (5, 1)]
    write(Path("logs/../logs/a"), [3], 3, purge_step=2)
    assert curve("loss", None) == [(0, 1), (1, 1), (3, 3)]
    assert store.runs().select("name", "status", "attempts").rows() == [("logs/a", "finished", 3)]


def test_a_folder_that_was_deleted_or_copied_is_another_run(store):
    write("a", [0], 1)
    shutil.copytree("a", "copy")
    write("copy", [0], 2, purge_step=0)
    shutil.rmtree("a")
    write("a", [0], 3)
    assert sorted(curve("loss", None)) == [(0, 1), (0, 2), (0, 3)]
    assert len(store.runs()) == 3


def test_a_project_that_is_moved_with_its_store_continues(monkeypatch):
    monkeypatch.delenv("RUNSTORE_DIR")
    Path("here").mkdir()
    with monkeypatch.context() as inside:
        inside.chdir("here")
        write("logs", [0], 1)
    monkeypatch.chdir(Path("here").rename("there"))
    write("logs", [0], 2)
    assert curve("loss", None) == [(0, 2)]


def test_a_folder_that_is_an_address_is_one_run_and_makes_no_files(store, tmp_path):
    write("s3://bucket/logs", [0], 1)
    write("s3://bucket/logs", [1], 2)
    assert store.runs()["name"].to_list() == ["s3://bucket/logs"]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_writers_share_a_run_until_the_last_closes_and_one_that_is_closed_opens_again(store):
    first, second = SummaryWriter("logs"), SummaryWriter("logs")
    first.add_scalar("loss", 1, 0)
    first.close()
    first.close()
    second.add_scalar("loss", 2, 0)
    assert only(store).status == "running"
    second.close()
    assert only(store).status == "finished"
    first.add_scalar("loss", 3, 1)
    assert curve("loss", None) == [(0, 1), (0, 2), (1, 3)]


@pytest.mark.parametrize("launched", [True, False])
def test_processes_that_start_at_once_on_one_folder_are_ranks_of_one_run(
    store, spawn, tmp_path, launched
):
    jobs = [spawn() for _ in range(3)]
    for rank, job in enumerate(jobs):
        variables = {"RANK": str(rank), "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}
        job("import os; os.environ.update(given)", given=variables if launched else {})
    for job in jobs:
        job.start(WRITER, folder=tmp_path / "logs")
    for job in jobs:
        job.result()
    for value, job in enumerate(jobs):
        job("writer.add_scalar('loss', value, 0); writer.close()", value=value)
    ranks, values = store.sql("select rank, value from metrics order by value")
    assert (sorted(ranks), list(values), only(store).status) == ([0, 1, 2], [0, 1, 2], "finished")
    assert not launched or list(ranks) == [0, 1, 2]


def test_a_rank_with_a_folder_of_its_own_has_a_whole_run(store, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    write("logs/rank1", [0], 1)
    assert store.runs().select("name", "status").rows() == [("logs/rank1", "finished")]
    assert only(store).results() == {"loss": 1}


def test_hparams_are_the_config_and_other_values_make_a_run_of_their_own(store):
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 1, 9)
        writer.add_hparams({"lr": 1}, {"acc": 10})
        writer.add_hparams({"lr": 2}, {"acc": 20})
        writer.add_hparams({"lr": 3}, {"acc": 30}, run_name="third")
        writer.add_hparams({"seed": 0}, {}, run_name=".")
    best = store.best("acc").select("lr", "seed", "value", "step").rows()
    assert best == [(3, None, 30, 0), (2, None, 20, 0), (1, 0, 10, 9)]
    assert store.runs()["name"][-1] == "logs/third"


@pytest.mark.parametrize("run_name", [None, "."])
def test_the_metrics_of_hparams_leave_a_curve_of_their_name_alone(run_name, store):
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 3, 9)
        writer.add_hparams({"lr": 1}, {"loss": 2, "acc": 1}, run_name=run_name)
    assert curve("loss", only(store).id) == [(9, 3)]
    assert only(store).results() == {"loss": 3, "summary/loss": 2, "acc": 1}


def test_each_kind_of_value_is_stored(store):
    grey, writer = np.arange(20, dtype=np.uint8).reshape(4, 5), SummaryWriter()
    writer.add_images("batch", np.stack([grey] * 9)[..., None], dataformats="NHWC")
    writer.add_figure("figure", Figure(figsize=(1, 1), dpi=20))
    writer.add_video("video", np.zeros((1, 6, 3, 4, 5)), fps=2)
    writer.add_audio("audio", np.zeros((1, 8)), sample_rate=8000)
    writer.add_histogram("bins", [1, 2, 2, np.nan], bins=[0, 1.5, 3])
    writer.add_histogram_raw("raw", 1, 4, 3, 7, 21, [2, 1e300], [1, 2])
    writer.add_mesh("mesh", np.eye(3)[None], np.full((1, 3, 3), 200.0), np.array([[[0, 1, 2]]]))
    writer.add_mesh("points", np.zeros((2, 4, 3)))
    found = only(store).results()
    assert (found["batch"].size, found["figure"].size) == ((54, 10), (20, 20))
    assert (len(found["video"].frames), len(found["audio"].samples)) == (6, 8)
    assert (found["bins"].counts, found["raw"].edges) == ([1, 2], [1, 2, 4])
    assert (found["mesh"].colors.max(), len(found["points"].points)) == (200, 8)
    assert Path(writer.get_logdir()).parent == Path("runs")


def test_what_is_not_supported_warns_once_by_name():
    writer = SummaryWriter("logs")
    with pytest.warns(RunstoreWarning, match="SummaryWriter.add_graph is not supported"):
        writer.add_graph(None)
    with pytest.warns(RunstoreWarning, match="walltime"):
        writer.add_scalar("loss", 1, 0, walltime=5)
    writer.add_graph(None)
    writer.add_scalar("loss", 2, 1, walltime=6)
    assert curve("loss", None) == [(0, 1), (1, 2)]


def test_tensorboardx_can_be_told_not_to_write(root, tmp_path):
    with tensorboardx.SummaryWriter(logdir="logs", write_to_disk=False) as writer:
        writer.add_scalar("loss", 1, 0, display_name="Loss")
        writer.add_hparams({"lr": 1}, {"acc": 1}, "named")
    assert list(tmp_path.rglob("*")) == [root]
