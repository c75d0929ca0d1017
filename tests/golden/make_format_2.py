"""Write a store with what format 2 adds: `python -m tests.golden.make_format_2 DIR`.

Once that format is released, the store in `format-2` is never changed.
"""

import dataclasses
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import runstore
from runstore import events
from runstore.history.format import store_log
from runstore.history.format.store_events import ViewSaved
from runstore.history.maintenance import compaction, reference_index, tiers
from runstore.history.state import abridging, summaries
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


def log_wide(run, steps):
    for step in steps:
        run.log({"falls": -step, "rises": step}, step)


def write_large_shapes(root):
    """What only large runs and stores get, here with limits that small ones reach."""
    with (
        mock.patch.object(summaries, "MAX_BYTES", 0),
        mock.patch.dict(tiers.SMALL_ROWS, metrics=4),
        init("merged") as run,
    ):
        for first in (1, 3, 5):
            log_wide(run, (first, first + 1))
            compaction.compact(root, "merged")
    with mock.patch.object(abridging, "MAX_SHARDS", 0):
        options = {"world_size": 2, "keep": runstore.Keep(last=1, best=0)}
        ranks = [init("abridged", rank=rank, **options) for rank in (0, 1)]
        for step in (1, 2, 3):
            ranks[0].config["epoch"] = step
            for rank, run in enumerate(ranks):
                run.register(state={"at": [rank, step]})
                run.log({"x": step}, step)
                run.checkpoint(step, all_ranks=True)
        for run in ranks:
            run.finish()
    (process := multiprocessing.get_context("fork").Process(target=die_with_pointers)).start()
    process.join()
    with (
        mock.patch.object(reference_index, "MIN_RUNS", 0),
        init("indexed", keep=runstore.Keep(last=1, best=0)) as run,
    ):
        train(run, "x", [0.25, 0.375])  # the first state is also that of the run "base"
    store_log.append(root, ViewSaved(events.now(), "losses", "find=loss"))


def die_with_pointers():
    """Leave the logs of two ranks, which have back-pointers, and an array with no blob."""
    for rank in (0, 1):
        run = init("pointers", rank=rank, world_size=2)
        run.register(state={"rank": rank})
        run.log({"array": GRID}, 1)
        run.checkpoint(1, all_ranks=True)
        log_wide(run, range(2, 80))
    os.kill(os.getpid(), signal.SIGKILL)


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
        write_large_shapes(root)
    shutil.rmtree(root / "index", ignore_errors=True)
    (root / ".gitignore").unlink()
    (folder / "reads-as.json").write_text(json.dumps(read(root), indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
