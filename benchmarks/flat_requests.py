"""The requests that reach a real NFS server, in a small store and a large one.

It needs User-Mode Linux, as tests/system/test_nfs.py does. The stores are made outside and copied
to the server, so the client begins with empty caches. The counts are the client's own.
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import WORK, print_machine, print_table

import runstore

SIZES = (50, 500)  # finished runs
SAVES, REFRESHES = 9, 5
PAUSE = 2.0  # seconds between the refreshes of an idle page
FOLDER = WORK / "flat-requests"
QUIETLY = {"quiet": True, "capture": False}


def make_stores() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    for made, size in zip((0, *SIZES), SIZES, strict=False):
        if made:
            shutil.copytree(FOLDER / str(made), FOLDER / str(size))
        for number in range(made, size):
            with runstore.init(config={"seed": number}, store=FOLDER / str(size), **QUIETLY) as run:
                run.log({"loss": 1 / (1 + number)})


def sent() -> int:
    """Count the requests that the mount /mnt/b has made. In NFS 4 each is a compound."""
    own = Path("/proc/self/mountstats").read_text().partition("mounted on /mnt/b ")[2]
    operations = own.partition("per-op statistics")[2].partition("device ")[0]
    return sum(map(int, re.findall(r"^\s*\w+: (\d+)", operations, re.MULTILINE)))


def counted(work: Callable[[], object]) -> int:
    before = sent()
    work()
    return sent() - before


def measure(size: int) -> dict[str, float]:
    from runstore.dashboard import listing
    from runstore.dashboard.store import DashboardStore

    subprocess.run(["cp", "-a", FOLDER / str(size), "/mnt/export"], check=True)
    root, counts = Path("/mnt/b", str(size)), dict[str, float]()

    def ls() -> None:
        assert len(runstore.open(root).runs()) == size

    counts["`ls`, with no index and no cache"] = counted(ls)
    time.sleep(2 * PAUSE)  # a folder that has just changed is not judged by its stamp
    counts["`ls` again, in a new `Store`"] = counted(ls)

    store = DashboardStore(root)

    def refresh() -> None:
        time.sleep(PAUSE)
        assert listing.runs(store, listing.Page())["runs"]
        listing.fields(store, listing.InProject())

    refresh()
    counts["A refresh of the dashboard"] = statistics.mean(
        counted(refresh) for _ in range(REFRESHES)
    )

    for name, keep in (("", None), (" with `Keep`", runstore.Keep(last=2))):
        before, state = sent(), {}
        run = runstore.init(store=root, keep=keep, **QUIETLY)
        counts.setdefault("`init`", sent() - before)
        run.register(state=state)
        each = []
        for step in range(SAVES):
            state["w"] = np.random.default_rng([step, bool(keep)]).standard_normal(1 << 17)
            before = sent()
            run.log({"loss": 1.0}, step)
            run.checkpoint(step)
            run._saver._pruner._sweeper.wait()
            each.append(sent() - before)
        counts[f"`checkpoint` of 1 MiB{name}, median"] = statistics.median(each)
        counts[f"`checkpoint` of 1 MiB{name}, most"] = max(each)
        counts.setdefault("`finish`", counted(run.finish))
    return counts


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.system import nfs

    print_machine()
    make_stores()
    columns = {}
    for version in nfs.VERSIONS:
        command = ["env", f"BENCH_DIR={WORK}", "PYTHONPATH=.", sys.executable, __file__, "guest"]
        lines = nfs.run_in_guest(command, version, FOLDER)
        found = (json.loads(line[7:]) for line in lines if line.startswith("counts:"))
        for size, counts in zip(SIZES, found, strict=True):
            columns[f"NFS {version}, {size:,} runs"] = counts
    names = next(iter(columns.values()))
    rows = [[name, *(counts[name] for counts in columns.values())] for name in names]
    print_table(["Requests", *columns], rows)
    print("\nTargets: `init`, `checkpoint` and `finish` do not grow with the store. A refresh is")
    print("rationed by time, so it counts more on a busy machine.")
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    if sys.argv[1:] == ["guest"]:
        for runs in SIZES:
            print("counts:", json.dumps(measure(runs)), flush=True)
    else:
        main()
