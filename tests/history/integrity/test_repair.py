import os
import shutil

import numpy as np
import pytest

import runstore
from runstore.history.maintenance import compaction
from runstore.history.state.reader import RunReader
from runstore.storage import fs
from tests.history.harm import busy_store, contents, files_of, views
from tests.support import blob_files, blob_of, curve, flip, weights

ignoring_losses = pytest.mark.filterwarnings("ignore::runstore.RunstoreWarning")
slow = pytest.mark.slow


def part_of(root, table):
    run = RunReader(root, "r").read()
    return run.records.path_of(run.records.parts(table)[-1])


def costs(problems):
    assert all(problem.repaired for problem in problems)
    return [problem.cost for problem in problems]


def wipe(path):
    path.write_bytes(bytes(path.stat().st_size))


def lose_the_commit(root):
    for path in root.glob("runs/r/*.commit"):
        path.unlink()


def quarantined(root):
    return {path.read_bytes() for path in root.rglob("*.damaged")}


@pytest.mark.parametrize(
    "pattern",
    ["*.commit", "*.metrics.*", *(pytest.param(p, marks=slow) for p in ("*.fate", "*.wal"))],
)
def test_one_flipped_bit_is_mended_without_loss_and_its_file_is_kept(store, root, spawn, pattern):
    busy_store(spawn)
    before = views(root)
    flip(path := next(path for path in files_of(root) if path.match(pattern)), 30)
    damaged = path.read_bytes()
    assert [(p.path, p.cost, p.repaired) for p in store.verify(repair=True)] == [(path, None, True)]
    assert (store.verify(), views(root)) == ([], before)
    store.compact()
    store.gc()
    store.runs()  # with no warning
    assert quarantined(root) == {damaged}


@ignoring_losses
@slow
@pytest.mark.parametrize("harm", ["flip", "wipe", "halve", "remove"])
def test_after_any_file_is_harmed_and_repaired_the_run_resumes_and_compacts(
    root, spawn, init, tmp_path, harm
):
    busy_store(spawn)
    truth = {name: set(rows) for name, rows in views(root, ["all_metrics", "texts"]).items()}
    for number, name in enumerate(path.relative_to(root) for path in files_of(root)):
        store = runstore.open(shutil.copytree(root, tmp_path / str(number)))
        path, size = store.path / name, (root / name).stat().st_size
        if path.suffix == ".wal" and harm != "flip":
            continue  # a log that is cut looks like a shorter one
        {
            "flip": lambda path=path, size=size: flip(path, size // 3),
            "wipe": lambda path=path: wipe(path),
            "halve": lambda path=path, size=size: path.write_bytes(path.read_bytes()[: size // 2]),
            "remove": path.unlink,
        }[harm]()
        damaged = {path.read_bytes()} if path.exists() else set()
        costs(store.verify(repair=True))
        for view, rows in views(store.path, truth).items():
            assert set(rows) <= truth[view], name
        with init(store=store.path) as run:
            run.register(state={})
            run.log({"x": 1}, run.restore() + 1)
            run.checkpoint()
        store.compact()
        store.gc()
        assert all(costs(store.verify())), name
        assert not list(store.path.glob("runs/r/*.wal"))
        assert quarantined(store.path) == damaged, name


@pytest.mark.parametrize("harm", [pytest.param(wipe, marks=slow), os.unlink])
def test_a_lost_commit_is_rebuilt_from_parts_among_which_replaced_ones_linger(
    store, root, spawn, harm
):
    busy_store(spawn)
    before, old = views(root), RunReader(root, "r").read().commit
    assert old.retired
    harm(next(root.glob("runs/r/*.commit")))
    assert costs(store.verify(repair=True)) == [None]
    new = RunReader(root, "r").read().commit
    assert (new.control_events, new.scores, new.scored_by) == (old.control_events, old.scores, "x")
    assert (store.verify(), views(root)) == ([], before)
    store.compact()
    assert views(root) == before


@pytest.mark.parametrize("written", [1, 2, 3])
@slow
def test_the_leftovers_of_a_dead_compaction_do_not_mislead_a_rebuild(
    store, root, spawn, monkeypatch, written
):
    busy_store(spawn)
    before, publish, calls = views(root), fs.publish, iter(range(written))

    def dying(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        publish(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(fs, "publish", dying)
        patch.setattr(compaction, "discard", lambda *_: None)
        with pytest.raises(KeyboardInterrupt):
            store.compact()
    lose_the_commit(root)
    assert costs(store.verify(repair=True)) == [None]
    assert views(root) == before
    store.compact()
    assert views(root) == before


@slow
def test_a_commit_is_rebuilt_for_a_fork_and_beside_a_live_rank(init, store, root):
    with init(id="parent") as run:
        run.log({"x": 1}, 1)
        run.checkpoint(1)
    forking = {"fork": store.run("parent").checkpoint(), "world_size": 2}
    live = init(rank=1, **forking)
    live.log({"y": 1}, 2)
    with init(**forking) as run:
        run.log({"x": 2}, run.restore() + 1)
    store.compact()  # which rank 0 leaves to the rank that is still running
    before = views(root)
    lose_the_commit(root)
    assert costs(store.verify(repair=True)) == [None]
    assert views(root) == before
    live.log({"y": 2}, 3)
    live.finish()
    assert (curve("x"), curve("y")) == ([(1, 1), (2, 2)], [(2, 1), (3, 2)])


def test_a_rebuild_says_which_events_no_part_has(init, store, root):
    with init() as run:
        run.log({"x": 1})
        run.log({"t": "lost"})
    part_of(root, "values").unlink()
    lose_the_commit(root)
    assert costs(store.verify(repair=True)) == ["event 2 is lost (of rank 0, attempt 1)"]
    with pytest.warns(runstore.RunstoreWarning, match="event 2 is lost"):
        assert curve("x") == [(0, 1)]


def test_a_renamed_folder_is_left_as_it_is(init, store, root):
    init().finish()
    lose_the_commit(root)
    (root / "runs/r").rename(root / "runs/s")
    before = contents(root)
    with pytest.warns(runstore.RunstoreWarning, match="holds run 'r'"):
        assert [problem.repaired for problem in store.verify(repair=True)] == [False]
    assert contents(root) == before


@slow
def test_a_repair_that_is_killed_at_any_write_is_finished_by_the_next(
    root, spawn, tmp_path, monkeypatch
):
    busy_store(spawn)
    before, sync = views(root, ["events"]), fs.sync_folder
    lose_the_commit(root)
    for survived in range(4):
        store = runstore.open(shutil.copytree(root, tmp_path / str(survived)))
        calls = iter(range(survived))

        def dying(folder, calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            sync(folder)

        with monkeypatch.context() as patch:
            patch.setattr(fs, "sync_folder", dying)
            patch.setattr(compaction, "discard", lambda *_: None)
            with pytest.raises(KeyboardInterrupt):
                store.verify(repair=True)
        assert not any(costs(store.verify(repair=True)))
        assert views(store.path, ["events"]) == before


@slow
def test_the_control_events_of_a_lost_part_come_back_from_the_commit(store, root, spawn):
    busy_store(spawn)
    before = views(root)
    wipe(part_of(root, "events"))
    assert costs(store.verify(repair=True)) == [None]
    assert (store.verify(), views(root)) == ([], before)


@ignoring_losses
@slow
def test_a_damaged_part_blocks_compaction_and_gc_only_until_it_is_repaired(store, root, spawn):
    busy_store(spawn)
    best = store.run("r").checkpoint(2).score
    for table in ("metrics", "values"):
        wipe(part_of(root, table))
    with pytest.raises(OSError, match="was not compacted"):
        store.compact()
    assert sorted(costs(store.verify(repair=True))) == [
        "rows are lost (13 of 13), of 'a', 'i', 't'",
        "rows are lost (9 of 9), of 'x'",
    ]
    store.compact()
    assert store.gc().files > 0
    assert curve("x") == [(6, 6.6), (7, 7.6), (8, 8.6)]
    assert store.run("r").checkpoint(2).score == best == 2


@ignoring_losses
def test_a_checkpoint_that_cannot_load_is_dropped_and_the_one_before_is_last(init, store, root):
    state = {}
    with init() as run:
        run.register(state=state)
        for step, seed in ((1, 1), (2, 2), (2, 3)):
            state["w"] = weights(seed)
            run.checkpoint(step)
    store.gc()  # of the first save of step 2, which dropping the second brings back
    flip(path := blob_of(root, weights(3)), 99)
    damaged = path.read_bytes()
    assert set(costs(store.verify(repair=True))) == {"the checkpoint at step 2 cannot be loaded"}
    assert (store.sql("select step from checkpoints").rows(), store.run("r").status) == (
        [(1,)],
        "finished",
    )
    store.gc()
    assert quarantined(root) == {damaged}
    with init() as run:
        run.register(state=state)
        assert run.restore() == 1
    assert np.array_equal(state["w"], weights(1))


def test_blobs_behind_a_link_to_a_disk_that_is_away_are_not_dropped(init, store, root, tmp_path):
    with init() as run:
        run.checkpoint(1)
    away = (root / "blobs").rename(tmp_path / "away")
    (root / "blobs").symlink_to(tmp_path / "mounted")
    assert [problem.repaired for problem in store.verify(repair=True)] == [False]
    away.rename(tmp_path / "mounted")
    assert (store.verify(), store.run("r").checkpoint().step) == ([], 1)


def test_a_lost_value_is_on_record_until_its_blob_is_put_back(init, store, root):
    with init() as run:
        run.log({"w": weights(0)}, 3)
    path = max(blob_files(root, "values"), key=fs.size_of)
    backup = path.rename("backup")
    for _ in range(2):
        assert costs(store.verify(repair=True)) == ["'w' at step 3 cannot be loaded"]
    with pytest.warns(runstore.RunstoreWarning, match="'w' at step 3"):
        store.runs()
    backup.rename(path)
    assert costs(store.verify(repair=True)) == [None]
    assert store.verify() == []
    assert np.array_equal(runstore.open().run("r").load("w"), weights(0))


def test_a_lost_pointer_stops_no_gc_and_its_repair_says_what_was_guessed(init, store, root):
    for run_id in ("r", "other"):
        with init(id=run_id) as run:
            run.checkpoint()
        store.delete(run_id)
    wipe(root / "runs/r/f1.fate")
    with pytest.warns(runstore.RunstoreWarning, match="f1.fate is damaged"):
        assert store.gc().runs == ("other",)
    assert "newest version counts" in costs(store.verify(repair=True))[0]
    assert (store.verify(), store.runs()["run_id"].to_list()) == ([], ["r"])


def test_a_damaged_index_is_found_and_removed(store, root):
    (path := root / "index/overview").parent.mkdir(exist_ok=True)
    path.write_bytes(b"?")
    assert [(p.run_id, p.path, p.cost) for p in store.verify()] == [(None, path, None)]
    assert costs(store.verify(repair=True)) == [None]
    assert store.verify() == []
