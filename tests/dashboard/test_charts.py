import asyncio
import csv
import json
import math
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.query.sql.database import Database
from tests.support import HANG


def test_an_empty_store_has_empty_answers(ask):
    assert ask("runs") == {"total": 0, "runs": []}
    assert ask("fields")["projects"] == []
    assert ask("outline", runs=["gone"]) == []


def test_the_outline_follows_a_live_run_until_it_is_killed(spawn, ask):
    process = spawn(id="r")
    process("run.log({'loss': 2.0}, step=5)")
    (run,) = ask("outline", runs=["r"])
    assert run["status"] == "running"
    assert run["keys"] == [{"key": "loss", "count": 1, "last": 2.0, "step": 5}]
    process("run.log({'loss': 1.0}, step=6)")
    process.kill()
    (run,) = ask("outline", runs=["r"])
    assert (run["status"], run["keys"][0]["count"]) == ("crashed", 2)


def test_a_thinned_curve_keeps_its_spike_and_a_zoom_has_every_point(run, ask):
    for step in range(2000):
        run.log({"loss": {777: 99.0, 1500: math.nan}.get(step, 1.0)}, step=step)
    (line,) = ask("curves", runs=["r"], key="loss", points=20)
    assert len(line["x"]) < 25
    points = dict(zip(line["x"], line["value"], strict=True))
    assert [points[step] for step in (0, 777, 1500, 1999)] == [1, 99, None, 1]
    (line,) = ask("curves", runs=["r"], key="loss", points=20, between=[770, 780], smooth=0.5)
    assert line["x"] == list(range(770, 781))
    assert (line["raw"][7], line["value"][7]) == (99, pytest.approx(50))


def test_wall_time_is_in_milliseconds_both_ways(run, ask, monkeypatch):
    for step in range(3):
        monkeypatch.setattr(
            "runstore.record.logging.logger.time_ns", lambda s=step: (10**9 + s) * 10**9
        )
        run.log({"loss": step}, step=step)
    (line,) = ask("curves", runs=["r"], key="loss", x="time", between=[1e12 + 500, 1e12 + 1500])
    assert (line["x"], line["value"]) == ([1e12 + 1000], [1])
    (line,) = ask("curves", runs=["r"], key="loss", x="time", between=[-1e300, 1e300])
    assert line["value"] == [0, 1, 2]


def test_a_resume_is_marked_and_its_tail_is_a_line_of_its_own(init, ask):
    with init(maximize="acc") as run:
        run.restore()
        for step in (1, 2, 3, 4):
            run.log({"acc": 1 / step}, step=step)
            if step < 3:
                run.checkpoint(step)
    with init() as run:
        run.log({"acc": 0.1}, step=run.restore() + 1)
    marks = [(mark["step"], mark["kind"]) for mark in ask("marks", runs=["r"])]
    assert marks == [(1, "best"), (2, "checkpoint"), (2, "resume")]
    assert ask("verdicts", run="r") == [{"step": 2, "verdict": "differs"}]
    lines = ask("curves", runs=["r"], key="acc", superseded=True)
    assert [(line["tail"], line["x"]) for line in lines] == [(None, [1, 2, 3]), (1, [3, 4])]
    lines = ask("curves", runs=["r"], expressions=["1 / acc"], superseded=True)
    assert [(line["tail"], line["value"]) for line in lines] == [(None, [1, 2, 10]), (1, [3, 4])]


def test_bands_join_the_runs_that_differ_only_in_their_seed(init, ask):
    for name, seed, value in (("x", 0, 1), ("x", 1, 3), ("y", 0, 7)):
        run = init(id=f"{name}{seed}", config={"name": name, "data_seed": seed}, group="g")
        run.log({"acc": value})

    def bands(by, runs=("x0", "x1", "y0")):
        lines = ask("curves", runs=runs, key="acc", by=by)
        return [(line["id"], *line["mean"], *line["std"], *line["count"]) for line in lines]

    assert bands("seeds") == [("config.name=x", 2, 2**0.5, 2), ("config.name=y", 7, None, 1)]
    assert bands("config:name") == bands("seeds")
    assert [band[1] for band in bands("seeds", ["x0", "x1"])] == [2]
    assert [band[3] for band in bands("run:group")] == [3]


def test_a_charts_call_and_its_csv_give_every_point(run, ask, client, store):
    for step in range(50):
        run.log({"a": step, "=b": 2 * step}, step=step)
    chart = {"runs": ["r"], "key": ["=b"], "expressions": ['"=b" - a'], "between": [5, 44]}
    frame = eval(ask("curves-call", **chart, points=4), {"store": store})
    assert frame["value"].to_list() == [*range(10, 90, 2), *range(5, 45)]
    rows = list(csv.reader(client.post("/api/curves-csv", json=chart).text.splitlines()))
    assert rows[:2] == [["run_id", "key", "x", "value"], ["r", "'=b", "5", "10.0"]]
    assert len(rows) == 81


def test_an_outline_leaves_out_the_keys_that_the_page_has(run, ask):
    run.log({"a": 1})
    known = {"r": ask("outline", runs=["r"])[0]["version"]}
    assert ask("outline", runs=["r"], known=known)[0]["keys"] is None
    run.log({"a": 2})
    assert ask("outline", runs=["r"], known=known)[0]["keys"][0]["last"] == 2


def test_only_a_request_with_known_versions_may_get_part_of_the_keys(init, ask, monkeypatch):
    monkeypatch.setattr("runstore.dashboard.answers.charts._MAX_KEYS", 1)
    for run_id in "ab":
        init(id=run_id).log({"x": 1})
    for known, given in ((None, [True, True]), ({}, [True, False])):
        assert [bool(run["keys"]) for run in ask("outline", runs=["a", "b"], known=known)] == given


def test_no_more_is_read_for_a_page_that_has_gone(run, store, monkeypatch):
    run.log({"loss": 1})
    queries, sql = [], Database.sql_in_chunks

    async def visit():
        loop, inbox, heard = asyncio.get_running_loop(), asyncio.Queue(), asyncio.Event()

        async def receive():
            if (message := await inbox.get())["type"] == "http.disconnect":
                heard.set()
            return message

        def leave_during(*arguments):
            queries.append(arguments[1])
            loop.call_soon_threadsafe(inbox.put_nowait, {"type": "http.disconnect"})
            asyncio.run_coroutine_threadsafe(heard.wait(), loop).result(HANG)
            return sql(*arguments)

        monkeypatch.setattr(Database, "sql_in_chunks", leave_during)
        body = json.dumps({"runs": ["r"], "key": "loss"}).encode()
        inbox.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST", "path": "/api/curves"}
        scope["headers"] = [(b"host", b"localhost")]
        await create_app(store, Access())(scope, receive, asyncio.Queue().put)

    with ThreadPoolExecutor() as pool:  # a browser's test may have left a loop in this thread
        pool.submit(asyncio.run, visit()).result()
    assert ["from metrics" in query for query in queries] == [False]


def test_two_runs_are_compared_by_config_and_results(init, ask, client):
    init(id="a", config={"lr": 1, "same": 0}).log({"acc": 0.5})
    init(id="b", config={"lr": 2, "same": 0, "new": "x"}).log({"acc": 0.7, "loss": 1})
    assert ask("config-diff", a="a", b="b")["results"] == [["acc", 0.5, 0.7], ["loss", None, 1]]
    found = ask("differences", a="a", b=["b"])
    assert found["config"] == [["lr", "1", "2"], ["new", None, "x"]]
    assert found["results"] == [
        ["acc", {"value": 0.5, "step": 0}, {"value": 0.7, "step": 0}],
        ["loss", None, {"value": 1, "step": 0}],
    ]
    assert ask("code-diff", a="a", b="b")["without"] == ["a", "b"]
    assert client.post("/api/config-diff", json={"a": "a", "b": "c"}).status_code == 404


@pytest.mark.slow
def test_two_runs_are_compared_by_code(ask):
    script = "import sys, runstore\nrunstore.init(id=sys.argv[1]).finish()\n"
    Path("project").mkdir()
    Path("project/train.py").write_text(script)
    for run_id, extra in (("a", "old.py"), ("b", "new.py")):
        Path("project/model.py").write_text(f"depth = 2\nname = {run_id!r}\n")
        Path("project", extra).write_text("pass\n")
        subprocess.run([sys.executable, "project/train.py", run_id], check=True)
        Path("project", extra).unlink()
    found = ask("code-diff", a="a", b="b")
    changes = [(file["path"], file["change"]) for file in found["files"]]
    assert changes == [("model.py", "changed"), ("new.py", "added"), ("old.py", "removed")]
    assert found["files"][0]["lines"][1:] == [" depth = 2", "-name = 'a'", "+name = 'b'"]
    ((name, *commands),) = found["environment"]
    assert (name, [words[-1] for words in commands]) == ("command", ["a", "b"])
    assert ask("environment-diff", a="a", b=["b"])["rows"] == [[name, *map(shlex.join, commands)]]
