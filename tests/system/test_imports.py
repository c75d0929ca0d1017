"""What each tool writes is imported as its own reader reads it."""

import json
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.interchange.imports.files import SAMPLES, needs_samples

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


def points(store, run):
    query = "select key, step, value, epoch_us(time) from metrics where run_id = ?"
    return sorted(map(repr, store.sql(query, [run]).rows()))


def accumulated(folder):
    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(str(folder), everything).Reload()


def scalars_in(folder, suffix=""):
    theirs = accumulated(folder)
    return [
        repr((tag + suffix, point.step, point.value, round(point.wall_time * 1e6)))
        for tag in theirs.Tags()["scalars"]
        for point in theirs.Scalars(tag)
    ]


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def writer(request):
    return __import__(request.param, fromlist=["SummaryWriter"]).SummaryWriter


def test_a_summary_writer_with_a_restart(store, writer):
    values = np.random.default_rng(0).normal(size=100)
    with writer("a", filename_suffix=".1") as board:
        for step in range(300):
            board.add_scalar("train/loss", 1 / (step + 1), step)
        board.add_scalar("odd", math.nan, 3)
        board.add_image("picture", PIXELS, 1, dataformats="HWC")
        board.add_histogram("weights", values, 2)
        board.add_text("note", "hé", 3)
    with writer("a", purge_step=200, filename_suffix=".2") as board:
        for step in range(200, 250):
            board.add_scalar("train/loss", step, step)
    report = store.import_("a")
    assert (report.notes, report.failures) == ([], [])
    run = store.run(report.runs[0])
    assert points(store, run.id) == sorted(scalars_in("a"))
    assert (len(points(store, run.id)), run.load("note")) == (251, "hé")
    assert np.array_equal(run.load("picture"), PIXELS)
    ours, theirs = run.load("weights"), accumulated("a").Histograms("weights")[0].histogram_value
    assert (
        ours.counts == np.trim_zeros(theirs.bucket) == np.histogram(values, ours.edges)[0].tolist()
    )


def test_add_scalars_and_add_hparams_join_their_run(store, writer):
    hparams = {"lr": 0.1, "layers": 3, "optimizer": "sgd", "decay": True}
    with writer("a") as board:
        for step in range(5):
            board.add_scalar("lr", 0.5, step)
            board.add_scalars("val/loss", {"x": step, "y_z": -step}, step)
        board.add_hparams(hparams, {"best": 1})
    (run,) = store.import_("a").runs
    counts = store.sql("select key, count from summary order by key").rows()
    assert counts == [("best", 1), ("lr", 5), ("val/loss/x", 5), ("val/loss/y_z", 5)]
    (folder,) = Path("a").rglob("*y_z")
    assert set(scalars_in(folder, "/y_z")) < set(points(store, run))
    assert store.run(run).config == hparams


def test_the_trials_of_a_sweep_are_runs(store, writer):
    with writer("a") as board:
        for lr in (1, 2):
            board.add_hparams({"lr": lr}, {"best": lr})
    store.import_("a")
    assert store.best("best").select("value", "lr").rows() == [(2, 2), (1, 1)]


def test_scalars_in_tensors(store):
    from tensorboard.summary import Writer

    board = Writer("a")
    for step in range(200):
        for tag in ("epoch_loss", "lr"):
            board.add_scalar(tag, step / 7 * (tag == "lr"), step)
    board.close()
    theirs = plugin_event_accumulator.EventAccumulator("a", {"tensors": 0}).Reload()
    expected = [
        repr((tag, p.step, make_ndarray(p.tensor_proto).item(), round(p.wall_time * 1e6)))
        for tag in theirs.Tags()["tensors"]
        for p in theirs.Tensors(tag)
    ]
    assert (points(store, store.import_("a").runs[0]), len(expected)) == (sorted(expected), 400)


@needs_samples
@pytest.mark.parametrize("name", ["torch-dup-steps/run_1", "tf1-repeated-steps/validation"])
def test_real_event_files(store, name):
    folder = SAMPLES / "tensorboard" / name
    assert points(store, store.import_(folder).runs[0]) == sorted(scalars_in(folder))


def history_in(path):
    """By W&B's own messages. Its Python package has no reader of the frames around them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, body = path.read_bytes(), 7, b""
    while at < len(data):
        checksum, length, place = struct.unpack_from("<IHB", data, at)
        assert zlib.crc32(data[at + 6 : at + 7 + length]) == checksum
        body, at = body + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if place in (1, 4):
            items, body = Record.FromString(body).history.item, b""
            yield {"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items}


def test_an_offline_wandb_run(store, tmp_path, monkeypatch):
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    labels = {"project": "p", "id": "abc", "name": "n", "group": "g", "tags": ["t"]}
    try:
        theirs = wandb.init(**labels, config={"opt": {"lr": 0.1}})
        theirs.config.update({"seed": 1})
        for step in range(200):
            theirs.log({"m": {"loss": 1 / (step + 1), "nan": math.nan}, "m/big": 2**53 - step})
        picture = Image.fromarray(PIXELS)
        media = {
            "one": wandb.Image(picture, caption="c"),
            "two": [wandb.Image(picture), wandb.Image(picture)],
            "h": wandb.Histogram([1, 2, 3], num_bins=2),
            "table": wandb.Table(columns=["a"], data=[[1]]),
            "cloud": wandb.Object3D(np.ones((2, 3))),
            "page": wandb.Html("<b>x</b>"),
        }
        theirs.log(media, step=500, commit=True)
        theirs.summary["best"] = 3
        theirs.finish(exit_code=2)
    finally:
        wandb.teardown()
    report = store.import_("wandb")
    assert (report.runs, report.failures) == (["abc"], [])
    expected = [
        repr((key, row["_step"], float(value), round(row["_timestamp"] * 1e6)))
        for row in history_in(next(Path("wandb").glob("offline-*/*.wandb")))
        for key, value in row.items()
        if key.startswith("m/")
    ]
    best, *curves = points(store, "abc")
    assert (curves, len(curves), best.startswith("('best', 500, 3.0")) == (
        sorted(expected),
        600,
        True,
    )
    found = store.sql("select project, name, run_group, tags, status, exit_code from runs").row(0)
    assert found == ("p", "n", "g", ["t"], "failed", 2)
    run = store.run("abc")
    assert run.config == {"opt": {"lr": 0.1}, "seed": 1}
    assert np.array_equal(run.load("one"), PIXELS)
    assert (run.load("two").size, run.load("h").counts) == ((10, 2), [1, 2])
    assert (run.load("table").rows, run.load("cloud").points.shape) == ([[1]], (2, 3))
    assert len(store.sql("from files where path like 'media/html/%'")) == 1


@pytest.mark.parametrize("uri", ["{}/mlruns", "sqlite:///{}/mlflow.db"], ids=["files", "sqlite"])
def test_mlflow(store, tmp_path, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    client = MlflowClient(uri.format(tmp_path))
    experiment = client.create_experiment("digits")
    client.delete_run(client.create_run(experiment).info.run_id)
    run = client.create_run(experiment, tags={"kind": "test"}, run_name="first").info.run_id
    config = {"lr": 1e-05, "layers": 3, "code": "007", "decay": True, "opt/name": "sgd"}
    for name, value in config.items():
        client.log_param(run, name, value)
    client.log_text(run, "step,x\n1,2", "notes/a.csv")

    def log_and_compare(values):
        for key, step, value, time in values:
            client.log_metric(run, key, value, 1_700_000_000_000 + time, step)
        report = store.import_(tmp_path)
        assert (report.runs, report.points, report.failures) == ([run], len(values), [])
        theirs = (
            m for k in client.get_run(run).data.metrics for m in client.get_metric_history(run, k)
        )
        expected = [repr((m.key, m.step, m.value, m.timestamp * 1000)) for m in theirs]
        assert points(store, run) == sorted(expected)

    log_and_compare([*(("val/loss", n, 1 / (n + 1), n) for n in range(20)), ("a", 0, math.nan, 5)])
    assert store.run(run).status == "crashed"
    client.set_terminated(run, "KILLED")
    log_and_compare([("a", 0, math.inf, 1), ("a", 0, 2.0, 9), ("b", -1, 0.0, 0)])
    found = store.sql("select project, name, tags, status, attempts from runs").rows()
    assert found == [("digits", "first", ["kind=test"], "interrupted", 1)]
    assert store.run(run).config == config
    assert store.sql("select path, bytes from files").rows() == [("notes/a.csv", 10)]


def test_lightnings_csv_logger(store):
    from lightning.pytorch.loggers import CSVLogger

    logger = CSVLogger("logs")
    logger.log_hyperparams({"lr": 1e-3, "data": Path("x"), "sizes": (1, 2)})
    for step, values in enumerate([{"loss": 1}, {"loss": 2, "acc": 3}]):
        logger.log_metrics(values, step)
        logger.save()
        assert store.import_("logs").points == len(values)
    (run,) = store.runs()["run_id"]
    assert store.runs()["name"].item() == "lightning_logs/version_0"
    assert (store.run(run).config.lr, store.run(run).config.sizes) == (1e-3, [1, 2])
