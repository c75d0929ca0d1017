import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import warnings
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import psutil
import pytest

from runstore.record.capture import gpu, selection, watcher
from runstore.record.capture.selection import Selection
from runstore.storage.blobs import Blobs
from runstore.values import source
from tests.support import blob_files, python, wait_until

SCRIPT = "import runstore; runstore.init(id=__import__('sys').argv[1], source_ignore=['notes/'])\n"


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, cwd="project", check=True, capture_output=True, text=True).stdout


def write(files):
    for name, content in files.items():
        (path := Path("project", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def launch(*arguments, **variables):
    command = [sys.executable, "project/train.py", *arguments]
    subprocess.run(command, env=os.environ | variables, check=True)


KEPT = {
    "train.py": SCRIPT,
    ".gitignore": "*.tmp\nbuild/\n",
    "data/loader.py": "",
    "run.sh": "",
    "a/.gitignore": "!k.tmp",
    "a/k.tmp": "",
}
LEFT_OUT = {
    ".env": "may hold secrets",
    "conf/prod.env": "may hold secrets",
    "conf/credentials.json": "may hold secrets",
    "x.tmp": "in .gitignore",
    "build/": "in .gitignore",
    "notes/": "in source_ignore",
    "env/": "an environment",
    "old-store/": "a runstore store",
    "data/labels.json": "data",
    "results.csv": "data",
    "weights.pt": "binary",
    "big.txt": "over 1 MiB",
    "outside.py": "a link",
}


@pytest.fixture
def project():
    write(KEPT | {name + "f.py" * name.endswith("/"): "hunter2" for name in LEFT_OUT})
    write(
        {
            "env/pyvenv.cfg": "",
            "old-store/runstore.json": "",
            "weights.pt": "\0",
            "big.txt": "x" * 2**21,
        }
    )
    Path("project/run.sh").chmod(0o755)
    Path("project/outside.py").rename("private.py")
    Path("project/outside.py").symlink_to("../private.py")


@pytest.mark.parametrize("in_git", [False, True])
def test_the_snapshot_has_the_code_and_says_what_it_left_out(project, store, in_git):
    if in_git:
        git("init")
    launch("r")
    store.gc()
    found = store.run("r").provenance()
    assert (found["source_files"], found["source_left_out"]) == (sorted(KEPT), LEFT_OUT)
    store.run("r").export_source("out")
    assert {name: Path("out", name).read_text() for name in KEPT} == KEPT
    assert [os.access(f"out/{name}", os.X_OK) for name in ("run.sh", "train.py")] == [True, False]


def test_provenance_is_recorded_without_any_secret(project, store, root):
    git("init", "-b", "main")
    git("add", ".env", "train.py")
    git("commit", "-m", "first")
    git("remote", "add", "origin", "https://me:hunter2@example.invalid/x.git?token=hunter2")
    write({".env": "hunter2 too", "train.py": SCRIPT + "# edited\n"})
    launch(
        "r",
        "--api-key",
        "hunter2",
        "db.password=hunter2",
        "--max-tokens",
        "5",
        "pad_token=<pad>",
        SLURM_JOB_ID="7",
        KEY="hunter2",
    )
    found = store.run("r").provenance()
    assert found["command"][2:] == [
        "r",
        "--api-key",
        "<hidden>",
        "db.password=<hidden>",
        "--max-tokens",
        "5",
        "pad_token=<pad>",
    ]
    assert (found["packages"]["msgspec"], "+# edited" in found["git_diff"]) == (
        msgspec.__version__,
        True,
    )
    query = (
        "select slurm_job, git_commit, git_branch, git_remote, git_dirty, python from provenance"
    )
    expected = "7", git("rev-parse", "HEAD").strip(), "main", "https://example.invalid/x.git", True
    assert store.sql(query).row(0) == (*expected, sys.version.split()[0])
    stored = [bytes(Blobs(root, "values").get(path.name)) for path in blob_files(root, "values")]
    assert (
        b"hunter2" not in b"".join(stored) + "".join(store.sql("from events")["payload"]).encode()
    )


@pytest.mark.slow
def test_a_second_run_shares_the_snapshot_and_an_edit_costs_one_pack(store, root):
    write({"train.py": SCRIPT} | {f"m{n}.py": f"# {n}\n" * 20_000 for n in range(40)})
    counts = []
    for run_id in "abc":
        write({"m0.py": "# edited"} if run_id == "c" else {})
        launch(run_id)
        counts.append(len(blob_files(root, "values")))
    assert counts == [5, 5, 6]


def test_code_has_the_first_claim_on_a_full_snapshot(monkeypatch):
    monkeypatch.setattr(selection, "MAX_TOTAL", 10)
    write({"a.md": "small", "z.py": "12345678"})
    chosen = Selection(Path("project").resolve(), [], None)
    assert (list(chosen.read()), list(chosen.left_out)) == (["z.py"], ["a.md"])


@pytest.mark.parametrize(("suffix", "content"), [(".JPEG", "\0"), (".txt", "a review")])
def test_a_data_set_in_many_folders_is_not_opened(monkeypatch, suffix, content):
    monkeypatch.setattr(selection, "MAX_ALIKE", 10)
    code = dict.fromkeys(["train.py", "sets/train/0/fetch.py", "sets/train/labels.json"], "")
    code |= {f"sets/about{suffix}": "", **{f"conf/{n}.yaml": "" for n in range(12)}}
    write(code | {f"sets/train/{n % 4}/{n}{suffix}": content for n in range(12)})
    monkeypatch.setattr(selection, "open", opening := Mock(wraps=open), raising=False)
    chosen = Selection(Path("project"), [], None)
    assert set(chosen.read()) == set(code)
    assert opening.call_count == len(code)
    assert chosen.left_out == {f"sets/train/**/*{suffix}": "data: 12 such files"}


@pytest.fixture
def inspected(init, store, monkeypatch):
    """Record a run as if this process ran project/train.py, and return its provenance."""
    write({"train.py": ""})
    script = str(Path("project/train.py").resolve())
    monkeypatch.setattr(sys.modules["__main__"], "__file__", script, raising=False)

    def record(**arguments):
        init(capture=["provenance", "source"], **arguments).finish()
        return store.run("r").provenance()

    return record


def test_another_process_reads_the_project_and_is_gone_afterwards(inspected, monkeypatch):
    write({"notes.md": "", "extra/mine-1.0.dist-info/RECORD": "\0"})
    monkeypatch.syspath_prepend("project/extra")
    monkeypatch.setattr(Selection, "read", Mock(side_effect=AssertionError("read in the trainer")))
    monkeypatch.setattr(subprocess, "Popen", starting := Mock(wraps=subprocess.Popen))
    before = set(psutil.Process().children())
    with open("project/output.txt", "w"):
        found = inspected(source_ignore=["*.md"])
    assert (found["source_files"], found["packages"]["mine"]) == (["train.py"], "1.0")
    assert found["source_left_out"]["output.txt"].startswith("open in the script")
    started = [call.args[0][0] for call in starting.call_args_list]
    assert started == [shutil.which("git"), sys.executable]
    assert set(psutil.Process().children()) <= before


def test_no_thread_of_ours_swaps_the_scripts_warning_filters(inspected, monkeypatch):
    threads, enter = set(), warnings.catch_warnings.__enter__

    def note_thread(context):
        threads.add(threading.current_thread())
        return enter(context)

    monkeypatch.setattr(warnings.catch_warnings, "__enter__", note_thread)
    assert inspected()["source_files"] == ["train.py"]
    assert threads <= {threading.current_thread()}


@pytest.mark.parametrize("executable", ["", "no-such-python", "false", "echo"])
def test_the_trainer_reads_the_project_if_no_process_will(inspected, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert inspected()["source_files"] == ["train.py"]


@pytest.mark.parametrize("name", ["optuna.db", "trials"])
def test_the_snapshot_leaves_the_scripts_locks_alone(inspected, monkeypatch, name):
    monkeypatch.setattr(sys, "frozen", True, raising=False)  # so that this process reads it
    with closing(sqlite3.connect(path := f"project/{name}")) as database:
        database.execute("begin exclusive")
        assert inspected()["source_files"] == ["train.py"]
        other = python(f"import sqlite3; sqlite3.connect({path!r}, 0).execute('begin exclusive')")
    assert "database is locked" in other.stderr


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "link/x", "..\\x"])
def test_a_stored_name_cannot_lead_out_of_the_target(blobs, blob_writer, tmp_path, name):
    Path("out").mkdir()
    Path("out/link").symlink_to(tmp_path)
    packs = source.store({name: source.File(b"x"), "fine": source.File(b"")}, blob_writer())
    with pytest.raises(ValueError, match="the name"):
        source.write_out(packs, tmp_path / "out", blobs)
    assert (os.listdir("out"), Path("x").exists()) == (["link"], False)


@pytest.fixture
def two_gpus(monkeypatch):
    import pynvml

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": lambda index: f"GPU-{index}",
        "DeviceGetName": lambda index: f"Card {index}",
        "DeviceGetUtilizationRates": lambda index: SimpleNamespace(gpu=50 + index),
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(used=7),
        "DeviceGetPowerUsage": unsupported,
        "DeviceGetTemperature": unsupported,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpu._devices.cache_clear()
    yield
    gpu._devices.cache_clear()


def test_system_metrics_have_their_own_view_and_no_step(init, maybe_compact, two_gpus, monkeypatch):
    monkeypatch.setattr(watcher, "TICK", 0.05)
    monkeypatch.setattr(watcher, "SAMPLE_INTERVAL", 0)
    run = init(capture=["system", "provenance"])
    wait_until(lambda: len(maybe_compact().sql("from system where key = 'process/cpu_percent'")))
    asked = run.log_memory("now")
    run.log({"x": 1})
    run.finish()
    store = maybe_compact()
    assert dict(store.sql("select key, value from system where tag = 'now'").rows()) == asked
    sampled = dict(store.sql("select key, max(value) from system group by all").rows())
    assert (sampled["gpu0/percent"], "gpu0/watts" in sampled) == (51, False)
    assert min(sampled["process/memory_bytes"], sampled["disk/free_bytes"]) > 1e6
    assert store.metrics().select("key", "step").rows() == [("x", 0)]
    assert store.run("r").provenance()["gpus"] == ["Card 1"]


def test_the_id_that_a_writer_leaves_in_its_log_folder_is_no_source():
    write({"train.py": "", "runs/a/runstore-5e46e9d0.id": "a-1"})
    assert list(Selection(Path("project"), [], None).read()) == ["train.py"]
