"""What must not change an answer: compaction, other runs, and a Ctrl-C in an earlier query."""

import csv
import itertools
import math
import sys
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import runstore
from runstore.storage import stamps
from tests.support import flip

WITH_NAN = {
    "select max(value)::text from {}": "nan",
    "select count(*) from {} where isnan(value)": 1,
    "select count(*) from {} where value > 100": 1,
    "select count(*) from {} where value = 'nan'::double": 1,
    "select count(*) from {} where value != 2": 1,
}


def test_a_filter_finds_nan_wherever_it_lies(run, maybe_compact, tmp_path):
    for value in (2, 2, math.nan):
        run.log({"x": value})
    store, bare = maybe_compact(), duckdb.connect()
    bare.execute(store.write_views(tmp_path / "views").read_text())
    store.export("out.parquet")
    for query, expected in WITH_NAN.items():
        assert store.sql(query.format("metrics")).item() == expected
        for table in ("metrics", "'out.parquet'", "(select last as value from summary)"):
            assert bare.sql(query.format(table)).fetchall() == [(expected,)]
    assert len(store.scan_metrics().filter(pl.col("value") > 100).collect()) == 1


def test_runs_that_are_left_out_have_no_say_in_the_columns(init, store):
    for run_id, config in {"a": {"lr": 10}, "b": {"lr": 9}, "c": {"lr": "auto", "n": 1}}.items():
        with init(id=run_id, project="other" if run_id == "c" else "mine", config=config) as run:
            run.log({"x": ord(run_id)})
    mine = store.runs(project="mine")
    assert (mine["lr"].to_list(), "n" in mine.columns) == ([10, 9], False)
    assert store.best("x", runs=mine).drop("value").rows() == [("b", 0, 9), ("a", 0, 10)]
    none = store.runs(status="crashed")
    assert (len(none), none.columns) == (0, store.runs().columns)
    assert store.best("x", runs=none).shape == (0, 5)


def test_columns_ranges_and_arrays_offer_choices(init, store):
    for seed, run_id in enumerate("abc"):
        init(id=run_id, config={"data": {"seed": seed}}).finish()
    for choices in (store.runs()["data.seed"][:2], range(2), np.arange(2)):
        assert store.runs(config={"data": {"seed": choices}})["run_id"].to_list() == ["a", "b"]
        assert (
            store.sql("select sum(number + 1) from params where number in ?", [choices]).item() == 3
        )
    assert store.sql("select run_id from runs where run_id in ?", [np.array(["b"])]).item() == "b"


@pytest.mark.parametrize("params", [3, "a"])
def test_params_that_are_one_value_are_refused(store, params):
    with pytest.raises(runstore.Error, match="params must be a list or a dict"):
        store.sql("select ?", params)


def test_ctrl_c_in_duckdb_is_a_keyboard_interrupt(store, monkeypatch):
    def as_duckdb_does(_):  # it does not always see a real signal before the query ends
        raise RuntimeError("Query interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(duckdb.DuckDBPyRelation, "to_arrow_table", as_duckdb_does)
        with pytest.raises(KeyboardInterrupt):
            store.sql("from runs")
    assert store.sql("select 1").item() == 1


def interrupted(call, lines):
    """Ctrl-C after that many lines of the bookkeeping. False if it has fewer."""
    count = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(count) == lines:
            raise KeyboardInterrupt
        return on_line

    watched, before = ("_refresh", "put", "drop"), sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_name in watched else None)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_ctrl_c_as_a_run_turns_idle_neither_doubles_nor_loses_it(init, root):
    run = init()
    run.log({"x": 1})
    stores = [runstore.open() for _ in range(40)]
    for store in stores:
        assert store.runs()["status"].to_list() == ["running"]
    run.finish()
    for lines, store in enumerate(stores):
        came = interrupted(store.runs, lines)
        assert store.runs()["status"].to_list() == ["finished"]
    assert not came


def test_damage_is_told_of_by_the_store_that_compacted_it(spawn, store, root, monkeypatch):
    monkeypatch.setattr(stamps, "GRANULARITY", -1)
    writer = spawn(id="r")
    writer("for n in range(200): run.log({'x': n})")
    writer.kill()
    (log,) = root.glob("runs/r/*.wal")
    flip(log, log.stat().st_size // 2)
    store.compact()
    with pytest.warns(runstore.RunstoreWarning, match="damaged"):
        assert len(store.metrics()) == 199


def test_no_cell_of_an_exported_table_is_a_formula(run, store):
    cells = ["=1+1", "a;=1", "-3", -3, None, ["@"], "x\ry"]
    run.log({"t": runstore.Table({"@head": cells})})
    store.run("r").export_value("t", "t.csv")
    with Path("t.csv").open(newline="") as file:
        found = [cell for (cell,) in csv.reader(file, delimiter=";")]
    assert found == ["'@head", "'=1+1", "a;=1", "-3", "-3", "", '["@"]', "x\ry"]
