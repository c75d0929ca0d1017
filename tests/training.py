"""A PyTorch loop that resumes exactly, or that makes one of the usual mistakes."""

import copy
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import runstore

MISTAKES = (
    *(f"no {name}" for name in ("scheduler", "optimizer", "model", "batches", "ema")),
    *("no + 1", "before optimizer", "before scheduler", "before evaluation", "accumulating"),
)


def train(mistake=None, until=20, lr=1e-2, seed=0, **arguments):
    """Train, and save every five steps. Returns the run, still open, and all weights."""
    if seed is not None:
        torch.manual_seed(seed)
    data = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
    batches = runstore.cycle(DataLoader(TensorDataset(data[:, :4], data[:, 4:]), 6, shuffle=True))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    ema, teacher = copy.deepcopy(model), nn.BatchNorm1d(4).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 30, 1))
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema}
    objects["batches"] = batches

    def save(step, when):
        if step % 5 == 0 and when == (mistake if str(mistake).startswith("before") else None):
            run.checkpoint(step)

    run = runstore.init(**{"id": "r", "capture": False, **arguments})
    run.register(**{name: each for name, each in objects.items() if mistake != f"no {name}"})
    for step in range(max(run.restore() + (mistake != "no + 1"), 1), until + 1):
        x, y = next(batches)
        teacher(x)
        loss = nn.functional.mse_loss(model(x), y)
        if mistake != "accumulating" or step % 4 == 1:
            optimizer.zero_grad()
        loss.backward()
        run.log({"loss": loss, "lr": optimizer.param_groups[0]["lr"]}, step=step)
        save(step, "before optimizer")
        if mistake != "accumulating" or step % 4 == 0:
            optimizer.step()
            save(step, "before scheduler")
            scheduler.step()
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)
        save(step, "before evaluation")
        if step % 5 == 0:
            run.log({"val": model(data[torch.randint(48, (8,)), :4]).mean()}, step=step)
        save(step, None)
    return run, torch.cat([each.flatten() for each in (*model.parameters(), *ema.parameters())])


if __name__ == "__main__":
    train(sys.argv[1], until=10**6, store="real", remote="remote", keep=runstore.Keep(last=1))
