"""What the manual's examples for the frameworks take for granted, in its smallest form."""

from functools import partial

import accelerate
import lightning
import torch
import torch._dynamo  # which an optimizer would import in each fork
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import runstore
import runstore.store


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", [0.5, 0.2, 0.4][self.current_epoch])

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def with_lightning(blocks):
    rows = torch.randn(4, 4)
    data = lightning.LightningDataModule.from_datasets(rows, rows, rows, batch_size=2)
    trainer = partial(lightning.Trainer, accelerator="cpu", max_epochs=3)
    scope = {"Trainer": trainer, "ModelCheckpoint": ModelCheckpoint, "runstore": runstore}
    scope |= {"Model": Model, "model": Model(), "data": data}
    exec(blocks[0], scope)
    best = scope["model"].net.weight.clone()
    exec(blocks[1], scope)
    assert torch.equal(scope["model"].net.weight, best)


def _language_model(steps):
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, max_steps=steps, logging_steps=1, save_steps=2, report_to="none"
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))]
    return {"model": transformers.GPT2LMHeadModel(config), "args": arguments, "data": data}


def with_trainer(block, steps):
    exec(block, {"Trainer": transformers.Trainer} | _language_model(steps))


def with_accelerate(block, steps):
    model = torch.nn.Linear(4, 1)
    given = {"Accelerator": partial(accelerate.Accelerator, cpu=True), "config": {"lr": 0.1}}
    given |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    exec(block, given | {"loader": torch.utils.data.DataLoader(torch.ones(3, 4)), "steps": steps})


def with_all(block):
    given = {"lightning": lightning, "transformers": transformers, "accelerate": accelerate}
    exec(block, given | _language_model(1))
