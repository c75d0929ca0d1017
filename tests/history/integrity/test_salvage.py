import random
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runstore
from runstore.history.format import parquet
from runstore.history.format.commit import Part
from runstore.history.format.rows import Payload, Rows
from runstore.history.integrity import pages, salvage, thrift
from runstore.storage.blobs import digest_of
from tests.history.harm import views


def encoded(table, count):
    random_ = np.random.default_rng(count)
    seq = np.arange(count)
    value = random_.random(count)
    if table == "values":
        value = np.array([Payload("text", f'{{"n":{n}}}') for n in value], object)
    rank, attempt = np.zeros(count, np.int32), (1 + seq % 2).astype(np.int32)
    time = random_.integers(0, 10**6, count)
    rows = Rows(
        keys=["a", "b"],
        key=seq * 2 // count,
        rank=rank,
        step=seq * 3,
        attempt=attempt,
        seq=seq,
        time=time,
        live=seq % 3 > 0,
        value=value,
    )
    content = parquet.records_table("r", table, rows)
    data = bytes(parquet.encode(content))
    truth = content.drop_columns("run_id").cast(salvage.no_rows(table).schema)
    return data, Part("", table, count, digest_of(data)), truth


def salvaged(data, part, truth):
    """How many rows come back. Each must be right."""
    with suppress(runstore.Error):
        rows, _ = salvage.valid_rows(data, part.table, "r")
        assert rows.equals(truth.take(rows["seq"].combine_chunks()))
        assert len(rows["seq"].unique()) == len(rows)
        return len(rows)
    return 0


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@pytest.mark.parametrize("table", ["metrics", "values"])
@pytest.mark.parametrize("stride", [127, pytest.param(7, marks=pytest.mark.slow)])
def test_a_flipped_bit_anywhere_in_a_part_costs_no_row(table, stride):
    data, part, truth = encoded(table, 20)
    for bit in range(0, len(data) * 8, stride):
        damaged = flipped(data, bit)
        count = salvaged(damaged, part, truth)
        assert count == 20 or salvage.corrected(damaged, part) == data, bit


@pytest.fixture(scope="module")
def large():
    return encoded("metrics", 100_000)


def test_a_wiped_block_costs_only_the_rows_of_its_page(large):
    data, part, truth = large
    page = pages.groups_in(data, 9)[0][1].chunks[-1].pages[0]
    damaged = data[: page.start + 99] + bytes(4096) + data[page.start + 99 + 4096 :]
    assert salvage.corrected(damaged, part) is None
    assert salvaged(damaged, part, truth) == 100_000 - page.count >= 100_000 - 30_720


def test_a_part_without_its_footer_is_whole_and_one_that_is_cut_keeps_its_first_groups(large):
    data, part, truth = large
    groups, _ = pages.groups_in(data, 9)
    assert salvaged(data[: groups[-1].chunks[-1].end], part, truth) == 100_000
    assert salvaged(data[: groups[2].chunks[3].end], part, truth) == groups[0].rows + groups[1].rows


@pytest.mark.slow
def test_no_wiped_moved_or_dropped_stretch_gives_a_wrong_value(large):
    data, part, truth = large
    draw = random.Random(0)
    starts = [p.header for g in pages.groups_in(data, 9)[0] for c in g.chunks for p in c.pages]
    counts = []
    for _ in range(30):
        at, size = draw.choice(starts) + draw.randrange(20), draw.choice([1, 2, 512, 4096])
        filler = draw.choice(
            [bytes(size), draw.randbytes(size), data[draw.choice(starts) :][:size]]
        )
        counts.append(salvaged(data[:at] + filler + data[at + size :], part, truth))
    assert min(counts) >= 100_000 - 2 * 30_720


@pytest.mark.filterwarnings("ignore::runstore.RunstoreWarning")
@pytest.mark.parametrize("whole_file", [True, False])
def test_valid_pages_of_another_run_are_not_taken_for_its_own(init, store, root, whole_file):
    for run_id, value in (("r", 1), ("s", 2)):
        with init(id=run_id) as run:
            run.log({"x": value})
    own, foreign = (next(root.glob(f"runs/{run_id}/*.metrics.parquet")) for run_id in "rs")
    start = 0 if whole_file else pages.groups_in(own.read_bytes(), 9)[0][0].chunks[0].end
    own.write_bytes(own.read_bytes()[:start] + foreign.read_bytes()[start:])
    assert [problem.cost for problem in store.verify(repair=True)] == [
        "rows are lost (1 of 1), of 'x'"
    ]
    assert [row[0] for row in views(root, ["metrics"])["metrics"]] == ["s"]


@pytest.mark.filterwarnings("ignore::runstore.RunstoreWarning")
def test_a_repair_keeps_the_rest_of_a_part_and_sums_it_up_anew(init, store, root):
    keys, draw = [f"k{n:03}" for n in range(500)], np.random.default_rng(0)
    with init() as run:
        for _ in range(100):
            run.log(dict(zip(keys, draw.random(500).tolist(), strict=True)))
    before = store.metrics()
    data = (path := next(root.glob("runs/r/*.metrics.parquet"))).read_bytes()
    page = pages.groups_in(data, 9)[0][-1].chunks[-1].pages[-1]
    path.write_bytes(data[: page.start] + bytes(512) + data[page.start + 512 :])
    (problem,) = store.verify(repair=True)
    assert problem.cost.startswith(f"rows are lost ({page.count} of 50000), of 'k")
    after = store.metrics()
    assert len(after) == len(after.join(before, on=after.columns)) == 50_000 - page.count
    assert store.sql("select sum(count) from summary").item() == len(after)


_INTS = st.integers(-(2**31), 2**31 - 1)
_STRUCTS = st.recursive(
    st.dictionaries(st.integers(1, 15), _INTS | st.binary(max_size=200)),
    lambda inner: st.dictionaries(
        st.integers(1, 15), inner | st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)


@given(_STRUCTS, st.binary())
def test_a_thrift_struct_reads_back_whatever_follows_it(fields, rest):
    data = thrift.write(fields)
    assert thrift.read(data + rest, 0) == (fields, len(data))
    with pytest.raises(ValueError, match="too soon"):
        thrift.read(data[:-1], 0)


def test_a_row_is_live_only_if_each_copy_of_it_is():
    truth = encoded("metrics", 6)[2]
    revived = truth.set_column(6, "live", pa.array([True] * 6))
    assert salvage.distinct(pa.concat_tables([revived, truth, revived])).equals(truth)
