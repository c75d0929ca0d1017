"""The files, bytes and requests that a run costs. The counts do not depend on the machine.

The bucket is a folder behind the back end's interface, each call of which is one request to S3.
"""

import math
import multiprocessing
import os
import random
import resource
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import numpy as np

import runstore
from runstore.remote.backends import cache, endpoints
from runstore.remote.backends.backend import Folder
from runstore.remote.sync import worker
from runstore.storage.log import background_sync
from runstore.storage.run_files import Log

URL = "s3://bucket"
STEPS, KEYS, RANKS = 10_000, 10, (64, 256)
STATE_BYTES = 64 << 20
SIZES = "| What | Files | kB |\n|---|---|---|"
REQUESTS = "| What | Writes | Lists | Reads | Deletes | kB up | kB down |\n" + "|---" * 7 + "|"

tally: Counter[str] = Counter()
draw, noise = random.Random(0).random, np.random.default_rng(0)


class Counting(Folder):
    """S3 has one price for writing and listing, and a lower one for reading."""

    def list(self, folder, enough=math.inf):
        found = super().list(folder, enough)
        tally["list"] += max(math.ceil(len(found) / 1000), 1)
        return found

    def has(self, key):
        tally["read"] += 1
        return super().has(key)

    def get(self, key):
        found = super().get(key)
        tally.update(read=1, down=len(found.data) if found else 0)
        return found

    def _write(self, key, data, exclusive):
        tally.update(write=1, up=len(data))
        return super()._write(key, data, exclusive)

    def delete(self, key):
        tally["delete"] += 1
        super().delete(key)


def requests(name: str, work: Callable[[], object]) -> None:
    tally.clear()
    work()
    counts = " | ".join(f"{tally[kind]:,}" for kind in ("write", "list", "read", "delete"))
    print(f"| {name} | {counts} | {tally['up'] / 1e3:,.0f} | {tally['down'] / 1e3:,.0f} |")


def size(name: str, *patterns: str) -> None:
    sizes = [p.stat().st_size for g in patterns for p in Path().glob(g) if p.is_file()]
    print(f"| {name} | {len(sizes):,} | {sum(sizes) / 1e3:,.0f} |")


def log(run: runstore.Run, steps: int) -> None:
    for _ in range(steps):
        run.log({f"metric{key}": float(np.float32(draw())) for key in range(KEYS)})


def save(run: runstore.Run, size: int, all_ranks: bool = False) -> None:
    run.register(state={"w": noise.standard_normal(size // 4, np.float32)})
    run.checkpoint(all_ranks=all_ranks)


def files() -> None:
    print(SIZES)
    with runstore.init(id="r", store="one", quiet=True) as run:
        log(run, STEPS)
        run.flush()
        size(f"A run of {STEPS:,} steps of {KEYS} numbers, in its log", "one/runs/r/*.wal")
    size("The same, finished", "one/runs/r/*")
    size("Its provenance and source", "one/blobs/values/*/*")
    with runstore.init(id="r", store="saved", quiet=True, capture=False) as run:
        save(run, STATE_BYTES)
    size(f"A checkpoint of {STATE_BYTES >> 20} MiB", "saved/blobs/state/*/*")


def job(count: int) -> None:
    """All ranks are open in this process, which must end without finishing them."""
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    background_sync.SYNC_INTERVAL = 3600  # so many threads would only fight for the GIL
    folder, run_id = Path(f"job{count}").absolute(), f"job{count}"
    place = {"id": run_id, "store": folder, "world_size": count, "quiet": True, "capture": False}
    ranks = [runstore.init(rank=rank, **place) for rank in range(count)]
    size(f"{count:,} ranks that have just begun", f"{folder.name}/runs/*/*")
    store, commits = runstore.open(folder), []
    for _ in range(2):
        for run in ranks:
            log(run, 1)
            save(run, 1 << 10, all_ranks=True)
        store.compact()
        commits.append(next(folder.glob("runs/*/*.commit")).stat().st_size / 1e3)
    print(f"| Their commit, after one checkpoint | 1 | {commits[0]:,.0f} |")
    print(f"| What the next checkpoint adds to it | 0 | {commits[1] - commits[0]:,.0f} |")
    with endpoints.endpoint_at(folder) as local, endpoints.endpoint_at(URL) as bucket:
        pusher = worker.Pusher(local, bucket, run_id, Log(0, 1))
        pusher.push(final=False)
        for run in ranks:
            log(run, 10)
        print(f"\n{REQUESTS}")
        requests("Rank 0 syncs 10 steps of every rank", lambda: pusher.push(final=False))
    sys.stdout.flush()
    os._exit(0)


def traffic() -> None:
    print(REQUESTS)
    store = runstore.open("one")
    store.push(URL, runs=[])
    requests("Push the finished run", lambda: store.push(URL))
    requests("Push it again", lambda: store.push(URL))
    os.mkdir("laptop")
    requests("Pull it", lambda: runstore.open("laptop").pull(URL))
    remote = runstore.open(URL)
    requests("The first query of the bucket", remote.runs)
    requests("Each later one", remote.runs)

    options = {"keep": runstore.Keep(best=0), "quiet": True, "capture": False}
    with (
        runstore.init(id="live", store="live", **options) as run,
        endpoints.endpoint_at(Path("live").absolute()) as local,
        endpoints.endpoint_at(URL) as bucket,
    ):
        pusher = worker.Pusher(local, bucket, "live", Log(0, 1))
        pusher.push(final=False)
        requests("Sync nothing new", lambda: pusher.push(final=False))
        log(run, 100)
        requests("Sync 100 steps", lambda: pusher.push(final=False))
        for name in (
            f"Sync a checkpoint of {STATE_BYTES >> 20} MiB",
            "Sync the next, and free that",
        ):
            log(run, 1)
            save(run, STATE_BYTES)
            requests(name, lambda: pusher.push(final=False))


def main() -> None:
    real = endpoints.backend_at
    endpoints.backend_at = lambda at: Counting(Path("bucket").absolute()) if at == URL else real(at)
    worker.say, cache.FRESH = lambda **_: None, 0
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["XDG_CACHE_HOME"] = os.path.join(folder, "cache")
        files()
        print()
        traffic()
        for count in RANKS:
            print(f"\n{SIZES}", flush=True)
            process = multiprocessing.get_context("fork").Process(target=job, args=[count])
            process.start()
            process.join()
            assert process.exitcode == 0


if __name__ == "__main__":
    main()
