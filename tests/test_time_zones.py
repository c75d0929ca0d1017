"""Windows and bare container images have no time zone database, not even for UTC."""

import tomllib
from pathlib import Path

import pytest

from tests.support import python

READING = """
import zoneinfo
from starlette.testclient import TestClient
from typer.testing import CliRunner

import runstore
from runstore.cli.commands import app
from runstore.dashboard.guard import Access
from runstore.dashboard.routes import create_app
from runstore.dashboard.store import DashboardStore

assert not zoneinfo.TZPATH
for line in (
    "ls", "show r", "best x", "diff r other", "plot x", "tail r", "du", "verify", "checkpoint ls r"
):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, (line, result.output)
store = DashboardStore()
for view in store.sql("show tables")["name"]:
    store.sql(f"from {view}").rows()
client = TestClient(create_app(store, Access()), "http://localhost:6116")
for route, question in {"runs": {}, "run": {"run": "r"}, "sql": {"sql": "from attempts"}}.items():
    assert client.post(f"/api/{route}", json=question).status_code == 200, route
print(store.runs()["started_at"][0].tzname())
"""


def test_the_package_brings_its_own_database():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert any(name.startswith("tzdata") for name in project["dependencies"])


@pytest.mark.slow
def test_commands_frames_and_the_dashboard_need_none_from_the_system(init, monkeypatch):
    for run_id in ("r", "other"):
        with init(id=run_id) as run:
            run.log({"x": 1})
            run.checkpoint()
    monkeypatch.setenv("PYTHONTZPATH", "")
    result = python(READING)
    assert result.stdout == "UTC\n", result.stderr
