"""Tiny Lightning trainings that save with RunstoreCheckpoint: six batches an epoch on two ranks."""

import multiprocessing
import os
import warnings
from unittest import mock

import lightning
import pytest
import torch
import torch._dynamo  # which an optimizer would import in each fork
import torch.distributed.checkpoint.state_dict
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities import apply_to_collection
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import runstore
import runstore.store
from runstore.integrations.lightning import (
    RunstoreCheckpoint,
    RunstoreCheckpointIO,
    RunstoreLogger,
    shards,
)
from tests.system.trainings.with_lightning import SCORES, Trouble


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses FSDPStrategy itself without a GPU, and torch must be told the device."""

    def _setup_model(self, model):
        def on_cpu(wrapper, *arguments, **options):
            init(wrapper, *arguments, **options | {"device_id": torch.device("cpu")})

        init = FullyShardedDataParallel.__init__
        with mock.patch.object(FullyShardedDataParallel, "__init__", on_cpu):
            return super()._setup_model(model)


STRATEGIES = {
    "auto": lambda ranks: "auto",
    "ddp": lambda ranks: "ddp",
    "zero": lambda ranks: "ddp",
    "fsdp1": lambda ranks: FSDPOnCPU(auto_wrap_policy={torch.nn.Linear}),
    "fsdp2": lambda ranks: ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=False),
}


class Model(lightning.LightningModule):
    def __init__(self, kind="auto"):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(4, 5), torch.nn.Dropout(0.3), torch.nn.Linear(5, 1)
        self.net = torch.nn.Sequential(*layers)  # its shards are uneven, and some are empty
        self.is_sharded = False

    def configure_model(self):
        if self.hparams.kind == "fsdp2" and self._trainer and not self.is_sharded:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
            self.is_sharded = True

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)  # so that each rank has dropout of its own

    def loss(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch):
        self.log_dict({"val": self.loss(batch), "score": SCORES[self.current_epoch]})

    def test_step(self, batch):
        self.log("test", self.loss(batch))

    def configure_optimizers(self):
        if self.hparams.kind == "zero":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "score"}


def loader(data="plain"):
    multiprocessing.current_process().daemon = False  # or it could have no workers
    rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    options = {"generator": torch.Generator().manual_seed(1)} if data == "generator" else {}
    kind = StatefulDataLoader if data == "stateful" else DataLoader
    size = 4 // min(int(os.environ.get("WORLD_SIZE", 1)), 2)
    return kind(rows, size, data != "ordered", num_workers=int(data == "workers"), **options)


def trainer_of(logger, callbacks, kind="auto", epochs=4, **options):
    rank_zero_only.rank = int(os.environ.get("RANK", 0))  # Lightning reads it at import
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return lightning.Trainer(
        accelerator="cpu",
        strategy=STRATEGIES[kind](ranks),
        devices=ranks,
        logger=logger,
        callbacks=callbacks,
        max_epochs=epochs,
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(id="r", at=None, kind="auto", every=None, data="plain", remote=None, then=None, **options):
    torch.manual_seed(0)
    init = {"keep": runstore.Keep(), "remote": remote} if remote else {}
    warnings.filterwarnings("error", ".*not resumable")
    logger = RunstoreLogger(id=id, minimize="score", capture=False, **init)
    callbacks = [LearningRateMonitor(), Trouble(at, "kill")]
    if patience := options.pop("patience", None):
        callbacks.append(EarlyStopping("score", patience=patience))
    if options.pop("averages", False):
        callbacks.append(StochasticWeightAveraging(0.05, 2, annealing_epochs=3, device=None))
    if options.pop("accumulates", False):
        callbacks.append(GradientAccumulationScheduler({0: 1, 1: 2}))
    if options.pop("saves", True):
        callbacks.append(RunstoreCheckpoint(logger, every_n_train_steps=every))
    else:
        options["enable_checkpointing"] = False
    logs_first = options.pop("logs_first", False)
    trainer, model = trainer_of(logger, callbacks, kind, **options), Model(kind)
    if logs_first:
        logger.experiment.log({"first": 1}, 0)
    trainer.fit(model, loader(data), loader("ordered"))
    if then == "test":
        trainer.test(model, loader("ordered"), ckpt_path="best", verbose=False)


def fit_and_compare_at_the_start(**arguments):
    def compare(module):
        saved = runstore.open().run("r").checkpoint().load()["lightning"]
        live = shards.dump(module.trainer)
        live = apply_to_collection(live, DTensor, DTensor.full_tensor)
        now, then = ((s["state_dict"], s["optimizer_states"][0]["state"]) for s in (live, saved))
        torch.testing.assert_close(now, then, rtol=0, atol=0)

    warnings.filterwarnings("ignore", "runstore: .*ranks")
    Model.on_train_start = compare
    fit(**arguments)


def load_the_export():
    runstore.open().run("r").checkpoint("best").export("best.pt", only="lightning")
    assert Model.load_from_checkpoint("best.pt").net[0].weight.shape == (5, 4)


def fit_sharded_with_the_plugin():
    logger = RunstoreLogger(id="r", capture=False)
    trainer = trainer_of(logger, [], "fsdp2", 1, plugins=RunstoreCheckpointIO(logger))
    with pytest.warns(runstore.RunstoreWarning, match="see RunstoreCheckpoint"):
        trainer.fit(Model("fsdp2"), loader(), loader())


def misuse():
    logger = RunstoreLogger(id="r", capture=False)
    with pytest.raises(TypeError, match="must be a RunstoreLogger"):
        RunstoreCheckpoint(CSVLogger("csv"))
    with pytest.raises(ValueError, match="every_n_train_steps"):
        RunstoreCheckpoint(logger, every_n_train_steps=0)
    with pytest.raises(ValueError, match="needs its logger"):
        trainer_of(False, [RunstoreCheckpoint(logger)]).fit(Model(), loader())
    plugin = RunstoreCheckpointIO(logger)
    with pytest.raises(ValueError, match="no RunstoreCheckpointIO"):
        trainer_of(logger, [RunstoreCheckpoint(logger)], plugins=plugin).fit(Model(), loader())
