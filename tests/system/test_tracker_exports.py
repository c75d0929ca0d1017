"""The clients run offline, in a process that may open no network connection."""

import json
import math
import struct
import zipfile
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from wandb.proto.wandb_internal_pb2 import Record

import runstore
from tests.support import python
from tests.system.offline import FORBID_NETWORK

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
COMMAND = FORBID_NETWORK + "from runstore.cli import main; main()"


@pytest.fixture
def export(monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "WANDB_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("COMET_OFFLINE_DIRECTORY", "comet")
    monkeypatch.delenv("COMET_AUTO_LOG_DISABLE", raising=False)  # it turns off the whole client

    def run(*words, code=0):
        result = python(COMMAND, "export", *words)
        assert result.returncode == code, result.stderr
        return result

    return run


@pytest.fixture
def recorded(init):
    config = {"lr": 0.5, "opt": {"name": "adam"}}
    with init(name="first", config=config, tags=["a"], group="g", notes="n") as run:
        for step, loss in {-1: 9, 0: 0.1 + 1e-12, 7: math.nan, 20: 5}.items():
            run.log({"loss": loss}, step)
        run.rewind(10)
        run.log({"val": 1}, 2)
        run.log({"val": 2}, 2)
        media = {
            "note": "hello",
            "table": runstore.Table([[1, "a"]], ["n", "text"]),
            "picture": runstore.Image(PIXELS, "a caption"),
            "clip": runstore.Animation([PIXELS, 255 - PIXELS]),
            "sound": runstore.Audio(np.arange(8, dtype=np.int16), 8000),
            "weights": runstore.Histogram(np.arange(2000), bins=1025),
            "cloud": runstore.PointCloud(np.eye(3)),
            "array": np.zeros(3),
        }
        run.log(media, 7)
    init(id="second").finish(exit_code=3)


def wandb_log(run_id):
    """The folder of an offline run, and its records. These are small, and lie in one block."""
    (path,) = Path("wandb").glob(f"offline-run-*/run-{run_id}.wandb")
    data, at, records = path.read_bytes(), 7, []
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        assert kind == 1
        records.append(Record.FromString(data[at + 7 : (at := at + 7 + length)]))
    return path.parent, records


def nested(items):
    found = {}
    for item in items:
        *above, last = item.nested_key or [item.key]
        place = found
        for key in above:
            place = place.setdefault(key, {})
        place[last] = json.loads(item.value_json)
    return found


def test_wandbs_offline_log_has_the_runs(recorded, export, store):
    result = export("team/toy", "--to", "wandb")
    assert result.stdout == "Exported 10 records of 2 runs to team/toy.\n"
    assert "array (1), negative steps (1), repeats at one step (1)" in result.stderr
    folder, records = wandb_log("r")
    run = next(record.run for record in records if record.HasField("run"))
    labels = run.entity, run.project, run.display_name, run.run_group, run.notes, list(run.tags)
    assert labels == ("team", "toy", "first", "g", "n", ["a"])
    assert nested(run.config.update).items() >= store.run("r").config.items()
    rows = [nested(record.history.item) for record in records if record.HasField("history")]
    assert [row["_step"] for row in rows] == [0, 2, 7]
    first, second, last = rows
    assert (first["loss"], second["val"], last["note"]) == (0.1 + 1e-12, 2, "hello")
    assert math.isnan(last["loss"])
    assert first["_timestamp"] == store.metrics("loss")["time"][1].timestamp()
    assert (sum(last["weights"]["values"]), last["picture"]["caption"]) == (2000, "a caption")
    files = {k: folder / "files" / v["path"] for k, v in last.items() if "'path'" in str(v)}
    assert {key: file.suffix for key, file in files.items() if file.read_bytes()} == {
        "table": ".json", "picture": ".png", "clip": ".gif", "sound": ".wav", "cloud": ".glb"
    }  # fmt: skip
    assert (np.asarray(PIL.Image.open(files["picture"])) == PIXELS).all()
    assert json.loads(files["table"].read_text())["data"] == [[1, "a"]]
    assert not any(r.HasField("stats") or r.HasField("output_raw") for r in records)
    for run_id, code in (("r", 0), ("second", 1)):
        assert [r.exit.exit_code for r in wandb_log(run_id)[1] if r.HasField("exit")] == [code]


def test_comets_offline_archive_has_the_runs(recorded, export):
    assert export("team/toy", "--to", "comet").stdout.startswith("Exported 13 records of 2 runs")
    archives = {}
    for path in Path("comet").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        archives[b'"first"' in files["messages.json"]] = files
    assert len(archives) == 2
    files = archives[True]
    about = json.loads(files["experiment.json"])
    assert (about["workspace"], about["project_name"], about["tags"]) == ("team", "toy", ["a"])
    messages = [json.loads(line)["payload"] for line in files["messages.json"].splitlines()]
    metrics = [m["metric"] for m in messages if m.get("metric")]
    metrics = [m for m in metrics if m["metricName"] != "process duration"]  # the client's own
    assert [(m["metricName"], m["step"], m["metricValue"]) for m in metrics] == [
        ("loss", -1, 9), ("loss", 0, 0.1 + 1e-12), ("val", 2, 1), ("val", 2, 2), ("loss", 7, "NaN")
    ]  # fmt: skip
    params = {m["param"]["paramName"]: m["param"]["paramValue"] for m in messages if m.get("param")}
    assert params.items() >= {"lr": 0.5, "opt.name": "adam"}.items()
    uploads = {m["file_path"]: m["additional_params"] for m in messages if "file_path" in m}
    assert {about["step"] for about in uploads.values()} == {7}
    content = {a.get("fileName") or a["figName"]: files[path] for path, a in uploads.items()}
    assert b"hello" in content.values()
    assert content["table.csv"] == b"n,text\r\n1,a\r\n"
    starts = {"picture": b"\x89PNG", "clip": b"GIF8", "sound.wav": b"RIFF", "cloud.glb": b"glTF"}
    assert {name: content[name][:4] for name in starts} == starts
    counts = json.loads(content["weights"])["index_values"]
    assert sum(count for _, count in counts) == 2000


@pytest.mark.parametrize(
    ("to", "variable", "value"),
    [("wandb", "WANDB_MODE", "disabled"), ("comet", "COMET_AUTO_LOG_DISABLE", "1")],
)
def test_a_disabled_client_is_no_success(run, export, monkeypatch, to, variable, value):
    monkeypatch.setenv(variable, value)
    assert "disabled" in export("toy", "--to", to, code=1).stderr


@pytest.mark.parametrize(("to", "module"), [("wandb", "wandb"), ("comet", "comet_ml")])
def test_a_missing_client_is_named(run, to, module):
    script = f"import sys; sys.modules[{module!r}] = None; from runstore.cli import main; main()"
    result = python(script, "export", "toy", "--to", to)
    assert f"needs {module}: install runstore with its extra '{to}'" in result.stderr


@pytest.mark.parametrize("to", ["wandb", "comet"])
def test_a_drop_in_is_not_taken_for_the_client(run, store, to):
    script = "import runstore.cli, runstore.compat; runstore.compat.install(); runstore.cli.main()"
    assert "a drop-in stands in" in python(script, "export", "toy", "--to", to).stderr
    assert len(store.runs()) == 1
