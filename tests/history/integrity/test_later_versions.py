"""What a later version has stored is neither damage nor garbage."""

import msgspec
import pytest

import runstore
from runstore import events
from runstore.storage import layout
from tests.support import blob_files, blob_of, flip, weights


@pytest.fixture
def saved(init):
    """A run with checkpoints at steps 1 and 2."""
    with init() as run:
        run.register(state=(state := {}))
        for step in (1, 2):
            state["w"] = weights(step)
            run.checkpoint(step)


def manifest_of(store, step):
    query = "select payload ->> 'state' from events where type = 'checkpointed' and step = ?"
    return layout.blob(store.path, "state", store.sql(query, [step]).item())


def with_a_new_codec(path):
    stored = path.read_bytes()
    path.write_bytes(b"RSB\x09" + stored[4:12] + stored[12:][::-1])


def with_a_new_node(init):
    with init() as run:
        blob_writer = run._recorder.blob_writer("state")
        chunk = blob_writer.put(b"a chunk")
        manifest = {"blobs": [chunk], "trees": {"state": ["hologram", chunk]}}
        state = blob_writer.put(msgspec.msgpack.encode(manifest))
        run._recorder.write_control(events.Checkpointed(events.now(), 2, 1, state, 7))
        run._recorder.release(blob_writer)


@pytest.mark.parametrize("what", ["chunk", "manifest", "node"])
def test_a_checkpoint_that_it_cannot_read_asks_for_an_upgrade(saved, init, store, root, what):
    if what == "node":
        with_a_new_node(init)
        store.gc()
    else:
        with_a_new_codec(blob_of(root, weights(2)) if what == "chunk" else manifest_of(store, 2))
    before = {path: path.read_bytes() for path in blob_files(root)}
    with init() as run:
        run.register(state={})
        with pytest.raises(runstore.Error, match="upgrade runstore"):
            run.restore()
    (problem,) = store.verify(repair=True)
    assert "upgrade runstore" in problem.fault
    assert not problem.repaired
    if what == "manifest":
        with pytest.warns(runstore.RunstoreWarning, match="upgrade runstore"):
            store.gc()
    else:
        store.gc()
    assert store.sql("select step from checkpoints")["step"].to_list() == [1, 2]
    assert {path: path.read_bytes() for path in blob_files(root)} == before


def test_a_flipped_bit_in_the_codec_is_still_damage(saved, init, root):
    flip(blob_of(root, weights(2)), 3)
    run = init()
    run.register(state={})
    with pytest.warns(runstore.RunstoreWarning, match="falling back"):
        assert run.restore() == 1


@pytest.mark.parametrize(
    "event",
    [
        {"type": "future"},
        {"type": "future", "key": "k"},
        {"type": "future", "key": "k", "step": 1},
        {"type": "text", "key": "k", "step": 1, "text": "with a new field"},
        {"type": "console", "key": "stdout", "text": "with a new field"},
        {"type": "described"},
        {"type": "media", "key": "k", "step": 1, "kind": "hologram"},
    ],
    ids=lambda event: "-".join(map(str, event.values())),
)
@pytest.mark.parametrize("to_a_copy", [False, True])
def test_a_blob_that_it_names_stays_and_travels(run, maybe_compact, tmp_path, event, to_a_copy):
    if to_a_copy:  # then only what is new is looked at
        maybe_compact().push(tmp_path / "copy")
    blob_writer = run._recorder.blob_writer("values")
    chunk = blob_writer.put(b"content")
    manifest = blob_writer.put(msgspec.msgpack.encode({"blobs": [chunk], "trees": {}}))
    run._recorder.write(events.encode({**event, "time": 1, "meta": {"deep": [manifest]}}))
    run._recorder.release(blob_writer)
    store = maybe_compact()
    assert store.gc().files == 0
    assert store.du()["values"][-1] == 0
    store.push(tmp_path / "copy")
    assert {path.name for path in blob_files(tmp_path / "copy", "values")} == {chunk, manifest}


@pytest.mark.parametrize("harm", [lambda path: flip(path, 20), lambda path: path.unlink()])
@pytest.mark.parametrize("area", layout.AREAS)
def test_gc_keeps_what_an_unreadable_manifest_may_list(saved, init, store, root, harm, area):
    with init() as run:
        run.log({"array": weights(3)})
    path = manifest_of(store, 2)
    if area == "values":
        path = layout.blob(root, area, store.sql("select blob from media").item())
    backup = path.read_bytes()
    harm(path)
    with pytest.warns(runstore.RunstoreWarning, match=f"{path.name}.*verify --repair"):
        assert store.gc().files == 0
    path.write_bytes(backup)
    assert store.verify() == []
    harm(path)
    store.verify(repair=True)
    assert store.gc().bytes > weights(0).nbytes / 2
