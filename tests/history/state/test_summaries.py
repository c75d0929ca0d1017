"""A run with many keys has one merged summary in its commit, and gives the same answers."""

import pytest

import runstore
from runstore.history.format import commit as commits
from runstore.history.format import parquet
from runstore.history.maintenance import compaction, tiers
from runstore.history.state import summaries
from runstore.storage.root import format_of
from tests.support import flip

pytestmark = pytest.mark.slow

KEYS = [f"layer{n}" for n in range(20)]
RECOMPUTED = """
    select key, count(*), min(value), max(value), arg_max(value, (attempt, seq)),
           arg_min(step, (value, step)), arg_min(step, (-value, step))
    from metrics group by key order by key
"""


def assert_right(store):
    summary = store.sql("select key, count, min, max, last, min_step, max_step from summary")
    assert summary.sort("key").rows() == store.sql(RECOMPUTED).rows() != []


def commit_of(root):
    (path,) = root.glob("runs/r/*.commit")
    return commits.read(path)


def paths_of(root):
    return [root / "runs/r" / part.name for part in commit_of(root).parts_of("metrics")]


def train(run, steps, root):
    """Each two steps make a part. Half of the keys fall, and half rise."""
    for step in steps:
        run.log({key: step * (n - 9.5) for n, key in enumerate(KEYS)} | {"t": str(step)}, step)
        if step % 2:
            compaction.compact(root, "r")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(summaries, "MAX_BYTES", 4000)
    monkeypatch.setitem(tiers.SMALL_ROWS, "metrics", 2 * len(KEYS))


@pytest.fixture
def wide(run, root):
    train(run, range(16), root)
    return run


@pytest.fixture
def read(monkeypatch):
    """The parts of metrics whose rows are read."""
    paths, read_rows = set(), parquet.read_rows

    def noting(path, table, *arguments, **options):
        paths.update([path] * (table == "metrics"))
        return read_rows(path, table, *arguments, **options)

    monkeypatch.setattr(parquet, "read_rows", noting)
    return paths


def test_the_commit_has_each_key_once_and_only_then_needs_format_2(run, root, store, read):
    train(run, range(4), root)
    assert (format_of(root), commit_of(root).merged_stats) == (1, {})
    train(run, range(4, 16), root)
    commit = commit_of(root)
    assert (format_of(root), len(commit.merged_stats["metrics"])) == (2, len(KEYS))
    assert [part.stats for part in commit.parts_of("metrics")] == [None] * 8
    assert store.run("r").load("t", 3) == "3"
    assert_right(store)
    assert read == set()


def test_the_script_is_told_when_the_background_compaction_raises_the_format(run, root, capsys):
    values = {f"{n:0200}": n for n in range(7000)}
    for step in range(20):
        run.log(values)
        if step == 9:
            compaction.compact(root, "r")
    run._recorder._compactor.start()
    run.finish()
    assert capsys.readouterr().err.count("now has format 2") == 1


def test_keys_that_do_not_repeat_leave_the_store_in_format_1(run, root):
    for step in range(4):
        run.log({f"{step}/{n}": n for n in range(40)})
        compaction.compact(root, "r")
    assert format_of(root) == 1


@pytest.mark.parametrize("keys", [None, KEYS[5:15]])
def test_a_rewind_reads_no_part_before_the_first_that_it_changes(wide, root, store, read, keys):
    for step in (12, 8):
        paths = paths_of(root)
        read.clear()
        wide.rewind(step, keys)
        assert_right(store)
        compaction.compact(root, "r")
        assert_right(store)
        assert min(map(paths.index, read)) == step // 2


def test_a_footer_does_not_count_once_an_earlier_part_has_changed(wide, init, root, store):
    wide.finish()
    with init() as run:
        run.log({KEYS[0]: -1000.0, KEYS[19]: 1000.0}, 0)  # replaces the extremes of both
        compaction.compact(root, "r")
        assert_right(store)
        run.rewind(12)
        assert_right(store)
    assert_right(store)


def test_merging_the_last_parts_reads_no_others(wide, root, store, read):
    paths = paths_of(root)
    for step in range(16, 20):
        wide.log(dict.fromkeys(KEYS, 0.0), step)
        compaction.compact(root, "r")
    assert len(paths_of(root)) == len(paths) + 2
    assert read.isdisjoint(paths)
    assert_right(store)


def test_an_evaluator_s_values_stay_apart_from_the_training_s(wide, init, root, store):
    for step in (16, 18):
        with init(resume="attach") as evaluator:
            evaluator.log({KEYS[0]: 7.0}, step)
        assert store.run("r").load(KEYS[0]) == 7
        train(wide, [step, step + 1], root)
        assert store.run("r").load(KEYS[0]) == (step + 1) * -9.5


@pytest.mark.filterwarnings("ignore::runstore.RunstoreWarning")
@pytest.mark.parametrize("lost", [[3], [2, 6, 7]])
def test_a_repair_takes_lost_rows_out_of_the_summary(wide, root, store, lost):
    wide.finish()
    for index in lost:
        paths_of(root)[index].unlink()
    store.verify(repair=True)
    assert store.sql("select distinct count from summary").item() == 16 - 2 * len(lost)
    assert_right(store)


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_damaged_part_is_never_left_out_of_a_stored_summary(wide, init, root, store):
    wide.finish()
    flip(path := paths_of(root)[5], 50)
    with init() as run:
        run.log({KEYS[0]: 5.0}, 2)
    with pytest.warns(runstore.RunstoreWarning, match="is damaged"):
        assert runstore.open().sql("select distinct count from summary").item() == 14
    flip(path, 50)
    assert_right(runstore.open())


def test_a_copy_and_a_fork_have_the_same_answers(wide, init, root, store, tmp_path):
    wide.register(state={})
    wide.checkpoint(15)
    wide.finish()
    store.push(tmp_path / "copy")
    assert format_of(tmp_path / "copy") == 2
    assert_right(runstore.open(tmp_path / "copy"))
    with init(id="fork", fork=store.run("r").checkpoint()) as fork:
        fork.register(state={})
        fork.restore()
    assert store.run("fork").results() == store.run("r").results()
