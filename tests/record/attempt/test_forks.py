import pytest
from PIL import Image

import runstore
from runstore.history.maintenance import compaction
from tests.support import blob_files, curve, weights


@pytest.fixture
def parent(init, maybe_compact):
    """Steps 1 to 30 over two attempts, with an epoch and a checkpoint at every tenth."""
    for stop in (15, 30):
        run, state = init(id="p", maximize="acc", config={"lr": 1, "depth": 2}), {}
        run.register(state=state)
        for step in range(run.restore() + 1, stop + 1):
            run.log({"loss": step}, step)
            if step % 10 == 0:
                state["w"] = weights(step)
                run.log({"image": Image.new("L", (2, 2), step), "array": [step] * 1000}, step)
                run.log({"acc": step}, step // 10)
                run.checkpoint(step, name=f"at{step}")
        if stop == 15:
            run.finish()
    maybe_compact()
    yield run
    run.finish()


def check_inherited(store, state):
    child = store.run("r")
    assert (state["w"] == weights(20)).all()
    assert store.metrics("loss", "r")["step"].to_list()[:20] == list(range(1, 21))
    assert child.load("image", 10).getpixel((0, 0)) == 10
    assert child.load("array").tolist() == [20] * 1000


def test_a_fork_inherits_history_config_and_state_and_copies_no_blob(
    parent, init, store, root, capsys
):
    before = blob_files(root), blob_files(root, "values")
    run = init(fork=store.run("p").checkpoint(20), config={"lr": 5}, quiet=False)
    assert "has changed: lr" in capsys.readouterr().err
    assert (blob_files(root), blob_files(root, "values")) == before
    run.register(state=(state := {}))
    assert (run.restore(), run.step, run.last("acc"), run.resumed) == (20, 20, 20, False)
    run.log({"loss": -1})
    check_inherited(store, state)
    assert (curve("loss")[19:], curve("acc")) == ([(20, 20), (21, -1)], [(1, 10), (2, 20)])
    assert (run.config, len(curve("loss", "p"))) == ({"lr": 5, "depth": 2}, 30)
    lineage = store.sql("select run_id, parent_id, parent_step, attempts, status from runs")
    assert lineage.rows() == [("p", None, None, 2, "running"), ("r", "p", 20, 1, "running")]
    saved = store.sql("select step, name, score, is_best from checkpoints where run_id = 'r'")
    assert saved.rows() == [(20, None, 20, True)]
    assert store.sql("select attempt from attempts where run_id = 'r'").rows() == [(1,)]


def test_a_fork_of_a_fork_is_whole_after_its_ancestors_are_gone(parent, init, store):
    init(id="middle", fork=store.run("p").checkpoint(20)).finish()
    init(fork=store.run("middle").checkpoint()).finish()
    parent.finish()
    store.delete("p")
    store.delete("middle")
    assert store.gc().runs == ("middle", "p")
    run = init()
    run.register(state=(state := {}))
    assert run.restore() == 20
    check_inherited(store, state)


def test_a_fork_into_another_store_takes_its_blobs_along(parent, init, store, tmp_path):
    run = init(store=tmp_path / "other", fork=store.run("p").checkpoint(20))
    run.register(state=(state := {}))
    run.restore()
    check_inherited(runstore.open(tmp_path / "other"), state)


def test_a_forking_script_that_is_started_again_resumes_itself(parent, init, store):
    for expected in (20, 21):
        with init(fork=store.run("p").checkpoint(20)) as run:
            run.register(state={})
            assert run.restore() == expected
            run.log({"loss": 0}, expected + 1)
            run.checkpoint()
    assert [step for step, _ in curve("loss")] == list(range(1, 23))
    with pytest.warns(runstore.RunstoreWarning, match="forked at step 20"):
        init(fork=store.run("p").checkpoint(30))


def test_a_fork_that_died_before_it_had_inherited_is_completed(parent, spawn, init, store):
    process = spawn()
    process("""
        import os
        from runstore.history.maintenance import compaction
        compaction.publish = lambda *_: os._exit(1)
    """)
    with pytest.raises(EOFError):
        process("runstore.init(id='r', store=root, fork=fork)", fork=store.run("p").checkpoint(20))
    process.kill()
    run = init(fork=store.run("p").checkpoint(20))
    run.register(state=(state := {}))
    run.restore()
    check_inherited(store, state)
    assert len(curve("loss")) == 20


def test_a_parent_that_is_collected_in_mid_fork_costs_nothing(parent, init, store, monkeypatch):
    def publish(*arguments, real=compaction.publish):
        monkeypatch.setattr(compaction, "publish", real)
        store.delete("p")
        store.gc()
        return real(*arguments)

    parent.finish()
    monkeypatch.setattr(compaction, "publish", publish)
    run = init(fork=store.run("p").checkpoint(20))
    run.register(state=(state := {}))
    run.restore()
    check_inherited(store, state)


def test_each_rank_of_a_fork_gets_its_own_shard(init, store):
    for rank in (0, 1):
        with init(id="p", rank=rank, world_size=2) as run:
            run.register(state={"rank": rank})
            run.log({"x": rank}, 1)
            run.checkpoint(1, all_ranks=True)
    for rank in (1, 0):
        run = init(rank=rank, world_size=2, resume="never", fork=store.run("p").checkpoint())
        run.register(state=(state := {}))
        assert (run.restore(), state, run.last("x")) == (1, {"rank": rank}, rank)
    assert curve("x") == [(1, 0), (1, 1)]


def test_what_cannot_be_a_fork_is_refused_and_writes_nothing(init, store, root):
    for run_id in "pq":
        with init(id=run_id) as run:
            run.checkpoint(1)
    fork = store.run("p").checkpoint()
    init(id="child", fork=store.run("q").checkpoint()).finish()
    with init(id="p") as run:
        run.rewind(0)
    before = sorted(root.rglob("*"))
    for arguments, kind, cause in [
        ({"fork": "p"}, TypeError, "fork must be a checkpoint"),
        ({"id": "p"}, ValueError, "cannot fork itself"),
        ({"id": "q"}, FileExistsError, "history of its own"),
        ({"id": "child"}, FileExistsError, "is a fork of 'q'"),
        ({"id": "q", "resume": "attach"}, ValueError, "only adds records"),
        ({}, KeyError, "is gone"),
    ]:
        with pytest.raises(kind, match=cause):
            init(**{"fork": fork, **arguments})
    assert sorted(root.rglob("*")) == before


def test_a_fork_inherits_an_evaluators_curve(init, store):
    trainer, evaluator = init(id="p"), init(id="p", resume="attach")
    for step in range(1, 5):
        trainer.log({"loss": 0}, step)
        trainer.checkpoint(step)
        evaluator.log({"val": step}, step)
    init(fork=store.run("p").checkpoint(3))
    assert curve("val") == [(1, 1), (2, 2), (3, 3)]
