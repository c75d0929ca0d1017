import io
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import runstore
from tests.support import blob_files, flip

PAGE = "<script>alert(1)</script>"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where the server's temporary files go."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_the_details_of_a_run_that_failed_and_was_resumed(init, ask):
    def fail():
        with init(config={"opt": {"lr": 0.1}}, minimize="loss") as run:
            run.log({"loss": float("inf")}, step=1)
            run.checkpoint(1, name="warm")
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fail()
    init()
    found = ask("run", run="r")
    assert found["facts"]["status"] == "running"
    assert found["config"] == [{"key": "opt.lr", "text": "0.1"}]
    assert found["summary"][0]["last"] == "Infinity"
    assert [attempt["status"] for attempt in found["attempts"]] == ["failed", "running"]
    assert "ZeroDivisionError" in found["attempts"][0]["traceback"]
    assert [(each["step"], each["name"]) for each in found["checkpoints"]] == [(1, "warm")]
    objective = {"key": "loss", "mode": "min"}
    assert ask("origin", run="r") == {"provenance": None, "objective": objective}


def test_an_open_dashboard_shows_a_correction(init, store, ask):
    with init(config={"lr": 1}) as run:
        run.log({"old": 1, "junk": 2, "said": "hi"}, step=1)
    assert len(ask("run", run="r")["summary"]) == 2
    store.run("r").edit(config={"lr": 2}, keys={"old": "new", "junk": None, "said": "text"})
    found = ask("run", run="r")
    assert found["config"] == [{"key": "lr", "text": "2"}]
    assert [row["key"] for row in found["summary"] + ask("media", runs=["r"])] == ["new", "text"]
    assert ask("value", run="r", key="text", step=1)["text"] == "hi"


def test_a_misspelt_id_suggests_the_nearest(init, client):
    init(id="baseline")
    response = client.post("/api/run", json={"run": "baselin"})
    assert response.status_code == 404
    assert "did you mean 'baseline'" in response.text


def test_the_console_gives_the_last_lines_that_match(init, ask):
    with init(capture=["console"]):
        for number in range(5):
            print(f"Epoch {number}\nother")
    found = ask("console", run="r", search="epoch", limit=2)
    assert (found["total"], [line["text"] for line in found["lines"]]) == (
        5,
        ["Epoch 3", "Epoch 4"],
    )
    for words, total in {"3 epoch": 1, "^e [12]$": 2, "*ch 4|other": 1, "(": 0, "": 10}.items():
        assert ask("console", run="r", matching=words)["total"] == total, words


def test_system_curves_are_thinned(run, ask, monkeypatch):
    monkeypatch.setattr("runstore.dashboard.answers.details._BUCKETS", 2)
    readings = ({"bytes": value} for value in (5, 1, 4, 3, 2, 6, 99, 7, 8, 9))
    monkeypatch.setattr("runstore.record.capture.system.memory", lambda: next(readings))
    monkeypatch.setattr("runstore.events.now", itertools.count(0, 1000).__next__)
    for _ in range(10):
        run.log_memory("now")
    (curve,) = ask("system", run="r")
    assert curve["y"] == [5, 1, 6, 99]
    assert curve["total"] == 10


def test_each_kind_of_value_is_described(run, ask, monkeypatch):
    monkeypatch.setattr("runstore.dashboard.answers.media.MAX_POINTS", 3)
    monkeypatch.setattr("runstore.dashboard.answers.media.MAX_ROWS", 1)
    picture = Image.new("RGB", (3, 2))
    values = {
        "image": runstore.Image(picture, caption="dark"),
        "clip": [picture, picture],
        "sound": runstore.Audio(np.zeros(8), 8000),
        "text": PAGE,
        "table": runstore.Table({"a": [float("nan"), 2], "b": [[2**60 + 1], 2**60 + 1]}),
        "mesh": runstore.Mesh(np.eye(3), [[0, 1, 2]], [255, 0, 0]),
        "cloud": runstore.PointCloud(np.arange(18).reshape(6, 3)),
        "array": np.arange(3, dtype=np.int8),
    }
    run.log(values, step=1)
    run.log({"text": "later"}, step=5)
    steps = {entry["key"]: entry["steps"] for entry in ask("media", runs=["r"])}
    assert steps == {key: [1] for key in values} | {"text": [1, 5]}
    found = {key: ask("value", run="r", key=key, step=1) for key in values}
    assert (found["image"]["width"], found["image"]["caption"]) == (3, "dark")
    assert [found[key]["suffix"] for key in ("image", "clip", "sound")] == [".png", ".gif", ".wav"]
    assert found["text"]["text"] == PAGE
    assert (found["table"]["rows"], found["table"]["length"]) == ([["NaN", [2**60 + 1]]], 2)
    rows = ask("value", run="r", key="table", step=1, whole=True)["rows"]
    assert rows == [["NaN", "[1152921504606846977]"], [2, "1152921504606846977"]]
    assert (found["mesh"]["faces"], found["mesh"]["colors"][0]) == ([[0], [1], [2]], [255, 0, 0])
    assert (found["cloud"]["points"][0], found["cloud"]["length"]) == ([0, 6, 12], 6)
    assert found["array"]["text"] == "value: int8 [3]\n[0 1 2]"


def test_thinned_histograms_share_one_grid_and_keep_each_kind_of_extreme(run, ask, monkeypatch):
    monkeypatch.setattr("runstore.dashboard.answers.histograms._STEPS", 4)
    monkeypatch.setattr("runstore.dashboard.answers.histograms._FEW", 4)
    odd = {3: [-5, 1], 5: [0, 9], 7: [0, 1, np.inf]}
    for step in range(10):
        run.log({"w": runstore.Histogram(odd.get(step, [0, 1]), bins=1)}, step=step)
    found = ask("histograms", run="r", key="w")
    assert (found["steps"], found["edges"][0], found["edges"][-1]) == ([0, 3, 5, 7, 9], -5, 9)
    assert [(column[0], column[-1]) for column in found["shares"][:3]] == [(0, 0), (1, 0), (0, 1)]
    assert (found["total"], found["non_finite"]) == (10, 1)
    assert ask("histograms", run="r", key="w", between=[1, 2])["steps"] == [1, 2]
    assert ask("histograms", run="r", key="w", between=[20, 30])["steps"] == []


def test_each_value_of_one_step_has_a_number(run, ask, client, maybe_compact):
    for text in "abc":
        run.log({"t": text}, step=1)
    maybe_compact()
    assert ask("media", runs=["r"])[0]["counts"] == [3]
    texts = [ask("value", run="r", key="t", step=1, number=n)["text"] for n in (0, 1, 2, None)]
    assert texts == list("abcc")
    address = "/download/value?run=r&key=t&step=1&suffix=.txt&number="
    assert (client.get(f"{address}1").text, client.get(f"{address}3").status_code) == ("b", 404)


def test_a_stored_page_is_sent_as_bytes_that_no_browser_runs(run, client, scratch):
    Path('a "b".html').write_text(PAGE)
    run.save('a "b".html')
    run.log({"../x\r\n": PAGE}, step=0)
    text = {"run": "r", "key": "../x\r\n", "step": 0}
    for response in (
        client.get("/download/file", params={"run": "r", "path": 'a "b".html'}),
        client.get("/download/value", params=text | {"suffix": ".html"}),
        client.get("/download/value", params=text | {"suffix": ".png"}),
    ):
        assert response.text == PAGE
        assert response.headers["content-type"] == "application/octet-stream"
        assert response.headers["content-disposition"].startswith("attachment;")
        assert response.headers["x-content-type-options"] == "nosniff"
        assert "sandbox" in response.headers["content-security-policy"]
    assert not list(scratch.iterdir())


def test_only_what_a_run_stored_can_be_downloaded(run, client, scratch):
    Path("private.txt").write_text("private")
    for path in ("private.txt", "../runstore.json", str(Path("private.txt").absolute())):
        assert client.get("/download/file", params={"run": "r", "path": path}).status_code == 404
    assert client.get("/download/file?run=..&path=runstore.json").status_code == 404
    assert client.get("/download/value?run=r&key=k&step=x&suffix=.png").status_code == 400
    assert not list(scratch.iterdir())


def test_images_come_as_png_whatever_their_mode(run, client):
    depth = Image.fromarray(np.array([[1, 3]], np.float32))
    run.log({"grey": Image.new("L", (1, 1), 128), "depth": depth}, step=0)
    grey = client.get("/download/value?run=r&key=grey&step=0&suffix=.png")
    assert grey.headers["content-type"] == "image/png"
    assert Image.open(io.BytesIO(grey.content)).getpixel((0, 0)) == 128
    preview = Image.open(io.BytesIO(client.get("/download/preview?run=r&key=depth&step=0").content))
    assert (preview.format, np.asarray(preview)[0, :, 0].tolist()) == ("PNG", [0, 255])


def test_a_checkpoint_downloads_and_a_damaged_one_does_not(run, client, root):
    run.register(model={"w": np.arange(3.0)})
    run.checkpoint(7)
    address = "/download/checkpoint?run=r&step=7&suffix=.safetensors"
    response = client.get(address)
    assert "r-7.safetensors" in response.headers["content-disposition"]
    assert safetensors.numpy.load(response.content)["model.w"].tolist() == [0, 1, 2]
    for path in blob_files(root):
        flip(path, -1)
    assert client.get(address).status_code == 500


def test_each_checkpoint_of_one_step_downloads_its_own_state(run, client):
    weights = np.zeros(1)
    run.register(model={"w": weights})
    for step, name in ((7, "moved"), (7, "tuned"), (8, "moved")):  # the first loses its name
        weights += 1
        run.checkpoint(step, name=name)
    address = "/download/checkpoint?run=r&step=7&suffix=.safetensors"
    for more, file, value in (("", "r-7.", 1), ("&name=tuned", "r-7-tuned.", 2)):
        response = client.get(address + more)
        assert file in response.headers["content-disposition"]
        assert safetensors.numpy.load(response.content)["model.w"].tolist() == [value]
    assert client.get(f"{address}&name=moved").status_code == 404


def test_a_download_of_a_query_is_whole_and_as_confined_as_the_query(client, scratch):
    sql = "select range - 1 as n, repeat('x', 3000 * (range = 0)::int) as n from range(10001)"
    lines = client.post("/api/sql-csv", json={"sql": sql}).text.splitlines()
    assert (lines[0], lines[1], len(lines)) == ('"n","n:2"', f'"-1","{"x" * 3000}"', 10002)
    Path("own.csv").write_text("a\n1\n")
    assert client.post("/api/sql-csv", json={"sql": "from 'own.csv'"}).status_code == 400
    assert not list(scratch.iterdir())


def test_the_sql_console_answers_and_leaves_the_store_usable(run, ask, client, store):
    run.log({"loss": 0.5})
    assert ask("sql", sql="select key, value from metrics")["rows"] == [["loss", "0.5"]]
    assert ask("views")["params"] == ["run_id", "key", "number", "text"]
    assert client.post("/api/sql", json={"sql": "drop view runs"}).status_code == 400
    Path("own.csv").write_text("a\n1\n")
    assert store.sql("from 'own.csv'").rows() == [(1,)]
