"""Aliases in one store. tests/remote/replicate/test_aliases.py has those that travel."""

import itertools
import shutil

import numpy as np
import pytest

import runstore
from runstore import Keep, RunstoreWarning, events
from runstore.errors import DamageError, InvalidError, NotFoundError, UnsupportedError
from runstore.history.checkpoints.catalog import assembled
from runstore.history.format import store_log
from runstore.storage import layout, regular
from runstore.storage.pins import BlobWriter
from tests.history.format.test_store_log import file_of, ruin
from tests.remote.support import dying
from tests.support import blob_files, blob_of, flip, weights


def save(run, *steps):
    run.register(state=(state := {}))
    for step in steps:
        state["w"] = weights(step)
        run.checkpoint(step, score=step / 10)


def loads(store, name, step):
    store.checkpoint(name).load_into(state=(state := {"w": weights(0)}))
    return np.array_equal(state["w"], weights(step))


def moves(store):
    return store.sql("select name, run_id, step, is_current from aliases").rows()


@pytest.fixture
def saved(init, store):
    """Gives the checkpoint at step 1 or 2 of the finished run "r"."""
    with init() as run:
        save(run, 1, 2)
    return store.run("r").checkpoint


def test_every_move_is_kept_and_the_last_counts_even_if_the_clock_goes_back(
    saved, store, root, monkeypatch, capsys
):
    assert (moves(store), (root / "runstore.json").read_text()) == ([], '{"format":1}\n')
    monkeypatch.setattr(events, "now", itertools.count(10**15, -(10**9)).__next__)
    saved(1).alias("a/release")
    assert (root / "runstore.json").read_text() == '{"format":2}\n'
    assert "now has format 2" in capsys.readouterr().err
    store.checkpoint("a/release").alias("other")
    saved(2).alias("a/release")
    store.unalias("other")
    assert moves(store) == [
        ("a/release", "r", 1, False),
        ("other", "r", 1, False),
        ("a/release", "r", 2, True),
        ("other", None, None, False),
    ]
    assert repr(store.checkpoint("a/release")) == repr(saved(2))
    assert loads(runstore.open(shutil.copytree(root, "moved")), "a/release", 2)
    assert store.checkpoint("a/release").diff(saved(2)).is_empty()
    assert (store.verify(), list(root.glob("runs/r/*.pin"))) == ([], [])


def test_a_name_that_is_not_there_or_cannot_be(saved, store):
    saved(1).alias("release")
    saved(1).alias("old")
    store.unalias("old")
    for call in (store.checkpoint, store.unalias):
        with pytest.raises(NotFoundError, match="no alias 'Release'; did you mean 'release'"):
            call("Release")
        with pytest.raises(NotFoundError, match="'old' was removed"):
            call("old")
    for call in (store.checkpoint, store.unalias, saved(1).alias):
        for name in ("", "a b", "a\n", "-f", "../x", "é", "x" * 201):
            with pytest.raises(InvalidError, match="invalid alias"):
                call(name)
        with pytest.raises(UnsupportedError, match="an alias must be text"):
            call(3)
    assert len(moves(store)) == 3


@pytest.mark.parametrize("fate", ["rewound", "dropped", "overwritten", "deleted"])
def test_it_loads_whatever_becomes_of_its_run_and_is_freed_once_it_is_removed(
    saved, init, store, root, fate
):
    saved(2).alias("release")
    if fate == "deleted":
        store.delete("r")
    else:
        with init(resume="overwrite" if fate == "overwritten" else "allow", keep=Keep()) as run:
            if fate == "rewound":
                run.rewind(1)
            if fate == "dropped":
                run.drop_checkpoint(store.checkpoint("release"))
            save(run, 3)
    store.gc()
    assert 2 not in store.sql("from checkpoints")["step"]
    assert loads(store, "release", 2)
    assert store.verify() == []
    with pytest.raises(NotFoundError, match="only its alias keeps it"):
        init(id="fork", fork=store.checkpoint("release"))
    (held := store.checkpoint("release")).alias("again")
    store.unalias("release")
    assert store.gc().files == 0
    store.unalias("again")
    assert store.gc(dry_run=True).bytes == store.gc().bytes > 800_000
    assert not blob_of(root, weights(2)).exists()
    for use in (held.load, lambda: held.alias("late")):
        with pytest.raises(NotFoundError, match="is gone"):
            use()
    assert len(moves(store)) == 4


def test_a_run_can_be_forked_from_an_alias(saved, init, store):
    saved(1).alias("base")
    with init(id="fork", fork=store.checkpoint("base")) as run:
        run.register(state=(state := {"w": weights(0)}))
        assert run.restore() == 1
    assert np.array_equal(state["w"], weights(1))


def test_every_ranks_shard_is_kept(init, store):
    for rank, run in enumerate([init(rank=rank, world_size=2) for rank in (0, 1)]):
        run.register(state={"w": weights(rank)})
        run.checkpoint(1, all_ranks=True)
        run.finish()
    before = blob_files(store.path)
    store.run("r").checkpoint().alias("both")
    store.delete("r")
    store.gc()
    assert blob_files(store.path) == before
    assert sorted(assembled(store.checkpoint("both")).shards) == [0, 1]


def test_keep_holds_on_to_it_until_the_alias_moves_and_reads_each_move_once(
    init, store, root, monkeypatch
):
    with init(keep=Keep(best=0)) as run:
        save(run, 1)
        store.run("r").checkpoint(1).alias("release")
        real, read = regular.read, []
        monkeypatch.setattr(regular, "read", lambda p, *a, **k: read.append(p) or real(p, *a, **k))
        save(run, 2, 3, 4)
        assert read.count(file_of(root, 1)) == 1
        assert sorted(store.sql("from checkpoints")["step"]) == [1, 4]
        store.run("r").checkpoint(4).alias("release")
        save(run, 5)
    assert sorted(store.sql("from checkpoints")["step"]) == [4, 5]
    assert not blob_of(root, weights(1)).exists()


def test_a_damaged_checkpoint_gets_no_alias(saved, store, root):
    flip(blob_of(root, weights(1)), 100)
    with pytest.raises(DamageError, match="is damaged"):
        saved(1).alias("release")
    assert (moves(store), (root / "runstore.json").read_text()) == ([], '{"format":1}\n')


@pytest.mark.parametrize("what", ["chunk", "manifest"])
def test_damage_to_what_only_an_alias_keeps_is_reported(saved, store, root, what):
    saved(1).alias("release")
    manifest = layout.blob(root, "state", assembled(saved(1)).leader.event.state)
    store.delete("r")
    store.gc()
    flip(path := manifest if what == "manifest" else blob_of(root, weights(1)), 20)
    for repair in (False, True):
        (problem,) = store.verify(repair=repair)
        assert (problem.path, problem.repaired) == (path, False)
        assert problem.cost == "the alias 'release' cannot be loaded"
    with pytest.raises(DamageError, match=path.name):
        store.checkpoint("release").load()
    if what == "manifest":
        with pytest.warns(RunstoreWarning, match="the alias 'release' needs a list of blobs"):
            assert store.gc().files == 0
    store.unalias("release")
    assert store.verify() == []


def test_a_damaged_move_never_brings_back_the_one_before_and_nothing_is_freed(
    saved, init, store, root
):
    for name, step in [("other", 1), ("release", 1), ("release", 2)]:
        saved(step).alias(name)
    ruin(file_of(root, 3))
    with pytest.raises(DamageError, match="not known what the alias 'release' points to"):
        store.checkpoint("release")
    with pytest.warns(RunstoreWarning, match=r"\.event is damaged"):
        assert moves(store) == [("other", "r", 1, True), ("release", "r", 1, False)]
    assert loads(store, "other", 1)
    with pytest.warns(RunstoreWarning, match="is not freed"), init(keep=Keep(best=0)) as run:
        save(run, 3)
    assert blob_of(root, weights(2)).exists()
    store.run("r").checkpoint(3).alias("release")
    assert loads(store, "release", 3)
    (problem,) = store.verify(repair=True)
    assert problem.cost == "an earlier move of the alias 'release' cannot be read"


@pytest.mark.parametrize(
    ("owner", "step", "holds"),
    [(BlobWriter, "adopt", False), (BlobWriter, "sync", True), (store_log, "append", True)],
)
def test_a_collector_between_any_two_steps_leaves_it_whole_or_refused(
    saved, store, monkeypatch, owner, step, holds
):
    checkpoint, real = saved(1), getattr(owner, step)
    store.delete("r")
    monkeypatch.setattr("runstore.storage.workers.THREADS", 1)
    monkeypatch.setattr(owner, step, lambda *arguments: (store.gc(), real(*arguments)))
    if holds:
        checkpoint.alias("release")
        assert loads(store, "release", 1)
    else:
        with pytest.raises(NotFoundError, match="is gone"):
            checkpoint.alias("release")
        assert moves(store) == []


def test_a_move_that_is_killed_has_happened_or_not(saved, store):
    saved(1).alias("release")
    for changes in itertools.count():
        with dying(changes):
            saved(2).alias("release")
        step = store.checkpoint("release").step
        assert loads(store, "release", step)
        assert store.verify() == []
        if step == 2:
            break
    assert changes


def test_du_counts_what_an_alias_keeps_for_its_run(saved, store, root):
    saved(1).alias("release")
    store.delete("r")
    store.gc()
    rows = {row["run_id"]: row for row in store.du().iter_rows(named=True)}
    assert rows["r"]["bytes"] == sum(path.stat().st_size for path in blob_files(root)) > 800_000
    assert (rows["r"]["history"], rows[None]["checkpoints"]) == (0, 0)
    on_disk = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    assert rows["r"]["bytes"] + rows[None]["bytes"] == on_disk


TRAIN = """
import itertools
from tests.support import weights
for life in itertools.count():
    options = dict(resume="overwrite", keep=runstore.Keep(best=0), capture=False, quiet=True)
    with runstore.init(id="r", store=root, **options) as run:
        run.register(state=(state := {}))
        for step in range(life * 4 + 1, life * 4 + 5):
            state["w"] = weights(step)
            run.checkpoint(step)
            if step % 3 == 0:
                run.rewind(step - 1)
    if (root.parent / "stop").exists():
        break
    if life % 2:
        runstore.open(root).delete("r")
"""
COLLECT = """
while not (root.parent / "stop").exists():
    runstore.open(root).gc()
"""
RELEASE = """
from tests.history.checkpoints.test_aliases import release_often
held = release_often(runstore.open(root), name)
"""


def release_often(store, name):
    """Alias the oldest checkpoint, which is about to be freed. The last alias must still load."""
    held = []
    while len(set(held)) < 12:
        try:
            checkpoint = store.run("r").checkpoint(store.sql("from checkpoints")["step"].min() or 0)
            if held:
                assert loads(store, name, held[-1])
            checkpoint.alias(name)
            held.append(checkpoint.step)
        except NotFoundError:
            pass
        assert not held or loads(store, name, held[-1])
    return held


@pytest.mark.slow
def test_aliases_race_with_keep_rewinds_overwrites_rm_and_gc(spawn, store, root):
    trainer, collector, releasers = spawn(), spawn(), {name: spawn() for name in "ab"}
    trainer.start(TRAIN)
    collector.start(COLLECT)
    for name, process in releasers.items():
        process.start(RELEASE, name=name)
    for process in releasers.values():
        process.result()
    (root.parent / "stop").touch()
    trainer.result()
    collector.result()
    store.delete("r")
    store.gc()
    for name, process in releasers.items():
        assert [step for which, _, step, _ in moves(store) if which == name] == process("held")
        assert loads(store, name, process("held[-1]"))
    assert store.verify() == []
