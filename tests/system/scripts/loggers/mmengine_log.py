"""Two epochs of mmengine's Runner, which also writes event files."""

import torch
from mmengine.config import Config
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, MODELS
from mmengine.runner import Runner


@MODELS.register_module()
class Line(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, mode):
        return {"loss": (self.weight * x).square().mean()}


@DATASETS.register_module()
def ones():
    return [{"x": 1.0}] * 2


backends = [{"type": "LocalVisBackend"}, {"type": "TensorboardVisBackend"}]
config = {
    "work_dir": "logs",
    "model": {"type": "Line"},
    "train_dataloader": {
        "dataset": {"type": "ones"},
        "sampler": {"type": "DefaultSampler"},
        "collate_fn": {"type": "default_collate"},
    },
    "train_cfg": {"by_epoch": True, "max_epochs": 2},
    "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.25}},
    "default_hooks": {"logger": {"type": "LoggerHook", "interval": 1}, "checkpoint": None},
    "log_processor": {"window_size": 1},
    "visualizer": {"type": "Visualizer", "vis_backends": backends},
}
runner = Runner.from_cfg(Config(config))
runner.train()
runner.visualizer.close()
