"""Every release must open these stores, which earlier ones wrote. Never change them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from starlette.testclient import TestClient

import runstore
from runstore.dashboard.answers import named_views
from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.dashboard.store import DashboardStore
from runstore.history.format import commit
from tests.golden.make_dashboard import answer
from tests.golden.make_format_2 import GRID, Progress, objects, train
from tests.golden.reading import read
from tests.support import curve

HERE = Path(__file__).parent
TYPES_OF_FORMAT_1 = """checkpointed configured console described dropped ended forked imported
inspected launched media metrics restored rewound saved started system text"""


@pytest.fixture
def expected(request, root):
    """Copy the frozen store into `root`, and return what it read as."""
    folder = HERE / getattr(request, "param", "format-1")
    shutil.copytree(folder / "store", root, dirs_exist_ok=True)
    for segment in root.glob("runs/*/*.wal"):
        os.utime(segment, (0, 0))  # a checkout's time would pass for a heartbeat
    return json.loads((folder / "reads-as.json").read_text())


def within(found, expected):
    """`found`, less the columns, views and fields that were added since."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {name: within(found[name], expected[name]) for name in expected if name in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(within, found, expected))
    return found


@pytest.mark.parametrize("expected", ["format-1", "format-2"], indirect=True)
@pytest.mark.parametrize("tidied", [False, True])
def test_it_reads_as_it_was_written(expected, store, root, tidied):
    if tidied:
        store.compact()
        store.gc()
    assert within(read(root), expected) == expected
    assert store.verify() == []


@pytest.mark.usefixtures("expected")
def test_the_dashboards_routes_answer_all_that_they_did(root):
    client = TestClient(create_app(DashboardStore(root), Access()), "http://localhost")
    for route, question, released in json.loads((HERE / "dashboard.json").read_text()):
        assert within(answer(client, route, question), released) == released, (route, question)


def test_it_holds_all_that_format_1_can(expected, store, root):
    assert sorted(set(store.sql("from events")["type"])) == TYPES_OF_FORMAT_1.split()
    suffixes = {path.suffix for path in root.glob("runs/*/*")}
    assert suffixes >= {".wal", ".parquet", ".commit", ".fate", ".omitted"}
    statuses = store.sql("select run_id, status from runs where run_id not like '%-%'")
    assert dict(statuses.rows()) == {
        "resumed": "finished",
        "fork": "finished",
        "001234567": "failed",
        "again": "finished",
        "crashed": "crashed",
        "copied": "finished",
        "light": "finished",
    }
    assert curve("train/loss", "resumed") == [(step, 1 / step) for step in range(1, 9)]
    assert store.run("resumed").checkpoint("best").step == 4


def test_its_runs_go_on(expected, init, store):
    state = {}
    with init(project="golden", id="fork") as run:
        run.register(state=state)
        with pytest.warns(runstore.RunstoreWarning, match="not registered"):
            assert run.restore() == state["plain"][0] == 6
    with init(project="golden", id="crashed") as run:
        run.log({"x": 2.5})
    assert curve("x", "crashed") == [(2, 1.5), (3, 2.5)]
    store.undelete("deleted")
    assert store.run("deleted").results() == {"allow": 1}
    assert (store.path / "runstore.json").read_bytes() == b'{"format":1}\n'


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_what_format_2_adds_still_loads(expected, init, store, root):
    assert (root / "runstore.json").read_bytes() == b'{"format":2}\n'
    assert store.run("sharded").checkpoint().load()["state"]["grid"].tolist() == GRID.tolist()
    with init(project="golden", id="composites") as run:
        run.register(**(live := objects(lr=4.0)))
        assert run.restore(new_hyperparameters=True) == 1
    progress = live["state"]["progress"]
    assert (type(progress), progress.epoch, progress.weights.tolist()) == (Progress, 3, [0.5, 1.5])
    assert live["optimizer"].param_groups[0]["lr"] == 2


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_its_aliases_inputs_and_alerts_say_what_was_done(expected, store):
    assert store.sql("select name, run_id, step, is_current from aliases").rows() == [
        ("m/release", "base", 3, False),
        ("trial", "base", 3, False),
        ("m/release", "forked", 3, True),
        ("kept", "gone", 1, True),
        ("trial", None, None, False),
    ]
    store.gc()
    for name, weight in (("m/release", 0.875), ("kept", 0.125)):
        assert store.checkpoint(name).load()["model"]["w"].tolist() == [weight] * 2
    assert store.sql("select * exclude (fingerprint) from inputs order by all").rows() == [
        ("base", "data", "folder", None, None),
        ("forked", "base", "fork", "base", 2),
        ("forked", "labels", "file", None, None),
        ("student", "teacher", "checkpoint", "forked", 3),
    ]
    alerts = store.sql("select run_id, step, title, text from alerts")
    assert alerts.rows() == [("base", 2, "Plateau", "No gain")]


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_its_corrections_hold_through_a_resume_and_can_be_undone(expected, init, store):
    base, config = store.run("base"), {"lr": 0.1, "opt": {"name": "adam"}, "seed": 7}
    assert (base.project, base.config, base.objective) == ("moved", config, ("acc", "max"))
    assert store.run("forked").results() == {"acc": 0.875, "remark": "at 3"}
    assert store.run("student").results() == {"a": 2, "b": 1}
    Path("data").mkdir()
    Path("data/labels.csv").write_bytes(b"1,2")
    with init(project="golden", id="base") as run:
        run.use("data")  # which warns unless its fingerprint is the stored one
        train(run, "ac", [1.0])
    assert curve("acc", "base") == [(1, 0.25), (2, 0.75), (3, 0.5), (4, 1)]
    assert base.checkpoint("best").step == 4
    base.edit(keys={"acc": "ac", "remark": "note", "junk": "junk"})
    assert base.results() == {"ac": 1, "note": "at 4", "junk": -4}


def commit_of(root, run_id):
    (path,) = root.glob(f"runs/{run_id}/*.commit")
    return commit.read(path)


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_a_rewind_takes_rows_out_of_its_merged_summaries(expected, init, store, root):
    assert commit_of(root, "merged").is_merged("metrics")
    with init(project="golden", id="merged") as run:
        run.rewind(3)
    summary = store.sql("select key, min, max, count from summary where run_id = 'merged'")
    assert summary.sort("key").rows() == [("falls", -3, -1, 3), ("rises", 1, 3, 3)]


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
@pytest.mark.parametrize(
    ("run_id", "step", "saved"), [("abridged", 3, {"at": [1, 3]}), ("pointers", 1, {"rank": 1})]
)
def test_a_rank_resumes_from_its_abridged_commit_or_by_back_pointers(
    expected, init, store, root, run_id, step, saved
):
    assert commit_of(root, "abridged").abridged.lone_leaders
    with init(project="golden", id=run_id, rank=1, world_size=2) as run:
        run.register(state=(state := {}))
        assert (run.restore(), state) == (step, saved)
    assert store.run("abridged").config == {"epoch": 3}
    assert store.run("pointers").load("array", 1).tolist() == GRID.tolist()


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_keep_frees_by_its_reference_index_only_what_no_run_needs(expected, init, store, root):
    assert list(root.glob("blobs/state/references/*.valid"))
    with init(project="golden", id="indexed", keep=runstore.Keep(last=1, best=0)) as run:
        train(run, "x", [0.75, 0.625])  # the first state is also the best of the run "base"
    assert store.sql("select step from checkpoints where run_id = 'indexed'").rows() == [(4,)]
    assert store.run("base").checkpoint("best").load()["model"]["w"].tolist() == [0.75] * 2
    assert store.verify() == []


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_its_named_view_opens(expected, root):
    assert named_views.find(DashboardStore(root), named_views.Named("losses")) == "find=loss"
