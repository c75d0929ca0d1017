import math
import re

import numpy as np
import pytest

import runstore
from tests.test_docs import REPO

NAN = pytest.approx(math.nan, nan_ok=True)
EXPECTED = {
    "The best run of each project": [("digits", "b", 0.9), ("text", "c", 0.3)],
    "The mean over seeds": [(0.01, pytest.approx(0.85), pytest.approx(math.sqrt(0.005)), 2)],
    "A column for each metric": [("a", 1, 0.6), ("b", 1, 0.9), ("c", 2, NAN), ("d", 3, None)],
    "One metric where another was best": [("a", 2, 2), ("b", 3, 1), ("c", 1, 3)],
    "Runs that fell from their peak": [("a", pytest.approx(0.2), 2)],
    "What a sweep varied": [("lr", ["0.01", "0.1"]), ("seed", ["0", "1"])],
    "Runs by a nested entry": [("a",), ("b",)],
    "Steps to a target": [("a", 2), ("b", 3)],
    "Where a run diverged": [("c", "val/acc", 2)],
    "A moving average": [(1, 3), (2, 2.5), (3, 2)],
    "What a resume abandoned": [("d", 1, 2, 3)],
    "Which runs used this data?": [("a", "digits.csv"), ("b", "train")],
    "What did this model come from?": [
        ("a", "file", "digits.csv", None, None),
        ("c", "checkpoint", "teacher", "a", 2),
    ],
    "What is alive, and how far it has got": [("d", 1)],
    "Why attempts failed": [("c", 1, "MemoryError: no room")],
    "Hours spent on each project": [
        (name, pytest.approx(0.5, abs=0.5)) for name in ("digits", "text")
    ],
    "A line in the output": [("c", "CUDA Out of memory")],
    "The best checkpoints": [("b", 3, 0.9), ("a", 2, 0.8)],
    "Rows of a logged table": [("a", "7", "1")],
}


@pytest.fixture
def sweep(init, store, tmp_path):
    (data := tmp_path / "digits.csv").write_text("7,1")

    def train(run, accs):
        for step, acc in enumerate(accs, start=1):
            run.log({"train/loss": 4 - step, "val/acc": acc}, step=step)

    for run_id, seed, accs in (("a", 0, [0.5, 0.8, 0.6]), ("b", 1, [0.4, 0.6, 0.9])):
        config = {"lr": 0.01, "seed": seed, "opt": {"name": "adam"}}
        with init(id=run_id, project="digits", config=config, maximize="val/acc") as run:
            run.use(data, "train" if seed else None)
            train(run, accs)
            run.log({"predictions": runstore.Table({"label": [7], "guess": [1 + 6 * seed]})}, 3)
            for step in (2, 3):
                run.register(model={"w": np.full(2, step)})
                run.checkpoint(step)

    def fail():
        with init(id="c", project="text", config={"lr": 0.1}, capture=["console"]) as run:
            run.use(store.run("a").checkpoint("best"), "teacher")
            train(run, [0.3, math.nan])
            print("CUDA Out of memory")
            raise MemoryError("no room")

    with pytest.raises(MemoryError):
        fail()
    train(run := init(id="d", project="text"), [None] * 3)
    run.rewind(1)


def test_each_recipe_gives_the_right_rows(sweep, store):
    page = (REPO / "docs/how-to/cookbook.md").read_text()
    recipes = re.findall(r"^### ([^\n]*)\n.*?```sql\n(.*?)```", page, re.S | re.M)
    assert len(recipes) == page.count("```sql")
    assert {title: store.sql(query).rows() for title, query in recipes} == EXPECTED
