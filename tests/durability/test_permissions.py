"""Stores that may only be read, and stores that several users share."""

import os
import stat
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

import runstore
from runstore import Keep
from runstore.cli.commands import app
from tests.durability.promises import Found, Promised, check, resume, state_at, values_at

ANN, BEN, GROUP = 61001, 61002, 61000

is_root = os.geteuid() == 0
needs_users = pytest.mark.skipif(not is_root, reason="only root can be two users")


@contextmanager
def acting_as(user, umask=0o002):
    """A module may be out of the user's reach, so do as root first whatever imports one."""
    before = os.umask(umask), os.getegid()
    if is_root:
        os.setegid(GROUP)
        os.seteuid(user)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
            os.setegid(before[1])
        os.umask(before[0])


def train(root, run_id, until, finish=True, **arguments):
    run, state, restored = resume(root, run_id, keep=Keep(best=0), **arguments)
    for step in range(restored + 1, until + 1):
        state.update(state_at(step))
        run.log(values_at(step), step)
        run.checkpoint(step)
    if finish:
        run.finish()
    return run


def read_all(root):
    store = runstore.open(root)
    for run_id in store.runs()["run_id"]:
        assert store.run(run_id).checkpoint().load()
        assert store.run(run_id).load("image")
    store.gc(dry_run=True)
    return store.metrics().rows(), store.sql("select count(*) from events").item()


def test_a_read_only_store_is_read_in_full_and_refuses_writes_clearly(scratch):
    root = scratch / "store"
    train(root, "done", 3)
    train(root, "open", 3, finish=False)
    expected, store = read_all(root), runstore.open(root)
    paths = [root, *root.rglob("*")]
    scratch.chmod(0o755)
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        with acting_as(BEN):
            assert read_all(root) == expected
            for write in (
                lambda: runstore.init(id="new", store=root),
                lambda: runstore.init(id="done", store=root),
                lambda: store.run("done").edit(name="n"),
                lambda: store.delete("done"),
                store.compact,
            ):
                with pytest.raises(runstore.Error, match="Permission denied"):
                    write()
        assert [root, *root.rglob("*")] == paths
    finally:
        for path in paths:
            path.chmod(0o755)


@pytest.fixture
def shared(scratch):
    """A folder of the group, with all that its users will need imported."""
    train(scratch / "rehearsal", "r", 3)
    read_all(scratch / "rehearsal")
    fork = runstore.open(scratch / "rehearsal").run("r").checkpoint()
    train(scratch / "rehearsal", "fork", 4, fork=fork)
    os.chown(scratch, 0, GROUP)
    scratch.chmod(0o770 | stat.S_ISGID)
    return scratch / "store"


@needs_users
def test_a_group_resumes_forks_and_collects_one_anothers_runs(shared, monkeypatch):
    monkeypatch.setattr("runstore.history.format.commit.GRACE", 0)
    with acting_as(ANN):
        train(shared, "a", 3)
        live = train(shared, "live", 3, finish=False)
        read_all(shared)
    with acting_as(BEN):
        store = runstore.open(shared)
        train(shared, "a", 6)
        train(shared, "b", 7, fork=store.run("a").checkpoint())
        store.compact()
        store.delete("a")
        assert store.gc().runs == ("a",)
    with acting_as(ANN):
        live.finish()
        check(Found.of(shared, "live"), Promised(True, 3, 3, last=3, status="finished"))
        check(Found.of(shared, "b"), Promised(True, 7, 7, last=7, status="finished"))
    modes = {path.stat().st_mode & 0o777 for path in shared.rglob("*")}
    assert modes == {0o664, 0o775}


@needs_users
def test_a_run_that_its_owner_keeps_private_stops_no_query_and_loses_no_blob(shared):
    with acting_as(BEN):
        train(shared, "b", 3)
        train(shared, "gone", 3)
        runstore.open(shared).delete("gone")
    with acting_as(ANN, umask=0o077):
        train(shared, "a", 4)
    with acting_as(BEN):
        with pytest.warns(runstore.RunstoreWarning, match="runs/a"):
            assert runstore.open(shared).runs()["run_id"].to_list() == ["b"]
        with pytest.warns(runstore.RunstoreWarning, match="runs/a"):
            assert runstore.open(shared).gc().runs == ("gone",)
    check(Found.of(shared, "a"), Promised(True, 4, 4, last=4))


@pytest.mark.slow
def test_a_store_that_may_only_be_read_can_be_watched(scratch, monkeypatch):
    def told(user):
        (home := scratch / str(user)).mkdir()
        home.chmod(0o777)
        monkeypatch.setenv("XDG_STATE_HOME", str(home))
        arguments = ["watch", "--once", "--store", str(root)]
        with acting_as(user):
            return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    train(root := scratch / "store", "r", 3, finish=False).alert("Look")
    expected, paths = told(0), [root, *root.rglob("*")]
    scratch.chmod(0o755)
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        assert "Run r: Look" in told(BEN) == expected
    finally:
        for path in paths:
            path.chmod(0o755)
