"""Whatever is copied where and when, every store stays valid, and all end up alike."""

import os
import random

import pytest

import runstore
from runstore import Keep
from runstore.remote.replicate import log_replication
from tests.remote.support import history, new_store, opened

SEEDS = range(100 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 3)


class Rank:
    """It writes to a store of its own, and its state is the step."""

    def __init__(self, store, rank):
        self._store, self._rank, self._step = store, rank, 0
        self._open()

    def log(self):
        self._step += 1
        self.run.log({"b": self._step, "a": self._rank, "t": "text"}, step=self._step)

    def save(self):
        self.log()
        self._state["step"] = self._step
        self.run.checkpoint(self._step)

    def restart(self):
        self.run.finish()
        self._open()
        self._step = self.run.restore()

    def _open(self):
        self.run = opened(self._store.path, rank=self._rank, world_size=2, keep=Keep(best=0))
        self._state = {"step": 0}
        self.run.register(state=self._state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:runstore.*rank")
@pytest.mark.parametrize("seed", SEEDS)
def test_any_order_of_writing_compacting_and_copying_converges(bucket, tmp_path, monkeypatch, seed):
    draw, dest = random.Random(seed), bucket
    monkeypatch.setattr(log_replication, "SEGMENT_BYTES", draw.choice([100, 1 << 20]))
    stores = [new_store(tmp_path / name) for name in "abc"]
    leader, other = Rank(stores[0], 0), Rank(stores[1], 1)
    stores[0].push(dest)
    for _ in range(40):
        one, two = draw.sample(stores, 2)
        do, *arguments = draw.choice(
            [
                *(
                    [act]
                    for act in (leader.log, leader.save, leader.restart, other.log, other.save)
                ),
                *([one.compact], [one.gc], [one.push, two.path]),
                *([one.push, dest], [one.pull, dest]) * 2,
            ]
        )
        do(*arguments)
        assert one.verify() == two.verify() == []
    for rank in (leader, other):
        rank.run.finish()
    own = [
        row
        for rank in (0, 1)
        for row in stores[rank].sql("from events where rank = ?", [rank]).rows()
    ]
    for store in stores:
        store.push(dest)
    for store in stores:
        store.pull(dest)
        assert history(store.path) == history(dest)
        assert store.verify() == []
    assert history(dest)["events"] == sorted(map(repr, own))
    for (step,) in runstore.open(dest).sql("select step from checkpoints").rows():
        assert runstore.open(dest).run("r").checkpoint(step).load()["state"] == {"step": step}
