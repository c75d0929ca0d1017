"""`open("s3://...")`, and how a store is named."""

import shutil
from pathlib import Path

import pytest
from starlette.testclient import TestClient
from typer.testing import CliRunner

import runstore
from runstore.cli.commands import app
from runstore.dashboard.answers import named_views
from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.dashboard.store import DashboardStore
from runstore.errors import DamageError, InvalidError, NoFileError, StateError, UnsupportedError
from runstore.remote.backends import cache
from tests.remote.support import backend_of, files, has_weights, history, opened, train, trained
from tests.support import blob_files, blob_of, flip, weights


def test_an_open_bucket_shows_what_is_pushed_later(store, root, bucket):
    run = train(opened(root), 2)
    store.push(bucket)
    remote = runstore.open(bucket)
    following = remote.follow("r", timeout=60)
    run.log({"loss": 9}, step=3)
    store.push(bucket)
    assert next(following).payload["values"] == {"loss": 9}
    following.close()
    run.finish()
    store.push(bucket)
    assert remote.run("r").status == "finished"
    assert remote.metrics("loss")["value"].to_list() == [1, 0.5, 9]
    for name in files(bucket):
        backend_of(bucket).delete(f"runs/r/{name}")
    assert remote.runs().is_empty()
    with pytest.raises(KeyError, match=f"no run 'r' in {bucket}"):
        remote.run("r")
    assert repr(remote) == f"<Store at {bucket}>"


def test_blobs_are_fetched_on_demand_checked_and_kept(store, root, bucket):
    trained(root)
    store.push(bucket)
    folder = runstore.open(bucket).path
    history(bucket)
    assert not blob_files(folder)
    assert has_weights(bucket, 4)
    assert not blob_of(folder, weights(2)).exists()
    flip(blob_of(folder, weights(4)), 100)
    assert has_weights(bucket, 4)
    for step in (2, 4):
        key = blob_of(Path(), weights(step)).as_posix()
        backend_of(bucket).put(key, backend_of(bucket).get(key).data[:-1])
    assert has_weights(bucket, 4)
    with pytest.raises(DamageError, match="does not match its hash"):
        has_weights(bucket, 2)
    assert not blob_of(folder, weights(2)).exists()


def test_the_cache_can_be_deleted_at_any_time(store, root, bucket):
    trained(root, 2)
    store.push(bucket)
    remote = runstore.open(bucket)
    assert remote.metrics("loss").height == 2
    shutil.rmtree(remote.path)
    assert remote.metrics("loss").height == 2


def test_a_bucket_that_is_filled_anew_is_read_anew(store, root, bucket, tmp_path):
    trained(root, 1)
    store.push(bucket)
    history(bucket)
    for name in files(bucket):
        backend_of(bucket).delete(f"runs/r/{name}")
    trained(tmp_path / "other", 3)
    runstore.open(tmp_path / "other").push(bucket)
    assert history(bucket) == history(tmp_path / "other")


def test_one_look_serves_for_a_while(store, root, bucket, monkeypatch):
    opened(root).finish()
    store.push(bucket)
    monkeypatch.setattr(cache, "FRESH", 3600)
    remote = runstore.open(bucket)
    assert remote.runs().height == 1
    monkeypatch.delattr(type(backend_of(bucket)), "list")
    assert remote.run("r").status == "finished"


def test_a_run_can_fork_from_a_bucket(store, root, bucket, tmp_path):
    trained(root, 2)
    store.push(bucket)
    parent = runstore.open(bucket).run("r").checkpoint()
    opened(tmp_path / "here", "child", fork=parent).finish()
    assert has_weights(tmp_path / "here", 2, "child")


def test_the_dashboard_reads_a_bucket(store, root, bucket):
    trained(root, 2)
    store.push(bucket)
    client = TestClient(create_app(DashboardStore(bucket), Access(), ""), "http://localhost")
    assert "finished" in client.post("/api/run", json={"run": "r"}).text
    answer = client.post(
        "/api/sql", json={"sql": "select max(value) from metrics where step = 2 and key = 'loss'"}
    )
    assert answer.json()["rows"] == [["0.5"]]
    assert client.post("/api/value", json={"run": "r", "key": "row", "step": 2}).status_code == 200
    assert blob_files(runstore.open(bucket).path, "values")
    view = {"name": "mine", "address": "log=1"}
    assert "read-only" in client.post("/api/save-view", json=view).text
    named_views.save(DashboardStore(root), named_views.Saving(**view))
    store.push(bucket)
    client = TestClient(create_app(DashboardStore(bucket), Access(), ""), "http://localhost")
    assert client.post("/api/named-view", json={"name": "mine"}).json() == "log=1"


def test_what_writes_is_refused(store, root, bucket):
    opened(root).finish()
    store.push(bucket)
    remote = runstore.open(bucket)
    for write in (
        remote.compact,
        runstore.open(remote.path).gc,
        lambda: remote.delete("r"),
        lambda: remote.undelete("r"),
        lambda: remote.pull(root),
        lambda: remote.run("r").edit(name="new"),
        lambda: opened(remote.path),
    ):
        with pytest.raises(StateError, match=f"{bucket} is read-only"):
            write()


@pytest.mark.slow
def test_a_bucket_can_be_watched(run, store, bucket):
    for step in (1, 2):
        run.alert(f"Number {step}")
        store.push(bucket)
        told = CliRunner().invoke(app, ["watch", "--once", "--store", bucket]).stdout
        assert told.partition(" UTC  ")[2] == f"Run r: Number {step}\n"
        shutil.rmtree(runstore.open(bucket).path)  # what has been told outlasts the cache


def test_a_prefix_without_a_store_is_an_error(bucket):
    with pytest.raises(NoFileError, match=f"no store at {bucket}"):
        runstore.open(bucket)


@pytest.mark.parametrize("url", ["s3://", "s3://b/../x", "s3://b//x", "gs://b", Path("s3://b/x")])
def test_a_bad_url_is_refused(store, bucket, url):
    with pytest.raises(InvalidError, match="s3://"):
        store.push(url)


@pytest.mark.parametrize("url", ["s3://key:hunter2@b/x", "s3://b/x?token=hunter2"])
def test_a_url_with_credentials_is_not_repeated(store, root, bucket, url):
    for use in (runstore.open, store.push, store.pull, lambda url: opened(root, remote=url)):
        with pytest.raises(InvalidError, match="takes no credentials") as caught:
            use(url)
        assert "hunter2" not in str(caught.value)
    with pytest.raises(InvalidError, match="name a folder") as caught:
        opened(url)
    assert "hunter2" not in str(caught.value)


def test_other_bad_arguments_are_refused(store, root):
    with pytest.raises(InvalidError, match="this very store"):
        store.push(root / ".." / root.name)
    with pytest.raises(UnsupportedError, match="name the other store"):
        store.pull(None)
    with pytest.raises(UnsupportedError, match="True or False"):
        store.push("other", checkpoints="best")


def test_an_open_bucket_shows_a_correction_that_is_pushed_later(root, store, bucket):
    trained(root)
    store.push(bucket)
    there = runstore.open(bucket)
    assert len(there.metrics("loss")) == 4
    store.run("r").edit(project="moved", keys={"loss": "train/loss"})
    store.push(bucket)
    assert (there.run("r").project, len(there.metrics("train/loss"))) == ("moved", 4)
    assert history(bucket) == history(root)
    with pytest.raises(runstore.Error, match="read-only"):
        there.run("r").edit(keys={"odd": None})
