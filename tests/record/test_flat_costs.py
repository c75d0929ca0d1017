"""Late in a run, a call does as much work as early. Work is counted in calls of functions."""

import pyarrow.parquet as pq
import pytest

from runstore import Keep
from runstore.history.maintenance import tiers
from runstore.history.state.reader import RunReader
from tests.support import calls_in, curve, weights


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_checkpoint_costs_what_is_kept(init, world_size):
    keep, state, calls = Keep(last=2, best=1, every=1000), {}, []
    runs = [
        init(rank=r, world_size=world_size, keep=keep, maximize="acc") for r in range(world_size)
    ]
    for run in runs:
        run.register(state=state)
    for step in range(1, 41):
        state["w"] = weights(step)
        for run in runs:
            run.log({"acc": -step}, step=step)
            run.config["epoch"] = step
            run.edit(notes=f"at {step}")
            calls.append(calls_in(run.checkpoint, step))
        assert len(run._recorder.read().assembly.loadable) <= 3
    leaders = calls[::world_size]
    assert min(leaders[-8:]) < 1.03 * min(leaders[8:16])


@pytest.mark.parametrize("world_size", [1, 2])
def test_frequent_updates_take_little_log_and_every_reader_finds_them(init, root, world_size):
    run = init(rank=0, world_size=world_size)
    (segment,) = root.glob("runs/*/*.wal")
    sizes = []
    for step in range(40):
        run.config["epoch"] = step
        run.edit(tags=[str(step)])
        sizes.append(segment.stat().st_size)
    assert sizes[-1] - sizes[-2] < 350
    assert sizes[1] - sizes[0] > 8192  # the first are written twice
    run.log({"text": "x" * 10_000})
    metadata = RunReader(root, run.id, control_only=True).read().metadata
    assert (metadata.config, metadata.tags) == ({"epoch": 39}, ("39",))


def test_a_run_that_is_often_resumed_does_not_keep_a_copy_for_each_time(init, root, monkeypatch):
    monkeypatch.setattr(tiers, "OFTEN", 2)
    with init() as run:
        for step in range(100):
            run.log({"loss": step}, step=step)
    for step in range(100, 105):
        with init() as run:
            run.log({"loss": step}, step=step)
    rows = sorted(pq.read_metadata(path).num_rows for path in root.glob("runs/*/*.metrics.parquet"))
    assert rows == [1, 2, 3, 4, 100, 101]
    assert curve("loss") == [(step, step) for step in range(105)]
