"""The package as users get it: in clean environments, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
PYTHON_3_13 = os.environ.get("NEWER_PYTHON", "python3.13")  # which make test-all sets

TRAINING = """
import importlib.util, os, signal, sys
import numpy as np
import runstore

assert "site-packages" in runstore.__file__
assert bool(importlib.util.find_spec("torch")) == (sys.argv[1] == "torch")
if sys.argv[1] == "torch":
    import torch
weights = torch.zeros(3) if sys.argv[1] == "torch" else np.zeros(3)
with runstore.init(id="r") as run:
    run.register(state={"weights": weights})
    for step in range(run.restore() + 1, 11):
        weights += step
        run.log({"sum": weights[0], "picture": runstore.Image(np.eye(8))}, step)
        if step % 5 == 0:
            run.checkpoint(step)
        if step == 7 and not run.resumed:
            os.kill(os.getpid(), signal.SIGKILL)
"""
BROWSING = """
import subprocess, sys, urllib.request

server = subprocess.Popen(["bin/runstore", "ui", "--port", "0"], stdout=subprocess.PIPE, text=True)
try:
    home = server.stdout.readline().split()[-1]
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    for path in sys.argv[1:]:
        assert fetch(home + path, timeout=120).read(), path
    as_json = {"content-type": "application/json"}
    question = urllib.request.Request(home + "api/runs", b"{}", as_json)
    assert b"finished" in fetch(question, timeout=120).read()
finally:
    server.kill()
"""


def run(*command, cwd=None, code=0):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "RUNSTORE_DIR")}
    env["PYTHONTZPATH"] = ""  # no time zone database, as on Windows and in bare images
    ran = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert ran.returncode == code, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in run("git", "ls-files", "-z", cwd=REPO).split("\0"):
        if (REPO / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / "source" / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "source")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    ("python", "source", "arrays"),
    [
        (sys.executable, "wheel", "torch"),
        (sys.executable, "git", "numpy"),
        (PYTHON_3_13, "wheel", "numpy"),
    ],
    ids=["wheel with torch", "git", "wheel on 3.13"],
)
def test_it_logs_resumes_queries_and_serves(python, source, arrays, wheel, tmp_path):
    run(python, "-m", "venv", home := tmp_path / "home")
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{REPO}"

    def install(*extras):
        named = f"runstore[{extras[0]}] @ {url}" if extras else url
        run(home / "bin/pip", "install", "--no-compile", "-c", REPO / "constraints.txt", named)

    install(*["torch"] * (arrays == "torch"))
    (home / "train.py").write_text(TRAINING)
    for code in (-9, 0):
        run("bin/python", "train.py", arrays, cwd=home, code=code)
    query = "select count, last from summary"
    assert run("bin/runstore", "sql", query, "--format", "csv", cwd=home) == "count,last\n10,55.0\n"
    for command in (["ls"], ["show", "r"]):
        assert " UTC" in run("bin/runstore", *command, cwd=home)
    assert "extra 'ui'" in run("bin/runstore", "ui", cwd=home, code=1)

    install("ui")
    page = REPO / "runstore/dashboard"
    static = [path.relative_to(page).as_posix() for path in page.glob("static/**/*.*")]
    run("bin/python", "-c", BROWSING, "", "static/plotly.min.js", *static, cwd=home)
    shutil.rmtree(home)
