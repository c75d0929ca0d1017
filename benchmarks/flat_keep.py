"""What `Keep` costs beside other runs: metadata calls, on a network file system's code path.

The other runs are those of a store in `stores.py`, and some that have blobs in common with ours: a
frozen array, and the state of a generator with the same seed. A call is one that asks the file
system about a name or a file: an open, stat, listing, rename and so on. The save itself counts too.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import stores
from common import WORK, print_machine, print_table

import runstore
from runstore.record.checkpoints import pruner
from runstore.storage import fs, host, layout, root

SIZES = (2000, 20_000)
SAVES = 40
TARGET = 200

_CALLS = {
    os: ("open", "stat", "lstat", "fstat", "listdir", "scandir", "chmod"),
    fs: ("rename", "link", "unlink", "mkdir", "rmdir", "touch"),
}


@contextmanager
def counting() -> Iterator[list[None]]:
    calls: list[None] = []

    def counted(real: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            calls.append(None)
            return real(*arguments, **options)

        return call

    with ExitStack() as stack:
        for module, names in _CALLS.items():
            for name in names:
                stack.enter_context(mock.patch.object(module, name, counted(getattr(module, name))))
        yield calls


def opened(store: Path, run_id: str) -> tuple[runstore.Run, dict[str, Any]]:
    run = runstore.init(id=run_id, store=store, keep=runstore.Keep(), capture=False, quiet=True)
    run.register(state=(state := {"frozen": np.arange(1000), "w": np.zeros(1000, np.float32)}))
    return run, state


def save(run: runstore.Run, state: dict[str, Any], step: int) -> None:
    random.seed(step)
    state["w"] = np.frombuffer(os.urandom(4000), np.int32)
    run.checkpoint(step)


def fill(store: Path, runs: int) -> None:
    source = stores.get("many" if runs <= stores.SIZES["many"].runs else "many-x10")
    root.create(store)
    shutil.copytree(source / layout.BLOBS, store / layout.BLOBS, dirs_exist_ok=True)
    for run_id in (f"run{number}" for number in range(runs - SAVES)):
        shutil.copytree(layout.run_folder(source, run_id), layout.run_folder(store, run_id))
    for step in range(1, SAVES + 1):
        run, state = opened(store, f"twin{step}")
        with run:
            save(run, state, step)


def attempt(store: Path, run_id: str, beside: int = 0) -> tuple[list[int], float, int]:
    """Return the calls of each checkpoint that frees one, the CPU time, and the most on disk."""
    others = [opened(store, f"{run_id}-beside{number}") for number in range(beside)]
    run, state = opened(store, run_id)
    if not (start := run.restore()):
        save(run, state, start := 1)
    counts, seconds, held = [], 0.0, 0
    manifests: list[Path] = []
    for step in range(start + 1, start + SAVES + 1):
        for other in others:
            save(*other, step)
        began = time.process_time()
        with counting() as calls:
            save(run, state, step)
        seconds = time.process_time() - began
        counts.append(len(calls))
        snapshot = run._recorder.read()
        assert snapshot
        manifests.append(snapshot.state.path(snapshot.assembly.shards[-1].event.state))
        held = max(held, sum(path.exists() for path in manifests))
    for each in (run, *(other for other, _ in others)):
        each.finish()
    return counts, seconds * 1e3, held


def main(sizes: list[int]) -> None:
    print_machine()
    WORK.mkdir(parents=True, exist_ok=True)
    pruner.PATIENCE = 3600.0  # so that each checkpoint's freeing is counted with it
    rows = []
    for runs in sizes:
        with tempfile.TemporaryDirectory(dir=WORK) as name:
            fill(store := Path(name), runs)
            for label, run_id, beside in (
                ("The first run, which makes the index", "first", 0),
                ("The next run", "next", 0),
                ("That run, resumed", "next", 0),
                ("With 8 others saving in turn", "busy", 8),
            ):
                with mock.patch.object(host, "_file_system", return_value="nfs"):
                    (first, *later), cpu, held = attempt(store, run_id, beside)
                mean = round(sum(later) / len(later))
                rows.append((f"{runs:,}", label, f"{first:,}", mean, TARGET, cpu, held))
    header = ("Other runs", "Who", "Calls, first checkpoint", "Calls, mean of the later", "Target")
    print_table((*header, "CPU ms, the last", "Most checkpoints held, of 1"), rows)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or list(SIZES))
