import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import blob_of, weights


def saved(init, store, run_id, **state):
    with init(id=run_id) as run:
        run.register(state=state)
        run.checkpoint(1)
    return store.run(run_id).checkpoint()


def test_each_entry_that_differs_has_a_row(init, store):
    same = {"nan": math.nan, "big": weights(0), "set": {1, 2}}
    one = saved(
        init, store, "a", **same, gone=1, lr=0.5, path=Path("a"), curve=[0.0] * 99,
        half=torch.tensor([1, math.nan, 3], dtype=torch.bfloat16), ids=np.array([2**62, 1]),
        nested=[{"w": np.zeros(2)}], kind=np.zeros(1, np.float32), blown=torch.ones(()),
    )  # fmt: skip
    other = saved(
        init, store, "b", **same, lr=0.25, path=Path("b"), curve=[0.0] * 98 + [2.0],
        half=torch.tensor([1, math.nan, 3.5], dtype=torch.bfloat16), ids=np.array([2**62 + 1, 1]),
        nested=[{"w": np.zeros(3)}], kind=np.zeros(1), blown=torch.tensor(math.nan), new=None,
    )  # fmt: skip
    assert one.diff(other).drop("rank").rows() == [
        ("state.gone", None, "only in this checkpoint"),
        ("state.new", None, "only in the other"),
        ("state.lr", 0.25, "0.5 and 0.25"),
        ("state.path", None, "PosixPath('a') and PosixPath('b')"),
        ("state.curve", 2, "1 of 99 elements"),
        ("state.half", 0.5, "1 of 3 elements"),
        ("state.ids", 1, "1 of 2 elements"),
        ("state.nested.0.w", None, "shape (2,) and (3,)"),
        ("state.kind", None, "dtype float32 and float64"),
        ("state.blown", math.inf, "1 of 1 elements"),
    ]
    assert one.diff(one).columns == ["path", "rank", "max_difference", "detail"]
    assert one.diff(one).is_empty()


def test_arrays_with_one_hash_are_not_read_and_generators_count(init, store, root):
    one = saved(init, store, "a", big=weights(0))
    torch.rand(1)
    other = saved(init, store, "b", big=weights(0))
    blob_of(root, weights(0)).unlink()
    assert one.diff(other)["path"].to_list() == ["(generators).torch"]
    with pytest.raises(TypeError, match="another checkpoint"):
        one.diff("b")


def test_every_rank_is_compared(spawn, store):
    ranks = [spawn(id="r", rank=rank, world_size=2) for rank in (0, 1)]
    for step in (1, 2):
        for rank, process in enumerate(ranks):
            process(
                "run.register(own=[n]); run.checkpoint(s, all_ranks=True)", n=step**rank, s=step
            )
    one, other = map(store.run("r").checkpoint, (1, 2))
    assert one.diff(other).rows() == [("own.0", 1, 1, "1 and 2")]
