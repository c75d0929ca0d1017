from pathlib import Path

import duckdb
import pytest

import runstore
from runstore.dashboard.store import DashboardStore
from runstore.errors import QueryError
from runstore.query.cache import packs
from runstore.query.sql import sandbox


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's a store")
    with runstore.init(id="r", store=folder, quiet=True, capture=False) as run:
        for value in (3, 1, 2):
            run.log({"loss": value})
    return DashboardStore(folder)


@pytest.fixture(scope="module")
def shared(store):
    """Checking a statement changes nothing, so one connection serves many."""
    with store.duckdb() as connection:
        yield connection


@pytest.fixture
def ask(store):
    def answer(query):
        with store.connect_for(query) as connection:
            return sandbox.ask(connection, query)

    return answer


@pytest.mark.parametrize(
    ("query", "read"),
    [
        ("select run_id from runs", []),
        ("from metrics where run_id = 'other'", []),
        ("from metrics join summary using (run_id)", ["r"]),
    ],
)
def test_the_connection_for_a_query_has_only_the_files_that_it_reads(store, query, read):
    with store.connect_for(query) as connection:
        assert [Path(f).parent.name for f in sandbox._files_in_views(connection)] == read
        assert connection.sql(query).to_arrow_table().num_rows == store.sql(query).height


def test_a_select_reads_the_parquet_and_keeps_its_order(ask):
    answer = ask("select value, null as value, 'infinity'::date from METRICS order by 1 desc; -- x")
    assert answer.rows == [(value, None, "infinity") for value in ("3.0", "2.0", "1.0")]
    assert (answer.columns[:2], answer.types[0], answer.more) == (["value"] * 2, "DOUBLE", False)


@pytest.mark.parametrize(
    "query",
    [
        "show tables",
        "describe runs",
        "summarize metrics",
        "with a as (from runs), B as (from a) from b union all from a",
        "with recursive n as (select 1 i union all select i + 1 from n where i < 3) from n",
        "from range(2), unnest([1]), (values (1))",
        "pivot summary on key in ('loss') using max(last)",
    ],
)
def test_what_only_reads_the_views_passes(shared, query):
    sandbox.check(shared, query)


@pytest.mark.parametrize(
    "query",
    [
        "from 'private.csv'",
        "from read_text('private.csv')",
        "select (select count(*) from GLOB('*'))",
        "from range((select count(*) from 'private.csv'))",
        "describe 'private.csv'",
        "from query('from runs')",
        "from raw.metrics",
        "from duckdb_settings()",
        "from sqlite_master",
        "show all tables",
        """from (with "private.csv" as (select 1) select 1), 'private.csv'""",
        "with sqlite_master as (from sqlite_master) from sqlite_master",
        "with a as (from pg_settings), pg_settings as (select 1) from a",
        "with recursive pg_class as (from pg_class union select 1) from pg_class",
        "select current_setting('temp_directory')",
        "select 'from runs'.json_serialize_plan()",
        "with a as (delete from runs returning *) from a",
        "copy runs to 'out.csv'",
        "create table t (a int)",
        "attach 'out.db'",
        "set threads = 1",
        "pragma version",
        "select 1; select 2",
        "select 1\0; drop view runs",
        "selec 1",
        "-- nothing",
    ],
)
def test_anything_else_is_refused(shared, query):
    with pytest.raises(QueryError):
        sandbox.check(shared, query)


def test_a_semicolon_in_text_stays(ask):
    assert ask("select 'é', ';' ;").rows == [("é", ";")]


def test_a_misspelt_view_suggests_the_nearest(ask):
    with pytest.raises(QueryError, match="did you mean 'metrics'"):
        ask("from metrcs")


def test_the_connection_holds_even_without_the_check(store):
    Path("private.csv").write_text("a\n1\n")
    with store.duckdb() as connection:
        sandbox.lock_down(connection)
        for statement in (
            "from 'private.csv'",
            f"""from read_text('{str(store.path).replace("'", "''")}/../*')""",
            f"""from read_text('{str(store.path).replace("'", "''")}/runstore.json')""",
            f"""copy runs to '{str(store.path).replace("'", "''")}/runs/r/new.parquet'""",
            "copy runs to 'out.csv'",
            "set enable_external_access = true",
            "set memory_limit = '100GB'",
        ):
            with pytest.raises(duckdb.Error, match=r"Permission|locked"):
                connection.sql(statement).fetchall()
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("name", ["a[1]", "why?*", "损失 it's"])
def test_the_views_can_be_read_whatever_the_folder_is_called(tmp_path, name):
    with runstore.init(store=tmp_path / name, quiet=True, capture=False) as run:
        run.log({"loss": 2})
    with runstore.open(tmp_path / name).duckdb() as connection:
        assert sandbox.ask(connection, "select value from metrics").rows == [("2.0",)]


def test_metrics_can_be_read_from_the_packs_of_the_index(monkeypatch):
    monkeypatch.setattr(packs, "MIN_PARTS", 2)
    for value in (1, 2):
        with runstore.init(store="relative", quiet=True, capture=False) as run:
            run.log({"loss": value})
    (store := runstore.open("relative")).compact()
    assert list(store.path.rglob("*.pack"))
    with store.duckdb() as connection:
        assert sandbox.ask(connection, "select sum(value) from metrics").rows == [("3.0",)]


def test_rows_and_cells_are_cut(ask):
    answer = ask("select repeat('x', 3000) from range(1000000000000)")
    assert answer.rows == [("x" * sandbox.MAX_CELL,)] * sandbox.MAX_ROWS
    assert answer.more


def test_a_long_query_is_stopped(ask, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(QueryError, match=r"stopped after 0\.05 seconds"):
        ask("select sum(hash(range)) from range(1000000000000000)")


def test_a_greedy_query_is_stopped(ask, monkeypatch):
    monkeypatch.setattr(sandbox, "_MEMORY", "20MB")
    with pytest.raises(QueryError, match="more than 20MB"):
        ask("select len(list(range)) from range(50000000)")
