"""Run a sweep, kill and resume a twin of one of its runs, and query the results."""

import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import polars as pl
import torch

import runstore
from runstore.demo.train import Settings, evaluate, load_splits, make_model, train
from runstore.store import Store

SWEEP = {
    f"lr{lr}-seed{seed}": Settings(lr=lr, seed=seed) for lr in (3e-4, 3e-3, 3e-2) for seed in (0, 1)
}
UNBROKEN, KILLED = "lr0.003-seed0", "killed"
KILL_AT = 430  # between two checkpoints, and in mid-epoch

LEADERBOARD = """
    select r.config.lr::double as lr, avg(s.max) as val_acc, count(*) as seeds
    from summary s join runs r using (run_id)
    where s.key = 'val/acc' and r.status = 'finished' and run_id in (select unnest($sweep))
    group by all
    order by val_acc desc
"""


def main(path: Path) -> None:
    """Run the demo's four stages in the store at `path`."""
    store = runstore.open(path)
    print(f"1. Training {len(SWEEP)} runs on handwritten digits, into {path}")
    for run_id, settings in SWEEP.items():
        train(run_id, settings, str(path), resume="overwrite")
        print(f"   {run_id:<15} val/acc {store.run(run_id).results('best')['val/acc']:.4f}")

    print(f"\n2. Training a twin of {UNBROKEN}, and killing it on the way")
    kill_and_resume(store, SWEEP[UNBROKEN])
    compare(store)

    print("\n3. The leaderboard, from SQL")
    with pl.Config(tbl_hide_dataframe_shape=True, tbl_hide_column_data_types=True):
        print(store.sql(LEADERBOARD, {"sweep": list(SWEEP)}))

    print("\n4. The best checkpoint of the best run, on digits that no run has seen")
    winner = store.best("val/acc").filter(pl.col("run_id").is_in(list(SWEEP))).row(0, named=True)
    checkpoint = store.run(winner["run_id"]).checkpoint("best")
    model = make_model(winner["dropout"])
    checkpoint.load_into(model=model)
    accuracy = evaluate(model, *load_splits()["test"])["acc"]
    print(f"   {checkpoint}: test accuracy {accuracy:.4f}")
    print(f"\nNext: runstore show {KILLED} --store {path}")


def kill_and_resume(store: Store, settings: Settings) -> None:
    options = {"id": KILLED, "store": store.path, **asdict(settings)}
    script = [sys.executable, "-m", "runstore.demo.train"]
    script += [f"--{name}={value}" for name, value in options.items()]
    # Clear what an earlier demo left, so that the steps seen below are this child's.
    runstore.init("digits", id=KILLED, store=store.path, resume="overwrite", quiet=True).finish()
    run = store.run(KILLED)

    doomed = [*script, "--resume=overwrite", f"--pause-at={KILL_AT}"]
    with subprocess.Popen(doomed, stdin=subprocess.PIPE) as child:
        while child.poll() is None and not has_logged(store, KILL_AT):
            time.sleep(0.005)
        child.kill()  # SIGKILL: no handler runs, and nothing is flushed
    check(run.status == "crashed", f"the run was to be killed in training, but it {run.status}")
    logged = store.metrics("train/loss", KILLED)["step"].to_list()
    print(f"   SIGKILL after step {logged[-1]}; its status is {run.status!r}")

    print(f"   Running the script again; it resumes from step {run.checkpoint().step}")
    subprocess.run(script, check=True)


def has_logged(store: Store, step: int) -> bool:
    """Read the run while it is being written."""
    try:
        store.run(KILLED).load("train/loss", step)
    except KeyError:
        return False
    return True


def compare(store: Store) -> None:
    """Check the resume's verdict, and that the killed run ended just as the unbroken one did."""
    query = "select verdict, compared from resumes where run_id = ?"
    verdict, compared = store.sql(query, [KILLED]).row(0)
    check(verdict == "identical", f"the resume's verdict is {verdict!r}")
    print(f"   The resume checked itself: all {compared} numbers logged twice are {verdict}")

    weights = [store.run(run_id).checkpoint().load()["model"] for run_id in (UNBROKEN, KILLED)]
    as_bits = [
        torch.cat([w.flatten() for w in each.values()]).view(torch.int32) for each in weights
    ]
    check(torch.equal(*as_bits), "the weights differ from the unbroken run's")
    print(f"   All {len(as_bits[0]):,} weights are identical to the unbroken run's, bit for bit")

    curves = [store.metrics(runs=r).select("key", "step", "value") for r in (UNBROKEN, KILLED)]
    check(curves[0].equals(curves[1]), "the curves differ from the unbroken run's")
    print(f"   So are all {len(curves[0]):,} points of its curves")


def check(holds: bool, failure: str) -> None:
    """End the demo with a message unless the condition holds."""
    if not holds:
        sys.exit(f"The demo failed: {failure}")
