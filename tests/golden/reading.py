"""All that the public interface says of a store, as JSON."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

import runstore


def read(root):
    store = runstore.open(root)
    views = {
        view: {column.name: plain(column.to_list()) for column in store.sql(query)}
        for view in store.sql("show tables")["name"]
        for query in [f"from {view} order by all"]
    }
    names = store.sql("select name from aliases where is_current order by name")["name"]
    return {
        "views": views,
        "runs": {id: read_run(store, id) for id in views["runs"]["run_id"]},
        "aliases": {name: plain(store.checkpoint(name).load()) for name in names},
    }


def read_run(store, run_id):
    run, found = store.run(run_id), {}
    for (step,) in store.sql("select step from checkpoints where run_id = ?", [run_id]).rows():
        try:
            found[f"checkpoint {step}"] = plain(run.checkpoint(step).load())
        except FileNotFoundError:
            found[f"checkpoint {step}"] = "left out"
    for which in ("last", "best") if run_id in ("resumed", "fork") else ("last",):
        found[f"results {which}"] = plain(dict(run.results(which)))
    with tempfile.TemporaryDirectory() as folder:
        for name in run.files():
            run.export_file(name, Path(folder, "files", name))
        if run_id == "resumed":
            run.export_source(Path(folder, "source"))
            found["provenance"] = plain(run.provenance())
        written = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        found["files"] = {path.relative_to(folder).as_posix(): path.read_text() for path in written}
    return found


def plain(value):
    if isinstance(value, PIL.Image.Image):
        return {"pixels": plain(np.asarray(value)), "caption": value.info.get("caption")}
    if hasattr(value, "detach"):
        return {"torch": str(value.dtype), "values": plain(value.double().numpy())}
    if type(value).__module__.startswith("jax"):
        return {"jax": plain(np.asarray(value))}
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(value.tobytes()).hexdigest()[:16]
        return f"{value.dtype}{list(value.shape)} {value.tolist() if value.size < 10 else digest}"
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and len(value) > 100:  # a generator's state
        return plain(np.array(value))
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if type(value).__module__.startswith("runstore."):
        return plain({name: item for name, item in vars(value).items() if name[0] != "_"})
    if isinstance(value, str) and value[:1] == "{":  # JSON, whose spacing is not promised
        return plain(json.loads(value))
    if (
        value is None
        or isinstance(value, str | int)
        or (isinstance(value, float) and np.isfinite(value))
    ):
        return value
    return str(value)
