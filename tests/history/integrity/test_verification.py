import dataclasses
import errno
import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

import runstore
from runstore.cli.commands import app
from runstore.history.integrity import verification
from runstore.storage import regular
from runstore.storage.run_files import RunFiles
from tests.history.harm import busy_store, contents, files_of
from tests.support import blob_files, blob_of, flip, weights


@pytest.mark.slow
def test_a_valid_store_has_no_problem_and_verifying_writes_nothing(store, root, spawn):
    assert store.verify() == []
    busy_store(spawn)
    before = {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))}
    assert store.verify(progress=True) == store.verify(repair=True) == []
    assert {path: path.stat().st_mtime_ns for path in (root, *root.rglob("*"))} == before


@pytest.mark.slow
def test_a_flipped_bit_in_any_file_is_found_in_that_file_alone(store, root, spawn):
    busy_store(spawn)
    suffixes = set()
    for path in files_of(root):
        for offset in (1, -2):
            flip(path, offset)
            assert {problem.path for problem in store.verify()} == {path}
            flip(path, offset)
        suffixes.add(path.suffix)
    assert suffixes == {"", ".json", ".wal", ".commit", ".fate", ".parquet"}


@pytest.mark.slow
def test_any_missing_file_of_the_archive_is_named(store, root, spawn):
    busy_store(spawn)
    for path in files_of(root):
        if path.suffix not in (".wal", ".fate"):  # without which it is a store of an earlier day
            path.rename("away")
            assert {problem.path for problem in store.verify()} == {path}
            Path("away").rename(path)


@pytest.mark.filterwarnings("ignore:.*no registered array has changed")
def test_a_shared_blob_is_reported_for_each_run_with_what_it_costs(init, store, root):
    for run_id in ("a", "b"):
        with init(id=run_id) as run:
            run.register(state={"w": weights(0)})
            for step in range(5):
                run.checkpoint(step)
            run.log({"w": weights(0)}, 7)
    flip(path := blob_of(root, weights(0)), 99)
    steps = ", ".join(f"the checkpoint at step {step}" for step in range(3))
    fault, cost = "it is damaged: its content does not match its hash", f"{steps} and 2 more"
    assert list(map(dataclasses.astuple, store.verify())) == [
        (run_id, path, fault, f"{cost} cannot be loaded", False) for run_id in "ab"
    ]


def test_what_nothing_needs_is_not_checked(init, store, root):
    with init() as run:
        run.log({"w": weights(0)})
    store.delete("r")
    for path in (*blob_files(root, "values"), *root.glob("runs/r/*.parquet")):
        flip(path, 5)
    assert store.verify() == []


def test_checkpoints_that_a_copy_left_out_are_no_damage(init, store, root):
    with init() as run:
        run.checkpoint()
    for path in blob_files(root):
        path.unlink()
    assert store.verify()
    RunFiles(root / "runs/r", 1).omitted("state").touch()
    assert store.verify() == []


def test_a_file_that_the_disk_refuses_is_reported_and_not_dropped(init, store, root, monkeypatch):
    with init() as run:
        run.register(state={"w": weights(0)})
        run.log({"x": 1})
        run.checkpoint()
    refused, read = {blob_of(root, weights(0)), *root.glob("runs/r/*.metrics.*")}, regular.read

    def refusing(path, *limit):
        if path in refused:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(path, *limit)

    before = contents(root)
    with monkeypatch.context() as patch:
        patch.setattr(regular, "read", refusing)
        assert {(p.path, p.repaired) for p in store.verify(repair=True)} == {
            (path, False) for path in refused
        }
    assert contents(root) == before


@pytest.mark.parametrize("moment", ["_of_part", "_of_blobs"])
def test_what_compaction_keep_and_gc_remove_meanwhile_is_no_alarm(init, store, monkeypatch, moment):
    monkeypatch.setattr("runstore.history.format.commit.GRACE", 0)
    run, state = init(keep=runstore.Keep(best=0)), {"step": 0}
    run.register(state=state)
    look = getattr(verification.Verifier, moment)

    def go_on():
        state["step"] += 1
        run.log({"x": 1})
        run.checkpoint(state["step"])
        store.compact()
        store.gc()

    def cut_in(*arguments):
        go_on()
        return look(*arguments)

    go_on()
    monkeypatch.setattr(verification.Verifier, moment, cut_in)
    assert store.verify(repair=True) == []
    assert state["step"] > 2  # so the first look did miss a file


@pytest.mark.slow
def test_there_is_no_alarm_beside_real_writers_compaction_and_gc(spawn, store):
    writer, sweeper = spawn(id="r", keep=runstore.Keep(best=0)), spawn()
    writer.start("""
        import numpy
        state = {}
        run.register(state=state)
        for step in range(150):
            state["w"] = numpy.full(9, step)
            run.log({"x": step, "w": state["w"]}, step)
            run.checkpoint(step)
            if step % 10 == 0:
                runstore.init(id="o", store=root, resume="overwrite", capture=False).finish()
    """)
    sweep = "runstore.history.format.commit.GRACE = 0\ns = runstore.open(root); s.compact(); s.gc()"
    sweeper.start(sweep)
    while not writer.is_done():
        assert store.verify() == []
        if sweeper.is_done():
            sweeper.result()
            sweeper.start(sweep)
    writer.result()


def test_the_exit_code_tells_valid_from_damaged_from_lost(init, root):
    def verify(*arguments):
        result = CliRunner().invoke(app, ["verify", "--store", str(root), *arguments])
        return result.exit_code, result.stdout

    with init() as run:
        run.log({"x": 1})
    assert verify() == (0, "The store is valid.\n")
    (marker := root / "runstore.json").write_text("?")
    assert verify()[0] == 3
    assert verify("--repair") == (
        0,
        f"repaired: {marker}: it is damaged; nothing is lost\nThe store is valid.\n",
    )
    (part := next(root.glob("runs/r/*.metrics.parquet"))).unlink()
    assert verify()[1].startswith(f"found: run r: {part}: it is missing;")
    code, rows = verify("--format", "json")
    found = {"run_id": "r", "path": str(part), "fault": "it is missing", "repaired": False}
    assert (code, json.loads(rows)) == (3, [{**found, "cost": "its rows (1) cannot be read"}])
    assert verify("--repair")[0] == verify()[0] == 4
