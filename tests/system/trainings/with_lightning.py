"""Tiny Lightning trainings: four batches an epoch, with dropout and shuffling if `noisy`."""

import dataclasses
import os
import pickle
import signal
import sys
import warnings

import lightning
import omegaconf
import pytest
import torch
import torch._dynamo  # which an optimizer would import in each fork
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

import runstore
import runstore.store
from runstore.integrations.lightning import RunstoreCheckpointIO, RunstoreLogger
from runstore.integrations.lightning.hyperparameters import storable
from tests.system.trainings.forking import die

CSVLogger(os.devnull).version  # noqa: B018  it imports cloud libraries, or else would in each fork

SCORES = [0.5, 0.2, 0.4, 0.1, 0.3, 0.6]  # by epoch


class Model(lightning.LightningModule):
    def __init__(self, lr=0.01, noisy=False, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.3 * noisy), torch.nn.Linear(4, 1))

    def loss(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log_dict({"val": self.loss(batch), "score": SCORES[self.current_epoch]})

    def test_step(self, batch):
        self.log("test", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Adversarial(Model):
    """Two optimizers, so that global_step is twice the step of the logs."""

    automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            optimizer.step()
        self.log("loss", loss, on_epoch=True)

    def configure_optimizers(self):
        return [torch.optim.Adam([weights], 0.01) for weights in self.parameters()]


class Trouble(lightning.Callback):
    def __init__(self, batch, kind):
        self.batch, self.kind = batch, kind

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.current_epoch * trainer.num_training_batches + index == self.batch:
            if self.kind == "kill":
                trainer.strategy.barrier()
                die()
            elif self.kind == "error":
                raise ZeroDivisionError("on purpose")
            else:
                os.kill(os.getpid(), getattr(signal, self.kind))


def loader(noisy=False):
    data = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    return DataLoader(data, batch_size=8, shuffle=noisy)


def trainer_of(logger, in_store=True, epochs=5, **options):
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        rank_zero_only.rank = int(os.environ["RANK"])  # Lightning reads it at import
        options.update(strategy="ddp", devices=ranks)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        logger=[logger, CSVLogger("csv", name="", version=logger.version)],
        plugins=RunstoreCheckpointIO(logger) if in_store else None,
        max_epochs=epochs,
        log_every_n_steps=1,
        **quiet | options,
    )


def fit(
    id="r", at=None, by="kill", ckpt="last", saving=None, noisy=False, two=False, test=False, **more
):
    torch.manual_seed(0)
    logger = RunstoreLogger(id=id, minimize="score", capture=False)
    saver = ModelCheckpoint(**{"save_last": True, **(saving or {})})
    trainer = trainer_of(logger, callbacks=[saver, LearningRateMonitor(), Trouble(at, by)], **more)
    model = (Adversarial if two else Model)(noisy=noisy)
    trainer.fit(model, loader(noisy), loader(), ckpt_path=ckpt)
    logger.experiment.log({"note": f"from rank {trainer.global_rank}"}, 0)
    if test:
        trainer.test(model, loader(), ckpt_path="best", verbose=False)


def fit_and_die_after_saving(saves, **arguments):
    def count(self, _):
        if len(done := vars(self).setdefault("saves", [])) + 1 == saves:
            die()
        done.append(None)

    RunstoreLogger.after_save_checkpoint = count
    fit(**arguments)


def fit_disabled():
    trainer_of(RunstoreLogger(id="r", disabled=True), epochs=1).fit(Model(), loader())
    Model.load_from_checkpoint("lightning_logs/default/r/checkpoints/epoch=0-step=4.ckpt")


def fit_forgetting_to_resume():
    with pytest.warns(runstore.RunstoreWarning, match="starts from the beginning"):
        fit(ckpt=None, epochs=1)


def fit_with_odd_hyperparameters():
    with runstore.init(id="r", capture=False) as run:
        trainer = trainer_of(RunstoreLogger(run), epochs=1)
        with pytest.warns(runstore.RunstoreWarning, match="leave out the hyperparameters extra"):
            trainer.fit(Model(lr=0.5, extra=sys.stdout.__class__), loader())
        settings = dataclasses.make_dataclass("Settings", ["width"])(2)
        with pytest.warns(runstore.RunstoreWarning, match="leave out the hyperparameters extra"):
            assert storable({"hyper_parameters": {"extra": settings}}) == {"hyper_parameters": {}}
        with pytest.raises(TypeError, match=r"cannot store the checkpoint\['callbacks'\]"):
            storable({"callbacks": settings})  # it would come back as a dict
        warnings.simplefilter("error", runstore.RunstoreWarning)
        trainer = trainer_of(RunstoreLogger(run), epochs=1)
        trainer.fit(Model(lr=0.5, extra=omegaconf.OmegaConf.create({"a": [1]})), loader())
        run.log({"after": 1})
    stored = runstore.open().run("r").checkpoint()
    stored.export("plain.pt", only="lightning")
    model = Model.load_from_checkpoint("plain.pt")
    assert dict(model.hparams) == {"lr": 0.5, "noisy": False, "extra": {"a": [1]}}
    assert model.net[1].weight.equal(trainer.model.net[1].weight)


def fit_twice_as_in_a_notebook():
    fit(epochs=2)
    fit(epochs=5)


def hand_over_as_ddp_spawn_does():
    parent = RunstoreCheckpointIO(RunstoreLogger(id="r"))
    pickle.loads(pickle.dumps(parent)).save_checkpoint({"w": torch.ones(1)}, "out/.temp.ckpt")
    assert parent.load_checkpoint("out/.temp.ckpt") == {"w": 1}
    parent.remove_checkpoint("out/.temp.ckpt")


def misuse():
    with pytest.raises(ValueError, match="would overwrite"):
        pickle.dumps(RunstoreLogger(id="r", resume="overwrite"))
    with pytest.raises(TypeError, match="project='digits'"):
        RunstoreLogger("digits")
    with pytest.raises(TypeError, match="did you mean 'project'"):
        RunstoreLogger(projcet="digits")
    with pytest.raises(ValueError, match="open already"):
        RunstoreLogger(runstore.init(disabled=True), id="r")
    with pytest.raises(TypeError, match="must be a RunstoreLogger"):
        RunstoreCheckpointIO(CSVLogger("csv"))
    with pytest.raises(ValueError, match="local path"):
        RunstoreCheckpointIO(RunstoreLogger()).save_checkpoint({}, "memory://a.ckpt")
