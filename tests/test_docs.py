import json
import re
import tomllib
from pathlib import Path

import jsonschema
import pyarrow.parquet as pq
from PIL import Image

import runstore
from runstore import events
from runstore.cli.commands import app
from schemas.generate import HERE, generate

REPO = HERE.parent


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPO / path).read_text(), re.S)


def test_the_schemas_are_current():
    on_disk = {p.relative_to(HERE).as_posix(): p.read_text() for p in HERE.rglob("*.json")}
    assert on_disk == generate(), "run make schemas"


def test_what_is_stored_follows_the_schemas(init, store, root):
    Path("notes.txt").write_text("n")
    with init(name="n", config={"a": 1}, maximize="x", capture=True) as run:
        print("a line")
        run.log({"x": 1, "t": "text", "i": Image.new("L", (1, 1))})
        run.checkpoint()
        run.restore()
        run.rewind(0, ["x"])
        run.save("notes.txt")
        run.use("notes.txt")
        run.alert("Look")
    with init(id="fork", fork=store.run("r").checkpoint(), keep=runstore.Keep(best=0)) as run:
        run.checkpoint(1)
    store.run("r").edit(project="p", config={"a": 2}, keys={"x": "y", "t": None})
    Path("old.csv").write_text("step,x\n0,1\n")
    store.import_("old.csv")
    stored = store.sql("select type, payload from events")
    assert set(stored["type"]) == set(events.EVENTS)
    for tag, payload in stored.rows():
        if tag != "metrics":
            schema = json.loads((HERE / "events" / f"{tag}.json").read_text())
            jsonschema.validate(json.loads(payload), schema)
    for table in ("metrics", "values", "events"):
        (path,) = root.glob(f"runs/r/*.{table}.parquet")
        columns = json.loads((HERE / "tables" / f"{table}.json").read_text())["columns"]
        found = [(field.name, str(field.type), field.nullable) for field in pq.read_schema(path)]
        assert found == [(c["name"], c["type"], c["nullable"]) for c in columns]


def test_the_worked_example_is_what_log_writes(run, root, monkeypatch):
    (example,) = blocks("schemas/README.md", "hex")
    expected = bytes.fromhex("".join(line.split("   ")[0] for line in example.splitlines()))
    monkeypatch.setattr("runstore.record.logging.logger.time_ns", lambda: 1_800_000_000 * 10**9)
    run.log({"loss": 0.5}, step=7)
    assert (root / "runs/r/g1-r0-a1-s0.wal").read_bytes().endswith(expected)


def test_every_view_and_command_is_documented(store):
    page = (REPO / "docs/reference/querying.md").read_text()
    for view in store.sql("show tables")["name"]:
        assert f"| `{view}` | `{', '.join(store.sql(f'from {view}').columns)}` |" in page
    page = (REPO / "docs/reference/commands.md").read_text()
    for command in app.registered_commands:
        assert f"| `{command.name or command.callback.__name__}" in page
    for group in app.registered_groups:
        for command in group.typer_instance.registered_commands:
            assert f"| `{group.name} {command.callback.__name__}" in page


def test_the_public_names():
    names = "Animation Arrays Audio Checkpoint Error Histogram Image Keep Mesh PointCloud Run"
    names = f"{names} RunstoreWarning Stats Store Table cycle init open prepare".split()
    assert runstore.__all__ == names
    assert all(getattr(runstore, name).__doc__ for name in names)


def test_the_architecture_page_has_the_layers_that_are_enforced():
    settings = tomllib.loads((REPO / "pyproject.toml").read_text())
    enforced = settings["tool"]["importlinter"]["contracts"][0]["layers"][:0:-1]
    table = (
        (REPO / "docs/explanation/architecture.md").read_text().split("## Layers")[1].split("##")[0]
    )
    rows = [re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| (`.*?) \|", table, re.M)]
    assert list(map(sorted, rows)) == [sorted(layer.split(" | ")) for layer in enforced]
