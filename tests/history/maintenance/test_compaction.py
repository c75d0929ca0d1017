import itertools
import os
import time

import msgspec
import polars as pl
import pyarrow.parquet as pq
import pytest

import runstore
from runstore.history.format import segments
from runstore.history.maintenance import compaction, tiers
from runstore.storage import fs
from runstore.storage.log import background_sync
from tests.support import HANG, curve

EVERYTHING = "from events order by run_id, rank, attempt, seq"


def test_compaction_changes_no_event_and_leaves_a_few_plain_parquet_files(spawn, store, root):
    process = spawn(id="r", config={"clip": float("inf")})
    process("""
        for step in range(3):
            run.log({"b": step, "a": float("nan"), "text": "t"})
            run.checkpoint()
        run.rewind(1)
    """)
    process.kill()
    before = store.sql(EVERYTHING)
    assert store.compact() == len(before)
    assert store.sql(EVERYTHING).equals(before)
    assert store.compact() == 0

    assert sorted(path.name.partition(".")[2] for path in root.glob("runs/r/*")) == [
        "commit",
        *(f"{table}.parquet" for table in ("events", "metrics", "values")),
    ]
    (path,) = root.glob("runs/r/*.metrics.parquet")
    assert pq.read_metadata(path).row_group(0).column(0).compression == "ZSTD"
    assert pl.read_parquet(path).select("key", "step", "live").rows() == [
        (key, step, step < 2) for key in "ab" for step in range(3)
    ]


def test_events_and_fields_from_a_later_version_are_passed_over_and_carried_along(run, store):
    future = [
        {"type": "hologram", "time": 1, "key": "h", "step": 9, "depth": [1.5]},
        {"type": "whisper", "time": 2, "key": "stdout"},
        {"type": "mood", "time": 3},
        {"type": "configured", "time": 4, "values": {"a": 1}, "source": "later"},
    ]
    for event in future:
        run._recorder.write(msgspec.msgpack.encode(event))
    run.finish()
    payloads = store.sql("select payload from events where year(time) = 1970 order by seq")
    assert [msgspec.json.decode(payload) for payload in payloads["payload"]] == future
    assert store.runs().select("step", "a").row(0) == (9, 1)


def test_a_long_log_is_taken_in_bounded_batches(init, store, root, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    monkeypatch.setattr(compaction, "BATCH_BYTES", 1)
    monkeypatch.setitem(tiers.SMALL_ROWS, "metrics", 10)
    run = init()
    for step in range(50):
        run.log({"x": step})
        if step % 10 == 9:
            run._recorder._writer._replace(run._recorder._writer.segment)
    run.rewind(24)
    run.finish()
    assert curve("x") == [(step, step) for step in range(25)]
    assert {pq.read_metadata(p).num_rows for p in root.glob("runs/r/*.metrics.parquet")} == {10}
    assert store.sql("select min, max, last, count from summary").row(0) == (0, 24, 24, 25)


class Died(BaseException):
    pass


@pytest.mark.slow
def test_a_compaction_that_dies_at_any_point_loses_nothing_and_the_next_tidies_up(
    spawn, tmp_path, monkeypatch
):
    monkeypatch.setattr("runstore.history.format.commit.GRACE", 0)
    monkeypatch.setattr(fs, "ABANDONED", 0)
    for point in itertools.count():
        path, process = tmp_path / str(point), spawn()
        process.init(id="r", store=path)("run.log({'x': 1}, 0); run.log({'x': 1}, 1); run.finish()")
        process.init(id="r", store=path)("run.log({'x': 2}, 1)")
        process.kill()
        store, calls = runstore.open(path), itertools.count()
        before = store.sql(EVERYTHING)

        def dying(real, calls=calls, point=point):
            def call(*arguments):
                if next(calls) >= point:
                    raise Died
                return real(*arguments)

            return call

        with monkeypatch.context() as patch:
            for name in ("write", "rename", "link", "unlink"):
                patch.setattr(fs, name, dying(getattr(fs, name)))
            try:
                store.compact()
                break
            except Died:
                pass
        assert store.sql(EVERYTHING).equals(before)
        store.compact()
        assert store.metrics()["value"].to_list() == [1, 2]
        assert len(list(path.glob("runs/r/*"))) == 3
    assert point > 10


@pytest.mark.parametrize("others", [1, 2])
def test_a_compaction_that_is_overtaken_does_no_harm(run, store, root, monkeypatch, others):
    """After two other compactions, the commit number that it wanted is free again."""
    publish = compaction.commits.publish

    def late(files, commit):
        monkeypatch.setattr(compaction.commits, "publish", publish)
        for _ in range(others):
            run.log({"x": 1})
            store.compact()
        publish(files, commit)

    run.log({"x": 1})
    monkeypatch.setattr(compaction.commits, "publish", late)
    store.compact()
    assert curve("x") == [(step, 1) for step in range(1 + others)]
    assert len(list(root.glob("runs/r/*.commit"))) == 1


def test_a_held_connection_works_for_the_grace_period_and_then_names_the_file(
    run, store, monkeypatch
):
    run.log({"x": 1})
    store.compact()
    run.log({"x": 2})
    held = store.duckdb()
    run.log({"x": 3})
    run.finish()
    assert held.sql("select sum(value) from metrics").fetchall() == [(3,)]
    monkeypatch.setattr("runstore.history.format.commit.GRACE", 0)
    store.compact()
    with pytest.raises(Exception, match=r"metrics\.parquet"):
        held.sql("select sum(value) from metrics").fetchall()
    assert len(curve("x")) == 3


@pytest.mark.slow
def test_a_reader_sees_each_row_once_while_others_log_and_compact(spawn, store):
    writer, compactor = spawn(id="r"), spawn()
    writer.start("""
        import time
        from runstore.history.maintenance.compaction import compact
        from runstore.storage.log import background_sync; from runstore.storage.log import wal
        wal.SEGMENT_BYTES, background_sync.SYNC_INTERVAL = 1000, 0.005
        def reopen():
            run = runstore.init(id="r", store=root, quiet=True)
            run._recorder._writer._on_full = lambda: compact(root, "r")
            return run
        step = 0
        while not (root / "stop").exists():
            if step % 300 == 0:
                run.finish()
                run = reopen()
            run.log({"x": step, "y": step}, step=step)
            (root / "logged").write_text(str(step)) if step % 20 == 0 else time.sleep(0.0005)
            step += 1
    """)
    compactor.start("""
        from runstore.history.maintenance.compaction import compact
        while not (root / "stop").exists():
            compact(root, "r")
    """)
    query = """
        select count(*), count(distinct (key, step)), coalesce(max(step), -1),
               (select coalesce(sum(count), 0)::bigint from summary)
        from metrics
    """
    seen, commits, deadline = [0], set(), time.monotonic() + HANG
    (store.path / "logged").write_text("")
    while len(set(seen)) < 30 or len(commits) < 20:
        assert time.monotonic() < deadline
        logged = int((store.path / "logged").read_text() or -1)
        reader = store if len(seen) % 2 else runstore.open()
        rows, distinct, top, summed = reader.sql(query).row(0)
        assert rows == distinct == summed == 2 * (top + 1) >= seen[-1]
        assert top >= logged
        seen.append(rows)
        commits.update(n for n in os.listdir(store.path / "runs/r") if n.endswith(".commit"))
    (store.path / "stop").touch()
    writer.result()
    compactor.result()
    assert curve("x") == [(step, step) for step in range(writer("step"))]


def test_asking_again_reads_only_the_new_bytes(run, store, root, monkeypatch):
    for _ in range(100):
        run.log({"x": 1})
    store.metrics()
    size, sizes, read = (root / "runs/r/g1-r0-a1-s0.wal").stat().st_size, [], segments.read_batch
    monkeypatch.setattr(
        segments,
        "read_batch",
        lambda name, data, *a, **k: sizes.append(len(data)) or read(name, data, *a, **k),
    )
    run.log({"x": 2})
    assert len(store.metrics()) == 101
    assert sum(sizes) == (root / "runs/r/g1-r0-a1-s0.wal").stat().st_size - size
