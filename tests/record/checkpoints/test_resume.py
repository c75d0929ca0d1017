import math
import random
import time

import numpy as np
import pytest

import runstore
from tests.support import blob_of, curve, flip, wait_until


@pytest.fixture
def attempt(spawn, maybe_compact):
    """Open the run in another process, do something with it, and be killed."""

    def live_and_die(source, **arguments):
        process = spawn(id="r", **arguments)
        process(source)
        process.kill()
        maybe_compact()

    return live_and_die


def test_the_tail_after_the_checkpoint_is_superseded_and_nobodys_best(attempt, store):
    train = "for s in range(run.restore() + 1, {} + 1):\n run.log({{'loss': s}}, s)\n"
    attempt(
        train.format(130)
        + " if s == 100: run.log({'val/acc': 0.5}, s); run.checkpoint(s)\n"
        + " if s == 125: run.log({'val/acc': 0.999}, s)"
    )
    for stop in (140, 110, 120):
        attempt(train.format(stop))
    assert curve("loss") == [(step, step) for step in range(1, 121)]
    assert store.best("val/acc")["value"].to_list() == [0.5]
    assert len(store.sql("""from events where (payload->'values'->>'val/acc') = '0.999'""")) == 1


def test_reopening_without_a_restore_supersedes_only_what_is_logged_again(attempt):
    attempt("for s in range(5): run.log({'a': 1}, s)")
    attempt("for s in range(5): run.log({'b': 2}, s)\nrun.log({'a': 3}, 0); run.log({'a': 4}, 0)")
    assert curve("a") == [(0, 3), (0, 4), (1, 1), (2, 1), (3, 1), (4, 1)]
    assert curve("b") == [(step, 2) for step in range(5)]


def test_a_value_logged_just_after_the_checkpoint_stays_and_is_its_score(attempt, store):
    attempt("run.checkpoint(100); run.log({'acc': 0.7}, 100)", maximize="acc")
    attempt("assert (run.restore(), run.last('acc')) == (100, 0.7)")
    assert (curve("acc"), store.run("r").checkpoint("best").score) == ([(100, 0.7)], 0.7)


def test_the_best_survives_a_restart(attempt, store):
    attempt("run.log({'loss': 0.3}, 1); run.checkpoint(1)", minimize="loss")
    attempt("run.restore(); run.log({'loss': 0.5}, 2); run.checkpoint(2)")
    found = store.sql("select step, score, is_last, is_best from checkpoints order by step")
    assert found.rows() == [(1, 0.3, False, True), (2, 0.5, True, False)]


def test_an_epochs_value_stays_replaceable_across_two_resumes(attempt):
    attempt("run.checkpoint(1000); run.log({'val': 1}, 4)")
    attempt("run.restore(); run.checkpoint(1100)")
    attempt("run.restore(); run.log({'val': 2}, 4)")
    assert curve("val") == [(4, 2)]


def test_an_init_checkpoint_at_every_start_does_not_hide_the_last(attempt, store):
    attempt("run.checkpoint(0, name='init'); assert run.restore() == 0; run.checkpoint(50)")
    attempt("run.checkpoint(0, name='init'); assert run.restore() == 50")
    assert store.sql("select step, name from checkpoints").rows() == [(0, "init"), (50, None)]


def test_a_restore_without_a_checkpoint_starts_the_history_again(attempt):
    attempt("run.log({'x': 1}, 5)")
    attempt("run.log({'y': 1}, 0); assert run.restore() == 0; run.log({'x': 2})")
    assert (curve("x"), curve("y")) == ([(1, 2)], [(0, 1)])


def test_a_rewind_of_some_keys_leaves_the_others_and_the_checkpoints(attempt, store):
    attempt("for s in range(4): run.log({'batch': s, 'epoch': s}, s)\nrun.checkpoint(3)")
    attempt("run.rewind(1, keys='epoch'); run.log({'epoch': 9}, 1)")
    assert (curve("epoch"), len(curve("batch"))) == ([(0, 0), (1, 9)], 4)
    assert store.run("r").checkpoint().step == 3


@pytest.mark.parametrize(
    ("scores", "best"), [([math.nan, 0.5, 0.4], 1), ([0.5, 0.5], 0), ([-math.inf, None], 0)]
)
def test_nan_is_never_best_and_a_tie_goes_to_the_earlier(run, store, scores, best):
    for step, score in enumerate(scores):
        run.checkpoint(step, score=score)
    assert store.run("r").checkpoint("best").step == best


def test_with_only_nan_there_is_no_best(run, store):
    run.checkpoint(1, score=math.nan)
    with pytest.raises(KeyError, match="no best checkpoint"):
        store.run("r").checkpoint("best")


def test_the_score_is_the_given_one_then_this_steps_then_the_last_calls(init, maybe_compact):
    run = init(maximize="acc")
    for step, score in ((1, 0.9), (2, None)):
        run.log({"acc": 0.1}, step)
        run.checkpoint(step, score=score)
    run.log({"acc": 0.2, "note": "by epoch"}, step=0)
    run.checkpoint(3)
    run.log({"other": 1}, step=4)
    run.checkpoint(4)
    assert maybe_compact().sql("select score from checkpoints")["score"].to_list() == [
        0.9,
        0.1,
        0.2,
        None,
    ]


def test_an_epochs_value_does_not_score_the_batch_with_its_number(init, maybe_compact):
    run = init(maximize="val")
    for epoch in range(1, 21):
        run.log({"train": 0}, step=epoch * 10)
        run.log({"val": epoch if epoch != 2 else 99}, step=epoch)
        run.checkpoint(epoch * 10)
    store = maybe_compact()
    assert store.sql("select score from checkpoints")["score"].to_list() == [1, 99, *range(3, 21)]
    assert store.run("r").results("best")["val"] == 99


def test_checkpoints_can_be_scored_after_the_training(init, maybe_compact):
    run = init(maximize="val")
    run.log({"val": 0}, step=0)
    for step in (1, 2, 3):
        run.checkpoint(step)
    for step in (1, 2, 3):
        run.log({"val": step}, step=step)
    assert maybe_compact().sql("select score from checkpoints")["score"].to_list() == [1, 2, 3]


def test_a_misspelt_objective_is_named(init, store):
    run = init(maximize="val_acc")
    run.log({"val/acc": 1})
    run.checkpoint()
    with pytest.raises(KeyError, match="'val_acc' was not logged; did you mean 'val/acc'"):
        store.run("r").checkpoint("best")


def test_a_restore_says_what_it_supersedes(init, capsys):
    for checkpoint, said in (
        (False, "steps up to 9 are"),
        (True, "step 5; the steps after it, up to 9"),
    ):
        with init() as run:
            if checkpoint:
                run.checkpoint(5)
            run.log({"x": 1}, 9)
        with init(quiet=False) as run:
            run.restore()
        assert said in capsys.readouterr().err


def test_saving_a_step_again_replaces_it_and_a_name_moves(run, store):
    state = {}
    run.register(state=state)
    saves = [(1, None), (1, None), (2, "a"), (3, "a"), (4, "b"), (4, None), (5, None), (5, "end")]
    for state["n"], (step, name) in enumerate(saves):
        run.checkpoint(step, name=name, score=1 if state["n"] == 6 else None)
    found = store.sql("select step, name from checkpoints").rows()
    assert found == [(1, None), (2, None), (3, "a"), (4, "b"), (4, None), (5, "end")]
    loaded = [store.run("r").checkpoint(which).load() for which in (1, "a", "b", 4, "best")]
    assert [each["state"]["n"] for each in loaded] == [1, 3, 4, 5, 7]


def test_load_state_changes_no_history_and_rewind_to_does(init, store):
    run, state = init(maximize="acc"), {}
    run.register(state=state)
    for state["step"], acc in ((1, 0.9), (2, 0.5)):
        run.log({"acc": acc}, state["step"])
        run.checkpoint()
    assert (run.load_state("best"), state, len(curve("acc"))) == (1, {"step": 1}, 2)
    assert (run.restore(rewind_to="best"), run.step, run.last("acc")) == (1, 1, 0.9)
    assert (curve("acc"), store.run("r").checkpoint().step) == ([(1, 0.9)], 1)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda run: run.restore(rewind_to=7), KeyError, "at step 7; the nearest is 1"),
        (lambda run: run.restore(rewind_to="lats"), KeyError, "did you mean 'last'"),
        (lambda run: run.checkpoint(0.5), ValueError, "whole number"),
        (lambda run: run.checkpoint(name="best"), ValueError, "cannot be named"),
        (lambda run: run.checkpoint(score="high"), TypeError, "score must be one number"),
        (lambda run: run.rewind("1"), TypeError, "whole number"),
        (lambda run: run.rewind(0, keys=3), TypeError, "keys must be"),
    ],
)
def test_bad_arguments_change_nothing(run, store, call, kind, cause):
    run.checkpoint(1)
    before = store.sql("from events")
    with pytest.raises(kind, match=cause):
        call(run)
    assert store.sql("from events").equals(before)


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_and_never_to_a_fresh_start(init, root):
    with init() as run:
        state, blobs = {}, []
        run.register(state=state)
        for step in (1, 2):
            state["w"] = np.full(1 << 17, float(step))
            run.checkpoint(step)
            blobs.append(blob_of(root, state["w"]))
    run = init()
    run.register(state=state)
    flip(blobs[1], -1)
    with pytest.warns(runstore.RunstoreWarning, match=f"step 1.*{blobs[1].name} is damaged"):
        assert (run.restore(), state["w"][0]) == (1, 1)
    blobs[0].unlink()
    with pytest.raises(OSError, match=r"no checkpoint .* is valid"):
        run.restore()


TRAINING = """
    import signal, numpy as np
    np.random.seed(0)
    state = {"w": np.zeros(1 << 17), "rng": np.random.default_rng(1)}
    with runstore.init(id=run_id, store=root, quiet=True) as run:
        run.register(state=state)
        for step in range(run.restore() + 1, 151):
            state["w"] += state["rng"].normal(size=1 << 17) + np.random.rand()
            run.log({"w": state["w"].sum()}, step=step)
            if step % 3 == 0:
                run.log({"epoch": state["w"][0], "note": f"at {step}"}, step=step // 3)
                run.checkpoint(step)
        if is_doomed:
            signal.pause()
"""


def test_killed_anywhere_even_while_saving_a_run_ends_as_an_unbroken_one(spawn, store):
    spawn()(TRAINING, run_id="unbroken", is_doomed=False)
    draw = random.Random(0).uniform
    for attempt in range(1, 7):
        process = spawn()
        process.start(TRAINING, run_id="r", is_doomed=True)
        starts = "from events where run_id = 'r' and type = 'restored' and attempt = ?"
        wait_until(lambda attempt=attempt, starts=starts: len(store.sql(starts, [attempt])))
        time.sleep(draw(0, 0.05))
        process.kill()
    spawn()(TRAINING, run_id="r", is_doomed=False)
    assert len(store.sql("from attempts where status = 'crashed'")) == 6
    for key in ("w", "epoch"):
        assert curve(key) == curve(key, "unbroken")
    assert store.sql("select count(*) from texts group by run_id").rows() == [(50,), (50,)]
    weights = [store.run(run).checkpoint().load()["state"]["w"] for run in ("r", "unbroken")]
    assert weights[0].tobytes() == weights[1].tobytes()
