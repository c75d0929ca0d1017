"""One script on the real package, offline, and on the drop-in."""

import io
import json
import os
import struct
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.system.offline import FORBID_NETWORK

SCRIPTS = Path(__file__).with_name("scripts")
OFFLINE = (
    FORBID_NETWORK + "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)


def launch(folder, words):
    (home := Path(folder).absolute()).mkdir(exist_ok=True)
    names = "HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"
    variables = os.environ | dict.fromkeys(names, str(home)) | {"COMET_DISABLE_AUTO_LOGGING": "1"}
    variables.pop("COMET_AUTO_LOG_DISABLE", None)  # which disables the whole experiment
    command = [sys.executable, *words]
    result = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def real(script, *arguments):
    return launch("real", ["-c", OFFLINE, SCRIPTS / script, *arguments]).stdout


def ours(script, *arguments):
    words = ["-m", "runstore", "exec", "-c", OFFLINE, SCRIPTS / script, *arguments]
    result = launch("ours", words)
    assert "runstore: recording" in result.stderr
    return result


def points(store):
    return sorted(store.sql("select key, step, value from metrics").rows())


def test_the_drop_ins_take_the_arguments_of_the_real_packages():
    *faults, compared = real("signatures.py").splitlines()
    assert (faults, int(compared) > 150) == ([], True)


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) < 7:  # too little of a block for a header
            at += left
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def test_wandb(store):
    assert json.loads(ours("with_wandb.py").stdout) == json.loads(real("with_wandb.py"))
    (log,) = Path("real/wandb").glob("offline-run-*/run-r.wandb")
    rows = [
        {"/".join(item.nested_key or [item.key]): json.loads(item.value_json) for item in items}
        for record in wandb_records(log)
        if (items := record.history.item)
    ]
    numbers, kinds = [], set()
    for row in rows:
        typed = {key.removesuffix("/_type") for key in row if key.endswith("/_type")}
        kinds |= {(key, row["_step"]) for key in typed}
        numbers += [
            (key, row["_step"], value)
            for key, value in row.items()
            if isinstance(value, int | float)
            and not key.startswith(("_", *(f"{name}/" for name in typed)))
        ]
    assert [point for point in points(store) if point[0] != "summary/best"] == sorted(numbers)
    assert set(store.sql("select key, step from media").rows()) == kinds

    run, last, files = store.run("r"), rows[-1], log.with_name("files")
    for key in ("array", "tensor"):
        assert np.array_equal(run.load(key), PIL.Image.open(files / last[f"{key}/path"]))
    for key in ("histogram", "counted"):
        assert run.load(key).counts == last[f"{key}/values"]
        assert run.load(key).edges == last[f"{key}/bins"]
    table = json.loads((files / last["table/path"]).read_text())
    assert (run.load("table").columns, run.load("table").rows) == (table["columns"], table["data"])
    assert run.load("cloud").points.tolist() == json.loads((files / last["cloud/path"]).read_text())
    assert ("out/a.txt" in run.files(), (files / "out/a.txt").exists()) == (True, True)
    assert (run.load("summary/best"), run.load("note"), run.status) == (0.75, "hello", "finished")


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_tensorboard(store, module):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    real("with_tensorboard.py", module), ours("with_tensorboard.py", module)
    run, numbers = store.run(store.runs()["run_id"].item()), []
    events = EventAccumulator("real/logs").Reload()
    for tag in events.Tags()["scalars"]:
        numbers += [(tag, event.step, event.value) for event in events.Scalars(tag)]
    for tag in ("train", "val"):
        (folder,) = Path("real/logs").rglob(f"*{tag}")
        (event,) = EventAccumulator(str(folder)).Reload().Scalars("acc")
        numbers.append((f"acc/{tag}", event.step, event.value))
    assert points(store) == sorted(numbers)
    for tag in ("chw", "hwc", "hw"):
        theirs = PIL.Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string))
        assert np.array_equal(run.load(tag, 4).convert("RGB"), theirs)
    theirs = events.Histograms("weights")[0].histogram_value
    assert run.load("weights", 4).counts == theirs.bucket[1:]
    assert run.load("weights", 4).edges == pytest.approx(theirs.bucket_limit)
    text = events.Tensors("note/text_summary")[0].tensor_proto.string_val
    assert [run.load("note", 4).encode()] == text
    if module == "tensorboardX":
        return
    with wave.open(io.BytesIO(events.Audio("sound")[0].encoded_audio_string)) as file:
        samples = np.frombuffer(file.readframes(80), "<i2") / 32767
        assert run.load("sound", 4).sample_rate == file.getframerate()
    assert run.load("sound", 4).samples == pytest.approx(samples, abs=1e-4)


def test_comet(store):
    assert json.loads(ours("with_comet.py").stdout) == json.loads(real("with_comet.py"))
    with zipfile.ZipFile(next(Path("real/comet").glob("*.zip"))) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    messages = [json.loads(line)["payload"] for line in files["messages.json"].splitlines()]
    numbers, parameters, uploads = [], {}, {}
    for message in messages:
        before = f"{context}_" if (context := message.get("context")) else ""
        if (metric := message.get("metric")) and metric["metricName"] != "process duration":
            numbers.append((before + metric["metricName"], metric["step"], metric["metricValue"]))
        elif (given := message.get("param")) and given["paramName"] != "curr_step":
            parameters[before + given["paramName"]] = given["paramValue"]
        elif kind := message.get("upload_type"):
            uploads[kind] = message["additional_params"]["step"], files[message["file_path"]]
    run = store.run("k" * 32)
    assert (points(store), run.config) == (sorted(numbers), parameters)
    step, picture = uploads["visualization"]
    assert np.array_equal(run.load("picture", step), PIL.Image.open(io.BytesIO(picture)))
    step, text = uploads["text-sample"]
    assert (run.load("text", step), run.files()) == (text.decode(), ["a.txt"])


def test_stable_baselines3_trains_as_it_does_without_a_tracker_and_its_model_is_saved(store):
    import torch
    from stable_baselines3 import PPO

    launch("plain", ["-c", OFFLINE, SCRIPTS / "with_sb3.py", "plain"])
    result = ours("with_sb3.py")
    assert "Warning" not in result.stderr
    assert (said := json.loads(result.stdout)) == json.loads(real("with_sb3.py"))
    run, expected = store.run("r"), torch.load("plain/weights.pt")
    run.export_file("model.zip", "stored.zip")
    for path in ("stored.zip", "ours/models/model.zip"):
        model = PPO.load(path, device="cpu")
        assert model.num_timesteps == 128
        torch.testing.assert_close(model.policy.state_dict(), expected, rtol=0, atol=0)
    torch.testing.assert_close(torch.load("ours/weights.pt"), expected, rtol=0, atol=0)
    assert (said["saves"], run.status) == ([50, 100, 128], "finished")
    assert said["config"].items() <= run.config.items()

    def steps(view, key):
        query = f"select distinct step from {view} where key = ? order by step"
        return store.sql(query, [key])["step"].to_list()

    assert steps("metrics", "time/fps") == [32, 64, 96, 128]
    assert steps("media", "gradients/action_net.weight") == [32, 64, 96, 128]
    assert steps("media", "parameters/action_net.weight") == list(range(3, 128, 4))


def test_the_ranks_of_torchrun_get_the_drop_ins_and_share_a_folders_run(store):
    Path("rank.py").write_text(
        "import os\n"
        "from torch.utils.tensorboard import SummaryWriter\n"
        "SummaryWriter('logs').add_scalar('loss', int(os.environ['RANK']), 0)\n"
    )
    words = ["-m", "runstore", "exec", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    words += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch(".", [*words, "rank.py"])
    assert store.runs().select("name", "status").rows() == [("logs", "finished")]
    assert store.sql("select rank, value from metrics order by rank").rows() == [(0, 0), (1, 1)]


def test_frameworks_log_through_the_drop_ins_as_they_are(store):
    ours("with_frameworks.py")
    found = store.sql("""
        select project, list(value order by metrics.step), any_value(config.lr::double)
        from metrics join runs using (run_id) where key = 'loss' group by run_id, project
    """)
    projects = ["accelerate", "accelerate", "comet", "default", "default", "wandb"]
    assert sorted(found.rows()) == [(project, [0, 1, 2], 0.5) for project in projects]


def test_a_trainer_that_reports_to_wandb_has_one_curve_after_a_resume(store):
    for killed_after in ("6", "-1"):
        ours("trainer_with_wandb.py", killed_after)
    query = """select axis.value from metrics m join metrics axis using (step)
        where m.key = ? and axis.key = 'train/global_step' order by step"""
    assert store.sql(query, ["train/loss"])["value"].to_list() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert store.sql(query, ["eval/loss"])["value"].to_list() == [2, 4, 6, 8]
    assert (axis := store.sql(query, ["train/global_step"])["value"]).is_sorted()
    assert axis.to_list().count(5) == 1
