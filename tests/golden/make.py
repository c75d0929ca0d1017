"""Write a store with all that the current format can hold: `python -m tests.golden.make DIR`.

Do it once for each format, when that is released. The stores beside this file are never changed.
"""

import json
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from msgspec.structs import replace

import runstore
from runstore import events
from runstore.record.capture import provenance
from runstore.storage import host
from runstore.values.state import tensors
from tests.golden.reading import read


def init(run_id, **arguments):
    return runstore.init("golden", id=run_id, quiet=True, **{"capture": False, **arguments})


def state_at(step):
    weights = np.linspace(-1, 1, 1 << 18, dtype=np.float32).round(1) * (step > 0)
    return {
        "large": weights,
        "small": np.arange(6, dtype=np.int16).reshape(2, 3) + step,
        "plain": [step, 2**80, math.inf, "text", b"bytes", (1, None), {3}],
    }


def train(run, until, die_at=None):
    import torch

    torch.manual_seed(0)
    model, state = torch.nn.Linear(2, 1).bfloat16(), state_at(0)
    run.register(model=model, state=state, generator=random.Random(0))
    for step in range(run.restore() + 1, until + 1):
        state.update(state_at(step))
        run.log({"train": {"loss": 1 / step}, "odd": math.nan if step % 2 else -math.inf}, step)
        if step % 2 == 0:
            run.log({"val/acc": [0.5, 0.9, 0.7, 0.6][step // 2 - 1], "note": f"at {step}"}, step)
            run.checkpoint(step)
        if step == die_at:
            os.kill(os.getpid(), signal.SIGKILL)


def log_values(run):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    corners = [[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]
    values = {
        "image": runstore.Image(pixels, "a caption", layout="HWC"),
        "animation": runstore.Animation(np.stack([pixels, 255 - pixels]), layout="NHWC"),
        "histogram": runstore.Histogram([1, 2, 2, math.nan], bins=2),
        "audio": runstore.Audio(np.array([0, 100, -100], np.int16), 8000),
        "table": runstore.Table({"name": ["a", "损失"], "score": [1.5, None]}),
        "mesh": runstore.Mesh(corners, [[0, 1, 2]]),
        "points": runstore.PointCloud(corners, [255, 0, 0]),
        "array": np.eye(2),
    }
    run.log(values, 1)


def killed(run_id, die_at, **arguments):
    def work():
        run = init(run_id, **arguments)
        if run_id == "crashed":
            log_values(run)
            run.checkpoint(0, name="start")
            run.rewind(1)
            run.log({"x": 1.5, "text": "only in the log"}, 2)
            os.kill(os.getpid(), signal.SIGKILL)
        train(run, 8, die_at)

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join()


def write(store):
    config = {"lr": 1e-3, "opt": {"name": "adam", "betas": [0.9, 0.999]}, "limit": math.inf}
    arguments = {"config": config, "maximize": "val/acc", "keep": runstore.Keep(), "tags": ["a"]}
    runstore.prepare("golden", "The main run", id="resumed", group="g", notes="Notes")
    killed("resumed", 5, **arguments)
    with init("resumed", capture=True, **arguments) as run:
        print("A line of output.")
        train(run, 8)
        log_values(run)
        run.config["added"] = True
        run.log_memory("end")
        run.save("train.py")
    with init("resumed", resume="attach") as run:
        run.log({"test/acc": 0.85}, 4)
    with init("fork", fork=store.run("resumed").checkpoint("best")) as run:
        train(run, 6)
        run.rewind(5, keys=["odd"])
    ranks = [init("001234567", rank=rank, world_size=2) for rank in (0, 1)]
    for rank, run in enumerate(ranks):
        run.register(state={"rank": rank})
        run.log({"x": rank}, 1)
        run.checkpoint(1, all_ranks=True, score=1)
    for run, code in zip(ranks, (0, 3), strict=True):
        run.finish(code)
    for run_id, resume in (("deleted", "allow"), ("again", "allow"), ("again", "overwrite")):
        with init(run_id, resume=resume) as run:
            run.log({resume: 1})
    store.delete("deleted")
    Path("old").mkdir()
    Path("old/log.csv").write_text("step,loss\n1,0.5\n2,0.25\n")
    store.import_("old", project="golden")
    store.run("fork").edit(name="Renamed")
    killed("crashed", None)
    copy_into(store)


def copy_into(store):
    """One run as Parquet, as if from a GPU, and one as a log, without its checkpoint."""
    for run_id in ("copied", "light"):
        with mock.patch.object(tensors, "home_of", return_value="cuda:1"):
            train(run := init(run_id, store="elsewhere", keep=runstore.Keep(best=0)), 2)
        if run_id == "copied":
            run.finish()
        store.pull("elsewhere", runs=run_id, checkpoints=run_id == "copied")
    with mock.patch.object(run._recorder, "_compactor"):
        run.finish()
    store.pull("elsewhere", runs="light", checkpoints=False)


def without_paths(event, encode=events.encode):
    is_import = isinstance(event, events.Imported)
    return encode(replace(event, path="/project/log.csv") if is_import else event)


def main(folder):
    (root := folder / "store").mkdir(parents=True)
    os.environ["RUNSTORE_DIR"] = str(root)
    launched = events.Launched(0, ("python", "train.py"), "/project", "3.11.7", "Linux")
    with (
        tempfile.TemporaryDirectory() as project,
        mock.patch.object(events, "encode", without_paths),
        mock.patch.object(host, "name", return_value="node1"),
        mock.patch.object(provenance, "launched", return_value=launched),
        mock.patch.object(provenance, "_packages", return_value={"numpy": np.__version__}),
        mock.patch.object(provenance, "own_script", return_value=Path(project, "train.py")),
    ):
        os.chdir(project)
        Path("train.py").write_text("print('training')\n")
        write(runstore.open(root))
    (root / ".gitignore").unlink()
    (folder / "reads-as.json").write_text(json.dumps(read(root), indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
