import io
import math
import os
import signal
import struct
import subprocess
import sys
import wave
from pathlib import Path

import grpc
import numpy as np
import PIL.Image
import pytest
import tensorboard_data_server
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.data.grpc_provider import GrpcDataProvider, make_stub
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.util.tensor_util import make_ndarray

import runstore
from runstore.interchange.exports import live
from runstore.interchange.exports.request import Exported
from runstore.query.cache.run_cache import RunCache
from tests.support import blob_files, curve, flip, wait_until

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)


class PythonLoader:
    """What `tensorboard --load_fast=false` reads with. It stays open, as a server's does."""

    def __init__(self, run="r"):
        plugins = ("scalars", "text", "images", "audio", "histograms")
        self.loader = EventAccumulator(f"tb/{run}", tensor_size_guidance=dict.fromkeys(plugins, 0))

    def values(self, tag):
        known = self.loader.Reload().Tags()["tensors"]
        found = self.loader.Tensors(tag) if tag in known else []
        return [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in found]

    def tags(self):
        metadata = self.loader.Reload().summary_metadata
        return {tag: found.plugin_data.plugin_name for tag, found in metadata.items()}


class DataServer:
    """What `tensorboard` reads with by default."""

    def __init__(self):
        options = "--logdir=tb --host=127.0.0.1 --port=0 --port-file=port --reload=1"
        command = [tensorboard_data_server.server_binary(), *options.split()]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def ask(self, method, plugin, **options):
        wait_until(lambda: Path("port").exists() and Path("port").read_text().endswith("\n"))
        address = f"127.0.0.1:{Path('port').read_text().strip()}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            call = getattr(GrpcDataProvider(address, make_stub(channel)), method)
            found = call(RequestContext(), experiment_id="", plugin_name=plugin, **options)
        return found.get("r", {})

    def values(self, tag):
        found = self.ask("read_scalars", "scalars", downsample=1000).get(tag, [])
        return [(point.step, point.value) for point in found]


@pytest.fixture
def server():
    yield (started := DataServer())
    started.process.kill()
    started.process.wait()


@pytest.fixture
def start_mirror():
    started = []

    def start(*runs):
        command = [sys.executable, "-m", "runstore", "export", *runs, "tb", "--to=tensorboard"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([*command, "--follow"], **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def look(root, monkeypatch):
    """One look of a mirror in this process."""
    monkeypatch.setattr(live, "REST", 0)
    return live.LiveExport(RunCache(root), Path("tb"), None, None).look


def event_files():
    return sorted(path for path in Path("tb/r").glob("events*") if path.stat().st_size)


def test_both_of_tensorboards_loaders_read_each_kind(init, maybe_compact, server):
    run = init(config={"lr": 0.5, "opt": {"name": "adam"}, "sizes": [1, 2], "amp": True, "x": None})
    values = {
        "loss": 0.25,
        "note": "损失 *is* low",
        "table": runstore.Table([[1, "a|b"]], ["n", "text"]),
        "picture": runstore.Image(PIXELS),
        "depth": PIL.Image.fromarray(np.array([[0.0, 7.5]], np.float32)),
        "clip": runstore.Animation([PIXELS, 255 - PIXELS]),
        "sound": runstore.Audio(np.arange(8, dtype=np.int16), 8000),
        "weights": runstore.Histogram([0, 1, 1, 2], bins=2),
    }
    run.log(values | {"array": np.zeros(3)}, 3)
    store = maybe_compact()
    with pytest.warns(runstore.RunstoreWarning, match=r"TensorBoard: array \(1\)"):
        assert store.export("tb", to="tensorboard") == Exported(("r",), len(values))

    loader = PythonLoader()
    only = {tag: loader.values(tag)[0][1] for tag in values}
    assert loader.loader.Tensors("loss")[0].wall_time == store.metrics()["time"][0].timestamp()
    assert (only["loss"], only["note"]) == (0.25, [values["note"].encode()])
    assert only["table"] == [b"| n | text |\n| --- | --- |\n| 1 | a\\|b |"]
    assert only["weights"] == [[0, 1, 1], [1, 2, 3]]
    pictures = {t: PIL.Image.open(io.BytesIO(only[t][2])) for t in ("picture", "depth", "clip")}
    assert (np.asarray(pictures["picture"]) == PIXELS).all()
    assert np.asarray(pictures["depth"])[0, :, 0].tolist() == [0, 255]
    assert pictures["clip"].n_frames == 2
    with wave.open(io.BytesIO(only["sound"][0])) as sound:
        assert (sound.getframerate(), sound.readframes(8)) == (8000, struct.pack("<8h", *range(8)))
    content = loader.loader.PluginTagToContent("hparams")[hparams.SESSION_START_INFO_TAG]
    found = hparams.parse_session_start_info_plugin_data(content).hparams
    found = {key: getattr(value, value.WhichOneof("kind")) for key, value in found.items()}
    assert found == {"lr": 0.5, "opt.name": "adam", "sizes": "[1,2]", "amp": True, "x": "None"}

    wait_until(lambda: server.values("loss") == [(3, 0.25)])
    assert set(server.ask("list_blob_sequences", "images")) == {"picture", "depth", "clip"}
    assert set(server.ask("list_blob_sequences", "audio")) == {"sound"}
    assert set(server.ask("list_tensors", "text")) == {"note", "table"}
    assert set(server.ask("list_tensors", "histograms")) == {"weights"}
    assert set(server.ask("list_tensors", "hparams")) == {hparams.SESSION_START_INFO_TAG}


def test_odd_numbers_ranks_and_a_key_of_two_kinds_are_all_there(init, store):
    run = init(rank=0, world_size=2)
    run.log({"x": "text first"}, -2)
    for step, number in {9: math.inf, -1: 1e300, 5: math.nan}.items():
        run.log({"x": number, "other": 1}, step)
    init(rank=1, world_size=2).log({"x": 2}, 0)
    store.export("tb", to="tensorboard", keys="x")
    loader = PythonLoader()
    assert loader.tags() == {"x": "scalars", "x/rank1": "scalars", "x/text": "text"}
    assert str(loader.values("x")) == "[(-1, inf), (5, nan), (9, inf)]"


def test_exporting_again_doubles_nothing_and_leaves_other_files(run, store):
    Path("tb/r").mkdir(parents=True)
    (theirs := Path("tb/r/events.out.tfevents.1.host")).touch()
    for step in range(3):
        run.log({"x": step})
        for path in Path("tb/r").iterdir():
            os.utime(path, (0, 0))
        store.export("tb", to="tensorboard")
    assert PythonLoader().values("x") == curve("x")
    assert theirs.exists()
    assert [bool(p.stat().st_size) for p in sorted(Path("tb/r").glob("*.runstore"))] == [0, 1]


def test_a_damaged_picture_or_a_blocked_run_costs_only_itself(init, store, root):
    init(id="a").log({"x": 1})
    init().log({"x": 1, "picture": runstore.Image(PIXELS)})
    (blob,) = blob_files(root, "values")
    flip(blob, 30)
    Path("tb").mkdir()
    Path("tb/a").touch()
    with (
        pytest.warns(runstore.RunstoreWarning, match="'picture' at step 0 is left out"),
        pytest.raises(OSError, match=r"run 'a' was not exported: .*\n1 of 2 runs"),
    ):
        store.export("tb", to="tensorboard")
    assert PythonLoader().tags() == {"x": "scalars"}


def test_a_mirror_follows_a_training_through_a_kill_and_a_resume(spawn, server, start_mirror):
    def train(first, last, value):
        loop = f"for step in range({first}, {last + 1}): run.log(dict(x=step + {value}), step)"
        trainer(loop)

    def all_agree():
        return server.values("x") == watching.values("x") == curve("x")

    following = start_mirror("r")
    trainer = spawn(id="r")
    train(1, 4, 0.5)
    trainer("run.checkpoint(4)")
    wait_until(lambda: any(Path("tb/r").glob("events*")))
    watching = PythonLoader()
    train(5, 9, 0.5)
    wait_until(all_agree)
    trainer.kill()

    trainer = spawn(id="r")
    trainer("run.restore()")
    train(5, 6, 0.25)
    wait_until(all_agree)
    train(7, 7, 0.25)
    trainer("run.finish()")
    assert following.communicate(timeout=60)[0].endswith("Exported 7 records of run r to tb.\n")
    wait_until(all_agree)
    assert PythonLoader().values("x") == curve("x")
    assert len(curve("x")) == 7


def test_training_goes_on_when_its_mirror_dies_and_a_new_one_catches_up(run, start_mirror):
    run.log({"x": 0})
    for number, ending in enumerate((signal.SIGKILL, signal.SIGINT), start=1):
        following = start_mirror()
        wait_until(lambda: any(Path("tb/r").glob("events*")))
        wait_until(lambda: len(PythonLoader().values("x")) == number)  # noqa: B023
        following.send_signal(ending)
        assert "Traceback" not in following.communicate(timeout=60)[0]
        run.log({"x": number})
    assert len(curve("x")) == 3


def test_a_mirror_appends_unless_something_is_superseded_or_goes_back(init, store, look):
    def rewrites():
        before = event_files()
        look()
        assert watching.values("x") == PythonLoader().values("x") == curve("x")
        assert len(event_files()) == 1
        return event_files() != before

    run = init()
    run.log({"x": 1}, 1)
    look()
    watching = PythonLoader()
    assert watching.values("x") == [(1, 1)]
    run.log({"x": 3, "note": "hello"}, 3)
    store.compact()
    run.log({"x": 4}, 4)
    assert not rewrites()
    assert watching.values("note") == [(3, [b"hello"])]
    run.log({"x": 2}, 2)
    assert rewrites()
    run.finish()
    run = init()
    run.log({"x": 40}, 4)
    assert rewrites()
    run.rewind(2)
    assert rewrites()
    run.finish()
    init(resume="overwrite").log({"x": 7, "y": 7}, 9)
    assert rewrites()
    store.export("tb", to="tensorboard")
    init(resume="attach").log({"x": 8}, 10)
    assert rewrites()


def test_a_mirror_follows_a_correction(run, store, look):
    run.log({"old": 1, "junk": 1}, 1)
    look()
    store.run("r").edit(keys={"old": "new", "junk": None})
    for step in (2, 3):
        run.log({"old": step, "junk": 1}, step)
        look()
    assert PythonLoader().tags() == {"new": "scalars"}
    assert PythonLoader().values("new") == [(1, 1), (2, 2), (3, 3)]


def test_a_mirror_that_cannot_write_says_so_once_and_recovers(run, look):
    run.log({"x": 0})
    Path("tb/r").touch()
    with pytest.warns(runstore.RunstoreWarning, match="will retry"):
        look()
    look()
    Path("tb/r").unlink()
    look()
    assert PythonLoader().values("x") == [(0, 0)]
