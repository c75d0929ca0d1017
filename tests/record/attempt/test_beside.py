"""Several writers of one run: ranks, and evaluators that attach."""

import random

import pytest

import runstore
from tests.support import curve


def test_ranks_are_all_in_metrics_and_the_lowest_speaks_elsewhere(init, maybe_compact):
    for rank, values in ((2, {"x": 20, "y": 21}), (0, {"x": 0}), (1, {"x": 10, "y": 11})):
        init(rank=rank, world_size=3, config={"rank": rank}).log(values)
    store = maybe_compact()
    assert len(store.metrics()) == 5
    assert store.run("r").results() == {"x": 0, "y": 11}
    assert store.sql("select key, max, count from summary").rows() == [("x", 0, 1), ("y", 11, 1)]
    assert store.metrics(wide=True).rows() == [("r", 0, 0, 11)]
    assert store.run("r").config == {"rank": 0}


def test_a_rank_gets_its_own_shard_and_never_anothers_generators(init, store):
    def open_ranks(seed):
        runs = [init(rank=rank, world_size=3) for rank in range(3)]
        states = [{"n": seed + n, "rng": random.Random(seed + n)} for n in range(3)]
        for run, state in zip(runs, states, strict=True):
            run.register(state=state)
        return runs, states

    runs, _ = open_ranks(0)
    for run in runs[:2]:
        run.checkpoint(1)
    for run in runs:
        run.log({"x": 1}, 1)
        run.log({"x": 2}, 2)
        run.finish()
    runs, states = open_ranks(100)
    assert [run.restore() for run in runs] == [1, 1, 1]
    assert [state["n"] for state in states] == [0, 1, 0]
    expected = [random.Random(seed).random() for seed in (0, 1, 102)]
    assert [state["rng"].random() for state in states] == expected
    assert store.metrics().select("rank", "step").rows() == [(0, 1), (1, 1), (2, 1)]


def test_a_run_has_crashed_if_any_rank_of_its_last_job_has(spawn, init, store):
    other = spawn(id="r", rank=1, world_size=2)
    init(world_size=2).finish()
    assert store.run("r").status == "running"
    other("run.log({'x': 1})")
    other.kill()
    assert store.run("r").status == "crashed"
    init(world_size=2).finish()
    assert store.run("r").status == "finished"


def test_an_evaluator_adds_records_and_leaves_status_and_replaceability_alone(
    spawn, init, maybe_compact
):
    trainer = spawn(id="r", maximize="eval")
    trainer("run.register(state={'n': 1}); run.log({'x': 1}, 1); run.checkpoint(1)")
    with init(resume="attach") as run:
        state = {}
        run.register(state=state)
        assert (run.load_state("last"), state, run.last("x")) == (1, {"n": 1}, 1)
        run.log({"x": 2, "eval": 0.5}, 1)
        for call in (run.checkpoint, run.restore, lambda: run.rewind(0)):
            with pytest.raises(RuntimeError, match="only adds records"):
                call()
    store = maybe_compact()
    assert (store.run("r").status, curve("x")) == ("running", [(1, 1), (1, 2)])
    assert store.run("r").checkpoint("best").score == 0.5
    trainer.kill()
    init(resume="attach").finish()
    assert store.run("r").status == "crashed"


def test_a_restore_supersedes_what_an_evaluator_had_logged_but_not_what_it_logs_later(
    init, maybe_compact
):
    trainer = init()
    trainer.checkpoint(1)
    evaluator = init(resume="attach")
    evaluator.log({"eval": 1}, 1)
    evaluator.log({"eval": 2}, 2)
    trainer.finish()
    init().restore()
    maybe_compact()
    evaluator.log({"eval": 3}, 2)
    maybe_compact()
    assert curve("eval") == [(1, 1), (2, 3)]


def test_the_last_value_is_the_latest_logged_by_trainer_or_evaluator(init, maybe_compact):
    trainer = init()
    evaluator = init(resume="attach")
    for value, (run, step) in enumerate([(trainer, 1), (evaluator, 2), (trainer, 100)]):
        run.log({"acc": value, "note": str(value)}, step)
        store = maybe_compact()
        assert store.run("r").results() == {"acc": value, "note": str(value)}
        assert store.sql("select last, count from summary").row(0) == (value, value + 1)


def test_a_rank_keeps_its_shard_when_rank_0_alone_names_the_step(init):
    runs, states = [init(rank=rank, world_size=2) for rank in (0, 1)], [{"n": 0}, {"n": 1}]
    for run, state in zip(runs, states, strict=True):
        run.register(state=state)
        run.checkpoint(10)
    runs[0].checkpoint(10, name="final")
    assert (runs[1].restore(), states[1]) == (10, {"n": 1})
    runs[0].checkpoint(20)
    with pytest.warns(runstore.RunstoreWarning, match="rank 1 has no shard"):
        assert (runs[1].restore(), states[1]) == (20, {"n": 0})
