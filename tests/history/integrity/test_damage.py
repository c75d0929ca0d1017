import warnings

import pytest

import runstore
from runstore.history.state.reader import RunReader
from runstore.storage.log import background_sync, frames
from runstore.storage.run_files import Log, RunFiles
from tests.support import curve, flip


def frames_in(segment):
    return list(frames.scan(RunFiles(segment.parent, 1).salt(Log(0, 1)), segment.read_bytes()))


@pytest.fixture
def segment(spawn, root):
    process = spawn(id="r", config={"lr": 1})
    process("for step in range(3): run.log({'x': step}, step)\nrun.checkpoint(2)")
    process.kill()
    return root / "runs/r/g1-r0-a1-s0.wal"


@pytest.mark.slow
def test_a_flipped_bit_in_a_log_is_reported_and_costs_at_most_one_record(segment, root):
    valid = segment.read_bytes()
    for start, end, seq, _ in frames_in(segment):
        for offset in range(start, end):
            flip(segment, offset)
            run = RunReader(root, "r").read()
            values = run.records.fresh["metrics"].value.tolist()
            assert values == [step for step in range(3) if step != seq - 2]
            assert (run.metadata.config, len(run.assembly.whole)) == ({"lr": 1}, 1)
            assert [damage.file for damage in run.damage] == [segment.name]
            segment.write_bytes(valid)


def test_a_stale_block_of_another_run_is_never_returned(spawn, root):
    for run_id, value in (("r", 1), ("other", 2)):
        process = spawn(id=run_id)
        process(f"for step in range(300): run.log({{'x': {value}}})")
        process.kill()
    own, foreign = (root / "runs" / run_id / "g1-r0-a1-s0.wal" for run_id in ("r", "other"))
    data = own.read_bytes()
    own.write_bytes(data[:8192] + foreign.read_bytes()[16384:20480] + data[12288:])
    with pytest.warns(runstore.RunstoreWarning, match="are lost"):
        values = [value for _, value in curve("x")]
    assert set(values) == {1}
    assert len(values) > 240


def test_a_torn_tail_is_no_damage_and_the_run_resumes(segment, init):
    ends = {seq: end for _, end, seq, _ in frames_in(segment)}
    segment.write_bytes(segment.read_bytes()[: ends[4] - 1])
    with init() as run:
        run.log({"x": 9})
    assert curve("x") == [(0, 0), (1, 1), (2, 9)]


def test_compaction_quarantines_a_damaged_segment_and_the_warning_stays(segment, store):
    flip(segment, next(end for _, end, seq, _ in frames_in(segment) if seq == 3) - 1)
    damaged = segment.read_bytes()
    store.compact()
    assert segment.with_suffix(".wal.damaged").read_bytes() == damaged
    with pytest.warns(runstore.RunstoreWarning, match=f"{segment.name}.*event 3 is lost"):
        assert curve("x") == [(0, 0), (2, 2)]


@pytest.mark.parametrize(("first", "lost"), [(0, "events 0-1 are lost"), (2, "event 2 is lost")])
def test_a_missing_segment_is_reported(init, root, monkeypatch, first, lost):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run = init()
    for step in range(3):
        run.log({"x": step})
        run.flush()
        run._recorder._writer._replace(run._recorder._writer.segment)
    (root / f"runs/r/g1-r0-a1-s{first}.wal").unlink()
    with pytest.warns(runstore.RunstoreWarning, match=lost):
        assert len(curve("x")) == 2


@pytest.fixture
def two_runs(init):
    for run_id in ("r", "sound"):
        with init(id=run_id) as run:
            run.log({"x": 1})


def test_a_damaged_part_is_named_and_kept_and_the_other_runs_are_whole(two_runs, init, root):
    (part,) = root.glob("runs/r/*.metrics.parquet")
    flip(part, 50)
    damaged = part.read_bytes()
    with init() as run:
        run.log({"x": 2})
    store = runstore.open()
    with pytest.warns(runstore.RunstoreWarning, match=f"{part.name} is damaged"):
        assert store.metrics().select("run_id", "value").rows() == [("r", 2), ("sound", 1)]
    assert part.read_bytes() == damaged


def test_a_commit_survives_any_one_flipped_bit(two_runs, root):
    (commit,) = root.glob("runs/r/*.commit")
    expected = RunReader(root, "r").read().commit
    data = commit.read_bytes()
    for offset in (n for start, end, _, _ in frames.scan(0, data) for n in range(start, end)):
        flip(commit, offset)
        assert RunReader(root, "r").read().commit == expected
        flip(commit, offset)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"?"), lambda path: path.unlink()])
def test_a_run_without_its_commit_is_named_and_nothing_removes_its_parts(
    two_runs, init, store, root, harm
):
    (commit,) = root.glob("runs/r/*.commit")
    harm(commit)
    before = sorted(root.glob("runs/r/*"))
    with pytest.warns(runstore.RunstoreWarning, match=f"'r' is left out.*{commit.name}"):
        assert store.runs()["run_id"].to_list() == ["sound"]
    for call in (init, store.compact, lambda: store.run("r")):
        with pytest.raises(OSError, match=commit.name):
            call()
    assert sorted(root.glob("runs/r/*")) == before


def test_a_run_that_cannot_be_read_can_be_overwritten(two_runs, init, root):
    next(root.glob("runs/r/*.commit")).write_bytes(b"?")
    init(resume="overwrite").log({"x": 2})
    assert curve("x") == [(0, 2)]


def test_a_lost_commit_is_noticed_while_another_rank_is_live(init, store, root):
    live = init(rank=1, world_size=2)
    init(world_size=2).finish()
    store.compact()
    next(root.glob("runs/r/*.commit")).unlink()
    parts = set(root.glob("runs/r/*.parquet"))
    with pytest.warns(runstore.RunstoreWarning, match="commit is missing"):
        live.finish()
    assert set(root.glob("runs/r/*.parquet")) == parts


def test_a_damaged_part_does_not_change_which_checkpoint_is_best(init, root):
    with init(maximize="acc") as run:
        run.checkpoint(1)
        run.log({"acc": 0.99}, 1)
    flip(next(root.glob("runs/r/*.metrics.parquet")), 50)
    with pytest.warns(runstore.RunstoreWarning, match="is damaged"), init() as run:
        run.checkpoint(2, score=0.1)
    assert runstore.open().run("r").checkpoint("best").score == 0.99


@pytest.mark.parametrize("compacted", [False, True])
def test_a_renamed_folder_is_refused_and_works_again_under_its_name(
    segment, store, root, compacted
):
    if compacted:
        store.compact()
    (root / "runs/r").rename(root / "runs/s")
    with pytest.raises(OSError, match=r"rename it back|must have that name"):
        store.compact()
    (root / "runs/s").rename(root / "runs/r")
    assert len(curve("x")) == 3


def test_strangers_files_in_the_store_are_ignored(two_runs, store, root):
    (root / "runs/.DS_Store").touch()
    (root / "runs/empty").mkdir()
    (root / "runs/r/notes.wal").write_text("mine")
    with warnings.catch_warnings(action="error"):
        store.compact()
        assert len(store.runs()) == 2
    assert (root / "runs/r/notes.wal").read_text() == "mine"
