"""What compaction writes, and what readers read, is bounded by bytes however long the run."""

import tracemalloc

import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

import runstore
from runstore.history.format import commit as commits
from runstore.history.format import parquet, payloads
from runstore.history.format.commit import Part
from runstore.history.format.parts import PartChecker
from runstore.history.maintenance import compaction, tiers
from runstore.history.state import reader
from runstore.remote.replicate.replicator import Replicator
from tests.support import flip


def text(step):
    return f"{step:04}" * 500


def part_of(table, share):
    """A part that is so full: by rows for metrics, and else by bytes."""
    if table == "metrics":
        return Part("", table, int(share * tiers.SMALL_ROWS[table]), "")
    return Part("", table, 1, "", payload_bytes=int(share * tiers.SMALL_BYTES))


@pytest.mark.parametrize("table", ["metrics", "values", "events"])
@pytest.mark.parametrize("share", [1 / 16, 0.1, 0.25, 0.6, 0.99, 2])
def test_a_row_is_written_at_most_three_times_and_parts_stay_few_and_bounded(table, share):
    parts, shares, written, new = [], [], 0, part_of(table, share)
    for _ in range(300):
        start = len(parts) - len(tiers.to_merge(parts, table, new.rows, new.payload_bytes or 0))
        shares[start:] = [share + sum(shares[start:])]
        parts[start:] = [part_of(table, shares[-1])]
        written += shares[-1]
    assert written <= 3 * 300 * share
    assert max(shares) < 1.001 + share
    assert sum(share < 1 for share in shares) <= 6


def test_tiny_parts_are_always_merged_but_none_of_unknown_size():
    tiny = part_of("values", 0.001)
    assert tiers.to_merge([part_of("values", 0.5), tiny], "values", 1, 1) == [tiny]
    assert tiers.to_merge([replace(tiny, payload_bytes=None)], "values", 1, 1) == []


@pytest.fixture
def texts(init, store, monkeypatch):
    """A run with 60 texts in six full parts, two to a row group, and a checkpoint at 57."""
    monkeypatch.setattr(tiers, "SMALL_BYTES", 20_000)
    monkeypatch.setattr(parquet, "GROUP_BYTES", 4100)
    with init() as run:
        run.register(state={})
        for step in range(60):
            run.log({"t": text(step)}, step)
            if step == 57:
                run.checkpoint(step)
            if step % 10 == 9:
                compaction.compact(store.path, "r")
    (path,) = store.path.glob("runs/r/*.commit")
    return [path.with_name(part.name) for part in commits.read(path).parts_of("values")]


@pytest.fixture
def touched(monkeypatch):
    """The parts of the table `values` that are opened, and the row groups whose text is read."""
    names, groups = set(), []
    is_valid, read_group = PartChecker.is_valid, payloads._read_group

    def check(self, path, *arguments):
        names.update([path] * path.endswith(".values.parquet"))
        return is_valid(self, path, *arguments)

    monkeypatch.setattr(PartChecker, "is_valid", check)
    monkeypatch.setattr(payloads, "_read_group", lambda *at: groups.append(at) or read_group(*at))
    return names, groups


@pytest.mark.parametrize(("step", "part", "group"), [(25, 2, 2), (None, 5, 4)])
def test_loading_a_text_reads_one_row_group_of_one_part(texts, touched, step, part, group):
    assert [pq.read_metadata(path).num_row_groups for path in texts] == [5] * 6
    assert runstore.open().run("r").load("t", step) == text(step or 59)
    assert touched == ({str(texts[part])}, [(texts[part], group)])


def test_the_last_results_read_only_the_last_texts(texts, touched):
    assert runstore.open().run("r").results() == {"t": text(59)}
    assert touched == ({str(texts[5])}, [(texts[5], 4)])


def test_an_earlier_text_stands_in_for_one_in_a_damaged_part(texts):
    flip(texts[5], 50)
    with pytest.warns(runstore.RunstoreWarning, match="is damaged"):
        assert runstore.open().run("r").load("t") == text(49)


def test_logging_one_more_text_opens_no_earlier_part(texts, touched, init):
    with init() as run:
        run.log({"t": "more"})
    assert touched == (set(), [])


def test_a_resume_rewrites_only_the_part_that_it_supersedes_rows_of(texts, touched, init, store):
    with init() as run:
        run.register(state={})
        assert run.restore() == 57
        assert touched[1] == []
    assert touched[0] == {str(texts[5])}
    assert store.sql("select text from texts order by step")["text"].to_list() == [
        text(step) for step in range(58)
    ]


def test_a_push_of_the_last_events_reads_only_their_part(texts, init, store, tmp_path, monkeypatch):
    store.push(tmp_path / "copy")
    with init() as run:
        run.log({"t": "more"})
    asked, read_part = [], Replicator._read_part
    monkeypatch.setattr(Replicator, "_read_part", lambda *a: asked.append(a[1]) or read_part(*a))
    store.push(tmp_path / "copy")
    assert {part.rows for part in asked if part.table == "values"} == {1}
    assert runstore.open(tmp_path / "copy").run("r").load("t") == "more"


def test_a_long_segment_is_archived_in_pieces_and_a_longer_event_whole(run, store, monkeypatch):
    monkeypatch.setattr(compaction, "BATCH_BYTES", 5000)
    monkeypatch.setattr(reader, "OVERSHOOT", 2000)
    monkeypatch.setitem(tiers.SMALL_ROWS, "values", 1)
    logged = [text(step) * (20 if step == 10 else 1) for step in range(11)]
    for each in logged:
        run.log({"t": each})
    run.finish()
    (path,) = store.path.glob("runs/r/*.commit")
    assert max(part.rows for part in commits.read(path).parts_of("values")) == 3
    assert store.sql("select text from texts order by step")["text"].to_list() == logged
    assert store.verify() == []
    assert not list(store.path.glob("runs/r/*.wal"))


def test_a_lost_commit_is_rebuilt_with_bounded_parts(texts, store):
    next(store.path.glob("runs/r/*.commit")).unlink()
    store.verify(repair=True)
    (path,) = store.path.glob("runs/r/*.commit")
    assert max(part.rows for part in commits.read(path).parts_of("values")) == 10
    assert store.sql("select count(*) from texts").item() == 60


def test_going_through_all_texts_holds_few_of_them(texts, store, monkeypatch):
    monkeypatch.setattr(payloads, "CACHE_BYTES", 10_000)
    records, cache = store._run_cache.snapshot("r").records, payloads.PayloadReader()
    monkeypatch.setattr("runstore.history.state.records.PayloadReader", lambda: cache)
    list(records.live("values"))
    tracemalloc.start()
    every = [payload for rows in records.live("values") for payload in rows.value]
    assert all(text(step) in payload.json for step, payload in enumerate(every))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (len(every), len(cache._groups)) == (60, 3)
    assert held < 60 * len(text(0)) / 2
