import pytest
from starlette.testclient import TestClient

from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.dashboard.store import DashboardStore
from runstore.storage.root import format_of

VIEW = {"name": "Ablations / 损失", "address": "find=loss&log=1"}


def client_of(path):
    return TestClient(create_app(DashboardStore(path), Access()), "http://localhost")


def views_in(path):
    found = client_of(path).post("/api/named-views", json={}).json()
    return {view["name"]: view["address"] for view in found["views"]}


def test_a_view_and_its_removal_follow_a_push(ask, store, root, tmp_path):
    ask("save-view", **VIEW)
    ask("save-view", name="first page", address="")
    store.push(copy := tmp_path / "copy")
    assert views_in(copy) == {VIEW["name"]: VIEW["address"], "first page": ""}
    ask("remove-view", name=VIEW["name"])
    store.push(copy)
    store.gc()
    assert views_in(copy) == views_in(root) == {"first page": ""}
    assert (format_of(root), store.verify()) == (1, [])


def test_a_name_that_is_taken_is_replaced_only_when_asked(ask, client):
    ask("save-view", **VIEW)
    assert "already" in client.post("/api/save-view", json=VIEW | {"address": "x=time"}).text
    assert ask("named-view", name=VIEW["name"]) == VIEW["address"]
    ask("save-view", **VIEW | {"address": "x=time", "replace": True})
    assert ask("named-view", name=VIEW["name"]) == "x=time"
    assert client.post("/api/save-view", json=VIEW | {"name": " "}).status_code == 400
    assert client.post("/api/remove-view", json={"name": "other"}).status_code == 404


def test_a_damaged_view_is_reported_and_no_earlier_one_stands_in(ask, client, root):
    ask("save-view", **VIEW)
    (first,) = root.glob("store-log/*")
    ask("save-view", **VIEW | {"address": "x=time", "replace": True})
    (last,) = set(root.glob("store-log/*")) - {first}
    last.write_bytes(b"rot")
    client = client_of(root)
    found = client.post("/api/named-views", json={}).json()
    assert (found["views"], last.name in found["damaged"][0]) == ([], True)
    assert "damaged" in client.post("/api/named-view", json={"name": VIEW["name"]}).text


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (None, {"origin": "http://other.example"}, 403),
        (None, {"origin": "http://localhost:9999"}, 403),
        (None, {"sec-fetch-site": "same-site"}, 403),
        (None, {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 403),
        ("sesame", {}, 401),
    ],
)
def test_a_write_needs_the_pages_own_origin_and_the_token(
    connect, ask, root, token, headers, status
):
    ask("save-view", name="kept", address="")
    client = connect(Access(token=token))
    for route, question in (("save-view", VIEW), ("remove-view", {"name": "kept"})):
        assert client.post(f"/api/{route}", json=question, headers=headers).status_code == status
    assert views_in(root) == {"kept": ""}
