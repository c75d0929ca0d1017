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
