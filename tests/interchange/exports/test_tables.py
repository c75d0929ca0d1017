import csv
import json
import math
import struct
from datetime import datetime
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from runstore.cli.commands import app
from runstore.interchange.exports import tables
from runstore.interchange.exports.request import Exported

KINDS = ["csv", "parquet", "jsonl"]
COLUMNS = ["run_id", "key", "step", "value", "time", "rank", "attempt", "seq"]
NUMBERS = [67128463, 0.1 + 1e-12, math.nan, math.inf, -math.inf, -0.0, 5e-324, 1.7e308, 2**53]
KEYS = ["loss", "a//b", 'say "a,b"', "two\nlines", "损失", "it's", "back\\slash", "a}"]


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def read(path):
    """By the standard library or PyArrow, with each value as its bits."""
    with open(path, newline="", encoding="utf-8") as file:
        if path.endswith("parquet"):
            rows = pq.read_table(path).to_pylist()
        elif path.endswith("csv"):
            rows = list(csv.DictReader(file))
        else:
            rows = [json.loads(line, parse_constant=refuse) for line in file]
    assert all(list(row) == COLUMNS for row in rows)
    return list(map(typed, rows))


def typed(row):
    time, value = row["time"], float(row["value"])
    return {
        **row,
        **{name: int(row[name]) for name in ("step", "rank", "attempt", "seq")},
        "value": "NaN" if math.isnan(value) else struct.pack("<d", value),
        "time": datetime.fromisoformat(time) if isinstance(time, str) else time,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_live_point_is_exported_exactly(init, maybe_compact, kind):
    with init(id="001234567") as run:
        for step, number in enumerate(NUMBERS):
            run.log(dict.fromkeys(KEYS, number) | {"note": "no metric"}, step * 2**59)
    run = init(rank=1, world_size=2)
    for step in (-1, 0, 0, 5):
        run.log({"loss": step}, step)
    run.rewind(4)
    store = maybe_compact()
    assert store.export(f"out/m.{kind}") == Exported(
        ("001234567", "r"), len(NUMBERS) * len(KEYS) + 3
    )
    assert read(f"out/m.{kind}") == list(map(typed, store.metrics().to_dicts()))


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_written_in_batches_and_none_is_lost(run, store, kind, monkeypatch):
    for step in range(1400):
        run.log({f"k{number}": step / 7 for number in range(10)})
    monkeypatch.setattr(tables, "BATCH_ROWS", 2048)
    sizes, write = [], tables.WRITERS[kind]
    counted = lambda batches: write(sizes.append(len(b)) or b for b in batches)  # noqa: E731
    monkeypatch.setitem(tables.WRITERS, kind, counted)
    assert store.export(f"m.{kind}").records == 14_000
    assert max(sizes) <= 2048
    assert read(f"m.{kind}") == list(map(typed, store.metrics().to_dicts()))


def test_no_text_in_a_csv_is_a_formula(run, store):
    risky = ["=1+1", "+a", "-log p", "@SUM(A1)", "\t=1", "\r=1", " =1", "'=1"]
    run.log(dict.fromkeys([*risky, "a=b"], -1))
    store.export("m.csv")
    assert {row["key"] for row in read("m.csv")} == {"a=b", *(f"'{key}" for key in risky)}
    assert pl.read_csv("m.csv")["value"].to_list() == [-1] * 9


@pytest.mark.parametrize("key", ["a;=1", "a\t=1", 'a,"=1', "a\n=1"])
def test_a_key_that_any_spreadsheet_would_split_is_quoted(run, store, key):
    run.log({key: 1})
    store.export("m.csv")
    assert ',"a' in Path("m.csv").read_text()
    assert [row["key"] for row in read("m.csv")] == [key]


def test_runs_and_keys_can_be_chosen(init, store):
    for run_id in "abc":
        init(id=run_id).log({"x": 1, "y": 2})
    assert store.export("m.txt", to="csv", runs=["c", "a", "a"], keys="y") == Exported(
        ("a", "c"), 2
    )
    assert pl.read_csv("m.txt").select("run_id", "key").rows() == [("a", "y"), ("c", "y")]
    assert store.export("m.CSV", runs=store.runs().head(1)) == Exported(("a",), 2)


def test_an_empty_store_gives_a_table_with_its_columns(store):
    for kind in KINDS:
        assert store.export(f"m.{kind}") == Exported((), 0)
    assert pl.read_csv("m.csv").columns == pl.read_parquet("m.parquet").columns == COLUMNS
    assert Path("m.jsonl").read_bytes() == b""


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": "m.xlsx"}, ValueError, "end it in .csv"),
        ({"to": "tensorbord"}, ValueError, "did you mean 'tensorboard'"),
        ({"to": 3}, TypeError, "to"),
        ({"runs": "rr"}, KeyError, "did you mean 'r'"),
        ({"keys": "los"}, KeyError, "did you mean 'loss'"),
        ({"follow": True}, ValueError, "only an export to tensorboard"),
        ({"target": "a/b/c", "to": "wandb"}, ValueError, "OWNER/PROJECT"),
        ({"target": "./out", "to": "comet"}, ValueError, "OWNER/PROJECT"),
        ({"target": "m.csv/m.csv"}, OSError, "cannot write"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_the_old_file(run, store, arguments, error, message):
    run.log({"loss": 1})
    Path("m.csv").write_text("old")
    with pytest.raises(error, match=message):
        store.export(**{"target": "m.csv", **arguments})
    assert Path("m.csv").read_text() == "old"


def test_the_command_tells_a_folder_from_a_table(init):
    def export(*words):
        return CliRunner().invoke(app, ["export", *words])

    for run_id in "ab":
        init(id=run_id).log({"x": 1, "y": 2})
    assert export("a", "out").output == "Exported run a to the folder out.\n"
    assert Path("out/logs.json").exists()
    assert export("all.csv").output == "Exported 4 records of 2 runs to all.csv.\n"
    assert export("a", "a.jsonl", "--key", "y").output.startswith("Exported 1 record of run a")
    assert "'a' is a run" in str(export("a", "--to", "wandb").exception)
    assert "cannot tell what to export" in str(export("a", "b", "both").exception)
