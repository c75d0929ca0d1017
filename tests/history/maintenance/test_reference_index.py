"""`Keep` in a store that is large enough for a reference index."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace

import runstore
from runstore import Keep
from runstore.history.maintenance import reference_index
from runstore.history.maintenance.reachability import Reachability
from runstore.history.maintenance.reference_index import IndexFolder, ReferenceIndex
from runstore.record.attempt import claim
from runstore.storage import fs, layout, stamps
from runstore.storage import root as roots
from tests.durability.promises import check_index
from tests.support import blob_files, blob_of, flip, ours

pytestmark = pytest.mark.usefixtures("all_stores_large")


def weights(seed):
    """An array with a blob of its own, since nothing else has its width."""
    return np.full(8, seed, np.int16)


class Trainer:
    def __init__(self, run):
        self.run, self._state = run, {}
        run.register(state=self._state)

    def save(self, *seeds):
        for seed in seeds:
            self._state["w"] = weights(seed)
            self.run.checkpoint(seed)
        return self


@pytest.fixture
def trainer(init, monkeypatch):
    monkeypatch.setattr(fs, "sync", lambda fd: None)
    monkeypatch.setattr(fs, "sync_folder", lambda path: None)
    return lambda run_id="r", **options: Trainer(init(id=run_id, keep=Keep(best=0), **options))


@pytest.fixture
def reads(monkeypatch):
    """The ids of the runs that collectors have looked at."""
    run_ids = []

    def of_run(self, run_id, real=Reachability.of_run):
        run_ids.append(run_id)
        return real(self, run_id)

    monkeypatch.setattr(Reachability, "of_run", of_run)
    return run_ids


@pytest.fixture
def has(root):
    return lambda seed: bool(blob_files(root) & {_blob(root, seed)})


def _blob(root, seed):
    return blob_of(root, weights(seed))


def manifest_of(store, run_id):
    run = store._run_cache.snapshot(run_id)
    return run.state.path(run.assembly.needed[-1].event.state)


def test_only_a_large_store_is_upgraded_and_indexed(trainer, root, store, monkeypatch, capsys):
    monkeypatch.setattr(reference_index, "MIN_RUNS", 2)
    ours = trainer().save(1, 2)
    assert (roots.format_of(root), layout.references(root).exists()) == (1, False)
    trainer("other").run.finish()
    store.gc()
    assert roots.format_of(root) == 1
    ours.save(3, 4)
    assert capsys.readouterr().err.count("now has format 2") == 1
    assert sorted(path.suffix for path in layout.references(root).iterdir()) == [".index", ".valid"]


def test_each_checkpoint_is_freed_with_no_look_at_other_runs(trainer, reads, has):
    trainer("finished").save(100).run.finish()
    trainer("running").save(101)
    trainer().save(1, 2).run.finish()
    reads.clear()
    resumed = trainer()
    for seed in (3, 4):
        resumed.save(seed)
        assert (has(seed - 1), has(seed)) == (False, True)
    assert set(reads) == {"r"}


def test_of_the_runs_that_share_a_blob_one_is_read_and_the_last_frees_it(trainer, reads, has):
    twins = [trainer(f"twin{number}").save(1) for number in range(3)]
    ours = trainer().save(0, 1)
    reads.clear()
    ours.save(2)
    assert len(set(reads) - {"r"}) == 1
    for twin in twins:
        assert has(1)
        twin.save(3)
    assert not has(1)


@pytest.mark.parametrize("how", ["save", "fork", "pull", "alias", "delete", "copy by hand"])
def test_a_blob_stays_for_whatever_came_to_need_it_after_the_index_was_made(
    trainer, store, root, tmp_path, has, how
):
    idle = trainer("other")
    ours = trainer().save(1, 2)
    if how in ("pull", "copy by hand"):
        trainer("new", store=tmp_path / "far").save(2).run.finish()
    match how:
        case "save":
            idle.save(2)
        case "fork":
            trainer("new", fork=store.run("r").checkpoint())
        case "pull":
            store.pull(tmp_path / "far")
        case "alias":
            store.run("r").checkpoint().alias("release")
            ours.run.drop_checkpoint(2)
        case "delete":
            idle.save(2).run.finish()
            store.delete("other")
        case "copy by hand":
            shutil.copytree(tmp_path / "far" / "runs" / "new", root / "runs" / "new")
    ours.save(3, 4)
    assert (has(2), has(3)) == (True, False)
    check_index(root)


def test_runs_are_listed_again_only_once_their_folder_has_changed(
    trainer, root, tmp_path, has, monkeypatch
):
    trainer("new", store=tmp_path / "far").save(4).run.finish()
    monkeypatch.setattr(stamps, "GRANULARITY", 0)
    ours, listings, real = trainer().save(1, 2), [], layout.run_ids
    monkeypatch.setattr(layout, "run_ids", lambda root: listings.append(root) or real(root))
    ours.save(3, 4)
    assert listings == []
    shutil.copytree(tmp_path / "far" / "runs" / "new", root / "runs" / "new")
    ours.save(5)
    assert (len(listings), has(3), has(4)) == (1, False, True)


def test_a_run_that_is_moved_away_and_back_after_a_gc_keeps_its_blobs(
    trainer, store, root, tmp_path, has
):
    ours = trainer().save(1, 2)
    trainer("archived").save(2).run.finish()
    (root / "runs" / "archived").rename(tmp_path / "archived")
    store.gc()
    (tmp_path / "archived").rename(root / "runs" / "archived")
    ours.save(3, 4)
    assert (has(2), has(3)) == (True, False)


def test_a_checkpoint_that_was_left_out_and_came_with_another_run_stays_whole(
    trainer, store, tmp_path
):
    trainer("other", store=tmp_path / "far").save(2).run.finish()
    ours = trainer().save(0)
    store.pull(tmp_path / "far", checkpoints=False)
    ours.save(1, 2)
    check_index(store.path)
    ours.save(3)
    assert store.run("other").checkpoint().load()["state"]["w"][0] == 2


def test_a_history_that_is_pulled_without_the_checkpoint_that_is_here_keeps_it(
    trainer, store, tmp_path
):
    far = trainer("other", store=tmp_path / "far")
    store.pull(tmp_path / "far")
    ours = trainer().save(1, 2)
    far.save(2).run.finish()
    store.pull(tmp_path / "far", checkpoints=False)
    ours.save(3)
    assert store.run("other").checkpoint().load()["state"]["w"][0] == 2


def test_a_save_that_began_before_the_index_keeps_what_it_pins_later(trainer, blobs, root, has):
    blob_writer = trainer("slow").run._recorder.blob_writer("state")
    blob_writer.put(b"the first chunk")
    ours = trainer().save(1, 2)
    blob_writer.adopt(_blob(root, 2).name, blobs)
    ours.save(3)
    assert has(2)


def test_a_listing_that_shows_a_replaced_index_and_not_its_flags_misleads_nobody(
    trainer, root, blobs, store, monkeypatch
):
    other, index = trainer("other"), ReferenceIndex(IndexFolder(root), Reachability(blobs))
    assert not index.among(wanted := {_blob(root, 2).name})
    other.save(2)

    def names(self, real=IndexFolder.names):
        monkeypatch.setattr(IndexFolder, "names", real)
        first_page = {name for name in real(self) if not name.endswith(".changed")}
        store.gc()
        return first_page

    monkeypatch.setattr(IndexFolder, "names", names)
    assert index.among(wanted) == wanted


def test_a_writer_of_the_first_release_is_read_for_as_long_as_it_runs(
    trainer, root, monkeypatch, has, reads
):
    with monkeypatch.context() as patch:
        started = claim.Started
        patch.setattr(
            claim, "Started", lambda *a, **k: replace(started(*a, **k), flags_changes=False)
        )
        old = trainer("old")
    ours = trainer().save(1, 2)
    with monkeypatch.context() as patch:
        patch.setattr("runstore.storage.pins.flag_change", lambda root, run_id: None)
        old.save(2).run.finish()
    ours.save(3)
    assert has(2)
    reads.clear()
    ours.save(4)
    assert set(reads) == {"r"}


@pytest.mark.parametrize("lost", ["the folder", "its files", "its flags", "a bit and a flag"])
def test_an_index_that_is_lost_is_made_again(trainer, root, has, lost):
    other, ours = trainer("other"), trainer().save(1, 2)
    other.save(2)
    folder = layout.references(root)
    kept = {"its flags": [".index"], "a bit and a flag": [".index", ".valid"]}.get(lost, [])
    for path in folder.iterdir():
        if path.suffix not in kept:
            path.unlink()
    if lost == "the folder":
        folder.rmdir()
    if lost == "a bit and a flag":
        flip(next(folder.glob("*.index")), -30)
        ours.run.finish()
        ours = trainer()
    ours.save(3, 4)
    assert (has(2), has(3)) == (True, False)
    assert sorted(path.suffix for path in folder.iterdir()) == [".index", ".valid"]


def test_an_old_index_that_a_backup_brings_back_misleads_nobody(trainer, root, tmp_path):
    other, ours = trainer("other"), trainer().save(1, 2)
    shutil.copytree(layout.references(root), tmp_path / "backup")
    other.save(9)
    ours.save(3)
    for stem in ("0" * 16, "f" * 16):
        for path in (tmp_path / "backup").iterdir():
            shutil.copy(path, layout.references(root) / f"{stem}{path.suffix}")
    check_index(root)


@pytest.mark.parametrize("is_indexed", [True, False])
def test_an_unreadable_manifest_keeps_only_the_blobs_that_it_may_list(
    trainer, store, has, is_indexed
):
    trainer("other").save(2).run.finish()
    trainer().save(*[0, 1] if is_indexed else [1]).run.finish()
    (ours := trainer()).run.register(more={"n": 1})  # or it would mend the other's manifest
    flip(manifest := manifest_of(store, "other"), 20)
    with pytest.warns(runstore.RunstoreWarning, match="that run 'other' may need are not freed"):
        ours.save(2, 3, 4)
    assert (has(1), has(3)) == (not is_indexed, False)
    flip(manifest, 20)
    ours.save(5)
    assert store.run("other").checkpoint().load()["state"]["w"][0] == 2


def test_a_run_that_is_damaged_after_it_was_indexed_keeps_only_its_own_blobs(
    trainer, root, store, has
):
    trainer("other").save(2).run.finish()
    trainer().save(0, 1).run.finish()
    next(root.glob("runs/other/*.commit")).write_bytes(b"damaged")
    with pytest.warns(runstore.RunstoreWarning, match="no blob of"):
        store.gc()
    with pytest.warns(runstore.RunstoreWarning, match="that run 'other' may need are not freed"):
        trainer().save(2, 3, 4)
    assert [has(seed) for seed in (1, 2, 3)] == [False, True, False]


def test_a_run_that_has_saved_and_cannot_be_read_stops_the_freeing(trainer, root, has):
    other, ours = trainer("other"), trainer().save(1, 2)
    other.save(2).run.finish()
    next(root.glob("runs/other/*.commit")).write_bytes(b"damaged")
    with pytest.warns(runstore.RunstoreWarning, match="is not freed"):
        ours.save(3)
    assert has(2)


def test_a_disk_that_takes_no_index_is_still_freed(trainer, monkeypatch, has, recwarn):
    def write(self, name, data):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexFolder, "write", write)
    trainer().save(1, 2)
    assert (has(1), ours(recwarn)) == (False, [])


def test_gc_takes_in_the_flags_and_does_not_trust_the_index(trainer, store, root, has):
    other = trainer("other")
    trainer().save(1, 2)
    other.save(7)
    for flag in layout.references(root).glob("*.changed"):
        flag.unlink()
    trainer("third").save(8)
    store.gc()
    assert has(7)
    assert not list(layout.references(root).glob("*.changed"))
    check_index(root)


def test_a_look_with_a_limit_leaves_its_progress_to_the_next_process(trainer, root, blobs, reads):
    for number in range(3):
        trainer(f"r{number}").save(number).run.finish()
    wanted = {_blob(root, 2).name}
    with pytest.raises(reference_index.UnfinishedError):
        ReferenceIndex(IndexFolder(root), Reachability(blobs), limit=2).among(wanted)
    assert ReferenceIndex(IndexFolder(root), Reachability(blobs), limit=2).among(wanted) == wanted
    assert reads == ["r0", "r1", "r2"]
