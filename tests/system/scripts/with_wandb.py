"""It prints what it is told, so that the real package and the drop-in can be compared."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import wandb

torch.manual_seed(0)
pixels, told = np.arange(60, dtype=np.uint8).reshape(4, 5, 3), []
# The real one would otherwise look at the machine, and ask a cloud's metadata service.
unseen = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
run = wandb.init(
    project="p",
    name="n",
    id="r",
    config={"lr": 0.1, "opt": {"betas": (0.9, 0.99)}},
    tags=["a"],
    group="g",
    notes="why",
    job_type="train",
    entity="e",
    settings=unseen,
)
wandb.config.seed = 1
wandb.config.update(argparse.Namespace(lr=0.2, out=Path("o")), allow_val_change=True)
run.tags += ("b",)
told += [run.id, run.name, run.project, run.entity, run.group, run.job_type, run.notes, run.tags]
told += [run.resumed, run.path, wandb.run is run, dict(wandb.config), wandb.config.opt["betas"]]

wandb.define_metric("val/*", step_metric="epoch")
for values, options in [
    ({"loss": 1.0}, {}),
    ({"loss": torch.tensor(2.0), "epoch": 0}, {"commit": False}),
    ({"acc": np.float32(0.5)}, {}),
    ({"loss": 3, "note": "hello"}, {"step": 5}),
    ({"acc": 0.75}, {"step": 5}),
    ({"nested": {"x": 4}}, {}),
    ({"val/acc": 0.25}, {"step": 8, "commit": True}),
    ({"loss": float("inf")}, {}),
]:
    wandb.log(values, **options)
    told.append(run.step)
wandb.summary["best"] = 0.75

model = torch.nn.Linear(3, 2)
wandb.watch(model, log="all", log_freq=2)
for _ in range(4):
    model(torch.randn(8, 3)).square().mean().backward()
    wandb.log({"round": 1})

wandb.log(
    {
        "array": wandb.Image(pixels, caption="c"),
        "tensor": wandb.Image(torch.from_numpy(pixels).permute(2, 0, 1)),
        "histogram": wandb.Histogram([1, 2, 2, 9], num_bins=4),
        "counted": wandb.Histogram(np_histogram=np.histogram([1, 2, 5], [0, 3, 6])),
        "table": wandb.Table(columns=["n", "text"], data=[[1, "a"], [2, "b"]]),
        "cloud": wandb.Object3D(np.eye(3)),
    }
)
Path("out").mkdir()
Path("out/a.txt").write_text("a")
wandb.save("out/*.txt")
wandb.finish()
print(json.dumps([*told, wandb.run]))
