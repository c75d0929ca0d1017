"""A store with every kind of file in it, and what it reads as."""

import warnings
from pathlib import Path

import runstore
from runstore.history.state.reader import RunReader


def busy_store(spawn):
    """Run r is resumed, partly compacted and crashed. It was deleted once, so it has a pointer."""
    Path("notes.txt").write_text("notes")
    process = spawn(id="r")
    process(
        """
        import numpy, PIL.Image
        run.finish()
        runstore.open(root).delete("r")
        runstore.open(root).gc()
        for start, stop in ((0, 5), (3, 7), (6, 9)):
            run = runstore.init(id="r", store=root, maximize="x", quiet=True, capture=False)
            run.register(state={"w": numpy.arange(4.0) + start})
            run.restore()
            for step in range(start, stop):
                run.log({"x": step + start / 10, "t": f"step {step}"}, step)
                if step % 3 == 2:
                    run.checkpoint(step)
            if stop < 9:
                run.log({"i": PIL.Image.new("L", (2, 2), stop), "a": [stop, 2] * 500}, 1)
                run.save(notes)
                run.finish()
        """,
        notes=Path("notes.txt").absolute(),
    )
    process.kill()


def files_of(root):
    """Those that run r needs."""
    run = RunReader(root, "r").read()
    own = [path for path in root.glob("runs/r/*") if path.suffix in (".wal", ".commit", ".fate")]
    parts = map(run.records.path_of, run.commit.parts)
    return sorted([root / "runstore.json", *own, *parts, *root.glob("blobs/*/??/*")])


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def views(root, names=("events", "all_metrics", "texts", "summary", "checkpoints", "runs")):
    store = runstore.open(root)
    with warnings.catch_warnings(action="ignore"):
        return {name: store.sql(f"from {name} order by all").rows() for name in names}
