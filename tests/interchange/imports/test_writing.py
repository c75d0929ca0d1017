import itertools
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import runstore
from runstore.cli.commands import app
from runstore.interchange.imports import writing
from runstore.storage import fs
from runstore.storage.log import wal
from tests.interchange.imports.files import (
    event_file,
    exited,
    history,
    picture,
    purge,
    scalar,
    wandb_log,
    write,
)
from tests.support import blob_files, curve


def everything(store):
    queries = [
        "select run_id, name, status, attempts, step, started_at, ended_at from runs",
        "select key, step, value, time, attempt from metrics",
        "select key, step, blob, time, attempt from media",
        "select count(*) from events where type in ('metrics', 'media')",
    ]
    return [store.sql(f"{query} order by all").rows() for query in queries]


def at_once(path):
    Path("fresh").mkdir()
    store = runstore.open("fresh")
    store.import_(path)
    return everything(store)


def restarted_run():
    event_file("a", 0, [scalar(1, 0, 1), scalar(2, 1, 2), picture(2, 1), scalar(3, 2, 3)])
    event_file("a", 5, [purge(5, 1), scalar(6, 1, 4), picture(6, 1, "blue"), scalar(7, 1, 5)])


def test_importing_again_writes_nothing_and_all_is_compacted(store, root):
    restarted_run()
    runs, files = store.import_("a").runs, sorted(root.glob("runs/*/*"))
    report = store.import_("a")
    assert (report.runs, report.unchanged, report.points) == ([], runs, 0)
    assert sorted(root.glob("runs/*/*")) == files
    assert {path.suffix for path in files} == {".commit", ".parquet"}


def test_a_growing_source_ends_as_if_imported_at_once(store):
    records = [history(0, loss=1), history(1, loss=2), history(1, loss=3), exited(0)]
    added = []
    for count in range(len(records) + 1):
        wandb_log("w", records[:count])
        added.append((store.import_("w").points, store.run("abc").status))
    assert added == [(0, "crashed"), *[(1, "crashed")] * 3, (0, "finished")]
    assert everything(store) == at_once("w")
    wandb_log("w", records[:1])  # an older copy
    assert store.import_("w").unchanged == ["abc"]


def test_a_run_that_grows_between_pushes_arrives_whole(store):
    records = [history(0, loss=1), history(1, loss=2), exited(0)]
    for count in (1, 2, 3):
        store.import_(wandb_log("w", records[:count]))
        store.push("copy")
    assert everything(runstore.open("copy")) == at_once("w")


@pytest.mark.slow
def test_an_import_that_is_cut_short_anywhere_is_completed_by_the_next(monkeypatch):
    restarted_run()
    expected, link = at_once("a"), fs.link
    monkeypatch.setattr(wal, "SEGMENT_BYTES", 1)
    for allowed in itertools.count():
        calls = itertools.count()

        def dying(*paths, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            link(*paths)

        Path(f"s{allowed}").mkdir()
        store = runstore.open(f"s{allowed}")
        monkeypatch.setattr(fs, "link", dying)
        try:
            store.import_("a")
            break
        except KeyboardInterrupt:
            assert not store.import_("a").failures
        assert everything(store) == expected
        assert not list(store.path.glob("runs/*/*.wal"))
    assert allowed > 6


@pytest.mark.parametrize("compacts", [True, False])
def test_two_imports_that_race_double_nothing(store, monkeypatch, compacts):
    restarted_run()
    expected, publish = at_once("a"), fs.publish

    def overtaken(path, *arguments, **options):
        if path.suffix == ".wal":
            with monkeypatch.context() as other_import:
                other_import.setattr(fs, "publish", publish)
                if not compacts:
                    other_import.setattr(writing.compaction, "compact", lambda *_: 0)
                store.import_("a")
        publish(path, *arguments, **options)

    monkeypatch.setattr(fs, "publish", overtaken)
    report = store.import_("a")
    assert (report.points, report.failures, everything(store)) == (0, [], expected)


def test_gc_beside_an_import_takes_none_of_its_blobs(store, root, monkeypatch):
    restarted_run()
    publish = fs.publish

    def collecting(path, *arguments, **options):
        if path.suffix == ".wal":
            store.gc()
        publish(path, *arguments, **options)

    monkeypatch.setattr(fs, "publish", collecting)
    (run,) = store.import_("a").runs
    store.gc()
    assert len(blob_files(root, "values")) == 2
    assert store.run(run).load("picture").getpixel((0, 0)) == (0, 0, 255)


def test_an_unrelated_run_with_the_id_is_left_alone(store, init):
    with init(id="abc") as run:
        run.log({"loss": 7})
    wandb_log("w", [history(0, loss=1)])
    report = store.import_("w")
    assert (report.runs, "another run has the id" in report.notes[0]) == (["abc-2"], True)
    assert (curve("loss", "abc"), curve("loss", "abc-2")) == ([(0, 7)], [(0, 1)])
    store.delete("abc")
    assert store.import_("w").unchanged == ["abc-2"]


def test_a_source_that_was_rewritten_is_refused_until_its_run_is_deleted(store):
    store.import_(wandb_log("w", [history(0, loss=1)]))
    assert "delete that run" in store.import_(wandb_log("w", [history(0, loss=2)])).failures[0]
    store.delete("abc")
    assert (store.import_("w").runs, curve("loss", "abc")) == (["abc"], [(0, 2)])


def test_an_imported_run_can_be_edited_and_resumed(store, init):
    store.import_(wandb_log("w/1", [history(0, loss=1)]))
    store.run("abc").edit(name="mine")
    with init(project="p", id="abc") as run:
        run.log({"loss": run.last("loss") + 1})
        wandb_log("w/2", [history(2, loss=3)], second=9)
        assert "is being written" in store.import_("w").failures[0]
    assert store.import_("w").points == 1
    assert (store.runs()["name"].item(), curve("loss", "abc")) == ("mine", [(0, 1), (1, 2), (2, 3)])


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"path": "absent"}, FileNotFoundError),
        ({"path": 3}, TypeError),
        ({"project": ""}, ValueError),
        ({"decimal": ";"}, ValueError),
        ({"encoding": "rot13"}, ValueError),
        ({"dates": "dym"}, ValueError),
        ({"restarts": "skip"}, ValueError),
        ({"run_columns": 3}, TypeError),
    ],
)
def test_bad_arguments_raise(store, arguments, kind):
    with pytest.raises(runstore.Error) as caught:
        store.import_(**{"path": ".", **arguments})
    assert isinstance(caught.value, kind)


def test_a_dry_run_writes_nothing_and_tells_what_the_import_then_does(store, root):
    def files():
        return {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}

    restarted_run()
    for seed in "xy":  # whose runs ask for the same id
        write(f"a/{seed}/v/metrics.csv", "step,acc\n0,1\n")
    for count in (3, 1, 0):
        before, planned = files(), store.import_("a", dry_run=True)
        assert files() == before
        done = store.import_("a")
        assert replace(planned, dry_run=False, keys={}, names={}) == done
        assert len(done.runs) == count
        write("a/x/v/metrics.csv", "step,acc\n0,1\n1,2\n")


def test_the_command_lists_the_runs_and_keys_of_a_dry_run():
    restarted_run()
    result = CliRunner().invoke(app, ["import", "a", "--dry-run", "--store", "new"])
    expected = r"a-\w{8} \(a\)\n  loss, picture\nWould import 7 points into 1 run.\n"
    assert re.fullmatch(expected, result.stdout)
    assert (result.exit_code, Path("new").exists()) == (0, False)


def test_the_command_makes_the_store_and_its_exit_code_tells_of_failures():
    def command(*paths):
        result = CliRunner().invoke(app, ["import", *paths, "--store", "new/store"])
        return result.exit_code, result.stdout, result.stderr.strip()  # of a progress bar

    restarted_run()
    write("b/metrics.csv", "")
    assert command("a") == (0, "Imported 7 points into 1 run.\n", "")
    code, out, error = command("a", "b")
    assert (code, "up to date: 1 run. 1 failure." in out) == (1, True)
    assert error == f"failed: {Path('b/metrics.csv').resolve()}: it is empty"
    shutil.rmtree("b")
    Path("b").mkdir()
    assert "nothing that runstore imports" in command("b")[2]
