import math

import numpy as np
import pytest
import torch

import runstore
from runstore import Keep, events
from tests.support import blob_files, blob_of, ours, weights


@pytest.fixture
def train(init):
    """A checkpoint for each score, at steps 10, 20 and so on."""

    def with_scores(scores, **arguments):
        run, state = init(**arguments), {}
        run.register(state=state)
        for step, score in enumerate(scores, start=run.restore() // 10 + 1):
            state["w"] = weights(step)
            run.log({"acc": score}, step * 10)
            run.checkpoint(step * 10)
        return run

    return with_scores


def kept(store):
    return store.sql("select step from checkpoints where run_id = 'r'")["step"].to_list()


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (None, [10, 20, 30, 40, 50, 60]),
        (Keep(), [20, 60]),
        (Keep(last=2, best=2), [20, 40, 50, 60]),
        (Keep(last=0, best=0), [60]),
        (Keep(best=0, every=30), [30, 60]),
        (Keep(best=0, every=25), [30, 50, 60]),
    ],
)
def test_disk_is_freed_while_training_runs(train, store, root, keep, expected):
    train([0.1, 0.9, math.nan, 0.9, None, 0.2], keep=keep, maximize="acc")
    assert kept(store) == expected
    on_disk = [n * 10 for n in range(1, 7) if blob_of(root, weights(n)).exists()]
    assert on_disk == expected
    for step in expected:
        loaded = store.run("r").checkpoint(step).load()
        assert (loaded["state"]["w"] == weights(step // 10)).all()
    assert store.gc(dry_run=True).files == 0


def test_the_named_the_newest_and_the_highest_stay(init, store):
    run = init(keep=Keep(last=0, best=0))
    for step, name in ((1, "start"), (2, None), (9, None), (3, None), (4, None)):
        run.checkpoint(step, name=name)
    assert kept(store) == [1, 4, 9]


def test_the_best_survives_a_restart(train, store):
    train([0.3, 0.4], keep=Keep(), minimize="acc").finish()
    train([0.5, 0.6], keep=Keep()).finish()
    assert kept(store) == [10, 40]


def test_a_score_that_comes_after_the_call_counts(init, store):
    with init(keep=Keep(), maximize="acc") as run:
        for step, acc in enumerate([0.5, 0.9, 0.1, 0.2]):
            run.checkpoint(step)
            run.log({"acc": acc}, step)
    assert kept(store) == [1, 3]


def test_a_borrowed_score_does_not_cost_the_best(init, store):
    with init(keep=Keep(), maximize="acc") as run:
        run.checkpoint(1, score=0.5)
        run.log({"acc": 0.9}, 2)
        run.checkpoint(3)
        run.log({"acc": 0.1}, 3)
    assert store.run("r").checkpoint("best").step == 1


def test_an_objective_that_scores_nothing_warns_and_nothing_is_removed(train, store):
    with pytest.warns(runstore.RunstoreWarning, match="removes nothing.*did you mean 'acc'"):
        train([1, 2, 3], keep=Keep(), maximize="ac").finish()
    assert kept(store) == [10, 20, 30]


def test_a_few_saves_may_wait_for_the_first_evaluation_without_a_warning(init):
    run = init(keep=Keep(), maximize="acc")
    for step in range(1, 6):
        run.checkpoint(step)
    with pytest.warns(runstore.RunstoreWarning, match="removes nothing"):
        run.checkpoint(6)


def test_the_best_results_outlive_the_best_weights(train, maybe_compact):
    train([0.9, 0.1], keep=Keep(best=0), maximize="acc")
    stored = maybe_compact().run("r")
    assert stored.results("best") == {"acc": 0.9}
    with pytest.raises(KeyError, match=r"freed the best checkpoint.*step 10"):
        stored.checkpoint("best")


def test_a_checkpoint_that_was_freed_in_the_hand_says_so(train, store):
    train([1]).finish()
    held = store.run("r").checkpoint()
    train([2], keep=Keep(best=0))
    with pytest.raises(KeyError, match="Keep has freed it"):
        held.load()


def test_blobs_that_another_run_uses_stay_even_if_it_is_deleted(train, store):
    train([1], id="other").finish()
    store.delete("other")
    train([1, 2], keep=Keep(best=0))
    store.undelete("other")
    assert (store.run("other").checkpoint().load()["state"]["w"] == weights(1)).all()


def test_an_abandoned_tail_and_a_killed_save_are_freed_by_the_next_attempt(spawn, init, root):
    process = spawn(id="r")
    process("""
        from tests.support import weights
        run.register(state=(state := {}))
        for step in (1, 2):
            state["w"] = weights(step)
            run.checkpoint(step, name=str(step))
        run._recorder.blob_writer("state").put(weights(3).tobytes())
    """)
    process.kill()
    with init(keep=Keep()) as run:
        run.register(state={})
        run.restore(rewind_to=1)
        run.checkpoint(1, name="1")
    assert [blob_of(root, weights(n)) in blob_files(root) for n in (1, 2, 3)] == [
        True,
        False,
        False,
    ]


def test_nothing_is_freed_while_some_run_cannot_be_read(train, store, root):
    train([1], id="other").finish()
    next(root.glob("runs/other/*.commit")).write_bytes(b"damaged")
    with pytest.warns(runstore.RunstoreWarning, match=r"not freed.*other.*damaged"):
        train([1, 2], keep=Keep(best=0)).finish()
    assert blob_of(root, weights(1)).exists()


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [({"last": -1}, ValueError), ({"every": 0}, ValueError), ({"best": "all"}, TypeError)],
)
def test_a_bad_count_is_named(arguments, kind):
    with pytest.raises(kind, match=f"Keep's {next(iter(arguments))}"):
        Keep(**arguments)


def by_epoch(run, key, values):
    """Log by epoch, and save by batch."""
    first = run.restore() // 100 + 1
    for epoch, value in enumerate(values, start=first):
        run.log({key: value}, step=epoch)
        run.checkpoint(epoch * 100)


def test_a_changed_objective_warns_and_frees_nothing_by_the_old_scores(init, maybe_compact):
    with init(maximize="acc") as run:
        by_epoch(run, "acc", [0.1, 0.9, 0.5])
    with pytest.warns(runstore.RunstoreWarning, match="maximize='acc' to minimize='loss'"):
        run = init(minimize="loss", keep=Keep(last=1, best=1))
    by_epoch(run, "loss", [3.0, 2.0, 4.0, 5.0])
    found = maybe_compact().sql("select step, score, is_best from checkpoints").rows()
    assert found == [*((s, None, False) for s in (100, 200, 300)), (500, 2, True), (700, 5, False)]
    run.finish()
    with pytest.warns(runstore.RunstoreWarning, match="minimize='loss' to maximize='acc'"):
        init(maximize="acc").finish()
    assert maybe_compact().run("r").checkpoint("best").score == 0.9


@pytest.mark.parametrize("before", [{}, {"maximize": "acc"}])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_given_score_is_not_taken_for_one_of_a_later_objective(init, store, before, ranks):
    def job(**objective):
        return [init(rank=rank, world_size=ranks, **objective) for rank in range(ranks)]

    for run in job(**before):
        run.checkpoint(1, score=0.01)
        run.finish()
    with pytest.warns(runstore.RunstoreWarning, match="objective"):
        leader, *_ = job(minimize="loss")
    assert leader.checkpoint(2, score=0.5, if_best=True)
    assert store.sql("select score from checkpoints")["score"].to_list() == [None, 0.5]


def test_a_changed_direction_ranks_the_same_scores_and_keeps_the_old_best(train, store):
    train([0.9, 0.1], keep=Keep(), maximize="acc").finish()
    with pytest.warns(runstore.RunstoreWarning, match="objective"):
        train([0.5, 0.6], keep=Keep(), minimize="acc").finish()
    assert (kept(store), store.run("r").checkpoint("best").step) == ([10, 20, 40], 20)


def test_an_objective_that_is_added_later_is_no_change(train, store):
    train([0.9, 0.1]).finish()
    train([0.5], keep=Keep(), maximize="acc").finish()
    assert kept(store) == [10, 30]


def test_the_training_is_told_when_an_evaluator_changes_the_objective(init, train, store):
    run = train([0.9], keep=Keep(), maximize="acc")
    with pytest.warns(runstore.RunstoreWarning, match="objective"):
        init(resume="attach", minimize="loss").finish()
    run.register(state={"w": weights(2)})
    with pytest.warns(runstore.RunstoreWarning, match="another process has changed"):
        run.checkpoint(20)
    assert kept(store) == [10, 20]


@pytest.mark.parametrize(
    ("background", "dtype", "size", "bad"),
    [
        (False, torch.float16, 3, math.inf),
        (True, torch.bfloat16, 3, -math.nan),
        (False, torch.float32, 600_000, math.nan),
        (True, torch.float64, 600_000, math.inf),
    ],
)
def test_the_last_finite_checkpoint_outlives_a_nan(init, store, background, dtype, size, bad):
    run, model = init(keep=Keep(last=2)), {"w": torch.ones(size, dtype=dtype)}
    run.register(model=model)
    with pytest.warns(runstore.RunstoreWarning) as caught:  # noqa: PT031
        for step in range(10, 60, 10):
            model["w"][-1] = step if step < 23 else bad
            run.checkpoint(step, background=background)
        run.finish()
    (message,) = ours(caught)
    assert "step 30 has NaN or infinite values in model" in message
    assert kept(store) == [20, 40, 50]
    (run := init(keep=Keep(last=1))).register(model=model)
    with pytest.warns(runstore.RunstoreWarning, match=r"restore\(rewind_to=20\)"):
        run.checkpoint(run.restore() + 10)
    run.finish()
    assert kept(store) == [20, 60]
    with init(keep=Keep(last=1)) as run:
        run.register(model=model)
        run.checkpoint(run.restore(rewind_to=20) + 10)
    assert (kept(store), model["w"][-1]) == ([30], 20)


def test_a_nan_in_one_ranks_shard_counts(init, store):
    runs = [init(rank=rank, world_size=2, keep=Keep()) for rank in (1, 0)]
    for run in runs:
        run.register(shard={"w": np.ones(2)})
        run.checkpoint(1, all_ranks=True)
    runs[0].register(shard={"w": np.array([1, np.nan])})
    runs[1].register(shard={"w": np.zeros(2)})
    runs[0].checkpoint(2, all_ranks=True)
    with pytest.warns(runstore.RunstoreWarning, match="values in shard"):
        runs[1].checkpoint(2, all_ranks=True)
    assert kept(store) == [1, 2]


def test_values_that_are_not_finite_by_design_raise_no_alarm(init, store):
    state = {"unset": np.full(4, np.nan), "best": torch.ones(2), "mask": torch.zeros(2, 2)}
    with init(keep=Keep()) as run:
        run.register(state=state)
        run.checkpoint(1)
        state["mask"][0] = -math.inf
        state["best"].fill_(math.inf)
        state.update(loss=math.nan, val=np.float32("nan"), bits=np.full(3, 0x7FFFFFFF, np.int32))
        run.checkpoint(2)
    assert kept(store) == [2]


def test_a_harmless_nan_does_not_hide_a_later_one(init, store):
    state = {"per_class": np.ones(2), "w": np.ones(2)}
    (run := init(keep=Keep())).register(state=state)
    with pytest.warns(runstore.RunstoreWarning) as caught:  # noqa: PT031
        for step in range(1, 10):
            state["per_class"][0] = math.nan if step >= 3 else 1
            state["w"][0] = math.nan if step >= 8 else step
            run.checkpoint(step)
    assert (kept(store), len(ours(caught))) == ([2, 7, 9], 2)


def test_checkpoints_that_were_never_examined_stay_while_the_weights_are_nan(init, store):
    with init() as run:
        for step in (1, 2):  # as the first release wrote them
            run._recorder.write_control(events.Checkpointed(events.now(), step, 1, "0" * 64, 0))
    with init(keep=Keep()) as run:
        run.register(state={"w": np.full(2, np.nan)})
        run.checkpoint(3)
    assert kept(store) == [1, 2, 3]


def test_the_last_checkpoint_with_the_optimizer_outlives_a_save_without(init, store):
    with init() as run:
        run.register(model={}, optimizer={})
        run.checkpoint(1)
        run.checkpoint(2)
    for step in (3, 4):
        (run := init(keep=Keep())).register(model={})
        with pytest.warns(runstore.RunstoreWarning, match="step 2, the last with optimizer"):
            run.checkpoint(step)
        run.finish()
    assert kept(store) == [2, 4]


def test_an_epoch_that_is_not_saved_does_not_rescore_the_batch_with_its_number(init, maybe_compact):
    run = init(maximize="acc", keep=Keep())
    for epoch, acc in enumerate([0.1, 0.9, *[0.3] * 6, 0.5], start=1):
        run.log({"acc": acc}, epoch)
        assert run.checkpoint(epoch * 4, if_best=True) == (epoch < 3)
    run.finish()
    assert maybe_compact().sql("select step, score from checkpoints").rows() == [(8, 0.9)]


def test_an_epoch_does_not_score_a_batch_that_has_no_score_of_its_own(init, maybe_compact):
    run = init(maximize="acc", keep=Keep())
    with pytest.warns(runstore.RunstoreWarning, match="removes nothing"):  # noqa: PT031
        for epoch in range(1, 6):
            run.checkpoint(epoch * 4)
            run.log({"acc": 1 / epoch}, epoch)
            run.log({"lr": 1}, epoch)
        run.finish()
    assert maybe_compact().sql("select score from checkpoints")["score"].to_list() == [None] * 5


def test_an_evaluation_that_lags_a_little_still_scores_its_step(init, store):
    run = init(maximize="acc")
    run.checkpoint(100)
    run.log({"acc": 0.1}, 90)
    run.log({"acc": 0.2}, 100)
    assert store.run("r").checkpoint().score == 0.2
