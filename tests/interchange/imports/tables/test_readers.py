import csv
import json
import math
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.interchange.imports.files import SAMPLES, needs_samples, write

CLEAN = "step,epoch,loss,val/acc\n0,0,1234.5,\n1000,1,0.25,1e-05\n"
POINTS = [
    ("epoch", 0, 0),
    ("epoch", 1000, 1),
    ("loss", 0, 1234.5),
    ("loss", 1000, 0.25),
    ("val/acc", 1000, 1e-05),
]
ROWS = [
    {"step": 0, "epoch": 0, "loss": 1234.5, "val": {"acc": None}},
    {"step": 1000, "epoch": 1, "loss": 0.25, "val": {"acc": 1e-05}},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean.csv": CLEAN,
    "crcrlf.csv": CLEAN.replace("\n", "\r\r\n"),
    "old mac.CSV": CLEAN.replace("\n", "\r"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "wide.tsv": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked.csv": CLEAN.encode("utf-16-le"),
    "padded.csv": CLEAN.replace(",", "  ,   "),
    "capitals.csv": CLEAN.replace("step,epoch", "Step,EPOCH"),
    "titled.csv": "Loss per epoch, run 3\nEpoch,10\n,,,\n" + CLEAN.replace("\n0", "\n \n0") + ",,,",
    "excel.csv": "sep=;\n" + SEMICOLONS.replace("\n", ";\n").replace(".", ","),
    "thousands.csv": SEMICOLONS.replace(".", ",").replace("1234", "1.234").replace("1000", "1.000"),
    "spaces.csv": SEMICOLONS.replace("1234.5", "1\xa0234,5"),
    "quoted.csv": CLEAN.replace("1234.5", '"1,234.5"').replace("1000", '"1,000"'),
    "units.csv": CLEAN.replace("\n", "\n,,nats,%\n", 1),
    "appended.csv": "epoch,loss,step\n0,1234.5,0\n" + CLEAN.replace("0,0,1234.5,\n", ""),
    "pandas.csv": "," + CLEAN.replace("\n0", "\n0,0").replace("\n1000", "\n1,1000"),
    "tensors.csv": CLEAN.replace("0.25", "\"tensor(0.25, device='cuda:0')\""),
    "absent.csv": CLEAN.replace(".5,", ".5,N/A"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "percent.csv": SEMICOLONS.replace("0.25", "25 %").replace("1e-05", "0,001%").replace(".", ","),
    "remarks.csv": "# " + CLEAN.replace("\n1000", "\n# again, and, again, and, again\n1000"),
    "one word.csv": "Epoch\n" + CLEAN,
    "aligned.csv": CLEAN.replace(".5,", ".5,-").replace(",", "   "),
    "markdown.csv": CLEAN.replace(",", " | ").replace("\n", "\n--- | --- | --- | ---\n", 1),
    "joined.csv": CLEAN.replace("\n1000", "\n\ufeffStep,epoch,loss,val/acc\n1000"),
    "wrapped.csv": "".join(f'"{line}"\r\n' for line in CLEAN.splitlines()),
    "power cut.csv": CLEAN + "\0" * 4,
    "log.txt": LINES,
    "dumped.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "frame.json": json.dumps({key: {n: ROWS[n][key] for n in (0, 1)} for key in ROWS[0]}),
    "lines.jsonl": "# a run\n" + LINES.replace("\n", "\r\n\r\n"),
    "metrics.json": LINES.replace("0.25", '"0.25"').encode("utf-16"),
    "list.json": json.dumps(ROWS, indent=2)[:-2] + ", // the end\n]",
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
}


def points(store):
    return store.sql("select key, step, value from metrics order by key, step, seq").rows()


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(store, name):
    write(f"logs/{name}", SAVED[name])
    report = store.import_("logs")
    assert (report.notes, report.failures, points(store)) == ([], [], POINTS)


@pytest.mark.parametrize(
    ("content", "cause", "answer", "expected"),
    [
        ("step;a\n1;1,250\n", "'1,250' in line 2.*--decimal", {"decimal": ","}, ("a", 1, 1.25)),
        ("step;a\n1;1.250\n", "'1.250' in line 2.*--decimal", {"decimal": ","}, ("a", 1, 1250)),
        ("step;a\n1;1,250\n", "'1,250' in line 2.*--decimal", {"decimal": "."}, ("a", 1, 1250)),
        (b"step,\xe9\n1,2\n", "line 1.*--encoding", {"encoding": "cp1252"}, ("é", 1, 2)),
        ("step,n\n0.5,3\n", "line 2 has 0.5.*--step", {"step": "N"}, ("step", 3, 0.5)),
    ],
)
def test_doubt_names_the_cause_and_the_flag_that_resolves_it(
    store, content, cause, answer, expected
):
    assert re.search(cause, store.import_(write("a.csv", content)).failures[0])
    assert not len(store.runs())
    assert (store.import_("a.csv", **answer).failures, points(store)) == ([], [expected])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", "step,a\n", "it has no values"),
        ("a.csv", b"\0\1\2\xff" * 9, "it is not text"),
        ("a.csv", "step,a\n1,0,5\n", "line 2 has '5' in column 3"),
        ("a.csv", 'step,a\n1,2\n2,"3\n3,4\n', "a quote in line 3 is never closed"),
        ("a.csv", "step,a,a\n1,2,3\n", "several columns are named 'a'"),
        ("metrics.json", "{oops", "it is not JSON"),
        ("history.json", '{"a": [1], "b": [1, 2]}', "lists differ in length"),
        ("trainer_state.json", "{}", "no log_history"),
        ("events.out.tfevents.1", "this is some other file", "not a TensorBoard event file"),
        ("run-a.wandb", "this is some other file", "not a W&B log"),
        ("mlflow.db", b"SQLite format 3\0" + bytes(range(200)), "SQLite cannot read it"),
        *(
            (name, "version https://git-lfs.github.com/spec/v1\noid sha256:1\n", "Git LFS pointer")
            for name in (
                "a.csv",
                "a.jsonl",
                "trainer_state.json",
                "a.tfevents",
                "run-a.wandb",
                "a.db",
            )
        ),
    ],
)
def test_a_bad_file_is_named_and_does_not_stop_the_others(store, name, content, cause):
    bad = write(f"logs/bad/{name}", content)
    write("logs/good/metrics.csv", CLEAN)
    (failure,) = store.import_("logs").failures
    assert (failure.startswith(f"{bad.resolve()}: "), cause in failure) == (True, True), failure
    assert points(store) == POINTS


def test_other_files_in_a_folder_are_not_runs(store):
    write("package.json", '{"name": "x", "dependencies": {}}')
    write("all_results.json", '{"epoch": 3.0, "loss": 1}')
    write("log.txt", "epoch 1\n2 3\n")
    write("tsconfig.json", "not even JSON")
    write("labels.csv", "file,label\na.png,1\n")
    write(".hidden/metrics.csv", CLEAN)
    write("run/metrics.csv", CLEAN)
    Path("run/again").symlink_to("..")
    report = store.import_(".")
    assert (len(report.runs), report.failures) == (1, [])
    assert ["labels.csv: passed over" in note for note in report.notes] == [True]
    assert "rows count from 0" in store.import_("labels.csv").notes[0]


def test_cells_that_are_no_numbers_are_kept_and_told_of(store):
    text = "epoch,loss,phase\n0,nan,warm\n1,#DIV/0!,warm\n,-inf,test\nmean,2,\n2,3"
    report = store.import_(write("a.csv", text))
    assert repr(points(store)) == repr([("loss", 0, math.nan), ("loss", 1, -math.inf)])
    assert store.sql("select text from texts where key = 'loss'").item() == "#DIV/0!"
    causes = ["middle of line 6", "'#DIV/0!' in line 3", "step before: 1 row", "left out: 1 row"]
    assert all(cause in note for cause, note in zip(causes, report.notes, strict=True))


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ("unit,step,a\nepoch,0,5\nstep,1,6\n", "a"),
        ("epoch,7,b\n0,5,\n1,6,\n", "7"),
        (",a\n0,5\n1,6\n", "a"),
    ],
)
def test_the_header_is_told_from_the_values(store, content, key):
    write("logs/history.csv", content)
    assert (store.import_("logs").notes, points(store)) == ([], [(key, 0, 5), (key, 1, 6)])


def test_json_lines_with_nan_and_broken_lines(store):
    text = '{"iteration": 1, "a": NaN}\n{"iterati{"it\n{"iteration": 3, "a": [1, 2]}\n{"itera'
    report = store.import_(write("metrics.json", text))
    assert repr(points(store)) == repr([("a", 1, math.nan)])
    assert store.run(report.runs[0]).load("a", 3).tolist() == [1, 2]
    assert "middle of line 4" in report.notes[0]
    assert "line 2 is no JSON object" in report.failures[0]


@pytest.mark.parametrize("time", ["1700000000.5", "1700000000500", "2023-11-14T22:13:20.5Z"])
def test_a_column_of_dates_gives_the_times_and_a_duration_is_a_metric(store, time):
    store.import_(write("a.csv", f"Wall time,Step,time\n{time},1,2.5\n"))
    expected = ("time", datetime.fromtimestamp(1_700_000_000.5, UTC))
    assert store.sql("select key, time from metrics").rows() == [expected]


def test_the_config_beside_is_data_and_a_bad_one_costs_only_itself(store):
    write("v/metrics.csv", CLEAN)
    write("v/hparams.yaml", "a: 1\n b: 2")
    report = store.import_("v")
    assert ("hparams.yaml: mapping values" in report.failures[0], points(store)) == (True, POINTS)
    write("v/hparams.yaml", "lr: 1e-3\nx: !!python/object/apply:os.mkdir [made]".encode("utf-16"))
    assert (store.import_("v").runs, points(store)) == (report.runs, POINTS)
    assert store.run(report.runs[0]).config == {"lr": 0.001, "x": ["made"]}
    assert not Path("made").exists()


NUMPY = (
    "!!python/object/apply:numpy.core.multiarray.scalar "
    "[!!python/object/apply:numpy.dtype {args: [f8, false, true]}, !!binary AAAAAAAA4D8=]"
)


def test_an_odd_entry_in_a_config_costs_only_itself(store):
    entries = {
        "number": (NUMPY, 0.5),
        "by_number": (f"{{? {NUMPY} : 1}}", {"0.5": 1}),
        "by_tuple": ("{? !!python/tuple [1, 2] : 3}", {"(1, 2)": 3}),
        "by_object": ("{? !!python/object:a.B {c: 1} : 2}", {"<the key in line 4>": 2}),
        "date": ("2024-13-45", "2024-13-45"),
        "sign": ("=", "="),
        "loop": ("&a !!python/object:a.B {parent: *a}", {"parent": "<cycle>"}),
    }
    write("v/metrics.csv", CLEAN)
    write("v/hparams.yaml", "".join(f"{name}: {text}\n" for name, (text, _) in entries.items()))
    report = store.import_("v")
    expected = {name: value for name, (_, value) in entries.items()}
    assert (report.failures, store.run(report.runs[0]).config) == ([], expected)


def test_a_table_that_gains_rows_and_columns_adds_only_those(store):
    runs = store.import_(write("metrics.csv", "step,loss,epoch\n0,1234.5,0\n")).runs
    report = store.import_(write("metrics.csv", CLEAN))
    assert (report.runs, report.points, points(store)) == (runs, 3, POINTS)


@pytest.mark.parametrize("header", ["epoch,loss,step", "step,epoch,loss"])
def test_a_table_that_is_caught_at_each_byte_ends_as_the_whole_one(store, header):
    text = f"{header}\n10,10,10\n10,0.5,10\n25,25,2.5e1\n"
    for size in range(len(text) + 1):
        store.import_(write("a/metrics.csv", text[:size]))
    whole = store.import_(write("b/metrics.csv", text)).runs[0]
    grown, *others = sorted(set(store.runs()["run_id"]) - {whole})
    query = "select key, step, value from metrics where run_id = ? order by seq, key"
    assert (store.sql(query, [grown]).rows(), others) == (store.sql(query, [whole]).rows(), [])
    assert store.sql("from texts").is_empty()


def test_a_table_that_ends_in_its_first_row_is_taken_for_no_other(store):
    (short,) = store.import_(write("v/metrics.csv", "step,loss\n0,0.5")).runs
    (other,) = store.import_(write("v/metrics.csv", "step,loss\n0,0.75\n")).runs
    (longer,) = store.import_(write("v/metrics.csv", "step,loss\n0,0.755\n")).runs
    found = dict(store.sql("select run_id, value from metrics").rows())
    assert found == {short: 0.5, other: 0.75, longer: 0.755}


def test_tables_that_start_alike_are_told_apart_and_a_moved_one_is_known(store):
    for seed in "ab":
        write(f"old/{seed}/version_0/metrics.csv", CLEAN)
    runs = store.import_("old").runs
    assert sorted(store.runs()["name"]) == ["a/version_0", "b/version_0"]
    write("old/a/version_0/metrics.csv", CLEAN.replace("0.25", "0.5"))  # trained again
    assert (len(store.import_("old").runs), len(store.runs())) == (1, 3)
    shutil.move("old", "new")
    report = store.import_("new")
    assert (report.runs, len(runs), len(report.unchanged), len(store.runs())) == ([], 2, 2, 3)


@pytest.mark.parametrize("name", ["points.csv", "points.jsonl"])
def test_our_own_export_is_not_misread_as_metrics_named_value_and_seq(run, store, name):
    run.log({"loss": 0.5})
    store.export(name)
    report = store.import_(name)
    assert report.runs == []
    assert "use push or pull" in report.failures[0]


def test_overlapping_trainer_states_give_each_point_once(store):
    def state(folder, losses):
        history = [{"step": n, "loss": loss} for n, loss in enumerate(losses)]
        write(f"out/{folder}/trainer_state.json", json.dumps({"log_history": history}))

    state("checkpoint-9", [5, 4])
    (run,) = store.import_("out/checkpoint-9").runs
    state("checkpoint-10", [5, 4, 3])
    state(".", [5, 4, 3, 2])
    shutil.rmtree("out/checkpoint-9")
    assert store.import_("out").runs == [run]
    assert store.metrics()["value"].to_list() == [5, 4, 3, 2]
    state("checkpoint-2", [5, 7])
    assert "a run of its own" in store.import_("out").notes[0]
    assert (len(store.runs()), store.import_("out").runs) == (2, [])


@needs_samples
@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("lightning_csv/pinn-step-epoch/metrics.csv", "step"),
        ("lightning_csv/gan-nan/metrics.csv", "step"),
        ("keras_csv/crcrlf/training_log.csv", "epoch"),
        ("detectron2/medical-waste/metrics.json", "iteration"),
        ("hf_trainer/roberta-eval/checkpoint-8610/trainer_state.json", "step"),
    ],
)
def test_real_files_read_as_the_standard_library_reads_them(store, name, axis):
    text = (SAMPLES / name).read_text()
    if name.endswith(".csv"):
        rows = list(csv.DictReader(text.splitlines()))
    elif axis == "iteration":
        rows = list(map(json.loads, text.splitlines()))
    else:
        rows = json.loads(text)["log_history"]
    cells = ((key, row[axis], cell) for row in rows for key, cell in row.items() if key != axis)
    expected = [(key, int(step), float(cell)) for key, step, cell in cells if cell != ""]
    report = store.import_(SAMPLES.joinpath(*name.split("/")[:2]))
    assert (len(report.runs), report.notes, report.failures) == (1, [], [])
    assert sorted(map(repr, points(store))) == sorted(map(repr, expected))
