import math
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import runstore
from tests.support import python

VIEWS = {
    "runs": "run_id project name run_group tags status exit_code attempts step started_at "
    "ended_at config",
    "params": "run_id key number text",
    "metrics": "run_id key step value time rank attempt",
    "summary": "run_id key last last_step min min_step max max_step count",
    "checkpoints": "run_id step name score is_last is_best bytes",
    "events": "run_id attempt rank seq time type step payload",
    **dict.fromkeys(["media", "texts", "histograms", "files", "attempts"], "run_id"),
}


def test_an_empty_store_has_the_columns_and_types_of_a_full_one(init, store, root):
    def schemas():
        frames = {view: store.sql(f"from {view}") for view in VIEWS}
        frames |= {"runs()": store.runs(), "best()": store.best("x"), "long": store.metrics()}
        frames["wide"] = store.metrics("x", wide=True)
        return {name: frame.schema for name, frame in frames.items()}, sum(
            map(len, frames.values())
        )

    empty, rows = schemas()
    assert (rows, store.compact(), list(root.iterdir())) == (0, 0, [])
    assert store.metrics(wide=True).columns == ["run_id", "step"]
    for view, columns in VIEWS.items():
        assert set(columns.split()) <= set(empty[view])
    with init() as run:
        run.log({"x": 1, "t": "text", "h": runstore.Histogram([1])})
        run.checkpoint()
        assert schemas()[0] == empty
    assert schemas()[0] == empty


def test_the_summary_ignores_nan_except_in_last(run, maybe_compact):
    for step, value in [(3, 1), (1, 5), (2, 1), (4, 5), (0, math.nan)]:
        run.log({"x": value, "nan": math.nan}, step)
        maybe_compact()
    rows = maybe_compact().sql("select * exclude (run_id, rank) from summary order by key").rows()
    assert repr(rows) == repr(
        [("nan", math.nan, 0, None, None, None, None, 5), ("x", math.nan, 0, 1.0, 2, 5.0, 1, 5)]
    )


@pytest.mark.parametrize(
    ("mode", "order", "first"), [("max", "bac", (9, 0)), ("min", "abc", (1, 0))]
)
def test_best_ranks_runs_with_their_config_and_nan_last(init, maybe_compact, mode, order, first):
    for run_id, values in {"a": [1, 2], "b": [9, math.nan], "c": [math.nan]}.items():
        run = init(id=run_id, config={"lr": ord(run_id), "step": "clash"})
        for value in values:
            run.log({"acc": value})
    best = maybe_compact().best("acc", mode)
    assert best.columns == ["run_id", "value", "step", "lr", "config.step"]
    assert "".join(best["run_id"]) == order
    assert best.row(0)[1:4] == (*first, ord(order[0]))


def test_configs_that_disagree_lose_no_value(init, store):
    for n, config in enumerate([{"A": 10}, {"B": 10}, {"A": None}, {"A": "auto"}]):
        init(id=str(n), config=config)
    assert store.runs().select("A", "B").to_dict(as_series=False) == {
        "A": ["10", None, None, "auto"],
        "B": [None, 10, None, None],
    }


def test_config_columns_are_typed_and_clashes_are_prefixed(init, store):
    shared = {"opt": {"name": "adam"}, "opt.name": "flat", "name": "n", "amp": True, "dims": [1, 2]}
    init(id="a", config={**shared, "lr": "1e-3", "seed": 1, "commit": "1234e56", "big": 2**63})
    init(id="b", config={**shared, "lr": 1, "seed": 2, "commit": "0012345"})
    runs = store.runs()
    expected = {
        "name": "a",
        "config.name": "n",
        "opt.name": "adam",
        "config.opt.name": "flat",
        "amp": True,
        "dims": "[1,2]",
        "lr": 0.001,
        "seed": 1,
        "commit": "1234e56",
        "big": str(2**63),
    }
    assert {name: runs[name][0] for name in expected} == expected
    assert (runs["seed"].dtype, runs["lr"].dtype) == (pl.Int64, pl.Float64)
    lr = store.sql("select number, text from params where key = 'lr' order by run_id")
    assert lr.rows() == [(0.001, "1e-3"), (1, "1")]
    assert store.sql("select r.config.lr::double from runs r").rows() == [(0.001,), (1,)]


def test_a_wide_table_is_an_outer_join_with_the_latest_of_repeats(run, maybe_compact):
    for key, step, value in [("a", 0, 1), ("a", 1, 9), ("a", 1, 2), ("b", 1, 3), ("b", 2, 4)]:
        run.log({key: value}, step)
    store = maybe_compact()
    assert store.metrics(wide=True).rows() == [("r", 0, 1, None), ("r", 1, 2, 3), ("r", 2, None, 4)]
    assert store.metrics(["b", "later"], wide=True).rows() == [("r", 1, 3, None), ("r", 2, 4, None)]
    assert store.metrics([]).is_empty()


def test_nothing_is_sampled(run, maybe_compact):
    for step in range(14_000):
        run.log({"x": step})
    assert maybe_compact().metrics("x", "r")["value"].to_list() == list(range(14_000))


def test_times_are_utc_and_their_differences_are_durations(init, store):
    before = datetime.now(UTC)
    init().finish()
    started, took = store.sql("select started_at, ended_at - started_at from runs").row(0)
    assert started.utcoffset() == timedelta(0)
    assert before <= started < started + took <= datetime.now(UTC)


def test_sql_takes_parameters_and_a_query_cannot_harm_the_next(run, store):
    run.log({"it's": 1})
    assert store.sql("select value from metrics where key = ?", ["it's"]).item() == 1
    assert store.sql("select $n as a, 2 as a", {"n": np.int64(1)}).rows() == [(1, 2)]
    for query in (
        "drop view metrics",
        "select 1; drop view metrics",
        "delete from raw._metrics",
    ):
        store.sql(query)
        assert len(store.metrics()) == 1


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda store: store.sql("selec 1"), ValueError, "syntax error"),
        (lambda store: store.sql("from query"), ValueError, "query does not exist"),
        (lambda store: store.sql("select ?"), ValueError, "parameter"),
        (lambda store: store.sql("select ?", [object()]), ValueError, "object"),
        (lambda store: store.sql("select key::int from metrics"), ValueError, "Could not convert"),
        (lambda store: store.sql(" ; "), ValueError, "empty"),
        (lambda store: store.sql(None), TypeError, "a query is text"),
        (lambda store: store.run("run2"), KeyError, "did you mean 'run1'"),
        (lambda store: store.run("../runs/run1"), KeyError, "no run"),
        (lambda store: store.metrics(runs="run2"), KeyError, "no run 'run2'"),
        (lambda store: store.sql("select '{}'::json = 'a'"), ValueError, "read with ->>"),
        (lambda store: store.best("loss", "highest"), ValueError, "'max' or 'min'"),
        (lambda store: store.run("run1").results("first"), ValueError, "'last' or 'best'"),
        (lambda store: store.run("run1").checkpoint(), KeyError, "has no checkpoint"),
        (lambda store: store.run("run1").load("loss", 5), KeyError, "at step 5"),
    ],
)
def test_bad_input_names_its_cause(init, store, call, kind, cause):
    init(id="run1").log({"loss": 1})
    with pytest.raises(kind, match=cause) as raised:
        call(store)
    assert isinstance(raised.value, runstore.Error)


def test_a_key_that_nobody_logged_gives_no_rows_and_a_hint_if_one_is_near(run, store):
    run.log({"loss": 1})
    for ask in (store.best, store.metrics):
        assert ask("accuracy").is_empty()
        with pytest.warns(runstore.RunstoreWarning, match="did you mean 'loss'"):
            assert ask("los").is_empty()


def test_duckdb_gives_a_connection_of_ones_own_that_downloads_nothing(run, store):
    run.log({"x": 1})
    connection = store.duckdb()
    assert connection.cursor().sql("select value from metrics").fetchall() == [(1,)]
    setting = connection.sql("select current_setting('autoinstall_known_extensions')")
    assert setting.fetchall() == [(False,)]
    connection.close()
    assert len(store.metrics()) == 1


def test_a_store_that_is_deleted_and_made_again_is_not_read_from_memory(spawn, store, root):
    for value in (1, 2):
        process = spawn(id="r")
        process(f"run.log({{'x': {value}}})")
        process.kill()
        assert store.metrics()["value"].to_list() == [value]
        shutil.rmtree(root)


def test_reading_writes_nothing(init, root):
    init(id="done").finish()
    init().log({"x": 1})
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*") if path.suffix != ".wal"}
    store = runstore.open()
    assert (len(store.runs()), store.run("r").results()) == (2, {"x": 1})
    assert {p: p.stat().st_mtime_ns for p in root.rglob("*") if p.suffix != ".wal"} == before


@pytest.mark.slow
def test_many_more_runs_than_open_files(init):
    for number in range(100):
        with init(id=str(number)) as run:
            run.log({"x": 1})
    result = python("""
        import resource, runstore
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        store = runstore.open()
        print(len(store.runs()), len(store.metrics()), len(store.sql("from events")))
    """)
    assert result.stdout == "100 100 300\n", result.stderr
