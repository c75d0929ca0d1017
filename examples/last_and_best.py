"""Last and best results with their media. Afterwards: runstore export autoencoder out"""

import random

import torch
from torch import nn

import runstore

torch.manual_seed(0)
rng = random.Random(0)
pictures = torch.rand(6, 1, 8, 8)
encoder, decoder = nn.Linear(64, 8), nn.Linear(8, 64)
optimizers = [torch.optim.Adam(part.parameters(), lr=0.02) for part in (encoder, decoder)]
schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.95) for each in optimizers]
scaler = torch.amp.GradScaler("cpu")


def rebuilt(x):
    return decoder(encoder(x.flatten(1))).sigmoid().view_as(x)


with runstore.init("pictures", id="autoencoder", minimize="val/loss") as run:
    run.register(encoder=encoder, decoder=decoder, scaler=scaler, rng=rng)
    run.register(optimizers=optimizers, schedulers=schedulers)
    for epoch in range(run.restore() + 1, 13):
        batch = pictures[rng.sample(range(4), 3)]
        scaler.scale(nn.functional.mse_loss(rebuilt(batch), batch)).backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            scaler.step(optimizer)
            optimizer.zero_grad()
            scheduler.step()
        scaler.update()

        errors = (rebuilt(pictures[4:]) - pictures[4:]).square().flatten(1).mean(1)
        blends = torch.stack([pictures[4].lerp(pictures[5], t / 4) for t in range(5)])
        val = {"loss": errors.mean(), "errors": errors.tolist(), "note": f"epoch {epoch}"}
        val |= {"samples": runstore.Image(rebuilt(pictures)), "codes": encoder(blends.flatten(1))}
        run.log({"val": val, "walk": runstore.Animation(rebuilt(blends))}, epoch)
        run.checkpoint(epoch, if_best=True)

best = runstore.open().run("autoencoder").results("best")
print(f"best at epoch {best.step}, with a loss of {best.score:.4f}")
