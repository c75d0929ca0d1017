import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runstore


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I", "F", "CMYK"])
def test_an_image_keeps_its_mode_and_pixels(run, maybe_compact, mode):
    image = Image.fromarray(np.arange(128, 140, dtype=np.uint8).reshape(3, 4)).convert(mode)
    run.log({"sample": image}, step=3)
    store = maybe_compact()
    for loaded in (store.run("r").load("sample", 3), run.last("sample")):
        assert (loaded.mode, loaded.size, loaded.tobytes()) == (mode, (4, 3), image.tobytes())
    assert store.sql("select kind, meta.width::int from media").rows() == [("image", 4)]


def test_values_are_taken_at_the_time_of_the_call(run, maybe_compact):
    array, tensor, one = np.zeros(3), torch.zeros(3, dtype=torch.bfloat16), np.zeros(1)
    run.log({"array": array, "tensor": tensor, "one": one, "list": [1, torch.tensor(2)]})
    array += 1
    tensor += 1
    one += 1
    results = maybe_compact().run("r").results()
    assert results["array"].tolist() == results["tensor"].tolist() == [0, 0, 0]
    assert results["tensor"].dtype == torch.bfloat16
    assert (results["one"], run.last("one"), results["list"].tolist()) == (0, 0, [1, 2])


def test_text_is_kept_as_it_is(run, maybe_compact):
    texts = ["", "1.5", "it's\n\0 损失", '{"a": NaN}']
    for text in [*texts, "\ud800"]:
        run.log({"t": text})
    stored = maybe_compact().sql("select text from texts order by step")["text"]
    assert stored.to_list() == [*texts, "\\ud800"]


@pytest.mark.parametrize(
    ("values", "finite", "non_finite"),
    [
        ([], 0, 0),
        ([math.nan] * 2, 0, 2),
        ([3.0], 1, 0),
        ([0.0, 5e-324], 2, 0),
        ([1e28], 1, 0),
        ([1.0, 1.0 + 2e-16], 2, 0),
        ([-1.79e308, 1.79e308, math.inf], 2, 1),
        (np.array([np.finfo(float).max]), 1, 0),
        (torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True), 4, 0),
    ],
)
def test_a_histogram_has_bins_with_width_and_counts_everything(
    run, maybe_compact, values, finite, non_finite
):
    run.log({"h": runstore.Histogram(values)})
    store = maybe_compact()
    edges, counts, rest = store.sql("select edges, counts, non_finite from histograms").row(0)
    assert (sum(counts), rest, len(counts)) == (finite, non_finite, 64)
    assert (np.diff(edges) > 0).all()
    assert store.run("r").load("h").edges == edges


def test_a_histogram_counts_as_numpy_does():
    values = np.random.default_rng(0).normal(size=1000)
    assert runstore.Histogram(values, bins=7).counts == np.histogram(values, 7)[0].tolist()


def test_files_folders_and_globs_are_stored_and_the_store_is_left_out(
    run, maybe_compact, monkeypatch
):
    monkeypatch.setattr("runstore.values.files.CHUNK_BYTES", 4)
    Path("src").mkdir()
    for name in ("a.txt", "b.log", "src/[c].py"):
        Path(name).write_text(f"content of {name}")
    run.save("*.txt")
    run.save(Path("src/[c].py"))
    assert maybe_compact().run("r").files() == ["a.txt", "src/[c].py"]
    Path("a.txt").write_text("changed")
    run.save(".")
    store = maybe_compact()
    assert store.sql("select path, bytes from files").rows()[0] == ("a.txt", 7)
    assert store.run("r").files() == ["a.txt", "b.log", "src/[c].py"]
    store.run("r").export_file("src/[c].py", "out/copy.py")
    assert Path("out/copy.py").read_text() == "content of src/[c].py"
    with pytest.raises(FileNotFoundError, match="no file matches"):
        run.save("*.csv")
