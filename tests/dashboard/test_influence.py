import math
import random

import pytest


def test_settings_are_ranked_by_how_much_they_move_the_result(init, ask):
    rng = random.Random(0)
    for n in range(24):
        config = {"bowl": n, "half": n % 2, "noise": rng.random(), "path": f"/{n}", "fixed": 1}
        with init(id=f"r{n}", config=config) as run:
            loss = (n - 11.6) ** 2 + 30 * (n % 2)
            run.log({"loss": {0: 1e30, 23: math.nan}.get(n, loss)})
    found = ask("influence", sort="last:loss")
    assert (found["runs"], found["without"]) == (23, 1)
    shares = {setting["key"]: setting["share"] for setting in found["settings"]}
    assert list(shares) == ["bowl", "half", "noise", "path"]
    assert shares["bowl"] > 0.5
    assert (shares["noise"], shares["path"]) == (pytest.approx(0, abs=0.05), None)

    odd = ask("influence", sort="last:loss", filters=[["config:half", "=", "1"]])
    assert "half" not in [setting["key"] for setting in odd["settings"]]
    assert {s["share"] for s in ask("influence", sort="last:unknown")["settings"]} == {None}
    assert ask("influence", search="nobody") == {"settings": [], "runs": 0, "without": 0}


def test_values_that_an_axis_shows_as_one_are_ranked_as_one(init, ask):
    for n in range(4):
        config = {"wd": None, "drop": 0, "clip": 1} if n < 2 else {"drop": 0.0}
        with init(id=f"r{n}", config=config | ({"clip": None} if n == 2 else {})) as run:
            run.log({"loss": n})
    (setting,) = ask("influence", sort="last:loss")["settings"]
    assert setting == {"key": "clip", "values": 2, "share": pytest.approx(0.7)}
