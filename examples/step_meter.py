"""Running means, a tidy line and checkpoints, from one loop. Kill it and start it again."""

import torch
from torch import nn

import runstore

torch.manual_seed(0)
model = nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with runstore.init("signs", id="meter", config={"steps": 250}, confirm=True) as run:
    run.register(model=model, optimizer=optimizer)
    meters = run.meters(run.config.steps, log_every=100, checkpoint_every=75)
    for _step in meters:
        x = torch.randn(int(torch.randint(16, 64, ())), 8)
        logits, labels = model(x), (x.sum(1) > 0).long()
        loss = nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        accuracy = (logits.argmax(1) == labels).float().mean()
        meters.add({"train": {"loss": loss, "acc": accuracy}}, weight=len(x))
