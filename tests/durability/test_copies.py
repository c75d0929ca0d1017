"""Cut the power at every step of some pushes to a folder, and push again."""

import os
import shutil

import pytest

import runstore
from runstore import Keep
from tests.durability.disk import Luck, lay_out
from tests.durability.promises import Found
from tests.durability.test_power_cuts import lucks, trial  # noqa: F401
from tests.durability.workloads import STORE, WORKLOADS

IS_LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"


def pushes(bench):
    """What is promised is of the destination. A pull is the same, seen from there."""
    dest, source = bench.root, bench.root.with_name("source")
    bench.root = source
    job = bench.open("a", keep=Keep(best=0))
    job.promise = lambda **_: None
    bench.promises[1:] = []
    bench.promise("a", at_most=9)

    def push(**promised):
        runstore.open(source).push(dest)
        bench.promise("a", exists=True, **promised)

    job.train(2).checkpoint()
    push(steps=2, last=2)
    job.train(3)  # which only the kernel has
    push(steps=3)
    job.train(4).checkpoint()
    bench.compact("a")
    job.train(6).checkpoint()
    job.save("notes.txt")
    push(steps=6, last=6, files=("notes.txt",))
    job.train(9).checkpoint()
    job.finish()
    push(steps=9, last=9, status="finished")
    runstore.open(source).delete("a")
    bench.promise("a", exists=None)
    runstore.open(source).push(dest)
    bench.promise("a", exists=False)


@pytest.mark.slow
def test_a_push_survives_a_power_cut_at_both_ends(trial, scratch, monkeypatch):  # noqa: F811
    monkeypatch.setitem(WORKLOADS, "pushes", pushes)
    trial, top = trial("pushes"), scratch / "again"
    for cut in range(trial.end + 1):
        for luck in lucks(trial.cuts.unsynced(cut)) if IS_LONG else [Luck(), Luck(0.5, "mixed")]:
            trial.cut(trial.cuts, cut, luck)
        if cut % 20 == 0:
            shutil.rmtree(top, ignore_errors=True)
            lay_out(trial.cuts.image(cut, Luck(0.5, "lost")), top)
            dest, source = top / STORE, (top / STORE).with_name("source")
            if source.exists():
                runstore.open(source).push(dest)
                assert Found.of(dest, "a") == Found.of(source, "a")
