"""Fill a store with a simulated sweep that has something for every view of `runstore ui`."""

import itertools
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import runstore

STEPS, EVERY = 2000, 100


def train(store, lr, optimizer, seed, die_at=None):
    name = f"{optimizer}-lr{lr:g}-s{seed}"
    config = {"lr": lr, "optimizer": optimizer, "batch": 64 if lr < 0.002 else 256, "seed": seed}
    rng = np.random.default_rng([seed, int(lr * 1e5), len(optimizer), die_at or 0])
    speed = (lr / 1e-3) ** 0.45 * (1 if optimizer == "adamw" else 0.45) * (1 + 0.1 * seed) / 330
    floor = 0.1 + 0.09 * abs(np.log10(lr / 1e-3)) + 0.12 * (optimizer == "sgd") + 0.015 * seed
    tags = ["baseline"] if (lr, optimizer) == (1e-3, "sgd") else []
    labels = {"id": name, "group": optimizer, "tags": tags, "maximize": "val/accuracy"}
    with runstore.init("shapes", config=config, store=store, quiet=True, **labels) as run:
        run.register(model=(model := {"weights": np.zeros(50_000, np.float32)}))
        for step in range(run.restore() + 1, STEPS + 1):
            if step == die_at:
                raise MemoryError("the device is out of memory")
            loss = floor + 2.2 / (1 + step * speed) ** 2.2
            schedule = min(step / 150, 0.5 + 0.5 * np.cos(np.pi * step / STEPS))
            values = {"loss": loss * rng.lognormal(0, 0.09), "lr": lr * schedule}
            values["grad_norm"] = (0.4 + loss**0.5) * rng.lognormal(0, 0.12)
            run.log({"train": values}, step=step)
            if step % (EVERY // 2) == 0:
                held_out = (loss + 0.05 + 2e-8 * step**2 * lr / 3e-3) * rng.lognormal(0, 0.02)
                run.log({"val": {"loss": held_out, "accuracy": np.exp(-held_out / 2)}}, step=step)
                run.log_memory("evaluated")
            if step % EVERY == 0:
                print(f"step {step:4}  loss {loss:.4f}")
                run.log(media(rng, loss, step), step=step)
            if step % 500 == 0:
                model["weights"] += loss
                run.checkpoint(step)
        logging.getLogger("shapes").warning("the last batch was dropped")
        run.log({"test/accuracy": np.exp(-held_out / 1.9)}, step=STEPS)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "report.md").write_text(f"# {name}\n")
            run.save(Path(folder, "report.md"))


def media(rng, loss, step):
    y, x = np.mgrid[-1:1:32j, -1:1:32j]
    rings = [np.cos(n * np.hypot(x, y) * 3 + np.arctan2(y, x) * n) for n in range(1, 5)]
    pictures = np.stack([np.stack([r, r * x, -r * y + 0.4], -1) for r in rings]) * 0.4 + 0.5
    noisy = (pictures + rng.normal(0, loss / 5, pictures.shape)).clip(0, 1)
    values = {
        "samples": runstore.Image(noisy, caption="Four shapes from fixed noise"),
        "weights": runstore.Histogram(rng.normal(step / 8000, 0.2 + step / 4000, 5000)),
    }
    if step % 1000 == 0:
        rows = [(n, ("ring", "spiral")[n % 2], rng.uniform(0.6, 1)) for n in range(12)]
        values["predictions"] = runstore.Table(rows, ["example", "label", "confidence"])
        values["caption"] = f"A spiral with {step // 500} arms, on a pale ground."
        values["tone"] = runstore.Audio(0.3 * np.sin(np.arange(8000) * step / 4000), 8000)
        values["surface"] = surface(x, y, 0.4 * rings[step // 1000 - 1])
    return values


def surface(x, y, z):
    corner = np.arange(32 * 32).reshape(32, 32)[:-1, :-1].reshape(-1, 1)
    faces = np.concatenate([corner + np.array([0, 1, 32]), corner + np.array([1, 33, 32])])
    vertices = np.stack([x, y, z], -1).reshape(-1, 3)
    return runstore.Mesh(vertices, faces, vertices[:, ::-1] * 0.45 + 0.5)


def main(store=None):
    for seed, optimizer, lr in itertools.product(range(3), ("sgd", "adamw"), (3e-4, 1e-3, 3e-3)):
        if (seed, lr) == (2, 1e-3):
            with suppress(MemoryError):
                train(store, lr, optimizer, seed, die_at=880 if optimizer == "adamw" else 1300)
            if optimizer == "sgd":
                continue
        train(store, lr, optimizer, seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
