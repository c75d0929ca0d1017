import json
import math

import pytest

from tests.interchange.imports.files import exited, field, history, items, png, wandb_log, write
from tests.support import curve, flip


def test_an_old_log_with_its_media(store):
    write("w/files/media/images/a.png", png())
    write("w/files/media/images/two_1_0.png", png())
    write("w/files/media/images/two_1_1.png", png("blue"))
    write("w/files/media/t.json", json.dumps({"columns": ["x"], "data": [[1], [2]]}))
    write("w/files/media/v.mp4", "film")
    write("w/files/data.csv", "step,x\n1,2")
    media = {
        "one": {"_type": "image-file", "path": "media/images/a.png", "caption": "c"},
        "two": {"_type": "images/separated", "count": 2, "format": "png"},
        "table": {"_type": "table-file", "path": "media/t.json"},
        "film": {"_type": "video-file", "path": "media/v.mp4"},
        "h": {"_type": "histogram", "values": [1, 2], "packedBins": {"min": 0, "size": 2}},
    }
    config = field(4, items(1, {"lr": 0.1, "_wandb": {}}))
    records = [history(0, val={"acc": 0.5}, gone="NaN"), history(1, **media), exited(0)]
    wandb_log("w", records, extra=config + field(8, "sunny") + field(10, "t"))
    report = store.import_("w")
    assert (report.runs, report.notes, report.failures) == (["abc"], [], [])
    run = store.run("abc")
    assert (run.config, store.runs()["name"].item(), run.status) == (
        {"lr": 0.1},
        "sunny",
        "finished",
    )
    assert curve("val/acc", "abc") == [(0, 0.5)]
    assert math.isnan(curve("gone", "abc")[0][1])
    assert (run.load("one").info["caption"], run.load("two").size) == ("c", (8, 2))
    assert (run.load("table").rows, run.load("h").edges) == ([[1], [2]], [0, 2, 4])
    assert store.sql("select path from files").rows() == [("media/v.mp4",)]


@pytest.mark.parametrize(("step", "key"), [(0, "top"), (4, "summary/top")], ids=["new", "resumed"])
def test_of_an_old_summary_only_what_history_lacks_is_kept(store, step, key):
    summary = field(3, items(1, {"loss": 1, "top": 3, "_runtime": 9}))
    store.import_(wandb_log("w", [history(step, loss=1), exited(0), summary]))
    assert sorted(store.metrics().select("key", "step").rows()) == [("loss", step), (key, step)]


def test_a_log_cannot_name_files_outside_its_folder(store):
    write("private.png", png())
    outside = {"_type": "image-file", "path": "../../private.png"}
    wandb_log("w", [history(0, loss=1, a=outside), field(6, field(1, field(1, outside["path"])))])
    report = store.import_("w")
    assert ["no path inside" in failure for failure in report.failures] == [True, True]
    assert (report.points, len(store.sql("from files"))) == (1, 0)


@pytest.mark.parametrize(
    ("end", "outcome"),
    [([], ("crashed", None)), ([exited(3)], ("failed", 3)), ([exited(255)], ("interrupted", None))],
)
def test_the_status_is_how_the_log_ends(store, end, outcome):
    wandb_log("w", [history(0, loss=1), *end])
    store.import_("w")
    assert store.sql("select status, exit_code from runs").row(0) == outcome


def test_resume_from_rewinds(store):
    wandb_log("w/b", [history(step, loss=1) for step in range(4)])
    branch = field(23, field(1, "abc") + field(2, 1.0))
    wandb_log("w/a", [history(2, loss=2)], second=9, extra=branch)
    store.import_("w")
    assert curve("loss", "abc") == [(0, 1), (1, 1), (2, 2)]


def test_one_id_in_two_projects_is_two_runs(store):
    for project in "pq":
        wandb_log(f"w/{project}", [history(0, loss=1)], project=project)
    store.import_("w")
    assert sorted(store.runs().select("run_id", "project").rows()) == [("abc", "p"), ("abc-2", "q")]


@pytest.mark.parametrize("cut", [1, 20_000, 40_000])
def test_a_log_that_ends_in_a_record_gives_the_others(store, cut):
    path = wandb_log("w", [history(0, loss=1), history(1, loss=2, text="x" * 70_000)])
    content = path.read_bytes()
    path.write_bytes(content[:-cut])
    report = store.import_("w")
    assert (report.points, report.failures) == (1, [])
    assert "middle of a record" in report.notes[0]
    path.write_bytes(content)
    assert (store.import_("w").points, len(store.run("abc").load("text"))) == (2, 70_000)


def test_damage_costs_no_more_than_its_block(store):
    flip(wandb_log("w", [history(step, loss=1, text="x" * 20_000) for step in range(5)]), 25_000)
    assert "damaged" in store.import_("w").failures[0]
    assert [step for step, _ in curve("loss", "abc")] == [0, 2, 3, 4]


def test_output_is_kept_as_the_screen_showed_it(store):
    pieces = ["1%\r", "99%", "\r\x1b[1mdone", "\r\nnext\n"]
    wandb_log("w", [field(13, field(1, 1) + field(3, piece)) for piece in pieces])
    store.import_("w")
    assert store.sql("select text from console order by seq")["text"].to_list() == ["done", "next"]


def test_an_api_key_in_the_config_is_hidden_there_and_in_the_output(store):
    key = "0123456789abcdef"
    about = field(4, items(1, {"lr": 1, "wandb_api_key": key})) + field(9, f"--key {key}")
    wandb_log("w", [field(13, field(3, f"key={key}\n")), history(0, args=key)], extra=about)
    store.import_("w")
    assert store.run("abc").config == {"lr": 1, "wandb_api_key": "<hidden>"}
    assert store.sql("select text from console").item() == "key=<hidden>"
    assert key not in "".join(store.sql("select payload from events")["payload"])
    assert store.import_("w").unchanged == ["abc"]
