from pathlib import Path

from tests.support import blob_of, weights


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_rows_add_up_to_the_disk_and_say_what_sharing_saved(init, store, root):
    Path("data.bin").write_bytes(weights(2).tobytes())
    for run_id, seed in (("first", 0), ("second", 0), ("deleted", 1)):
        with init(id=run_id) as run:
            run.register(state={"w": weights(seed)})
            run.checkpoint(1)
            if run_id == "second":
                run.save("data.bin")
                run.log({"array": weights(3)})
                run.log({"array": weights(3)})
    store.delete("deleted")
    found = store.du()
    assert found["run_id"].to_list() == ["second", "first", None]
    assert found["bytes"].sum() == on_disk(root)
    second, first, nobodys = found.iter_rows(named=True)
    shared, logged = blob_of(root, weights(0)).stat().st_size, on_disk(root / "blobs/values")
    assert first["checkpoints"] >= shared > 100 * second["checkpoints"]
    assert (first["history"], first["deduplicated"]) == (on_disk(root / "runs/first"), 0)
    assert (second["values"], nobodys["values"]) == (logged, 0)
    assert shared + 800_000 < second["deduplicated"] < shared + 1_100_000
    assert nobodys["checkpoints"] >= blob_of(root, weights(1)).stat().st_size


def test_an_empty_store_takes_nothing(store):
    assert store.du().rows() == [(None, 0, 0, 0, 0, 0)]
