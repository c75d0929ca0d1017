"""Data-parallel training that survives being killed, and saves when it is warned.

torchrun --standalone --nproc-per-node 2 train.py --id my-run [--fsdp]
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import runstore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--id")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--fsdp", action="store_true", help="shard the model, not replicate it")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(450, 16)
data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
model = nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Dropout(0.1), nn.Linear(33, 1))
if args.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = runstore.cycle(DataLoader(data, 16, sampler=DistributedSampler(data)))
torch.manual_seed(1 + dist.get_rank())  # each rank has its own dropout

with runstore.init("sines", id=args.id, keep=runstore.Keep(last=2)) as run:
    run.register(model=model, optimizer=optimizer, batches=batches)
    run.catch_preemption()
    for step in range(run.restore() + 1, args.steps + 1):
        x, y = next(batches)
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss}, step=step)
        if step % 20 == 0:
            run.checkpoint(step, background=True, all_ranks=True)
        run.exit_if_preempted(step, all_ranks=True)

dist.destroy_process_group()
