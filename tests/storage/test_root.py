import os
import shutil
import subprocess
from pathlib import Path

import pytest

import runstore


def test_the_default_store_is_in_the_working_directory_and_stays_after_a_chdir(init, monkeypatch):
    monkeypatch.delenv("RUNSTORE_DIR")
    expected = Path("runstore-data").absolute()
    with init() as run:
        monkeypatch.chdir(expected / "runs")
        run.log({"x": 1})
    assert runstore.open(expected).run("r").results() == {"x": 1}


@pytest.mark.parametrize("folder", ["data", "."])
def test_the_store_ignores_itself_in_git_and_nothing_else(init, folder):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("train.py").touch()
    init(store=folder).finish()
    listed = subprocess.check_output(["git", "status", "--porcelain", "-uall"], text=True)
    assert listed == "?? train.py\n"


@pytest.mark.parametrize(
    ("path", "kind", "cause"),
    [
        ("file", ValueError, "it is a file"),
        ("file/below", OSError, "file"),
        ("", ValueError, "name a folder"),
        ("gs://bucket", ValueError, "name a folder"),
        (3, TypeError, "not int"),
    ],
)
@pytest.mark.parametrize("call", [runstore.open, lambda path: runstore.init(store=path)])
def test_a_bad_path_names_its_cause(call, path, kind, cause):
    Path("file").write_text("kept")
    with pytest.raises(kind, match=cause) as raised:
        call(path)
    assert isinstance(raised.value, runstore.Error)
    assert Path("file").read_text() == "kept"


def test_a_project_with_a_runs_folder_is_not_taken_over(init):
    Path("runs").mkdir()
    with pytest.raises(ValueError, match="'runs' of its own"):
        init(store=".")
    assert not Path(".gitignore").exists()


def test_opening_what_is_no_store_fails_and_creates_nothing(init):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        runstore.open("typo")
    assert not Path("typo").exists()
    init(store="runstore-data").finish()
    with pytest.raises(FileNotFoundError, match=r"did you mean .*runstore-data"):
        runstore.open(".")


@pytest.mark.parametrize("call", [runstore.open, runstore.init])
def test_a_newer_format_is_refused(root, call):
    (root / "runstore.json").write_text('{"format": 3, "more": true}')
    with pytest.raises(runstore.Error, match=r"format 3.*upgrade"):
        call()


@pytest.mark.parametrize("name", ["moved", "it's [1]* lr=0.1 ?", "run_id=7", "损失"])
def test_a_moved_store_still_loads_whatever_its_path(init, root, name):
    with init() as run:
        run.register(state={"n": 1})
        run.log({"x": 1})
        run.checkpoint()
    store = runstore.open(shutil.move(root, name))
    assert store.metrics().select("run_id", "value").rows() == [("r", 1)]
    assert store.run("r").checkpoint().load() == {"state": {"n": 1}}


def test_the_umask_is_honoured(init, root):
    before = os.umask(0o002)
    try:
        with init() as run:
            run.log({"x": 1})
            run.checkpoint()
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in root.rglob("*")} == {0o664, 0o775}
