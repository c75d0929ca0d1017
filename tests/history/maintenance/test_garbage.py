import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import runstore
from runstore import events
from runstore.history.format.generations import Generations
from runstore.history.maintenance.reachability import Reachability
from runstore.storage import fs, layout
from tests.support import blob_files, blob_of, curve, flip, weights


@pytest.fixture
def record(init):
    """A finished run with every kind of blob, all made from `seed`."""

    def with_seed(seed, **arguments):
        with init(**arguments) as run:
            Path("notes.txt").write_text(f"notes {seed}")
            run.save("notes.txt")
            run.log({"x": seed, "image": Image.new("L", (4, 4), seed), "array": weights(seed)}, 1)
            run.register(state={"w": weights(seed)})
            run.checkpoint(1)

    return with_seed


def check_whole(store, run_id, seed):
    run = store.run(run_id)
    run.export_file("notes.txt", "out.txt")
    assert Path("out.txt").read_text() == f"notes {seed}"
    assert (run.load("x"), run.load("image").getpixel((0, 0))) == (seed, seed)
    assert (run.load("array") == weights(seed)).all()
    assert (run.checkpoint().load()["state"]["w"] == weights(seed)).all()


def sizes(root):
    return {p: p.stat().st_size for p in root.rglob("*") if p.is_file() and p.suffix != ".fate"}


def test_a_delete_can_be_undone_until_gc(record, store):
    record(1)
    store.delete("r")
    assert store.runs().is_empty()
    assert store.sql("from events").is_empty()
    with pytest.raises(KeyError, match=r"no run 'r' in [^;]*$"):
        store.run("r")
    store.undelete("r")
    assert store.gc().files == 0
    check_whole(store, "r", 1)
    store.delete("r")
    store.gc()
    with pytest.raises(KeyError, match="since gc ran"):
        store.undelete("r")


def test_gc_removes_exactly_what_its_dry_run_says(record, store, root):
    for run_id, seed in (("a", 1), ("twin", 1), ("b", 2)):
        record(seed, id=run_id)
    store.delete("a")
    store.delete("b")
    before = sizes(root)
    planned = store.gc(dry_run=True)
    assert sizes(root) == before
    assert store.gc() == planned
    gone = before.keys() - sizes(root).keys()
    assert (planned.files, planned.bytes) == (len(gone), sum(before[path] for path in gone))
    assert planned.runs == ("a", "b")
    check_whole(store, "twin", 1)
    store.delete("twin")
    store.gc()
    assert {path.name for path in sizes(root)} == {".gitignore", "runstore.json"}


@pytest.mark.parametrize("collect", [False, True])
def test_a_deleted_id_is_an_empty_run(record, init, store, collect):
    record(1)
    store.delete("r")
    if collect:
        store.gc()
    with init(project="another", resume="never") as run:
        assert (run.resumed, run.restore(), run.last("x")) == (False, 0, None)
    assert store.runs()["attempts"].to_list() == [1]


def test_overwritten_runs_come_back_in_turn(record, store):
    for seed in (1, 2, 3):
        record(seed, resume="overwrite")
    with pytest.raises(FileExistsError, match="replace=True"):
        store.undelete("r")
    for seed in (2, 1, 3, 2):
        store.undelete("r", replace=True)
        check_whole(store, "r", seed)
    assert store.gc().runs == ("r",)
    check_whole(store, "r", 2)
    record(4, resume="overwrite")
    check_whole(store, "r", 4)


def test_a_run_that_is_being_written_is_not_deleted(run, store):
    with pytest.raises(RuntimeError, match="being written"):
        store.delete("r")
    run.log({"x": 1})
    assert curve("x") == [(0, 1)]


def test_a_delete_gives_way_to_a_writer_that_opens_just_before(record, init, store, monkeypatch):
    def decide(*arguments, real=Generations.decide, **options):
        monkeypatch.undo()
        init(store=store.path)
        return real(*arguments, **options)

    record(1)
    monkeypatch.setattr(Generations, "decide", decide)
    with pytest.raises(RuntimeError, match="being written"):
        store.delete("r")
    assert store.run("r").status == "running"


def test_an_undelete_that_comes_just_before_the_purge_wins(record, store, monkeypatch):
    def decide(*arguments, real=Generations.decide, **options):
        monkeypatch.setattr(Generations, "decide", real)
        store.undelete("r")
        return real(*arguments, **options)

    record(1)
    store.delete("r")
    monkeypatch.setattr(Generations, "decide", decide)
    assert store.gc().files == 0
    check_whole(store, "r", 1)


def test_a_damaged_run_stops_gc_until_it_is_deleted(record, store, root):
    record(1)
    before = blob_files(root)
    next(root.glob("runs/r/*.commit")).write_bytes(b"damaged")
    with pytest.warns(runstore.RunstoreWarning, match="not all that needs them can be read"):
        assert store.gc().files == 0
    assert blob_files(root) == before
    store.delete("r")
    store.gc()
    assert not blob_files(root)


def test_a_damaged_part_keeps_the_blobs_of_logged_values(record, store, root):
    record(1)
    flip(next(root.glob("runs/r/*.values.parquet")), 50)
    with pytest.warns(runstore.RunstoreWarning, match="no blob of logged values"):
        assert store.gc().files == 0


def test_superseded_media_stay_and_superseded_checkpoints_go(record, init, store, root):
    record(1)
    values = blob_files(root, "values")
    init().rewind(0)
    store.gc()
    assert (blob_files(root, "values"), blob_files(root)) == (values, set())


def test_blobs_named_by_events_of_a_later_version_stay(run, store, root):
    for area in ("state", "values"):
        blob_writer = run._recorder.blob_writer(area)
        event = {"type": "future", "time": 1, "things": [blob_writer.put(b"content")]}
        run._recorder.write(events.encode(event))
        blob_writer.release()
    run.finish()
    assert store.gc().files == 0


def test_a_pin_holds_until_its_writer_is_dead_and_old_temporary_files_go(spawn, store, root):
    process = spawn(id="r")
    process("run._recorder.blob_writer('state').put(b'half a checkpoint')")
    (blob,) = blob_files(root)
    old, new = (blob.with_name(f".draft-{digit * 16}") for digit in "01")
    old.touch()
    new.touch()
    os.utime(old, (0.5, 0.5))  # with a whole second, NFS might be creating it
    assert (store.gc().files, blob.exists(), new.exists()) == (1, True, True)
    process.kill()
    assert (store.gc().files, blob.exists()) == (1, False)
    assert not list(root.glob("runs/r/*.pin"))


@pytest.mark.parametrize("writer_is_done", [False, True])
@pytest.mark.parametrize("moment", ["before the move", "after the move", "after the last look"])
def test_a_writer_that_deduplicates_in_mid_gc_keeps_its_blobs(
    record, spawn, store, root, monkeypatch, moment, writer_is_done
):
    record(1, id="old")
    store.delete("old")
    writer = spawn(id="r")
    writer("""
        import threading
        from tests.support import weights
        run.register(state={"w": weights(1)})
        write, stored, go = run._recorder.write_control, threading.Event(), threading.Event()
        run._recorder.write_control = lambda event: (stored.set(), go.wait(), write(event))
    """)
    looks = []

    def save():
        writer("run.checkpoint(1, background=True); stored.wait()")
        if writer_is_done:
            writer("go.set(); run.flush()")

    def among(self, digests, real=Reachability.among):
        looks.append(digests)
        if (moment, len(looks)) == ("after the move", 2):
            save()
        needed = real(self, digests)
        if (moment, len(looks)) in (("before the move", 1), ("after the last look", 2)):
            save()
        return needed

    monkeypatch.setattr(Reachability, "among", among)
    store.gc()
    assert blob_of(root, weights(1)).name in looks[1]
    writer("go.set(); run.finish()")
    assert (store.run("r").checkpoint().load()["state"]["w"] == weights(1)).all()


def test_an_old_checkpoint_is_freed_only_once_the_new_one_is_durable(init, root, monkeypatch):
    run, calls = init(keep=runstore.Keep()), []
    run.register(state=(state := {"w": weights(1)}))
    run.checkpoint(1)

    def rename(source, target, real=fs.rename):
        if target.parent.name == "trash":
            writer = run._recorder._writer
            calls.append(writer.next_seq - writer._durable_seq)
        real(source, target)

    monkeypatch.setattr(fs, "rename", rename)
    state["w"] = weights(2)
    run.checkpoint(2)
    run.finish()
    assert set(calls) == {0}


CHURN = """
    import random, time, warnings
    from runstore.history.maintenance import reference_index
    from runstore.storage import host
    from tests.support import weights
    warnings.simplefilter("error")
    reference_index.MIN_RUNS, reference_index.STALE_RUNS = min_runs, 2
    if far:
        host.name = host.scope = lambda: "elsewhere"
    draw, pool, state, saves = random.Random(name), [weights(n) for n in range(4)], {}, 0
    with runstore.init(id=name, store=root, keep=runstore.Keep(), quiet=True) as run:
        run.register(state=state)
        while time.time() < until or saves < 20:
            saves += 1
            state.update(n=saves, w=(chosen := draw.choice(pool)).copy())
            run.checkpoint(saves, background=saves % 2 == 0)
            run.load_state("last")
            assert (state["n"], state["w"].tobytes()) == (saves, chosen.tobytes())
"""


@pytest.mark.slow
@pytest.mark.parametrize("min_runs", [100, 0], ids=["reading all runs", "with an index"])
def test_writers_that_free_and_want_the_same_blobs_race_gc_and_lose_none(
    spawn, store, root, min_runs
):
    writers, until = [spawn() for _ in range(3)], time.time() + 3
    for number, writer in enumerate(writers):
        writer.start(CHURN, name=f"w{number}", far=number == 0, until=until, min_runs=min_runs)
    draw = random.Random(0).random
    while not all(writer.is_done() for writer in writers):
        store.gc()
        time.sleep(draw() / 50)
    for number, writer in enumerate(writers):
        writer.result()
        assert isinstance(store.run(f"w{number}").checkpoint().load()["state"]["w"], np.ndarray)
    store.gc()
    assert len(blob_files(root)) <= 3 * 4
    assert layout.references(root).exists() == (not min_runs)
