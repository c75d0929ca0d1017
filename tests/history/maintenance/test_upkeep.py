import os

from runstore.history.maintenance import upkeep
from tests.support import curve


def age(paths, seconds):
    for path in paths:
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_a_killed_run_is_compacted_when_another_ends_and_a_live_one_is_left(spawn, init, root):
    for run_id in ("killed", "live"):
        process = spawn(id=run_id)
        process("run.log({'x': 1})")
        if run_id == "killed":
            process.kill()
    age(root.glob("runs/*/*.wal"), upkeep.QUIET + 1)
    init().finish()
    assert sorted(path.suffix for path in root.glob("runs/killed/*")) == [
        ".commit",
        ".parquet",
        ".parquet",
    ]
    assert [path.suffix for path in root.glob("runs/live/*")] == [".wal"]
    assert curve("x", "killed") == curve("x", "live") == [(0, 1)]


def test_replaced_parts_go_once_their_grace_is_over(init, root, monkeypatch):
    for _ in range(2):
        with init(id="old") as run:
            run.log({"x": 1})
    init().finish()
    assert len(list(root.glob("runs/old/*.parquet"))) == 4
    monkeypatch.setattr("runstore.history.format.commit.GRACE", 0)
    init().finish()
    assert len(list(root.glob("runs/old/*.parquet"))) == 2
    assert curve("x", "old") == [(0, 1), (1, 1)]


def test_a_damaged_neighbour_does_not_trouble_a_run_that_ends(spawn, init, root):
    spawn(id="killed").kill()
    (segment,) = root.glob("runs/killed/*.wal")
    segment.write_bytes(noise := b"?" * 5000)
    age([segment], 3600)
    init().finish()
    assert segment.read_bytes() == noise
