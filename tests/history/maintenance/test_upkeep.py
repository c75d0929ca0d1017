import os
import shutil

import pytest

from runstore.history.maintenance import compaction, upkeep, worklist
from runstore.record.process import background
from runstore.storage import layout
from tests.support import curve


def age(paths, seconds):
    for path in paths:
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_a_killed_run_is_compacted_when_another_ends_and_a_live_one_is_left(spawn, init, root):
    for run_id in ("killed", "live"):
        process = spawn(id=run_id)
        process("run.log({'x': 1})")
        if run_id == "killed":
            process.kill()
    age(root.glob("runs/*/*.wal"), upkeep.QUIET + 1)
    init().finish()
    assert sorted(path.suffix for path in root.glob("runs/killed/*")) == [
        ".commit",
        ".parquet",
        ".parquet",
    ]
    assert [path.suffix for path in root.glob("runs/live/*")] == [".wal"]
    assert curve("x", "killed") == curve("x", "live") == [(0, 1)]


def test_replaced_parts_go_once_their_grace_is_over(init, root, monkeypatch):
    for _ in range(2):
        with init(id="old") as run:
            run.log({"x": 1})
    init().finish()
    assert len(list(root.glob("runs/old/*.parquet"))) == 4
    monkeypatch.setattr("runstore.history.format.commit.GRACE", 0)
    init().finish()
    assert len(list(root.glob("runs/old/*.parquet"))) == 2
    assert curve("x", "old") == [(0, 1), (1, 1)]


def test_a_damaged_neighbour_does_not_trouble_a_run_that_ends(spawn, init, root):
    spawn(id="killed").kill()
    (segment,) = root.glob("runs/killed/*.wal")
    segment.write_bytes(noise := b"?" * 5000)
    age([segment], 3600)
    init().finish()
    assert segment.read_bytes() == noise


def segments(root, run_id="r"):
    return sorted(path.name for path in root.glob(f"runs/{run_id}/*.wal"))


@pytest.fixture
def compacted(monkeypatch):
    """The id of the run of each compaction in this process."""
    run_ids, real = [], compaction.compact
    monkeypatch.setattr(compaction, "compact", lambda *a: run_ids.append(a[1]) or real(*a))
    return run_ids


@pytest.fixture
def ranks(init):
    runs = [init(rank=rank, world_size=3) for rank in range(3)]
    for run in runs:
        run.log({"x": 1})
    return runs


def end_without_compacting(run):
    """Return what compacts it."""
    compactor = run._recorder._compactor
    finish, compactor.finish = compactor.finish, lambda earlier: None
    run.finish()
    return finish


def test_the_last_rank_to_end_compacts_the_run(ranks, compacted, root):
    for run in ranks:
        assert not compacted
        run.finish()
    assert (compacted, segments(root), worklist.run_ids(root)) == (["r"], [], [])


def test_of_ranks_that_all_see_the_others_ended_one_compacts(ranks, compacted, root, monkeypatch):
    first, *others = map(end_without_compacting, ranks)
    real = compaction._archive
    monkeypatch.setattr(compaction, "_archive", lambda run: [f() for f in others] and real(run))
    first()
    assert (compacted, segments(root)) == (["r"], [])


def test_a_rank_that_ends_during_the_compaction_is_compacted_too(init, root, monkeypatch):
    real, late = compaction._archive, []

    def archive(run):
        if not late:
            late.append(init(rank=1, world_size=2))
            assert worklist.take(root, "r")  # as if the first rank had been slow to do so
            late[0].finish()
            assert len(segments(root)) == 2
        return real(run)

    monkeypatch.setattr(compaction, "_archive", archive)
    init(rank=0, world_size=2).finish()
    assert segments(root) == []


def test_ranks_whose_segments_fill_together_start_one_compaction(ranks, monkeypatch):
    started = []
    monkeypatch.setattr(background, "start_process", lambda *a: started.append(a))
    for run in ranks:
        run._recorder._compactor.start()
    assert len(started) == 1


@pytest.mark.parametrize("while_compacting", [False, True])
def test_a_run_whose_last_rank_dies_is_compacted_when_another_ends(
    spawn, init, root, while_compacting
):
    init().finish()  # so that no search of the store is due
    last = spawn(id="job", rank=1, world_size=2)
    init(id="job", rank=0, world_size=2).finish()
    last.kill()
    assert len(segments(root, "job")) == 2
    if while_compacting:
        assert worklist.take(root, "job")
        age(layout.worklist(root).iterdir(), worklist.STALE + 1)
    age(root.glob("runs/job/*.wal"), upkeep.QUIET + 1)
    init().finish()
    assert segments(root, "job") == []


def test_a_killed_run_that_is_not_listed_is_found_by_the_daily_search(spawn, init, root):
    init().finish()
    spawn(id="killed").kill()
    worklist.remove(root, "killed")
    age(root.glob("runs/killed/*.wal"), upkeep.QUIET + 1)
    init().finish()
    assert segments(root, "killed")
    age(layout.worklist(root).iterdir(), worklist.SCAN_EVERY + 1)
    init().finish()
    assert not segments(root, "killed")


def test_a_run_ends_and_is_compacted_though_the_worklist_cannot_be_written(init, root):
    init(id="first").finish()
    shutil.rmtree(root / "index")
    (root / "index").touch()
    for run in [init(rank=rank, world_size=2) for rank in range(2)]:
        run.finish()
    assert segments(root) == []


def test_a_run_that_ends_looks_at_no_idle_run_and_at_few_open_ones(init, root, monkeypatch):
    init(id="idle").finish()
    for number in range(upkeep.MAX_LOOKS + 2):
        init(id=f"open{number}")
    run, listed, real = init(), set(), os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.add(path.name) or real(path))
    run.finish()
    others = listed - {"r", "worklist"}
    assert len(others) == upkeep.MAX_LOOKS
    assert all(name.startswith("open") for name in others)
