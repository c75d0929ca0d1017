"""Record what the dashboard's routes answer about the store of format 1.

`dashboard.json` is what version 0.1 answered, and is never changed. To record a later release, run
`python tests/golden/make_dashboard.py FILE` with that release installed.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

RUN, PAIR = {"run": "resumed"}, {"runs": ["resumed", "fork"]}
SMALL = {"project": "golden", "search": "res a", "columns": ["config:lr", "max:val/acc"]}
KINDS = {
    "image": ".png",
    "animation": ".gif",
    "histogram": ".json",
    "audio": ".wav",
    "table": ".csv",
    "mesh": ".ply",
    "points": ".ply",
    "array": ".npz",
}
REQUESTS = [
    ("api/fields", {"project": "golden"}),
    ("api/damage", {}),
    ("api/runs", SMALL | {"filters": [["config:opt.name", "=", "adam"]], "limit": 2}),
    ("api/sweep", SMALL | {"sort": "max:val/acc", "descending": False}),
    ("api/outline", PAIR),
    ("api/curves", PAIR | {"key": "train/loss", "smooth": 0.5, "between": [2, 6], "points": 4}),
    ("api/curves", PAIR | {"key": "odd", "x": "time", "superseded": True}),
    ("api/curves", PAIR | {"key": "val/acc", "by": "run:group"}),
    ("api/marks", PAIR),
    *((f"api/{route}", {"a": "resumed", "b": "fork"}) for route in ("config-diff", "code-diff")),
    *((f"api/{route}", RUN) for route in ("run", "origin", "system")),
    *(("api/console", RUN | {"search": phrase}) for phrase in ("line OF", "of line")),
    ("api/media", {"runs": ["resumed"]}),
    *(("api/value", RUN | {"key": key, "step": 1}) for key in (*KINDS, "train/loss")),
    ("api/value", RUN | {"key": "note", "step": 2}),
    ("api/histograms", RUN | {"key": "histogram"}),
    ("api/sql", {"sql": "select key, count from summary where run_id = 'fork' order by key"}),
    ("download/file", RUN | {"path": "train.py"}),
    *(("download/value", RUN | {"key": k, "step": 1, "suffix": s}) for k, s in KINDS.items()),
    ("download/preview", RUN | {"key": "image", "step": 1}),
    ("download/checkpoint", RUN | {"step": 8, "suffix": ".safetensors"}),
]


def answer(client, route, question):
    """Return the JSON of a route's answer, or the type and name of a download."""
    if route.startswith("api/"):
        return client.post(f"/{route}", json=question).json()
    response = client.get(f"/{route}", params=question)
    response.raise_for_status()
    return [response.headers[name] for name in ("content-type", "content-disposition")]


def main(target):
    from starlette.testclient import TestClient

    import runstore
    from runstore.dashboard.guard import Access
    from runstore.dashboard.routes import create_app

    with tempfile.TemporaryDirectory() as folder:
        root = shutil.copytree(Path(__file__).parent / "format-1/store", Path(folder, "store"))
        for segment in root.glob("runs/*/*.wal"):
            os.utime(segment, (0, 0))
        client = TestClient(create_app(runstore.open(root), Access()), "http://localhost")
        lines = [json.dumps([*request, answer(client, *request)]) for request in REQUESTS]
    target.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
