"""Leaving runs and views out of a query must never change its answer."""

import pytest

import runstore
from runstore.query.sql.database import VIEWS
from runstore.query.sql.partition_pruning import scope_of

A, AB, ALL = frozenset("a"), frozenset("ab"), None

BOUNDS = [
    ("from metrics where run_id = 'a'", None, {"metrics": A}),
    ("from METRICS m where key = ? and ? = M.RUN_ID", ["x", "a"], {"metrics": A}),
    ("from metrics where run_id in ($r, 'b')", {"r": "a"}, {"metrics": AB}),
    ("from metrics join runs using (run_id) where run_id = 'a'", None, {"metrics": A, "runs": A}),
    (
        "from runs join summary s using (run_id) join metrics m on m.key = s.key where run_id='a'",
        None,
        {"runs": A, "summary": A, "metrics": ALL},
    ),
    (
        "from metrics, (runs full join summary using (RUN_ID)) where run_id = 'a'",
        None,
        {"runs": ALL, "summary": ALL, "metrics": ALL},
    ),
    (
        "from metrics, (runs natural join summary) where run_id = 'a'",
        None,
        {"runs": ALL, "summary": ALL, "metrics": ALL},
    ),
    ("from metrics m, runs r where r.run_id = 'a'", None, {"metrics": ALL, "runs": A}),
    (
        "from metrics where run_id = 'a' union all from metrics where run_id = 'b'",
        None,
        {"metrics": AB},
    ),
    ("from metrics where run_id = 'a' or value > 0", None, {"metrics": ALL}),
    ("from metrics where not run_id = 'a'", None, {"metrics": ALL}),
    ("from metrics where run_id not in ('a')", None, {"metrics": ALL}),
    ("from metrics where run_id = 'A' collate nocase", None, {"metrics": ALL}),
    ("from metrics where run_id in ('a', run_id)", None, {"metrics": ALL}),
    ("from metrics where run_id in ?", [["a", "b"]], {"metrics": ALL}),
    ("from metrics m(key, run_id) where run_id = 'x'", None, {"metrics": ALL}),
    ("from (select 'a' as run_id, value from metrics) where run_id = 'a'", None, {"metrics": ALL}),
    (
        "from metrics where run_id = 'a' and value < (select avg(value) from metrics)",
        None,
        {"metrics": ALL},
    ),
    (
        "from runs r full join metrics m on r.step < m.value where r.run_id = 'a'",
        None,
        {"metrics": ALL, "runs": ALL},
    ),
    (
        "from runs r anti join metrics m on m.value > 2 where run_id = 'a'",
        None,
        {"metrics": ALL, "runs": A},
    ),
    (
        "with metrics as (select 'a' as run_id, last from summary) from metrics where run_id = 'a'",
        None,
        {"metrics": A, "summary": ALL},
    ),
]
OTHERS = [
    "from query_table('met' || 'rics')",
    "from query('from metrics')",
    "from main.metrics",
    "show tables",
    "describe metrics",
    "select count from (summarize metrics)",
    "pivot metrics on run_id using max(value) group by key",
    "select table_name from information_schema.tables where table_schema = 'main'",
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    for value, run_id in enumerate("abc", start=1):
        with runstore.init(id=run_id, store=folder, quiet=True, capture=False) as run:
            run.log({"x": value})
    return runstore.open(folder)


@pytest.fixture(scope="module")
def whole(store):
    return store.duckdb()


def same(store, whole, query, params=None):
    expected = whole.sql(query, params=params).to_arrow_table().to_pydict().values()
    found = runstore.open(store.path).sql(query, params).to_arrow().to_pydict().values()
    return sorted(zip(*found, strict=True), key=repr) == sorted(
        zip(*expected, strict=True), key=repr
    )


@pytest.mark.parametrize(("query", "params", "expected"), BOUNDS)
def test_only_runs_that_cannot_reach_the_answer_are_left_out(store, whole, query, params, expected):
    assert scope_of(store._database._tree(query), params, VIEWS).views == expected
    assert store.sql(query, params).height == len(whole.sql(query, params=params).to_arrow_table())


@pytest.mark.parametrize("query", OTHERS)
def test_a_view_that_is_reached_in_another_way_is_whole(store, whole, query):
    assert len(store.sql(query))
    assert same(store, whole, query)


def test_a_misspelt_view_gets_the_nearest(store):
    with pytest.raises(ValueError, match='Did you mean "metrics"'):
        store.sql("from metrcs")


def test_a_filter_on_the_key_reaches_the_parquet_scan(store):
    plan = store.sql("explain select value from metrics where key = 'x'").item(0, 1)
    assert "key" in plan.lower().partition("parquet")[2].partition("filters")[2]
    assert "SELECTION" in store.scan_metrics().filter(key="x").explain().partition("Parquet")[2]
