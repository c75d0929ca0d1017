"""The index and the packs are derived: whatever becomes of them, the answers are the same."""

import errno
import random
import shutil
from itertools import chain
from pathlib import Path

import pytest

import runstore
from runstore.cli import listing, show
from runstore.history.state.reader import RunReader
from runstore.query.cache import packs, run_cache, summary_index, summary_views
from runstore.storage import fs, host, stamps
from tests.metadata_calls import metadata_calls
from tests.support import flip

RUNS = [f"run{number}" for number in range(6)]


@pytest.fixture(autouse=True)
def indexed(init, store, monkeypatch):
    monkeypatch.setattr(run_cache, "MIN_INDEXED", 3)
    monkeypatch.setattr(packs, "MIN_PARTS", 3)
    for number, run_id in enumerate(RUNS):
        with init(id=run_id, config={"n": number}, tags=["t"]) as run:
            for step in range(3):
                run.log({"b": number, "a": step, "text": "t"}, step)
            run.checkpoint(1)
    store.compact()


def answers(store):
    views = ("runs", "params", "summary", "checkpoints", "metrics", "texts")
    found = {view: store.sql(f"from {view} order by all").rows() for view in views}
    lazy = store.scan_metrics().sort("run_id", "key", "step", "value", "time").collect()
    assert lazy.rows() == found["metrics"]
    return found | {"runs()": store.runs().rows(), "best": store.best("b").rows()}


def without_index(root, tmp_path):
    copy = tmp_path / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(root, copy, ignore=shutil.ignore_patterns("index"))
    return answers(runstore.open(copy))


def resume(init, store):
    with init(id="run1") as run:
        run.log({"b": 99}, run.restore() + 1)


def stay_open(init, store):
    run = init(id="run1")
    run.log({"b": 99}, run.restore() + 1)


def overwrite(init, store):
    with init(id="run1", resume="overwrite") as run:
        run.log({"b": 99})


CHANGES = [
    resume,
    stay_open,
    overwrite,
    lambda init, store: init(id="new").finish(),
    lambda init, store: store.delete("run1"),
    lambda init, store: store.run("run1").edit(name="renamed"),
    lambda init, store: shutil.rmtree(store.path / "runs/run1"),
]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_stale_index_gives_no_stale_answer(change, init, store, root, tmp_path, monkeypatch):
    for path in [root / "runs", *root.glob("runs/*")]:
        fs.touch(path, (0, 0))
    monkeypatch.setattr(stamps, "GRANULARITY", -1)  # so that the open store goes by timestamps
    before = answers(store)
    store._run_cache.reindex()  # and so that a new one does
    change(init, store)
    expected = without_index(root, tmp_path)
    assert answers(store) == answers(runstore.open()) == expected != before


def test_a_folder_that_has_just_changed_is_not_judged_by_its_timestamp(store, root, monkeypatch):
    monkeypatch.setattr(stamps, "GRANULARITY", 3600)
    (root / "runs/run0/new").touch()
    assert store._run_cache._folders.stamp_of("run0") is None


def test_a_new_process_reads_no_run_and_opens_no_small_part(root, monkeypatch):
    monkeypatch.setattr(RunReader, "read", None)
    store = runstore.open()
    assert store.best("b")["value"].to_list() == [5, 4, 3, 2, 1, 0]
    sources = store._run_cache.gather({"metrics": None})["metrics"]
    assert (sources.files, list(sources.packs.values())) == ([], [[]])


@pytest.fixture
def stamped(root, monkeypatch):
    """The folders count as old, and the index has their stamps."""
    monkeypatch.setattr(host, "is_local", lambda _: True)
    monkeypatch.setattr(stamps, "GRANULARITY", -1)
    runstore.open().runs()


def test_a_new_process_lists_no_folder_of_a_run_and_notices_a_rewritten_commit(
    stamped, root, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(summary_index, "names_hash", None)
        assert len(runstore.open().runs()) == 6
    next(root.glob("runs/run2/*.commit")).write_bytes(b"")
    with pytest.warns(runstore.RunstoreWarning, match="'run2' is left out"):
        assert len(runstore.open().runs()) == 5


@pytest.mark.parametrize(
    "ask",
    [
        lambda store: store.runs(tag="t", config={"n": [1, 2]}),
        lambda store: store.seeds("b", "n"),
        lambda store: listing.ls(config=["n=1"], sort="b"),
        lambda store: listing.best("b", config=["n=1"]),
    ],
)
def test_one_call_looks_once_at_each_run_and_the_next_looks_again(
    ask, stamped, store, root, monkeypatch
):
    monkeypatch.setattr(runstore, "open", lambda _: store)
    store.runs()
    with metadata_calls(root) as calls:
        ask(store)
        ask(store)
    assert calls.count("run4") == 2


def test_what_is_about_one_run_looks_at_no_other(init, root):
    with metadata_calls(root) as calls:
        run = init(id="new")
        show.show("run1")
        runstore.open().diff("run1", "run2")
        with pytest.raises(KeyError, match="did you mean 'new'"):
            init(id="news", resume="must")
    run.finish()
    assert not [path for path in calls if "run4" in path or "overview" in path]


def test_its_rows_stay_whole_and_in_order_through_any_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(summary_index, "_MAX_CHUNKS", 8)
    draw, index, rows = random.Random(0), summary_index.SummaryIndex(tmp_path), {}
    for turn in range(60):
        for run_id in (f"r{draw.randrange(20)}" for _ in range(draw.randrange(6))):
            if draw.random() < 0.3:
                index.drop(run_id)
                rows.pop(run_id, None)
                continue
            own = rows[run_id] = [(run_id, f"{turn}-{n}") for n in range(draw.randrange(3))]
            tables = {"minimized": summary_views.table_of("minimized", own)} if own else {}
            index.put(run_id, summary_index.IdleRun(""), tables)
        if turn % 20 == 19:
            index.save()
            assert index.load()
        table = index.tables()["minimized"].to_pylist()
        assert [tuple(row.values()) for row in table] == sorted(chain(*rows.values()))
        assert index.runs.keys() == rows.keys()


@pytest.mark.parametrize("name", ["overview", "*.pack"])
def test_damage_to_it_changes_no_answer(name, root, tmp_path):
    (path,) = root.glob(f"index/{name}")
    flip(path, path.stat().st_size // 3)
    assert [path for path, _ in summary_index.damaged_files(root)] == [path]
    assert answers(runstore.open()) == without_index(root, tmp_path)
    summary_index.discard(root)
    runstore.open().compact()
    files = list(filter(Path.is_file, root.glob("index/*")))
    assert (summary_index.damaged_files(root), len(files)) == ([], 2)


def test_a_reader_makes_it_again_if_it_may(store, root, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    expected = store.runs()
    shutil.rmtree(root / "index")
    with monkeypatch.context() as patch:
        patch.setattr(fs, "mkdir", refuse)
        assert runstore.open().runs().equals(expected)
    assert not (root / "index").exists()
    assert runstore.open().runs().equals(expected)
    assert (root / "index/overview").exists()


def test_gc_takes_a_run_out_of_it_and_a_held_connection_works_meanwhile(store, root, monkeypatch):
    held, (old,) = store.duckdb(), root.glob("index/*.pack")
    store.delete("run1")
    store.gc()
    assert held.sql("select count(*) from metrics").fetchall() == [(36,)]
    assert len(store.metrics()) == 30
    monkeypatch.setattr(packs, "GRACE", 0)
    store.compact()
    (new,) = root.glob("index/*.pack")
    assert new != old
    assert b"run1" not in new.read_bytes()
    assert len(store.metrics()) == 30
