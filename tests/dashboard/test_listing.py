import math

import pytest
from starlette.testclient import TestClient

import runstore
from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.dashboard.store import DashboardStore

RUNS = {
    "a": (
        {"lr": 0.1, "opt": {"name": "adam"}, "it's": True, "clip": 1, "wd": None},
        [0.2, 0.9, 0.5],
    ),
    "b": ({"lr": "1e-3", "opt": {"name": "sgd"}, "seed": 2**60 + 1}, [0.3, 0.6]),
    "c": ({"lr": 10, "code": "007", "clip": None}, [0.1, math.nan]),
    "d": ({"lr": "auto"}, []),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for run_id, (config, values) in RUNS.items():
        labels = {"tags": [f"tag-{run_id}", "all"], "name": f"Run {run_id}", "maximize": "val/acc"}
        options = {"id": run_id, "store": folder, "quiet": True, "capture": False}
        run = runstore.init(
            "q" if run_id == "d" else "p", config=config | {"bs": 8}, **labels, **options
        )
        for value in values:
            run.log({"val/acc": value})
        run.finish(exit_code=int(run_id == "c"))
    return TestClient(create_app(DashboardStore(folder), Access()), "http://localhost")


@pytest.fixture
def ids(ask):
    return lambda **question: "".join(run["run_id"] for run in ask("runs", **question)["runs"])


def test_runs_come_newest_first_and_in_pages(ask, ids):
    assert ids() == "dcba"
    assert ids(offset=1, limit=2) == "cb"
    assert ask("runs", limit=1)["total"] == 4
    assert ask("runs", offset=4) == {"total": 0, "runs": []}


@pytest.mark.parametrize(
    ("sort", "descending", "order"),
    [
        ("config:lr", False, "bacd"),
        ("config:opt.name", True, "bacd"),
        ("last:val/acc", True, "bacd"),
        ("max:val/acc", True, "abcd"),
        ("min:val/acc", False, "cabd"),
        ("run:status", False, "cabd"),
    ],
)
def test_numbers_sort_as_numbers_and_nan_and_gaps_come_last(ids, sort, descending, order):
    assert ids(sort=sort, descending=descending) == order


@pytest.mark.parametrize(
    ("test", "passing"),
    [
        (["config:lr", "=", "0.001"], "b"),
        (["config:lr", "=", "auto"], "d"),
        (["config:lr", "<", "2"], "ba"),
        (["config:opt.name", "!=", "adam"], "dcb"),
        (["config:opt.name", "has", "DA"], "a"),
        (["config:it's", "=", "true"], "a"),
        (["config:it's", "=", "True"], "a"),
        (["config:it's", "!=", "True"], "dcb"),
        (["config:it's", "=", "None"], ""),
        (["config:seed", "=", str(2**60 + 1)], "b"),
        (["config:seed", "=", str(2**60 + 2)], ""),
        (["last:val/acc", ">", "0.55"], "b"),
        (["max:val/acc", ">=", "0.6"], "ba"),
        (["run:status", "=", "failed"], "c"),
        (["run:tags", "=", "tag-a"], "a"),
        (["run:name", "=", "' or true --"], ""),
    ],
)
def test_a_filter(ids, test, passing):
    assert ids(filters=[test]) == passing


def test_the_project_the_search_and_the_filters_all_hold(ids):
    assert ids(project="p") == "cba"
    assert ids(search="RUN tag-b") == "b"
    assert ids(search="^tag-[ac]$ run") == "ca"
    assert ids(search="tag-(") == ""
    assert ids(project="p", search="all", filters=[["config:lr", ">", "0.01"]]) == "ca"


def test_cells_keep_their_meaning(ask):
    columns = ["config:lr", "config:it's", "config:seed", "config:code", "last:val/acc"]
    assert [run["cells"] for run in ask("runs", columns=columns, descending=False)["runs"]] == [
        [0.1, "true", None, None, 0.5],
        [0.001, None, str(2**60 + 1), None, 0.6],
        [10, None, None, "007", "NaN"],
        ["auto", None, None, None, None],
    ]


def test_the_fields_are_those_of_the_project(ask):
    found = ask("fields", project="p")
    assert found["projects"] == [{"name": "p", "runs": 3}, {"name": "q", "runs": 1}]
    assert {"key": "lr", "values": 3, "numeric": True, "varies": True} in found["config"]
    varies = {entry["key"]: entry["varies"] for entry in found["config"]}
    assert [varies[key] for key in ("clip", "code", "bs", "wd")] == [True, True, False, False]
    assert found["metrics"] == [{"key": "val/acc", "runs": 3}]
    assert found["objective"] == {"key": "val/acc", "mode": "max"}
    assert ask("fields", project="q")["metrics"] == []


def test_a_sweep_has_every_run_that_passes(ask):
    found = ask("sweep", project="p", sort="max:val/acc", columns=["config:lr", "max:val/acc"])
    assert [run["cells"] for run in found["runs"]] == [[0.1, 0.9], [0.001, 0.6], [10, 0.1]]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (b"{", "malformed"),
        (b'{"search": "\xff"}', "malformed"),
        (b'{"limit": 0}', "limit"),
        (b'{"filters": [["config:lr", ">", "0,001"]]}', "0.001"),
        (b'{"filters": [["last:val/acc", "=", "high"]]}', "is a number"),
        (b'{"colour": 1}', "colour"),
        (b'{"sort": "run:config; drop"}', "no field"),
        (b'{"filters": [["run:name", "like", "a"]]}', "like"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(client, body, complaint):
    response = client.post("/api/runs", content=body)
    assert response.status_code == 400
    assert complaint in response.text


def test_a_huge_request_is_refused(client):
    assert client.post("/api/runs", content=bytes(2 << 20)).status_code == 413
