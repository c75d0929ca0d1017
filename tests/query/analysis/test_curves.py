import math
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runstore
from runstore.query.analysis import curves, thinning


def log_curve(run, values, key="loss"):
    for step, value in enumerate(values):
        run.log({key: value}, step=step)


def points(frame, *columns):
    return frame.select("x", *(columns or ["value"])).rows()


def test_curves_are_whole_in_order_and_from_the_lowest_rank(init, maybe_compact):
    for rank in (1, 0):
        with init(id="b", rank=rank, world_size=2) as run:
            for step, value in ((2, 5), (0, 7), (2, 4), (1, 6)):
                run.log({"it's": value + 100 * rank, "*": step}, step=step)
    with init(id="a") as run:
        run.log({"it's": 1}, step=3)
    of_b = [("b", "it's", *point) for point in ((0, 7), (1, 6), (2, 5), (2, 4))]
    store = maybe_compact()
    assert store.curves("it's").rows() == [*of_b, ("a", "it's", 3, 1)]
    assert store.curves("it's", ["a", "b"]).rows() == [("a", "it's", 3, 1), *of_b]
    both = store.curves(["it's", "*"], store.runs().head(1))
    assert both["key"].to_list() == ["it's"] * 4 + ["*"] * 4


def test_many_points_are_fetched_a_few_runs_at_a_time(init, store, monkeypatch):
    for run_id in "abcd":
        run = init(id=run_id)
        log_curve(run, [1, 2])
        log_curve(run, [5, 6], "epoch")
    whole, sql, sizes = store.curves("loss", x="epoch"), store.sql, []

    def measured(*arguments):
        sizes.append(len(found := sql(*arguments)))
        return found

    monkeypatch.setattr(curves, "BATCH_ROWS", 8)
    monkeypatch.setattr(store, "sql", measured)
    assert store.curves("loss", x="epoch").equals(whole)
    assert (len(whole), max(sizes)) == (8, 8)


def test_one_spike_in_a_million_points_and_both_ends_show():
    steps, values = np.arange(10**6), np.random.default_rng(0).random(10**6)
    values[[654_321, 77]] = 50, -50
    kept = thinning.outline(steps, values, 1000)
    assert len(kept) <= 1000
    assert {0, 77, 654_321, 999_999} <= set(kept.tolist())


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(-(2**62), 2**62), st.floats()), min_size=1), st.integers(4, 9)
)
def test_thinning_keeps_ends_extremes_and_a_gap_of_any_curve(pairs, most):
    steps, values = map(np.array, zip(*sorted(pairs, key=lambda pair: pair[0]), strict=True))
    kept, finite = thinning.outline(steps, values, most), np.isfinite(values)
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert finite[kept].sum() <= most
    assert finite[kept].all() == finite.all()
    if finite.any():
        assert {values[finite].min(), values[finite].max()} <= set(values[kept])


def test_a_thinned_curve_keeps_its_spike_beside_a_gap(run, maybe_compact):
    values = [1.0] * 500
    values[200:203] = math.nan, 9.0, math.inf
    log_curve(run, values)
    for smooth, column in ((0, "value"), (0.9, "raw")):
        thin = maybe_compact().curves("loss", points=10, smooth=smooth)
        assert thin["x"].to_list() == [0, 124, 200, 201, 249, 374, 499]
        assert thin[column][3] == 9


def test_smoothing_has_no_bias_passes_over_nan_and_is_the_same_when_zoomed(run, store):
    log_curve(run, [4, math.nan, 1, 1])
    smooth = store.curves("loss", smooth=0.5)
    assert smooth["value"].to_list() == pytest.approx([4, math.nan, 2, 10 / 7], nan_ok=True)
    assert store.curves("loss", smooth=0.5, between=(2, None)).equals(smooth.tail(2))


def test_between_limits_the_axis(run, store):
    for step in range(-3, 4):
        run.log({"loss": step}, step=step)
    for between, steps in (((-1.5, 1.5), [-1, 0, 1]), ((1.5, math.inf), [2, 3]), ((9, None), [])):
        assert store.curves("loss", between=between, points=4)["x"].to_list() == steps


def test_a_metric_as_the_axis_gives_its_latest_value(run, store):
    log_curve(run, [9, 8, 7, 6])
    for step, tokens in ((1, 5), (1, 30), (3, 20)):
        run.log({"tokens": tokens}, step=step)
    assert points(store.curves("loss", x="tokens")) == [(30, 8), (30, 7), (20, 6)]
    assert points(store.curves("loss", x="tokens", between=(0, 25))) == [(20, 6)]
    assert points(store.curves("tokens", x="tokens")) == [(30, 5), (30, 30), (20, 20)]


def test_the_clock_as_the_axis(run, store):
    for step in (5, 3):
        run.log({"loss": step}, step=step)
    times = store.metrics("loss").sort("seq")["time"]
    assert points(store.curves("loss", x="time")) == list(zip(times, [5, 3], strict=True))
    elapsed = (times - store.runs()["started_at"][0]).dt.total_microseconds() / 1e6
    assert store.curves("loss", x="elapsed")["x"].to_list() == pytest.approx(elapsed.to_list())
    later = datetime.now(UTC) + timedelta(hours=1)
    assert len(store.curves("loss", x="time", between=("2001-01-01", later))) == 2
    assert store.curves("loss", x="time", between=(later, None)).is_empty()
    assert store.curves("loss", x="time", by="project")["x"].to_list() == times.to_list()


def test_a_mean_over_seeds_shows_its_count_and_leaves_out_a_crashed_run(init, spawn, store):
    for run_id, lr, values in (("a", 10, [1, 3]), ("b", 10, [3, 7]), ("c", 2, [5])):
        with init(id=run_id, config={"lr": lr}) as run:
            run.log({"loss": 100}, step=0)
            log_curve(run, values)
    crashing = spawn(id="d", config={"lr": 10})
    crashing("run.log({'loss': 8}, step=0)")
    crashing.kill()
    assert store.curves("loss", by="lr").rows() == [
        ("lr=2", "loss", 0, 5, None, 1),
        ("lr=10", "loss", 0, 2, math.sqrt(2), 2),
        ("lr=10", "loss", 1, 5, math.sqrt(8), 2),
    ]
    asked = store.curves("loss", ["a", "b", "d"], by=["lr", "group"], crashed=True)
    assert points(asked, "mean", "count") == [(0, 4, 3), (1, 5, 2)]
    assert asked["group"][0] == "lr=10, group=None"


def test_no_points_give_the_same_columns(run, store):
    run.log({"loss": 1})
    for options in ({}, {"smooth": 0.5, "x": "time"}, {"by": "name", "points": 4}):
        full = store.curves("loss", **options)
        assert full.schema == store.curves("other", **options).schema
        assert full.schema == store.curves("loss", [], **options).schema


def test_misspellings_suggest_the_nearest(init, store):
    init(id="first", config={"depth": 2}).log({"loss": 1})
    with pytest.warns(runstore.RunstoreWarning, match="did you mean 'loss'"):
        assert store.curves("los").is_empty()
    with pytest.raises(KeyError, match="did you mean 'first'"):
        store.curves("loss", "frist")
    with pytest.raises(KeyError, match="did you mean 'depth'"):
        store.curves("loss", by="dept")


@pytest.mark.parametrize(
    "options",
    [
        {"smooth": 1},
        {"smooth": math.nan},
        {"points": 3},
        {"between": 5},
        {"between": ("a", 1)},
        {"between": (0, 1), "x": "time"},
        {"x": None},
        {"by": []},
        {"by": "name", "superseded": True},
        {"runs": pl.DataFrame({"id": ["r"]})},
    ],
)
def test_bad_arguments_are_refused(run, store, options):
    with pytest.raises(runstore.Error):
        store.curves("loss", **options)


def test_superseded_tails_are_marked(init, maybe_compact):
    for value in (1, 2):
        run = init()
        run.restore()
        for step in range(run.step + 1, 4):
            run.log({"loss": value, f"only{value}": 0} if step > 1 else {"loss": value}, step=step)
            if step == 1:
                run.checkpoint()
        run.finish()
    found = maybe_compact().curves(["loss", "only1"], superseded=True, points=10)
    assert found.select("key", "x", "value", "live", "attempt").rows() == [
        ("loss", 1, 1, True, 1),
        ("loss", 2, 2, True, 2),
        ("loss", 3, 2, True, 2),
        ("loss", 2, 1, False, 1),
        ("loss", 3, 1, False, 1),
        ("only1", 2, 0, False, 1),
        ("only1", 3, 0, False, 1),
    ]


def test_rows_may_come_in_any_chunks_and_are_fetched_once(init, store, monkeypatch):
    for run_id in ("a", "b"):
        with init(id=run_id) as run:
            for step in range(12):
                run.log({"x": step**2, "y": -step}, step)
    expected, whole, fetches = store.curves(["x", "y"]), store.sql, []

    def in_chunks(query, params=None):
        frame = whole(query, params)
        if frame.columns[:2] != ["series", "step"]:
            return frame
        fetches.append(query)
        chunks = [frame.filter(pl.col("step") % 3 == rest) for rest in (2, 0, 1)]
        return pl.concat(chunks, rechunk=False)

    monkeypatch.setattr(store, "sql", in_chunks)
    assert (store.curves(["x", "y"]).rows(), len(fetches)) == (expected.rows(), 1)
    assert len(expected) == 48
