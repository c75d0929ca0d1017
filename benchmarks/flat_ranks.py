"""What one rank pays for the other ranks, and what the end of a run pays for the other runs."""

import io
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from common import WORK, print_machine, print_table

import runstore
from runstore.record.process import exits
from runstore.storage import fs, regular
from runstore.storage.log import wal

KEYS = 10
SIZES = [(64, 500), (64, 5000), (1024, 100), (1024, 1000)]  # ranks and steps
STORE = WORK / "flat-ranks"
QUIETLY = {"store": STORE, "quiet": True, "capture": False}

draw = random.Random(0).random


def opened(rank: int, ranks: int) -> runstore.Run:
    run = runstore.init(id="r", rank=rank, world_size=ranks, minimize="metric0", **QUIETLY)
    run.register(state={"rank": rank})
    return run


def train(run: runstore.Run, steps: range) -> None:
    for step in steps:
        run.log({f"metric{key}": draw() for key in range(KEYS)}, step)


def write_killed_job(ranks: int, steps: int) -> None:
    """Each rank saves halfway and is killed. Until all have, its log lies aside, to save time."""
    folder, aside = STORE / "runs/r", STORE / "aside"
    for rank in range(ranks):
        run = opened(rank, ranks)
        train(run, range(1, steps // 2 + 1))
        run.checkpoint(all_ranks=True)
        train(run, range(steps // 2 + 1, steps + 1))
        run._recorder._writer.close("it was killed")
        exits.release(run)
        aside.mkdir(exist_ok=True)
        for path in list(folder.glob(f"g1-r{rank}-*")) if rank else ():
            path.rename(aside / path.name)
    for path in list(aside.iterdir()):
        path.rename(folder / path.name)


def write_as_released(ranks: int, steps: int) -> None:
    with patch.object(wal.LogWriter, "_with_pointers", lambda _, data, *rest: (data, None)):
        write_killed_job(ranks, steps)


def reopen(ranks: int, steps: int) -> None:
    """Resume rank 1, log and save. Print the peak in MB, kB read of each other log, and seconds."""
    read = Counter[bool]()

    class Counting(io.FileIO):
        def read(self, size=-1):
            read["-r1-" in Path(self.name).name] += len(data := super().read(size))
            return data

        def readall(self):
            return self.read(os.fstat(self.fileno()).st_size)

    real = regular._open
    regular._open = lambda path: Counting(path) if str(path).endswith(".wal") else real(path)
    run = opened(1, ranks)
    assert run.restore() == steps // 2
    run.checkpoint(steps // 2 + 1, all_ranks=True)
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1e3
    print(json.dumps([peak, read[False] / (ranks - 1) / 1e3, time.process_time()]), flush=True)
    os._exit(0)


def in_a_process(work, *arguments) -> None:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def reopened(ranks: int, steps: int, form: str) -> list[object]:
    logged = sum(path.stat().st_size for path in STORE.glob("runs/r/*.wal")) / ranks / 1e3
    commit = sum(path.stat().st_size for path in STORE.glob("runs/r/*.commit")) / 1e3
    command = [sys.executable, __file__, "reopen", str(ranks), str(steps)]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    (STORE / "runs/r/g1-r1-a2-s0.wal").unlink()
    return [f"{ranks:,}", f"{steps:,}", form, logged, commit, *figures]


def reopening() -> None:
    rows = []
    for ranks, steps in SIZES:
        shutil.rmtree(STORE, ignore_errors=True)
        in_a_process(write_killed_job, ranks, steps)
        rows.append(reopened(ranks, steps, "in the logs"))
        in_a_process(lambda: runstore.open(STORE).compact())
        rows.append(reopened(ranks, steps, "compacted"))
        if ranks == 64:
            shutil.rmtree(STORE)
            in_a_process(write_as_released, ranks, steps)
            rows.append(reopened(ranks, steps, "without back-pointers"))
    header = ["Ranks", "Steps", "Records", "kB in each log", "Commit, kB", "Peak MB (target: 200)"]
    print_table([*header, "kB read of each other log", "CPU seconds"], rows)


def finish_together(ranks: int) -> list[object]:
    from runstore.history.maintenance import compaction

    shutil.rmtree(STORE, ignore_errors=True)
    context = multiprocessing.get_context("fork")
    barrier, count, real = context.Barrier(ranks), context.Value("i"), compaction._archive
    seconds = context.Value("d")

    def archive(snapshot):
        with count.get_lock():
            count.value += 1
        return real(snapshot)

    def rank(number: int) -> None:
        train(run := opened(number, ranks), range(1000))
        barrier.wait()
        began = time.process_time()
        with patch.object(compaction, "_archive", archive):
            run.finish()
        with seconds.get_lock():
            seconds.value += time.process_time() - began

    processes = [context.Process(target=rank, args=(number,)) for number in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [ranks, count.value, len(list(STORE.glob("runs/r/*.wal"))), seconds.value]


def finishing_beside_others() -> None:
    shutil.rmtree(STORE, ignore_errors=True)
    names = {os: ["stat", "lstat", "open", "listdir", "scandir", "access"]}
    names[fs] = ["rename", "link", "unlink", "mkdir", "rmdir", "touch"]
    rows, made = [], 0
    for others in (100, 1000):
        for _ in range(others - made):
            runstore.init(**QUIETLY).finish()
        made = others + 1
        train(run := runstore.init(**QUIETLY), range(10))
        with ExitStack() as stack:
            spies = [
                stack.enter_context(patch.object(module, name, wraps=getattr(module, name)))
                for module, own in names.items()
                for name in own
            ]
            run.finish()
        rows.append([f"{others:,}", sum(spy.call_count for spy in spies)])
    print_table(["Other runs", "Metadata calls of `finish` (target: the same)"], rows)


def finishing_together() -> None:
    header = ["Ranks that finish together", "Compactions (target: about 1)", "Logs left"]
    print_table([*header, "CPU seconds in all"], [finish_together(ranks) for ranks in (6, 64)])


if __name__ == "__main__":
    if sys.argv[1:2] == ["reopen"]:
        reopen(*map(int, sys.argv[2:]))
    print_machine()
    reopening()
    finishing_together()
    finishing_beside_others()
    shutil.rmtree(STORE)
