import sqlite3
from contextlib import closing
from pathlib import Path

from tests.interchange.imports.files import write
from tests.support import curve

META = "run_uuid: 00123\nstart_time: 1700000000000\nend_time: null\nstatus: 4\n"


def test_an_old_folder_with_bad_lines(store):
    write("mlruns/0/meta.yaml", "name: old")
    write("mlruns/0/00123/meta.yaml", META)
    write("mlruns/0/00123/metrics/val/loss", "1700000001000 1\noops\n1700000002000 2 7 set 1a\n17")
    report = store.import_("mlruns")
    assert curve("val/loss", "00123") == [(0, 1), (7, 2)]
    assert store.sql("select project, status from runs").rows() == [("old", "failed")]
    assert "line 2 is no time, value and step" in report.failures[0]
    assert "middle of a line" in report.notes[0]


def test_a_damaged_run_does_not_stop_the_others(store):
    for run, meta in (("a", ""), ("b", META)):
        for name, content in {"meta.yaml": meta, "metrics/x": "1 2 3\n", "params/p": "1"}.items():
            write(f"mlruns/0/{run}/{name}", content)
    report = store.import_("mlruns")
    assert (report.runs, "is empty or damaged" in report.failures[0]) == (["00123"], True)


def test_logged_models_and_traces_are_told_of(store):
    write("mlruns/0/meta.yaml", "experiment_id: '0'")
    write("mlruns/0/00123/meta.yaml", META)
    write("mlruns/0/models/m-1/meta.yaml", "model_id: m-1")
    write("mlruns/0/models/m-1/artifacts/metrics.csv", "step,a\n1,2\n")
    for trace in "ab":
        write(f"mlruns/0/traces/{trace}/trace_info.yaml", "")
    with closing(sqlite3.connect("mlflow.db")) as database:
        for table in ("experiments", "metrics", "params", "tags", "logged_models", "trace_info"):
            database.execute(f"create table {table} (id)")
        database.executescript(
            "create table runs (start_time, run_uuid); insert into logged_models values (1), (2)"
        )
    report = store.import_(["mlruns", "mlflow.db"])
    notes = [note.partition("left out: ")[2] for note in report.notes]
    assert (report.runs, notes) == (["00123"], ["1 logged model", "2 traces", "2 logged models"])


def test_an_artifact_that_is_saved_again_at_the_same_size_is_imported_again(store):
    write("mlruns/0/00123/meta.yaml", META)
    for content, runs in (("old", ["00123"]), ("new", ["00123"]), ("new", [])):
        write("mlruns/0/00123/artifacts/model.pt", content)
        assert store.import_("mlruns").runs == runs
        store.run("00123").export_file("model.pt", "out.pt")
        assert Path("out.pt").read_text() == content
