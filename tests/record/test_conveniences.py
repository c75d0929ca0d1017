import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import runstore
from tests.support import HANG, curve, ours, python


def labels(store):
    return store.sql("select name, tags, run_group, notes, status, attempts from runs").row(0)


@pytest.mark.slow
def test_labels_are_edited_from_inside_and_outside_and_the_latest_wins(run, maybe_compact):
    run.edit(name="one", tags=["a"])
    maybe_compact().run("r").edit(name="two", group="g", notes="n")
    assert labels(maybe_compact()) == ("two", ["a"], "g", "n", "running", 1)
    run.edit(name="three")
    run.finish()
    command = [sys.executable, "-m", "runstore", "tag", "r", "b"]
    subprocess.run(command, check=True)
    assert (run.name, labels(maybe_compact())) == (
        "three",
        ("three", ["a", "b"], "g", "n", "finished", 1),
    )


@pytest.mark.parametrize("resume", ["allow", "must", "never"])
def test_a_prepared_run_is_queued_until_its_job_opens_it(init, maybe_compact, resume):
    assert runstore.prepare(config={"lr": 1}, id="r", name="n") == "r"
    assert maybe_compact().runs().select("status", "attempts", "ended_at").row(0) == (
        "queued",
        0,
        None,
    )
    codes = maybe_compact().sql(
        "select exit_code from runs union all select exit_code from attempts"
    )
    assert codes.rows() == [(None,), (None,)]
    with init(resume=resume) as run:
        assert (run.resumed, run.name, run.config, run.restore()) == (False, "n", {"lr": 1}, 0)
        assert labels(maybe_compact())[4:] == ("running", 1)
    runstore.prepare(id="r")
    assert maybe_compact().run("r").status == "queued"


def test_ranks_open_a_prepared_run_in_any_order(init, store):
    runstore.prepare(id="r")
    runs = [init(rank=rank, world_size=2) for rank in (1, 0)]
    for run in runs:
        run.checkpoint(1, all_ranks=True)
    assert (store.run("r").status, store.run("r").checkpoint().step) == ("running", 1)


def test_a_temporary_run_works_and_leaves_nothing(init, root, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for options in ({"temporary": True, "capture": True}, {"disabled": True}):
        with init(**options) as run:
            run.log({"x": 1, "a": np.ones(2)})
            run.path("a/b.txt").write_text("b")
            assert run.checkpoint(1) == run.restore() == ("temporary" in options)
    assert (os.listdir(), os.listdir(root)) == (["store"], [])


def test_a_time_stamp_is_given_once(init):
    with init(name="exp", timestamp=True) as run:
        assert run.name.startswith("exp-20")
    assert init(timestamp=True).name == run.name


@pytest.mark.parametrize("quiet", [False, True])
def test_echo_and_progress_are_shown_unless_quiet(init, capsys, quiet):
    run = init(echo=True, quiet=quiet)
    for step in range(2):
        run.log({"a": 0.25}, step)
    run.log({"t": "text", "v": [1, 2]}, progress=True)
    out, err = capsys.readouterr()
    assert out == "step 0 | a 0.25\nstep 1 | a 0.25\nstep 2 | t 'text' | v <list>\n" * (not quiet)
    assert ("100%" in err) == (not quiet)


def test_what_cannot_be_stored_can_be_skipped_with_one_warning(run):
    with pytest.warns(runstore.RunstoreWarning, match="'f_val'.*skipped") as caught:
        [run.log({"x": n, "f": len}, suffix="_val", skip_invalid=True) for n in range(2)]
    assert (len(ours(caught)), curve("x_val")) == (1, [(0, 0), (1, 1)])


def test_a_rank_reads_its_own_history_across_a_resume(init, maybe_compact):
    init(rank=1, world_size=2).log({"x": 9})
    with init(world_size=2) as run:
        run.log({"x": 1, "v": [1, 2]}, 5)
        run.checkpoint(5)
        run.log({"x": 2}, 6)
    maybe_compact()
    run = init(world_size=2)
    run.restore()
    run.log({"x": 3}, 0)
    assert (run.history("x"), run.history("none")) == ([(5, 1), (0, 3)], [])
    assert [(step, value.tolist()) for step, value in run.history("v")] == [(5, [1, 2])]


def test_the_runs_folder_outlasts_a_kill_and_is_stored_by_finish(spawn, init, store, root):
    process = spawn(id="r")
    process("run.path('plots/a.txt').write_text('a'); (run.path('dir/') / 'b').write_text('b')")
    process.kill()
    init().finish()
    with init() as run:
        assert run.path("plots/a.txt").read_text() == "a"
        run.path("dir/b").write_text("changed")
        for name in ("../x", "/tmp/x", "a/../../x"):
            with pytest.raises(ValueError, match="not a path inside"):
                run.path(name)
    found = store.sql("select path, bytes, attempt from files").rows()
    assert found == [("dir/b", 7, 3), ("plots/a.txt", 1, 2)]
    store.delete("r")
    assert store.gc(dry_run=True) == store.gc()
    assert [path.suffix for path in root.glob("runs/r/*")] == [".fate"]


CONFIRM = "import runstore; runstore.init(id='r', config={'opt': {'lr': 1}}, confirm=True)"


def test_confirm_never_waits_without_a_terminal(store):
    assert (python(CONFIRM).stdout, store.run("r").status) == ("opt.lr  1\n", "finished")


@pytest.mark.parametrize(("answer", "runs"), [(b"y\n", 1), (b"\n", 0)])
def test_confirm_asks_on_a_terminal(store, answer, runs):
    near, far = pty.openpty()
    os.write(near, answer)
    result = subprocess.run(
        [sys.executable, "-c", CONFIRM], stdin=far, stdout=far, stderr=far, timeout=HANG
    )
    assert b"Start this run?" in os.read(near, 1000)
    assert (result.returncode, len(store.runs())) == (1 - runs, runs)


def test_a_run_without_checkpoints_has_last_and_best_results(init, maybe_compact):
    run = init(maximize="acc")
    for step, acc in enumerate([0.1, 0.9, 0.5]):
        run.log({"acc": acc}, step)
        run.log({"note": f"at {step}"}, step)
    found = [maybe_compact().run("r").results(which) for which in ("best", "last")]
    assert [(each["note"], each.step, each.score) for each in found] == [
        ("at 1", 1, 0.9),
        ("at 2", 2, 0.5),
    ]


def test_an_export_keeps_any_key_inside_its_folder_and_every_repeat(run, maybe_compact):
    for key in ("../x", "..", "a/b", "a+b", "A/b", "k" * 500, "a/b"):
        run.log({key: [1, 2], "nan": float("nan")}, 0)
    maybe_compact().run("r").export("out")
    assert sorted(os.listdir()) == ["out", "store"]
    assert len(list(Path("out/media").glob("*/*.npy"))) == 7
    assert Path("out/logs.json").read_text().count('"nan": "NaN"') == 7
    with pytest.raises(FileExistsError, match="not empty"):
        maybe_compact().run("r").export("out")
