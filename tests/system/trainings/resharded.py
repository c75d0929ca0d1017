"""A job that checks what it has restored against what the last job had, and trains on.

Under torchrun it is FSDP2 on all ranks. None of its sizes divides by three.
"""

import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import runstore

LAST = Path("last.pt")


def network():
    return nn.Sequential(nn.Linear(5, 14), nn.ReLU(), nn.Linear(14, 7), nn.ReLU(), nn.Linear(7, 1))


def gathered(model, optimizer):
    """The weights and moments, joined by torch's own collective calls."""
    moments = optimizer.state_dict()["state"]
    state = {(index, k): v for index, own in moments.items() for k, v in own.items()}
    state |= model.state_dict()
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def sharded(model, layout):
    size = dist.get_world_size()
    if layout == "fsdp":
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (size,)))
    mesh = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "other"))
    if layout == "hybrid":
        return fully_shard(model, mesh=mesh)
    parallelize_module(model, mesh["other"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"])


def train(layout="fsdp"):
    torch.manual_seed(os.getppid() + LAST.exists())
    model = network() if layout == "plain" else sharded(network(), layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.arange(240.0).reshape(48, 5).sin()
    sampler = DistributedSampler(data) if layout == "fsdp" else None
    batches = runstore.cycle(DataLoader(data, 2, sampler=sampler))
    with runstore.init(id="r", keep=runstore.Keep(last=1), capture=False) as run:
        run.register(model=model, optimizer=optimizer, batches=batches)
        if start := run.restore():
            torch.testing.assert_close(gathered(model, optimizer), torch.load(LAST), rtol=0, atol=0)
        for step in (start + 1, start + 2):
            optimizer.zero_grad()
            (loss := model(next(batches)).square().mean()).backward()
            optimizer.step()
            run.log({"loss": loss}, step=step)
            run.checkpoint(step, all_ranks=True, background=True)
        state = gathered(model, optimizer)
        if not (dist.is_initialized() and dist.get_rank()):
            torch.save(state, LAST)


if __name__ == "__main__":
    warnings.filterwarnings("error", message="runstore: ")
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
