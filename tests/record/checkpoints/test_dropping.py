import pytest

import runstore
from tests.support import blob_of, weights


@pytest.fixture
def save(run):
    run.register(state=(state := {}))

    def at(step, seed=None, **arguments):
        state["w"] = weights(step if seed is None else seed)
        run.checkpoint(step, **arguments)

    return at


def kept(store):
    return store.sql("select step, name from checkpoints order by step, name").rows()


@pytest.mark.parametrize("which", ["a", 1])
def test_a_dropped_checkpoint_is_gone_and_its_disk_is_freed(run, save, store, root, which):
    save(1, name="a")
    save(2, name="b")
    run.drop_checkpoint(which)
    run.finish()
    assert kept(store) == [(2, "b")]
    assert [blob_of(root, weights(step)).exists() for step in (1, 2)] == [False, True]


def test_asking_for_a_best_that_was_dropped_names_the_call(run, save, store):
    save(1, score=0.9)
    save(2, score=0.1)
    run.drop_checkpoint(1)
    with pytest.raises(KeyError, match=r"drop_checkpoint\(\) has freed the best.*is at step 2"):
        store.run("r").checkpoint("best")


def test_the_one_that_lost_its_name_is_dropped_and_not_its_twin(run, save, store):
    save(1, name="latest", score=0.9)
    save(1, name="top", score=0.9)
    old = runstore.open(run.store_path).run("r").checkpoint("latest")
    save(2, name="latest", score=0.1)
    run.drop_checkpoint(old)
    assert kept(store) == [(1, "top"), (2, "latest")]
    assert (store.run("r").checkpoint("best").load()["state"]["w"] == weights(1)).all()


def test_one_that_was_replaced_is_freed_and_its_successor_stays(run, save, store, root):
    save(1, name="a")
    old = store.run("r").checkpoint("a")
    save(1, seed=2, name="a")
    run.drop_checkpoint(old)
    run.finish()
    assert kept(store) == [(1, "a")]
    assert [blob_of(root, weights(seed)).exists() for seed in (1, 2)] == [False, True]


def test_only_the_runs_own_checkpoints_can_be_dropped(init, run, save, store):
    save(1, name="a")
    with pytest.raises(KeyError, match="no checkpoint named 'b'"):
        run.drop_checkpoint("b")
    with pytest.raises(ValueError, match="not a checkpoint of run 'other'"):
        init(id="other").drop_checkpoint(store.run("r").checkpoint())
    with pytest.raises(RuntimeError, match="attached"):
        init(resume="attach").drop_checkpoint("a")
    init(disabled=True).drop_checkpoint("a")
    assert kept(store) == [(1, "a")]
