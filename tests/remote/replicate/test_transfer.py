import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runstore
from runstore import Keep
from runstore.errors import DamageError, ExistsError, NoFileError, NotFoundError
from runstore.remote.replicate import log_replication
from tests.remote.support import (
    backend_of,
    files,
    has_weights,
    history,
    new_store,
    opened,
    train,
    trained,
)
from tests.support import blob_of, flip, weights


def test_a_copy_reads_as_its_source_and_so_does_a_copy_of_that(store, root, dest, tmp_path):
    Path("notes.txt").write_text("hello")
    with train(opened(root, config={"lr": 0.1}, minimize="loss"), 5) as run:
        run.save("notes.txt")
    trained(root, 6)
    trained(root, 4, "fork", fork=store.run("r").checkpoint(2))
    train(opened(root, "live"), 3)
    assert store.push(dest).runs == ("fork", "live", "r")
    other = new_store(tmp_path / "other")
    assert other.pull(dest).runs == ("fork", "live", "r")
    assert history(dest) == history(other.path) == history(root)
    for copy in (runstore.open(dest), other):
        assert copy.run("r").load("picture", 4).getpixel((0, 0)) == 4
        assert copy.run("live").load("row").tolist() == [0, 1, 2]
        copy.run("r").export_file("notes.txt", "out.txt")
        assert Path("out.txt").read_text() == "hello"
    assert other.verify() == []
    assert has_weights(dest, 6)
    assert has_weights(other.path, 2, "fork")
    assert (store.push(dest).files, other.pull(dest).files, store.pull(dest).files) == (0, 0, 0)
    assert not [name for name in files(dest) if not name.endswith((".commit", ".parquet"))]


def test_a_live_log_sends_only_new_bytes_and_ends_as_parquet(store, root, dest):
    run = opened(root)
    for step in range(300):
        run.log({"x": step}, step=step)
    store.push(dest)
    run.log({"x": 300}, step=300)
    copied = store.push(dest)
    assert copied.files == 1
    assert copied.bytes < 100
    assert runstore.open(dest).run("r").status == "running"
    store.compact()
    store.push(dest)
    assert runstore.open(dest).run("r").status == "running"
    run.log({"x": 301}, step=301)
    store.push(dest)
    assert history(dest) == history(root)
    run.finish()
    store.push(dest)
    assert history(dest) == history(root)
    assert not [name for name in files(dest) if name.endswith(".wal")]


def test_a_live_run_whose_log_is_all_archived_is_running_in_its_copy(store, root, dest):
    run = train(opened(root), 2)
    store.compact()
    store.push(dest)
    assert runstore.open(dest).run("r").status == "running"
    run.log({"loss": 0}, step=3)
    store.push(dest)
    assert history(dest) == history(root)


def test_a_pull_beside_the_writer_leaves_its_log_alone(store, root, dest, tmp_path):
    run = train(opened(root), 2)
    store.push(dest)
    other = new_store(tmp_path / "other")
    other.pull(dest)
    other.compact()
    other.push(dest)
    assert store.pull(dest).runs == ("r",)
    run.log({"loss": 7}, step=7)
    run.flush()
    assert store.metrics("loss")["step"].to_list() == [1, 2, 7]
    store.push(dest)
    other.pull(dest)
    assert history(other.path) == history(dest) == history(root)


@pytest.mark.filterwarnings("ignore:runstore.*rank 0 has not opened")
def test_ranks_on_separate_disks_merge(dest, tmp_path, monkeypatch):
    monkeypatch.setattr(log_replication, "SEGMENT_BYTES", 100)
    nodes = [tmp_path / f"node{rank}" for rank in range(3)]
    for rank, node in enumerate(nodes):
        with opened(node, rank=rank, world_size=3) as run:
            run.register(state={"w": weights(rank)})
            for step in range(3):
                run.log({"b": rank, "a": float("inf"), "t": "é"}, step=step)
            run.checkpoint(2, all_ranks=True)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda node: runstore.open(node).push(dest), nodes))
    assert history(dest)["events"] == sorted(e for node in nodes for e in history(node)["events"])
    new_store(tmp_path / "new").pull(dest)
    run, state = opened(tmp_path / "new", rank=2, world_size=3), {"w": weights(9)}
    run.register(state=state)
    assert run.restore() == 2
    assert (state["w"] == weights(2)).all()


def test_stores_that_have_compacted_apart_merge(store, root, dest, tmp_path):
    run = train(opened(root), 2)
    store.push(dest)
    other = new_store(tmp_path / "other")
    other.pull(dest)
    with opened(other.path, resume="attach") as beside:
        beside.log({"acc": 1}, step=2)
    other.push(dest)
    run.log({"loss": 0.1}, step=3)
    run.finish()
    store.push(dest)
    for endpoint in (store, other):
        endpoint.pull(dest)
    assert history(root) == history(other.path) == history(dest)
    assert store.run("r").results().keys() >= {"acc", "loss"}
    assert other.run("r").status == "finished"


def test_many_may_push_the_same_run_at_once(store, root, dest):
    trained(root)
    train(opened(root), 6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: runstore.open(root).push(dest), range(4)))
    assert history(dest) == history(root)
    assert has_weights(dest, 6)


@pytest.mark.parametrize("shared", [False, True], ids=["from the start", "after a common attempt"])
def test_two_histories_under_one_id_are_reported_and_the_others_go_on(
    store, root, dest, tmp_path, shared
):
    other = new_store(tmp_path / "other")
    if shared:
        trained(root, 2)
        other.pull(root)
    trained(root, 3)
    store.push(dest)
    before = files(dest)
    trained(other.path, 6)
    trained(other.path, 1, "s")
    with pytest.raises(ExistsError, match=f"'r' was not copied.*different.*attempt {1 + shared}"):
        other.push(dest)
    assert files(dest) == before
    assert runstore.open(dest).runs()["run_id"].to_list() == ["r", "s"]
    with pytest.raises(ExistsError, match="different history"):
        other.pull(dest)


def test_runs_can_be_chosen(store, root, dest):
    for run_id in ("one", "two"):
        opened(root, run_id).finish()
    with pytest.raises(NotFoundError, match="did you mean 'two'"):
        store.push(dest, runs=["one", "twoo"])
    assert store.push(dest, runs="two").runs == ("two",)
    assert runstore.open(dest).runs()["run_id"].to_list() == ["two"]


def test_a_copy_without_checkpoints_says_so_and_can_be_completed(store, root, dest, tmp_path):
    trained(root)
    store.push(dest, checkpoints=False)
    assert not files(dest, "blobs/state")
    other = new_store(tmp_path / "other")
    other.pull(dest)
    assert history(other.path) == history(root)
    assert other.verify() == []
    for copy in (other, runstore.open(dest)):
        with pytest.raises(NoFileError, match=r"step 4.* was left out"):
            copy.run("r").checkpoint().load()
    shutil.copytree(other.path, "third")
    with pytest.raises(NoFileError, match="left out"):
        train(opened("third"), 6)
    store.push(dest)
    other.pull(dest)
    assert has_weights(other.path, 4)
    assert not [name for name in files(dest) + files(other.path) if "omitted" in name]


def test_what_keep_drops_is_freed_unless_another_run_has_it(store, root, dest):
    run = train(opened(root, keep=Keep(best=0)), 2)
    store.push(dest)
    trained(root, 2, "twin")
    store.push(dest)
    for step in (4, 6):
        train(run, step)
        store.push(dest)
    assert files(dest, "blobs/state") == files(root, "blobs/state")
    assert has_weights(dest, 6)
    assert has_weights(dest, 2, "twin")
    assert not [name for name in files(dest) if name.endswith((".unfreed", ".pin"))]


def test_a_stale_copy_does_not_bring_back_what_keep_has_dropped(store, root, dest, tmp_path):
    trained(root, 2, keep=Keep(best=0))
    stale = new_store(tmp_path / "stale")
    stale.pull(root)
    trained(root, 4, keep=Keep(best=0))
    store.push(dest)
    assert stale.push(dest).files == 0


class _Cut(BaseException):
    pass


@pytest.mark.slow
def test_a_push_may_be_cut_at_any_write(store, root, dest, monkeypatch):
    run, kind = train(opened(root, keep=Keep(best=0)), 2), type(backend_of(dest))
    budget = itertools.count(-1000)

    def cutting(real):
        def write(*arguments):
            if next(budget) >= 0:
                raise _Cut
            return real(*arguments)

        return write

    for name in ("put", "create", "delete"):
        monkeypatch.setattr(kind, name, cutting(getattr(kind, name)))
    store.push(dest, runs=[])
    cuts = 0
    for last in (4, 6, 8):
        train(run, last)
        store.compact()
        run.log({"loss": 0}, step=last + 1)
        for allowed in itertools.count():
            budget = itertools.count(-allowed)
            try:
                store.push(dest)
                break
            except _Cut:
                cuts += 1
            for (step,) in runstore.open(dest).sql("select step from checkpoints").rows():
                assert has_weights(dest, step)
        assert history(dest) == history(root)
    assert cuts >= 9


def test_a_damaged_blob_is_not_sent_and_a_valid_source_makes_up_for_it(store, root, dest):
    trained(root)
    shutil.copytree(root, "valid")
    flip(blob_of(root, weights(2)), 100)
    for path in root.glob("blobs/values/*/*"):
        flip(path, 14)
    with pytest.raises(DamageError, match=f"copied, but {blob_of(root, weights(2))} is damaged"):
        store.push(dest)
    assert blob_of(root, weights(2)).name not in str(files(dest, "blobs"))
    assert not files(dest, "blobs/values")
    assert has_weights(dest, 4)
    runstore.open("valid").push(dest)
    assert has_weights(dest, 2)
    assert runstore.open(dest).run("r").load("row", 2).tolist() == [0, 1, 2]
    assert files(dest, "blobs") == files("valid", "blobs")
    assert not [name for name in files(dest) if "omitted" in name]


@pytest.mark.parametrize("pattern", ["metrics.parquet", "commit"])
def test_a_pull_checks_what_it_gets(store, root, dest, tmp_path, pattern):
    trained(root)
    trained(root, 1, "s")
    store.push(dest)
    (name,) = (name for name in files(dest) if name.endswith(pattern))
    backend_of(dest).put(f"runs/r/{name}", b"not what was sent")
    other = new_store(tmp_path / "other")
    with pytest.raises(DamageError, match=f"'r' was not copied: {dest}/runs/r/{name} is damaged"):
        other.pull(dest)
    assert other.runs()["run_id"].to_list() == ["s"]


def test_a_lost_commit_is_not_taken_for_no_run(store, root, dest, tmp_path):
    trained(root)
    store.push(dest)
    backend_of(dest).delete("runs/r/g1-c1.commit")
    with pytest.raises(DamageError, match="commit is missing"):
        new_store(tmp_path / "other").pull(dest)


@pytest.mark.filterwarnings("ignore:runstore.*damaged")
def test_a_log_that_is_damaged_later_does_not_cost_the_copy_its_events(store, root, dest):
    run = opened(root)
    for step in range(3):
        run.log({"x": step}, step=step)
    store.push(dest)
    segment = root / "runs/r/g1-r0-a1-s0.wal"
    flip(segment, segment.stat().st_size - 3)
    run.log({"x": 3}, step=3)
    run.finish()
    with pytest.warns(runstore.RunstoreWarning, match="on record.*event 3 is lost"):
        store.push(dest)
    assert store.metrics("x")["step"].to_list() == [0, 1, 3]
    assert runstore.open(dest).metrics("x")["step"].to_list() == [0, 1, 2, 3]


def test_a_pull_from_nothing_is_an_error(store, dest):
    with pytest.raises(NoFileError, match="no store at"):
        store.pull(dest)


def test_deletions_and_undeletions_travel(store, root, dest, tmp_path):
    trained(root, 2)
    store.push(dest)
    other = new_store(tmp_path / "other")
    other.pull(dest)
    store.delete("r")
    assert store.pull(dest).runs == ()
    assert store.push(dest).runs == ("r",)
    assert other.push(dest).runs == ()
    assert runstore.open(dest).runs().is_empty()
    other.pull(dest)
    assert other.runs().is_empty()
    other.undelete("r")
    other.push(dest)
    store.pull(dest)
    assert has_weights(root, 2)
    assert has_weights(dest, 2)


def test_naming_a_run_brings_it_back_even_after_gc(store, root, dest):
    trained(root, 2)
    store.push(dest)
    store.delete("r")
    store.gc()
    assert store.pull(dest).runs == ()
    assert store.pull(dest, runs="r").runs == ("r",)
    store.gc()
    assert has_weights(root, 2)
    assert history(root) == history(dest)


@pytest.mark.parametrize("collected", [False, True])
def test_an_overwrite_hides_only_the_history_that_it_knew(store, root, dest, tmp_path, collected):
    trained(root, 2)
    store.push(dest)
    stranger = new_store(tmp_path / "stranger")
    for endpoint in (store, stranger):
        opened(endpoint.path, resume="overwrite").finish()
    opened(stranger.path, resume="overwrite").finish()
    if collected:
        store.gc()
        stranger.gc()
    with pytest.raises(ExistsError, match="has other or newer events"):
        stranger.push(dest)
    assert has_weights(dest, 2)
    store.push(dest)
    assert history(dest) == history(root)


def test_a_deletion_does_not_hide_what_was_added_since(store, root, dest, tmp_path):
    trained(root, 2)
    laptop = new_store(tmp_path / "laptop")
    laptop.pull(root)
    laptop.delete("r")
    trained(root, 4)
    store.push(dest)
    with pytest.raises(ExistsError, match="has other or newer events"):
        laptop.push(dest)
    with pytest.raises(ExistsError, match="was deleted or overwritten in"):
        laptop.pull(dest)
    assert has_weights(dest, 4)


def test_a_deleted_run_that_was_never_pushed_does_not_take_its_id(store, root, dest):
    opened(root).finish()
    store.delete("r")
    store.push(dest)
    assert not files(dest)
