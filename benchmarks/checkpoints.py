"""Checkpoints of GPT-2 small with AdamW beside torch.save, all in one run.

The weights are the real ones, from the Hugging Face Hub. The optimizer's moments come from steps
on normally distributed gradients.

checkpoints.py             memory, times and sizes
checkpoints.py times       only the times
checkpoints.py times MB    the same, of as many of the layers as make a state of that size
checkpoints.py cuda        the times on the GPU, of the same shapes with normal random weights
"""

import math
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import runstore

REPEATS = 5
TARGETS = {"blocking save": 0.8, "restore": 1.5}  # the most that their ratios should be


def gpt2(dtype: torch.dtype = torch.float32, most: float = math.inf) -> nn.Module:
    """Its layers, until they have `most` parameters."""
    model, count = nn.ParameterDict(), 0
    stored = load_file(hf_hub_download("openai-community/gpt2", "model.safetensors"))
    for name, tensor in sorted(stored.items()):
        if count < most and not name.endswith(".attn.bias"):  # causal masks would flatter us
            model[name.replace(".", "_")] = nn.Parameter(tensor.to(dtype, copy=True))
            count += tensor.numel()
    return model


def like_gpt2(device: str) -> nn.Module:
    blocks = (nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12))
    model = nn.ModuleList([nn.Embedding(50257, 768), nn.Embedding(1024, 768), *blocks])
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    return model.to(device)


def train(optimizer: torch.optim.Optimizer) -> None:
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.randn_like(parameter) * 1e-3
    optimizer.step()
    optimizer.zero_grad()


def torch_save(objects: dict, path: Path) -> None:
    with path.open("wb") as file:
        torch.save({name: value.state_dict() for name, value in objects.items()}, file)
        file.flush()
        os.fsync(file.fileno())


def torch_load(objects: dict, path: Path) -> None:
    for name, state in torch.load(path).items():
        objects[name].load_state_dict(state)


def seconds(call: Callable, *arguments, **options) -> float:
    start = time.perf_counter()
    call(*arguments, **options)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@contextmanager
def opened(objects: dict, **options) -> Iterator[tuple[runstore.Run, Path, Path]]:
    """A run with the objects registered, its store, and a path for torch.save."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        with runstore.init(store=store, quiet=True, **options) as run:
            run.register(**objects)
            yield run, store, Path(folder, "state.pt")


def peak_growth(call: Callable[[], object]) -> int:
    """The most resident memory that the call added, sampled each millisecond."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    call()
    done.set()
    watcher.join()
    return max(samples) - samples[0]


def memory(objects: dict) -> None:
    for background in (False, True):
        with opened(objects) as (run, _, _):
            grown = peak_growth(
                lambda background=background: (run.checkpoint(background=background), run.flush())
            )
        print(f"extra memory, background={background}: {grown / 1e6:.0f} MB")


def times(objects: dict) -> None:
    names = ("torch.save + fsync", "blocking save", "first pause", "pause", "torch.load", "restore")
    timings: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(REPEATS):  # each time into an empty folder, so that nothing is deduplicated
        with opened(objects) as (run, _, file):
            timings["torch.save + fsync"].append(seconds(torch_save, objects, file))
            timings["torch.load"].append(seconds(torch_load, objects, file))
            state_bytes = file.stat().st_size
        with opened(objects) as (run, _, _):
            timings["blocking save"].append(seconds(run.checkpoint, 1))
            timings["restore"].append(seconds(run.restore))
        with opened(objects) as (run, _, _):
            for name in ("first pause", "pause"):
                timings[name].append(seconds(run.checkpoint, background=True))
                run.flush()
    print(f"state: {state_bytes / 1e6:.0f} MB")
    medians = {name: statistics.median(found) for name, found in timings.items()}
    for name, median in medians.items():
        base = "torch.load" if name in ("torch.load", "restore") else "torch.save + fsync"
        spread = f"{min(timings[name]):.2f} to {max(timings[name]):.2f}"
        ratio = f"{median / medians[base]:7.2f} x {base}"
        target = f", target {TARGETS[name]}" if name in TARGETS else ""
        print(f"{name:<20}{median:6.2f} s ({spread}){ratio}{target}")


def size(label: str, objects: dict, checkpoints: int = 1) -> None:
    with opened(objects) as (run, store, file):
        for step in range(checkpoints):
            if checkpoints > 1:
                train(objects["optimizer"])
            run.checkpoint(step)
        torch_save(objects, file)
        print(f"size, {label}: {size_of(store) / checkpoints / file.stat().st_size:.3f} x")


def with_adamw(model: nn.Module, trained: list[nn.Parameter] | None = None) -> dict:
    optimizer = torch.optim.AdamW(trained or model.parameters(), lr=1e-5, fused=True)
    for _ in range(3):
        train(optimizer)
    return {"model": model, "optimizer": optimizer}


def main() -> None:
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")
    if sys.argv[1:] == ["cuda"]:
        print(torch.cuda.get_device_name())
        times(with_adamw(like_gpt2("cuda")))
        return
    if sys.argv[1:2] == ["times"]:
        megabytes = float(sys.argv[2]) if sys.argv[2:] else math.inf
        times(with_adamw(gpt2(most=megabytes * 1e6 / 12)))  # a weight and two moments
        return
    objects = with_adamw(gpt2())
    memory(objects)
    times(objects)
    del objects
    for dtype in (torch.float32, torch.bfloat16):
        size(f"{dtype} weights", {"model": gpt2(dtype)})
        size(f"{dtype} with AdamW", with_adamw(gpt2(dtype)))
    model = gpt2()
    trained = [model[f"h_{n}_attn_c_proj_{kind}"] for n in (10, 11) for kind in ("weight", "bias")]
    share = sum(p.numel() for p in trained) / sum(p.numel() for p in model.parameters())
    size(f"ten checkpoints, {1 - share:.2%} frozen", with_adamw(model, trained), checkpoints=10)


if __name__ == "__main__":
    main()
