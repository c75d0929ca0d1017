"""The pages on analysis, the commands, repair and the dashboard, and the README."""

import json
import re
from datetime import UTC, datetime

import httpx
import pytest
from safetensors.numpy import load_file

import runstore
from tests.docs.pages import REPO, reading
from tests.support import flip


@pytest.fixture
def sweep(trained):
    for seed, (run_id, accs) in enumerate({"a": (0.5, 0.8, 0.6), "b": (0.4, 0.6, 0.9)}.items()):
        config = {"lr": 0.01, "seed": seed, "opt": {"name": "adam"}}
        trained(run_id, accs, project="digits", config=config)


def runs_on_dashboard(page):
    with page.process("--port", "0") as server:
        url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        answer = httpx.post(f"{url}api/runs", json={}, trust_env=False, timeout=120)
    return answer.raise_for_status().text


@pytest.mark.slow
def test_from_a_sweep_to_its_best_weights(sweep):
    with reading("docs/how-to/analysis.md", "Analysis") as page:
        assert page.python()["ranked"]["run_id"].to_list() == ["b", "a"]
    assert load_file("best.safetensors")["model.w"].tolist() == [3, 3]


def test_following(run, store, capsys):
    class Training:
        def follow(self, *arguments, **options):
            events = store.follow(*arguments, **options)
            run.log({"loss": 0.5}, step=7)
            run.finish()
            return events

    with reading("docs/how-to/analysis.md", "Following") as page:
        page.python(store=Training(), runs=["r"])
    assert capsys.readouterr().out == "r 7 {'loss': 0.5}\n"


@pytest.mark.slow
def test_the_commands(sweep):
    with reading("docs/reference/commands.md") as page:
        assert re.search(r"^b .* 0\.9\s+a .* 0\.8", page.command(), re.M)
        assert "0.85" in page.command()
        assert "last 1" in page.command()
        assert "finished" in page.command()


@pytest.mark.slow
def test_verify_and_repair(sweep, root, store):
    flip(next(root.glob("runs/a/*.commit")), 40)
    with reading("docs/how-to/repair.md") as page:
        assert ".commit" in page.command(code=3)
        page.command()
    assert store.verify() == []


@pytest.mark.slow
def test_the_dashboard(trained):
    trained("lr3e-4")
    with reading("docs/how-to/dashboard.md") as page:
        assert "lr3e-4" in runs_on_dashboard(page)


def test_the_readme(store):
    with reading("README.md") as page:
        while page.left:
            if page.left[0].language == "python":
                page.python()
            else:
                assert "first" in page.command()
    assert store.run("first").results()["val/loss"] < 0.01


@pytest.mark.slow
def test_a_table_for_a_paper(sweep):
    with reading("docs/how-to/analysis.md", "A table for a paper") as page:
        assert page.command() in (REPO / "docs/how-to/analysis.md").read_text()
        assert r"0.01 & 0.850 $\pm$ 0.071 (n=2) \\" in page.command()


@pytest.mark.slow
def test_asking_from_a_script(sweep):
    with reading("docs/how-to/scripts.md") as page:
        assert {"name": "summary"} in json.loads(page.command())
        assert json.loads(page.command())[0]["column_name"] == "run_id"
        assert {"key": "val/acc", "runs": 2} in json.loads(page.command())
        assert json.loads(page.command())["config"]["lr"] == 0.01
        assert page.command() in (REPO / "docs/how-to/scripts.md").read_text()


@pytest.mark.slow
def test_releasing_a_model(sweep, model, store, capsys):
    with reading("docs/how-to/releasing.md") as page:
        page.python(runstore=runstore)
        page.python(model=model)
        assert (model["w"].tolist(), capsys.readouterr().out) == ([2, 2], "a 2 0.8\n")
        assert "step 3 of run b" in page.command()
        page.command()
        page.command()
        assert re.findall(r"sentiment/\w+", page.command()) == ["sentiment/release"]
        page.command()
        assert load_file("model.safetensors")["w"].tolist() == [3, 3]
        scope = page.python()
    assert scope["then"].is_empty()
    assert store.sql(scope["query"], [datetime.now(UTC)])["run_id"].to_list() == ["b"]


@pytest.mark.slow
def test_correcting_runs(sweep, store):
    def state(run_id):
        run = store.run(run_id)
        return run.project, run.config["opt"]["name"], sorted(run.results())

    with reading("docs/how-to/corrections.md") as page:
        page.python()
        assert state("a") == ("mnist", "adamw", ["train/loss", "val/accuracy"])
        assert (page.command(), page.command()) == ("Edited 2 runs.\n", "Edited 1 run.\n")
        assert state("b") == ("mnist", "adamw", ["loss", "val/acc"])
        page.python()
        assert state("a") == ("digits", "adam", ["loss", "val/acc", "val/loss"])
        assert "project" in page.command()
