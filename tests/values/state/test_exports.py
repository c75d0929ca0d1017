import json
import os
from collections import deque, namedtuple
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from runstore.values.state import tensors
from tests.support import blob_of, flip, weights

Moments = namedtuple("Moments", "mean variance")


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Conv2d(2, 2, 2).bfloat16())
    net[1].weight = net[0].weight
    return net.to(memory_format=torch.channels_last)


@pytest.fixture
def saved(run, store):
    net = tied()
    optimizer = torch.optim.Adam(net.parameters())
    net[0].weight.sum().backward()
    optimizer.step()
    extra = {"moments": Moments(np.arange(3.0), jnp.ones(2, jnp.bfloat16)), "path": Path("a")}
    extra |= {"recent": deque([np.float32(1)]), "big": 2**100}
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    run.register(model=net, optimizer=optimizer, scheduler=scheduler, extra=extra)
    run.checkpoint(1)
    return net, optimizer, store.run("r").checkpoint()


@pytest.mark.parametrize(
    ("name", "load"), [("m.pt", torch.load), ("new/m.safetensors", safetensors.torch.load_file)]
)
def test_one_object_loads_straight_into_a_model(saved, name, load):
    net, _, checkpoint = saved
    checkpoint.export(name, only="model")
    (fresh := tied()).load_state_dict(load(name))
    torch.testing.assert_close(fresh.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_a_whole_checkpoint_loads_with_torchs_defaults(saved):
    _, optimizer, checkpoint = saved
    checkpoint.export("all.pt")
    loaded = torch.load("all.pt")
    torch.testing.assert_close(loaded["optimizer"]["state"], optimizer.state_dict()["state"])
    assert list(loaded["scheduler"]["milestones"].elements()) == [3]
    mean, variance = loaded["extra"].pop("moments")
    assert (mean.tolist(), variance.dtype) == ([0, 1, 2], torch.bfloat16)
    assert loaded["extra"] == {"path": "a", "recent": [1.0], "big": 2**100}


def test_safetensors_has_arrays_by_path_and_the_rest_as_metadata(saved):
    saved[2].export("all.safetensors")
    with safetensors.safe_open("all.safetensors", "pt") as file:
        assert file.get_tensor("extra.moments.mean").tolist() == [0, 1, 2]
        assert file.get_tensor("optimizer.state.0.step").shape == ()
        assert json.loads(file.metadata()["runstore"])["optimizer.param_groups.0.lr"] == 1e-3
    assert os.stat("all.safetensors").st_mode == os.stat("store/runstore.json").st_mode


def test_numpy_state_exports_without_torch_tensors(run, store):
    run.register(params={"w": np.arange(6.0).reshape(2, 3).T})
    run.checkpoint()
    store.run("r").checkpoint().export("p.safetensors")
    assert safetensors.numpy.load_file("p.safetensors")["params.w"].tolist() == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]


@pytest.mark.parametrize(
    ("state", "arguments", "kind", "cause"),
    [
        ({}, ["out.npz"], ValueError, "end it in .pt or .safetensors"),
        ({}, ["out.pt", "stat"], KeyError, "did you mean 'state'"),
        ({"a.b": 1, "a": {"b": 2}}, ["out.safetensors"], ValueError, "both be named 'state.a.b'"),
        ({"a": np.array(["x", "y"])}, ["out.safetensors"], TypeError, "cannot hold"),
    ],
)
def test_a_refused_export_leaves_no_file(run, store, state, arguments, kind, cause):
    run.register(state=state)
    run.checkpoint()
    with pytest.raises(kind, match=cause):
        store.run("r").checkpoint().export(*arguments)
    assert os.listdir() == ["store"]


@pytest.fixture
def layers(run, store):
    """Eight tensors of 1 MiB."""
    run.register(model=(state := {f"w{n}": torch.from_numpy(weights(n)) for n in range(8)}))
    run.checkpoint(1)
    return state, store.run("r").checkpoint()


def test_a_hugging_face_folder_has_files_of_a_bounded_size_and_an_index(layers):
    state, checkpoint = layers
    checkpoint.export("out", format="huggingface", max_file_size=3 << 20)
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    files = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sorted(os.listdir("out")) == [*files, "model.safetensors.index.json"]
    assert index["metadata"] == {"total_size": 8 << 20}
    for name, tensor in state.items():
        assert safetensors.torch.load_file(f"out/{index['weight_map'][name]}")[name].equal(tensor)
    with pytest.raises(FileExistsError, match="in the way"):
        checkpoint.export("out", format="huggingface")


def test_a_peft_model_is_no_folder_for_from_pretrained(init, store):
    with init() as run:
        run.register(model={"base_model.model.head.lora_A.default.weight": torch.ones(1)})
        run.checkpoint(1)
    with pytest.warns(Warning, match="is a PEFT model.*save_pretrained"):
        store.run("r").checkpoint().export("out", format="huggingface")


@pytest.mark.parametrize("form", ["huggingface", pytest.param("dcp", marks=pytest.mark.slow)])
def test_a_folder_is_written_with_one_batch_in_memory(layers, monkeypatch, form):
    made, held, allocate = [], [], tensors.allocate

    def watched(*arguments):
        array, raw = allocate(*arguments)
        made.append((StorageWeakRef(array.untyped_storage()), len(raw)))
        held.append(sum(size for storage, size in made if not storage.expired()))
        return array, raw

    monkeypatch.setattr(tensors, "allocate", watched)
    layers[1].export("out", format=form, max_file_size=2 << 20)
    assert max(held) <= (3 if form == "dcp" else 2) << 20  # torch holds the one it has just written
    assert sum(size for _, size in made) == 8 << 20


@pytest.mark.parametrize("form", ["huggingface", pytest.param("dcp", marks=pytest.mark.slow)])
def test_a_folder_gets_nothing_of_a_damaged_checkpoint(layers, root, form):
    flip(blob_of(root, weights(7)), 100)
    with pytest.raises(OSError, match="is damaged"):
        layers[1].export("out", format=form, max_file_size=1)
    assert os.listdir("out") == []


@pytest.mark.parametrize(
    ("form", "cause"), [("huggingface", "holds one model"), ("hf", "'huggingface' or 'dcp'")]
)
def test_a_folder_needs_a_known_format_and_one_model(saved, form, cause):
    with pytest.raises(ValueError, match=cause):
        saved[2].export("out", format=form)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_loads_a_distributed_checkpoint(saved):
    import torch.distributed.checkpoint as dcp

    net, optimizer, checkpoint = saved
    checkpoint.export("all", format="dcp")
    fresh = tied()
    other = torch.optim.Adam(fresh.parameters(), lr=1)
    fresh[0].weight.square().sum().backward()
    other.step()
    extra = {"moments": [torch.zeros(3).double(), torch.zeros(2).bfloat16()], "big": 0}
    state = {"model": fresh.state_dict(), "optimizer": other.state_dict(), "extra": extra}
    dcp.load(state, checkpoint_id="all")
    torch.testing.assert_close(fresh.state_dict(), net.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(state["optimizer"]["state"], optimizer.state_dict()["state"])
    assert state["optimizer"]["param_groups"][0]["lr"] == 1e-3
    assert ([m.tolist() for m in extra["moments"]], extra["big"]) == ([[0, 1, 2], [1, 1]], 2**100)
