"""A training script that can be killed at any moment, and started again with the same id.

python -m runstore.demo.train --id my-run --lr 0.003
"""

import argparse
from dataclasses import dataclass
from typing import Literal

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import runstore

EVALUATE_EVERY = 100  # steps


@dataclass
class Settings:
    """The hyperparameters, which become the run's config."""

    lr: float = 3e-3
    dropout: float = 0.2
    seed: int = 0
    steps: int = 1500
    batch_size: int = 32


def load_splits() -> dict[str, tuple[Tensor, Tensor]]:
    """The 1,797 handwritten digits that come with scikit-learn, as pixels and labels."""
    digits = load_digits()
    pixels, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    splits = zip(("val", "test", "train"), order.split([300, 300, len(order) - 600]), strict=True)
    return {name: (pixels[rows], labels[rows]) for name, rows in splits}


def make_model(dropout: float) -> nn.Module:
    """Return a small classifier of 8 by 8 pixels."""
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(dropout), nn.Linear(128, 10))


@torch.no_grad()
def evaluate(model: nn.Module, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return the model's loss and accuracy on one split."""
    logits = model.eval()(pixels)
    model.train()
    accuracy = (logits.argmax(dim=1) == labels).double().mean()
    return {"loss": nn.functional.cross_entropy(logits, labels), "acc": accuracy}


def train(
    run_id: str,
    settings: Settings,
    store: str | None = None,
    resume: Literal["allow", "overwrite"] = "allow",
    pause_at: int | None = None,
) -> None:
    """Train one run, from its last checkpoint if it has one."""
    torch.set_num_threads(1)
    torch.manual_seed(settings.seed)
    splits = load_splits()
    pixels, labels = splits["train"]
    model = make_model(settings.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=settings.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)
    # The rows that are left of this epoch. It is registered, so a resume goes on in mid-epoch.
    epoch = {"rows": torch.empty(0, dtype=torch.long)}

    with runstore.init(
        "digits",
        config=settings,
        id=run_id,
        store=store,
        resume=resume,
        maximize="val/acc",
        quiet=True,
    ) as run:
        run.register(model=model, optimizer=optimizer, scheduler=scheduler, epoch=epoch)
        # A checkpoint's step counts the updates completed. restore() is 0 on a new run.
        for step in range(run.restore() + 1, settings.steps + 1):
            if not len(epoch["rows"]):
                epoch["rows"] = torch.randperm(len(labels))
            rows = epoch["rows"][: settings.batch_size]
            epoch["rows"] = epoch["rows"][settings.batch_size :]

            loss = nn.functional.cross_entropy(model(pixels[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            run.log({"train": {"loss": loss, "lr": scheduler.get_last_lr()[0]}}, step=step)

            if step % EVALUATE_EVERY == 0:
                run.log({"val": evaluate(model, *splits["val"])}, step=step)
                run.checkpoint(step)  # the last thing in its step
            if step == pause_at:
                input()  # so that the demo cannot be too slow to kill it


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", required=True)
    parser.add_argument("--store")
    parser.add_argument("--resume", choices=["allow", "overwrite"], default="allow")
    parser.add_argument("--pause-at", type=int, help="the step after which it waits for Enter")
    for field, default in vars(Settings()).items():
        parser.add_argument(f"--{field}", type=type(default), default=default)
    arguments = vars(parser.parse_args())
    options = {name: arguments.pop(name) for name in ("store", "resume", "pause_at")}
    train(arguments.pop("id"), Settings(**arguments), **options)
