import json

import pytest

import runstore
from tests.query import varied
from tests.support import python


@pytest.mark.slow
def test_bare_duckdb_gets_the_same_views(tmp_path):
    varied.fill(root := tmp_path / "it's [a] store*")
    store = runstore.open(root)
    views = store.sql("show tables")["name"].to_list()
    query = "select to_json(list(v order by v)) from {} v"
    result = python(
        """
        import json, sys, duckdb
        duckdb.execute(open(sys.argv[1]).read())
        queries = map(sys.argv[2].format, sys.argv[3:])
        print(json.dumps([duckdb.sql(query).fetchall()[0][0] for query in queries]))
        assert "runstore" not in sys.modules
        """,
        store.write_views("views"),
        query,
        *views,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [store.sql(query.format(view)).item() for view in views]
    assert len(store.metrics("loss")) == 5 + 4 + 3 + 3
