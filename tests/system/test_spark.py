"""A real Spark, with two executors in processes of their own."""

import os
import sys
from datetime import UTC, datetime

import pytest
from pyspark.sql import SparkSession

import runstore
from runstore.query.sql.engines import SPARK_VIEWS
from tests.query import varied


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    import pyspark

    scratch = tmp_path_factory.mktemp("spark")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scratch)
        for name, value in {
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_HOME": os.path.dirname(pyspark.__file__),
            "SPARK_LOCAL_DIRS": scratch,
            "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_SCALA_VERSION": "2.13",
        }.items():
            patch.setenv(name, str(value))
        settings = {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.master": "local-cluster[2,1,1024]",
            "spark.master.rest.enabled": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.ui.enabled": "false",
        }
        session = SparkSession.builder.config(map=settings).getOrCreate()
        yield session
        session.stop()


def plain(rows):
    """As text, under which NaN equals NaN."""
    return sorted(
        repr([cell.astimezone(UTC) if isinstance(cell, datetime) else cell for cell in row])
        for row in rows
    )


def test_spark_agrees_with_duckdb_and_its_executors_do_the_reading(spark, tmp_path):
    varied.fill(root := tmp_path / "it's [a] {store}* 100%")
    store = runstore.open(root)
    store.spark(spark)
    for view in SPARK_VIEWS:
        ours, theirs = store.sql(f"from {view}"), spark.table(view)
        assert theirs.columns == ours.columns
        assert plain(theirs.collect()) == plain(ours.rows())
        plan = theirs._jdf.queryExecution().executedPlan().toString()
        assert "FileScan parquet" in plan
        assert "LocalTableScan" not in plan
        assert "ExistingRDD" not in plan
    assert len(store.metrics("loss")) == 15


def test_a_store_that_cannot_be_written_takes_a_folder_and_an_empty_one_has_views(spark, store):
    store.spark(spark, folder="elsewhere")
    assert [spark.table(view).count() for view in SPARK_VIEWS] == [0] * 4
    assert not list(store.path.iterdir())
    with pytest.raises(TypeError, match="takes a SparkSession"):
        store.spark(None)
