"""Real jobs that change their size and layout, and exports that other libraries load."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import HANG, python
from tests.system.trainings.forking import Scripts

TRAININGS = Path(__file__).parent / "trainings"


def assert_is_the_last_jobs(checkpoint):
    state, last = checkpoint.load(), torch.load("last.pt")
    moments = state["optimizer"]["state"]
    flat = {(index, k): v for index, own in moments.items() for k, v in own.items()}
    torch.testing.assert_close(flat | state["model"], last, rtol=0, atol=0)


def test_fsdp_under_torchrun_goes_from_2_to_3_to_1_ranks(store):
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    for number, size in enumerate((2, 3, 1), start=1):
        job = subprocess.run(
            [*command, f"--nproc-per-node={size}", TRAININGS / "resharded.py"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=HANG,
        )
        assert job.returncode == 0, job.stderr
        assert job.stderr.count("the world size was") == (number > 1)
        assert store.sql("select max(step) from checkpoints").item() == 2 * number
    assert store.sql("select step, ranks from checkpoints").rows() == [(6, 1)]
    assert_is_the_last_jobs(store.run("r").checkpoint())


@pytest.fixture(scope="module")
def script():
    yield (started := Scripts("resharded"))
    started.close()


def test_two_dimensional_meshes_restore_from_and_to_any_other(script, store):
    layouts = [
        ("plain", 1),
        ("tensor", 4),
        ("tensor", 4),
        ("hybrid", 4),
        ("tensor", 6),
        ("plain", 1),
    ]
    for number, (layout, ranks) in enumerate(layouts, start=1):
        script("train", layout=layout, ranks=ranks)
        assert store.run("r").checkpoint().step == 2 * number
        assert_is_the_last_jobs(store.run("r").checkpoint())


def test_a_jax_job_goes_from_2_to_3_to_1_processes(store, root):
    for step, size in enumerate((2, 3, 1, 2), start=1):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [sys.executable, TRAININGS / "with_sharded_jax.py"]
        ranks = [
            subprocess.Popen([*command, *map(str, (rank, size, port, step % 2))])
            for rank in range(size)
        ]
        try:
            assert [rank.wait(HANG) for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()
        for array in store.run("r").checkpoint(step).load()["state"].values():
            assert np.array_equal(array, np.arange(144).reshape(12, 12) * step)
    assert json.loads((root / "runstore.json").read_text())["format"] == 2


def test_jax_arrays_of_one_process_come_back_on_their_devices(root):
    done = python(
        """
        import dataclasses, jax, jax.numpy as jnp, runstore
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as Spec

        jax.config.update("jax_num_cpu_devices", 4)

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass(frozen=True)
        class Record:
            rows: list

        def state_of(seed, devices):
            rows, all = (NamedSharding(Mesh(devices, "x"), spec) for spec in (Spec("x"), Spec()))
            return {
                "in": Record([jax.device_put(jnp.arange(8, dtype=jnp.bfloat16) + seed, rows)]),
                "keys": jax.device_put(jax.random.split(jax.random.key(seed), 4), rows),
                "weak": jax.device_put(jnp.asarray(seed + 0.5), all),
                "on the last": jax.device_put(jnp.arange(2) + seed, devices[-1]),
                "anywhere": jnp.arange(2) + seed,
            }

        with runstore.init(capture=False) as run:
            run.register(state=(state := state_of(1, jax.devices())))
            record = state.pop("in")
            run.checkpoint(0)
            print((run.store_path / "runstore.json").read_text())
            state["in"] = record
            run.checkpoint(1)
            state.update(state_of(2, jax.devices()[1:3]))
            run.restore()
        wanted = state_of(1, jax.devices()[1:3])
        for got, same in zip(jax.tree.leaves(state), jax.tree.leaves(wanted), strict=True):
            assert (got == same).all() and got.sharding == same.sharding, (got, same)
            assert (jax.typeof(got), got.committed) == (jax.typeof(same), same.committed), got
        """
    )
    assert done.returncode == 0, done.stderr
    markers = done.stdout, (root / "runstore.json").read_text()
    assert [json.loads(each)["format"] for each in markers] == [1, 2], "only the dataclass needs 2"


@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_the_export_of_a_sharded_model(init, monkeypatch, tied):
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM, LlamaConfig

    from runstore.cli import main
    from tests.record.checkpoints.test_resizing import mesh_of

    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 2, "vocab_size": 31}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)

    def model():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config)

    for rank, run in enumerate([init(rank=rank, world_size=3) for rank in range(3)]):
        with mesh_of(rank, 3) as mesh, run:
            run.register(model=fully_shard(model(), mesh=mesh), other={"a": 1})
            run.checkpoint(1, all_ranks=True)
    config.save_pretrained("out")
    words = (
        "runstore checkpoint export r out --only model --format huggingface --max-file-size 2000"
    )
    monkeypatch.setattr(sys, "argv", words.split())
    with pytest.raises(SystemExit, check=lambda exit: not exit.code):
        main()
    assert len(list(Path("out").glob("*.safetensors"))) > 2
    loaded, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), model().state_dict(), rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
