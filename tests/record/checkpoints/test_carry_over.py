"""Saving a step again, with less than its checkpoint held."""

import random

import pytest

import runstore
from tests.support import blob_of, weights


@pytest.fixture
def trained(init):
    """Saves step 1, and returns the next random number after it."""

    def train(name=None):
        with init() as run:
            run.register(model={"w": weights(0)}, optimizer={"m": weights(1), "v": weights(2)[:9]})
            run.checkpoint(1, name=name)
        return random.random()

    return train


def resumed(init):
    with init() as run:
        run.register(model=(model := {}), optimizer=(optimizer := {}))
        assert run.restore() == 1
        return model, optimizer, random.random()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("old", "new"), [(None, "release"), (None, None), ("a", "a"), ("a", "b")])
def test_what_is_not_registered_is_carried_over(init, trained, store, old, new, background):
    draw = trained(old)
    run = init(keep=runstore.Keep())
    run.register(model={})
    with pytest.warns(runstore.RunstoreWarning, match="also holds optimizer"):  # noqa: PT031
        run.checkpoint(run.load_state(1), name=new, background=background)
        run.finish()
    store.gc()
    model, optimizer, drawn = resumed(init)
    assert (model["w"] == weights(0)).all()
    assert (optimizer["m"] == weights(1)).all()
    assert (optimizer["v"] == weights(2)[:9]).all()
    assert (drawn, store.verify()) == (draw, [])


def test_naming_a_loaded_checkpoint_leaves_its_generators_as_they_were(init, trained):
    draw = trained()
    with init() as run:
        run.register(model={}, optimizer={})
        run.checkpoint(run.load_state(1), name="release")
    assert resumed(init)[2] == draw


def test_a_damaged_checkpoint_does_not_stand_in_the_way(init, trained, store, root):
    trained()
    blob_of(root, weights(1)).unlink()
    with init() as run:
        run.register(model={})
        run.checkpoint(run.load_state(1))
    assert list(store.run("r").checkpoint(1).load()) == ["model"]


@pytest.mark.parametrize("all_ranks", [False, True])
def test_one_rank_does_not_replace_several_in_silence(init, store, all_ranks):
    for rank in (0, 1):
        with init(rank=rank, world_size=2) as run:
            run.register(shard={"rank": rank})
            run.checkpoint(1, all_ranks=all_ranks)
    run = init()
    run.register(shard={})
    told = pytest.raises if all_ranks else pytest.warns
    with told(runstore.Error if all_ranks else runstore.RunstoreWarning, match="state of 2 ranks"):
        run.checkpoint(1)
    assert store.sql("select ranks from checkpoints").item() == (2 if all_ranks else 1)


def test_a_save_that_was_not_loaded_from_the_step_is_refused(init, trained):
    draw = trained()
    with init() as run:
        run.register(model={"w": 0})
        with pytest.raises(runstore.Error, match=r"also holds optimizer.*load_state\(1\)"):
            run.checkpoint(1)
    assert resumed(init)[2] == draw


@pytest.mark.parametrize("reopened", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_naming_the_best_keeps_its_step_its_score_and_its_past(
    init, maybe_compact, reopened, given
):
    (run := init(maximize="acc")).register(model=(model := {}))
    for model["epoch"], acc in enumerate([0.3, 0.9, 0.2], start=1):
        run.log({"loss": 1}, model["epoch"] * 100)
        run.log({"acc": acc}, model["epoch"])
        run.checkpoint(model["epoch"] * 100, score=acc if given else None)
    if reopened:
        run.finish()
        (run := init()).register(model=model)
    run.load_state("best")
    run.checkpoint(name="release")
    stored = maybe_compact().run("r")
    best = stored.checkpoint("best")
    assert (best.name, best.step, best.score) == ("release", 200, 0.9)
    assert stored.checkpoint().load() == {"model": {"epoch": 3}}
    assert stored.results("best")["acc"] == 0.9
    assert init(id="fork", fork=best).step == 200
    assert (run.restore(rewind_to="release"), run.step) == (200, 200)
