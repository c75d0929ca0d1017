"""A small logged array lies in its event, and reads like a large one."""

import json

import numpy as np
import pytest

import runstore
from runstore import Arrays
from runstore.storage.root import format_of
from tests.support import blob_files

SHARED = np.arange(3, dtype=np.int8)


@pytest.mark.parametrize(
    "array",
    [
        np.linspace(0, 1, 1024, dtype=np.float32),
        np.array([np.nan, -0.0, np.inf]),
        np.arange(12, dtype=">i2").reshape(3, 4).T,
        np.zeros((0, 3)),
        np.array(["a", "损失"]),
    ],
)
def test_a_small_array_has_no_file_and_loads_exactly(run, root, maybe_compact, array):
    run.log({"a": array})
    loaded = maybe_compact().run("r").load("a")
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    assert loaded.tobytes() == array.tobytes()
    assert loaded.flags.writeable
    assert (blob_files(root, "values"), format_of(root)) == (set(), 1)


def test_a_tree_is_small_if_all_of_it_is(run, root, store):
    run.log({"small": Arrays({"a": SHARED, "b": [SHARED, np.float32(2), "text"]})})
    loaded = store.run("r").load("small")
    assert loaded["a"].tolist() == loaded["b"][0].tolist() == [0, 1, 2]
    assert (loaded["b"][1:], blob_files(root, "values")) == ([np.float32(2), "text"], set())
    run.log({"long": Arrays({"a": SHARED, "b": "text" * 2000})})
    assert store.sql("select key from media where blob is not null").rows() == [("long",)]


def test_small_and_large_arrays_look_alike_to_every_reader(run, store, tmp_path):
    sizes = {"large": 641, "small": 630}
    run.log({key: np.ones(size) for key, size in sizes.items()})
    run.finish()
    rows = store.sql("select kind, meta, blob is null from media order by key").rows()
    assert [(kind, json.loads(meta), is_inline) for kind, meta, is_inline in rows] == [
        ("array", {"dtype": "float64", "shape": [641]}, False),
        ("array", {"dtype": "float64", "shape": [630]}, True),
    ]
    store.gc()
    store.push(tmp_path / "copy")
    copy = runstore.open(tmp_path / "copy")
    assert copy.verify() == []
    copy.run("r").export(tmp_path / "out")
    for key, value in json.loads((tmp_path / "out/last.json").read_text())["values"].items():
        assert value["kind"] == "array"
        assert np.load(tmp_path / "out" / value["file"]).tolist() == [1] * sizes.pop(key)
    assert not sizes
