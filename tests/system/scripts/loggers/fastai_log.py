"""Two fits of fastai that append to one history."""

from pathlib import Path

import torch
from fastai.callback.progress import CSVLogger
from fastai.data.core import DataLoaders
from fastai.learner import Learner

pairs = [(torch.tensor([float(x)]), torch.tensor([2.0 * x])) for x in range(4)]
loaders = DataLoaders.from_dsets(pairs, pairs, bs=2, num_workers=0, device="cpu")
model, loss = torch.nn.Linear(1, 1), torch.nn.functional.mse_loss
Path("logs").mkdir()
learner = Learner(loaders, model, loss, path="logs", cbs=CSVLogger(append=True))
with learner.no_bar():
    learner.fit(1)
    learner.fit(2)
