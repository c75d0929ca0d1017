"""Arrays, sound, tables and statistics."""

import csv
import math
from datetime import date, timedelta

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import trimesh
from scipy.io import wavfile

import runstore
from runstore import Arrays, Audio, Stats, Table
from runstore.values.media.kinds import KINDS


def test_a_dict_of_arrays_is_one_exact_value_and_exports_as_npz(run, maybe_compact):
    tree = {"file": np.arange(3, dtype=np.int8), "layer": {"b": np.ones(1, np.float16), "n": 3}}
    run.log({"tree": Arrays(tree), "one": Arrays(np.array([2**60])), "t": torch.ones(2).bfloat16()})
    stored = maybe_compact().run("r")
    np.testing.assert_equal(stored.load("tree"), tree)
    for key, name in (("tree", "a.npz"), ("one", "a.npy"), ("t", "t.npy")):
        stored.export_value(key, name)
    found = {name: (array.dtype, array.tolist()) for name, array in np.load("a.npz").items()}
    assert found == {"file": ("i1", [0, 1, 2]), "layer/b": ("f2", [1]), "layer/n": ("i8", 3)}
    assert (np.load("a.npy").tolist(), np.load("t.npy").tolist()) == ([2**60], [1, 1])
    with pytest.raises(ValueError, match=r"exported as \.npz, not '\.npy'"):
        stored.export_value("tree", "tree.npy")


@pytest.mark.parametrize(
    "samples",
    [np.linspace(-1, 1, 50, dtype=np.float32), np.arange(100, dtype=np.int16).reshape(2, 50)],
)
def test_sound_comes_back_exactly_and_as_a_wav_file(run, maybe_compact, samples):
    run.log({"sound": Audio(torch.tensor(samples), 8000, "hum")})
    stored = maybe_compact().run("r")
    sound = stored.load("sound")
    assert (sound.samples.tolist(), sound.sample_rate, sound.caption) == (
        samples.T.tolist(),
        8000,
        "hum",
    )
    stored.export_value("sound", "sound.wav")
    rate, read = wavfile.read("sound.wav")
    assert (rate, read.dtype, read.tolist()) == (8000, samples.dtype, samples.T.tolist())


def test_wrong_sound_is_refused_or_warned_of():
    with pytest.raises(TypeError, match="not int64"):
        Audio([1, 2], 8000)
    with pytest.raises(ValueError, match="not the samples of one sound"):
        Audio(np.zeros((32, 100)), 8000)
    with pytest.warns(runstore.RunstoreWarning, match="outside -1 to 1"):
        Audio([2.0], 8000)


COLUMNS = {"it's": ["a", None], "n": [1, 2**60], "x": [0.5, math.inf], "v": [[1, 2], [3]]}


@pytest.mark.parametrize(
    "table",
    [
        Table(COLUMNS),
        Table(pd.DataFrame(COLUMNS)),
        Table(pl.DataFrame(COLUMNS)),
        Table(pa.table(COLUMNS)),
        Table(pl.DataFrame(COLUMNS).to_dicts()),
        Table(pl.DataFrame(COLUMNS).rows(), list(COLUMNS)),
    ],
)
def test_a_table_from_anything_comes_back_and_is_queryable(run, maybe_compact, table):
    run.log({"t": table, "empty": Table([], ["a"])}, 3)
    store = maybe_compact()
    assert store.run("r").load("t").rows == [["a", 1, 0.5, [1, 2]], [None, 2**60, math.inf, [3]]]
    query = """select step, number, data ->> 'it''s', data.n::bigint, data.x::double, data.v::int[]
               from table_rows order by number"""
    assert store.sql(query).rows() == [(3, n, *row) for n, row in enumerate(table.rows)]
    store.run("r").export_value("t", "t.csv")
    with open("t.csv", newline="") as file:
        assert list(csv.reader(file))[:2] == [list(COLUMNS), ["a", "1", "0.5", "[1,2]"]]


def test_cells_are_plain_or_refused():
    assert Table([[date(2026, 1, 2), torch.tensor(1)]], "ab").rows == [["2026-01-02", 1]]
    for data, columns, kind, cause in [
        ({"a": [object()]}, None, TypeError, "column 'a' holds"),
        ({"a": [1], "b": []}, None, ValueError, "differ in length"),
        ([[1]], None, ValueError, "need columns"),
        ([[1]], ["a", "b"], ValueError, "row 0 has 1 cells"),
        (3, None, TypeError, "no rows and columns"),
    ]:
        with pytest.raises(kind, match=cause):
            Table(data, columns)


@pytest.mark.parametrize("make", [np.array, jnp.array, lambda x: torch.tensor(x).bfloat16()])
def test_statistics_are_metrics_of_the_finite_values(run, maybe_compact, make):
    values = {"a": {"b": make([3.0, -4.0, math.nan, math.inf]), "name": "text"}}
    run.log({"all": Stats(values), "some": Stats([make([1.0])], "max"), "no": Stats(make([]))})
    found = maybe_compact().run("r").results()
    expected = {"mean": -0.5, "std": 3.5, "min": -4, "max": 3, "norm": 5, "non_finite": 2}
    assert {k[8:]: v for k, v in found.items() if k.startswith("all/")} == expected
    assert (found["some/0/max"], math.isnan(found["no/mean"])) == (1, True)
    with pytest.raises(ValueError, match="did you mean 'mean'"):
        Stats(values, "meen")


def test_one_call_gives_the_histograms_of_a_module():
    model = torch.nn.Linear(3, 2)
    model.weight.sum().backward()
    found = runstore.Histogram.of_module(model)
    counts = {key: sum(histogram.counts) for key, histogram in found.items()}
    assert counts == {"parameters/weight": 6, "gradients/weight": 6, "parameters/bias": 2}


def test_every_kind_survives_a_fork_and_gc(init, store):
    values = {
        "animation": runstore.Animation(np.zeros((2, 5, 5))),
        "array": Arrays({"a": np.ones(1000)}),
        "audio": Audio([0.5], 1),
        "histogram": runstore.Histogram([1]),
        "image": runstore.Image(np.ones((2, 2))),
        "mesh": trimesh.creation.box(),
        "points": runstore.PointCloud(np.ones((1, 3))),
        "small-array": Arrays({"a": np.ones(2)}),
        "table": Table({"a": [1]}),
    }
    assert values.keys() == KINDS.keys()
    with init(id="p") as run:
        run.log(values)
        run.checkpoint()
    init(fork=store.run("p").checkpoint()).finish()
    store.delete("p")
    store.gc()
    stored = store.sql(
        "select payload ->> 'key', payload ->> 'kind' from events where type = 'media'"
    )
    assert sorted(stored.rows()) == [(kind, kind) for kind in values]
    assert store.run("r").results().keys() == values.keys()


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_a_tables_columns_pick_by_name_or_else_rename(kind):
    data = kind({"a": [1], "b": [2]})
    assert Table(data, ["b", "a"]).rows == [[2, 1]]
    assert vars(Table(data, np.array(["x", "y"]))) == {"columns": ["x", "y"], "rows": [[1, 2]]}


def test_a_table_keeps_the_labels_and_times_of_pandas_and_numpy():
    frame = pd.DataFrame({"a": [1, 1], "b": [2, 4]})
    assert Table(frame["b"].describe()).rows[:2] == [["count", 2], ["mean", 3]]
    assert Table(frame.groupby("a").agg(["min", "max"])).columns == ["a", "b/min", "b/max"]
    times = {"at": np.array(["2020-01-02"], "M8[ns]"), "took": pd.to_timedelta([90], "s")}
    assert Table(times).rows == [["2020-01-02T00:00:00", 90]]
    with pytest.raises(ValueError, match="single row in a list"):
        Table({"a": "xy", "b": "zw"})


def test_stats_see_modules_in_dicts_lists_of_scalars_and_series():
    layer = torch.nn.Linear(2, 1, bias=False)
    assert Stats({"net": layer}, "max") == {"net/weight/max": layer.weight.max().item()}
    for values in ([torch.tensor(1.0), np.float32(3)], pd.Series([1, 3]), pl.Series([1, 3])):
        assert Stats(values, "mean") == {"mean": 2}
    for values in (np.array([1000, 3000], "m8[ms]"), [timedelta(seconds=s) for s in (1, 3)]):
        assert Stats(values, "mean") == {"mean": 2}
    with pytest.raises(TypeError, match="holds no tensors"):
        Stats("text")
