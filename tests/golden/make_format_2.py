"""Write a store with what format 2 adds: `python -m tests.golden.make_format_2 DIR`.

Once that format is released, the store in `format-2` is never changed.
"""

import dataclasses
import json
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import runstore
from runstore.storage import host
from tests.golden.make import init
from tests.golden.reading import read

GRID = np.arange(16, dtype=np.float32).reshape(4, 4)


@dataclasses.dataclass
class Progress:
    epoch: int
    weights: np.ndarray


def objects(lr):
    """What the run "composites" registers, as its script builds it."""
    import torch

    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr, momentum=0.5)
    return {
        "state": {"progress": Progress(0, np.zeros(2)), "weight": weight},
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    }


def write_composites():
    with init("composites") as run:
        run.register(**(live := objects(1.0)))
        live["state"]["weight"].sum().backward()
        live["optimizer"].step()
        live["scheduler"].step()
        live["optimizer"].zero_grad()
        live["state"]["progress"] = Progress(3, np.array([0.5, 1.5]))
        run.log({"loss": 0.5}, 1)
        run.checkpoint(1)


def train(run, key, scores):
    run.register(model=(model := {"w": np.zeros(2)}))
    for step, score in enumerate(scores, run.restore() + 1):
        model["w"] = np.full(2, score)
        run.log({key: score, "junk": -step, "note": f"at {step}"}, step)
        run.checkpoint(step)


def write_lineage(store):
    """Inputs, alerts, corrections and aliases: in Parquet, in logs, and inherited by a fork."""
    Path("data").mkdir()
    Path("data/labels.csv").write_bytes(b"1,2")
    config = {"lr": 0.1, "opt": {"name": "sgd"}}
    with init("base", config=config, maximize="ac") as run:
        run.use("data")
        train(run, "ac", [0.25, 0.75])
        run.alert("Plateau", "No gain")
    keys = {"ac": "acc", "note": "remark", "junk": None}
    store.run("base").edit(project="moved", config={"opt.name": "adam", "seed": 7}, keys=keys)
    with init("base", config=config, maximize="acc") as run:
        train(run, "acc", [0.5])
    with init("forked", fork=store.run("base").checkpoint("best")) as run:
        run.use("data/labels.csv", name="labels")
        train(run, "ac", [0.875])
    with init("gone") as run:
        train(run, "x", [0.125])
    with init("student") as run:
        run.use(store.run("forked").checkpoint(), name="teacher")
        run.log({"a": 1, "b": 2}, 1)
    moves = [("m/release", "base"), ("trial", "base"), ("m/release", "forked"), ("kept", "gone")]
    for name, run_id in moves:
        store.run(run_id).checkpoint().alias(name)
    store.unalias("trial")
    store.delete("gone")
    store.compact()
    store.gc()
    store.run("student").edit(keys={"a": "b", "b": "a"})


def write_shard(rank, address):
    import jax

    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("host",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("host"))
    grid = jax.make_array_from_callback(GRID.shape, rows, GRID.__getitem__)
    with (
        mock.patch.object(host, "name", return_value="node1"),
        init("sharded", rank=rank, world_size=2) as run,
    ):
        run.register(state={"grid": grid})
        run.log({"x": rank}, 1)
        run.checkpoint(1, all_ranks=True)
    jax.distributed.shutdown()


def main(folder):
    (root := folder / "store").mkdir(parents=True)
    os.environ["RUNSTORE_DIR"] = str(root)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(write_shard, [(0, address), (1, address)], chunksize=1)
    with (
        tempfile.TemporaryDirectory() as project,
        mock.patch.object(host, "name", return_value="node1"),
    ):
        os.chdir(project)
        write_composites()
        write_lineage(runstore.open(root))
    shutil.rmtree(root / "index", ignore_errors=True)
    (root / ".gitignore").unlink()
    (folder / "reads-as.json").write_text(json.dumps(read(root), indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
