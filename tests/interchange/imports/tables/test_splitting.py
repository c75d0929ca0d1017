import pytest

from tests.interchange.imports.files import write
from tests.interchange.imports.logs import lines, shape

FIRST, SECOND = [(0, 5), (1, 4)], [(0, 7), (1, 6)]
BOTH = {"a": {"loss": FIRST + SECOND}}
AGAIN = "epoch,loss\n0,5\n1,4\n0,7\n1,6\n"


def long(column, value="loss", names="xy"):
    rows = zip(names[0] * 2 + names[1] * 2, FIRST + SECOND, strict=True)
    return f"{column},epoch,{value}\n" + "".join(f"{n},{step},{v}\n" for n, (step, v) in rows)


@pytest.mark.parametrize(
    ("content", "options", "note", "expected"),
    [
        (long("run"), {}, "a run for each", {"x": {"loss": FIRST}, "y": {"loss": SECOND}}),
        (long("phase"), {}, None, {"a": {"x/loss": FIRST, "y/loss": SECOND}}),
        (long("metric", "value"), {}, "a key for each", {"a": {"x": FIRST, "y": SECOND}}),
        (long("optimizer"), {}, "--run-column 'optimizer'", BOTH),
        (
            long("optimizer"),
            {"run_columns": "Optimizer"},
            None,
            {"a optimizer=x": {"loss": FIRST}, "a optimizer=y": {"loss": SECOND}},
        ),
        (AGAIN, {}, "again in line 4", {"a": {"loss": FIRST}, "a 2": {"loss": SECOND}}),
        (AGAIN, {"restarts": "keep"}, None, BOTH),
        (AGAIN, {"restarts": "continue"}, None, {"a": {"loss": [*FIRST, (2, 7), (3, 6)]}}),
        ("step,b\n0,1\n1,1\n2,1\n1,2\n", {}, None, {"a": {"b": [(0, 1), (1, 1), (2, 1), (1, 2)]}}),
        ("num_updates,b\n5,1\n9,2\n", {}, "step is 'num_updates'", {"a": {"b": [(5, 1), (9, 2)]}}),
        ("Epoch #,b\n1,1\n2,2\n", {}, "step is 'Epoch #'", {"a": {"b": [(1, 1), (2, 2)]}}),
        ("Epoch,b\n1/2,5\nEpoch 2/2,4\n", {}, None, {"a": {"b": [(1, 5), (2, 4)]}}),
        ('step,b,c\n1,[0.5],[1]\n2,[4],"[1, 2]"\n', {}, None, {"a": {"b": [(1, 0.5), (2, 4)]}}),
        (
            "Episode,Steps\n1,12\n2,40\n3,18\n",
            {},
            "step is 'Episode'",
            {"a": {"Steps": [(1, 12), (2, 40), (3, 18)]}},
        ),
        (
            "episode,step\n1,12\n2,40\n3,12\n",
            {},
            "'step' does not go up",
            {"a": {"step": [(1, 12), (2, 40), (3, 12)]}},
        ),
        (
            "episode,step\n1,12\n2,40\n3,18\n",
            {"step": "step"},
            None,
            {"a": {"episode": [(12, 1), (40, 2), (18, 3)]}},
        ),
        (
            "model,epoch,b\nx,9,1\ny,4,2\n",
            {},
            "a run for each value of 'model'",
            {"a model=x": {"b": [(9, 1)]}, "a model=y": {"b": [(4, 2)]}},
        ),
        ("model,epoch,b\nm1.pt,1,5\nm2.pt,2,4\n", {}, None, {"a": {"b": [(1, 5), (2, 4)]}}),
        (
            "round,client,b\n1,0,1\n1,1,2\n2,0,3\n2,1,4\n",
            {"run_columns": "client"},
            "step is 'round'",
            {"a client=0": {"b": [(1, 1), (2, 3)]}, "a client=1": {"b": [(1, 2), (2, 4)]}},
        ),
        (
            "model,lr,acc\nx,1,2\ny,3,4\n",
            {"run_columns": ["model"], "config_columns": ["lr"]},
            None,
            {"model=x": {"acc": [(0, 2)]}, "model=y": {"acc": [(0, 4)]}},
        ),
    ],
)
def test_the_runs_and_keys_in_one_table(store, content, options, note, expected):
    write("logs/a.csv", content)
    report = store.import_("logs", **options)
    assert (report.failures, shape(store)) == ([], expected)
    assert [note in each for each in report.notes] == [True] * bool(note)
    assert store.import_("logs", **options).unchanged == sorted(report.runs)


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("model,acc\nx,2\ny,4\n", "--run-column 'model'"),
        ("model,epoch,acc\nx,1,2\ny,5,4\n", "--run-column 'model'"),
        ("net,size,acc\nx,1,.1\nx,2,.2\ny,1,.3\n", "--run-column 'net' --run-column 'size' makes"),
        (
            "epoch,batch,b\n0,0,9\n0,1,8\n1,0,7\n1,1,6\n",
            "--step 'batch' --restarts continue",
        ),
        ("epoch,updates,b\n0,1,9\n0,2,8\n1,3,7\n", "--step 'updates'"),
        ("epoch,step,b\n0,0,9\n0,1,8\n1,0,7\n1,1,6\n", "--restarts continue"),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(store, content, advice):
    report = store.import_(write("a.csv", content), dry_run=True)
    assert (len(report.runs), [advice in note for note in report.notes]) == (1, [True])


def test_what_tells_the_runs_apart_is_their_config_and_a_run_that_is_appended_is_added(store):
    rows = [{"seed": seed, "net": f"n{seed}", "step": 0, "loss": seed / 2} for seed in (1, 1, 2, 2)]
    rows = [row | {"step": n % 2} for n, row in enumerate(rows)]
    runs = store.import_(write("a.jsonl", lines(*rows))).runs
    assert [store.run(run).config for run in runs] == [{"seed": n, "net": f"n{n}"} for n in (1, 2)]
    report = store.import_(write("a.jsonl", lines(*rows, rows[0] | {"seed": 3})))
    assert (report.points, len(report.runs), report.unchanged) == (1, 1, sorted(runs))


@pytest.mark.parametrize(
    ("last", "kept"),
    [
        ("Total,9\n", []),
        ("Mean:,0.33\nstd,0.153\n", []),
        ("mean,0.9\n", ["mean"]),
        ("mean,0.33\nw,1\n", ["mean", "w"]),
    ],
)
@pytest.mark.parametrize("column", ["name", "run"])
def test_rows_that_sum_up_a_table_of_runs_are_no_runs(store, column, last, kept):
    path = write("a.csv", f"{column},acc\nx,0.2\ny,0.3\nz,0.5\n{last}")
    report = store.import_(path, run_columns=column)
    assert set(shape(store)) == {"x", "y", "z", *kept}
    assert ("of totals or averages, from line 5" in report.notes[0]) == (not kept)


def test_the_many_samples_of_a_data_set_do_not_become_runs_unasked(store):
    rows = "".join(f"{n}.png,1,0.5\n" for n in range(101))
    report = store.import_(write("a.csv", f"name,epoch,score\n{rows}"), dry_run=True)
    assert (len(report.runs), ["--run-column 'name'" in n for n in report.notes]) == (1, [True])


def test_true_and_false_stay_so_in_a_config(store):
    path = write("a.csv", "run,clip,acc\nx,true,1\ny,False,2\n")
    runs = store.import_(path, run_columns="run").runs
    assert sorted(repr(store.run(run).config["clip"]) for run in runs) == ["False", "True"]


def test_a_table_with_no_header_is_told_so(store):
    (failure,) = store.import_(write("a.csv", "1,0.9,0.5\n2,0.8,0.6\n")).failures
    assert "no row names the columns" in failure


def test_a_step_that_is_caught_half_written_is_no_restart(store):
    (run,) = store.import_(write("a.csv", "loss,step\n3,10\n2,20\n1,3")).runs
    assert store.import_(write("a.csv", "loss,step\n3,10\n2,20\n1,30\n")).runs == [run]
    assert shape(store) == {"a": {"loss": [(10, 3), (20, 2), (30, 1)]}}


def test_a_flag_that_comes_too_late_doubles_nothing_and_says_what_to_remove(store):
    (run,) = store.import_(write("a.csv", long("optimizer"))).runs
    report = store.import_("a.csv", run_columns="optimizer")
    assert (f"`runstore rm {run}`" in report.notes[0], shape(store)) == (True, BOTH)


def test_a_column_that_does_not_count_is_no_step(store):
    write("logs/shoes.csv", "steps,size\n900,40\n300,41\n200,42\n")
    write("logs/settings.json", '{"warmup_steps": 5, oops')
    (failure,) = store.import_("logs").failures
    assert "nothing that runstore imports" in failure


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"run_columns": "optimiser"}, "no column 'optimiser'"),
        ({"config_columns": "loss"}, "'loss' changes within a run"),
    ],
)
def test_a_flag_that_does_not_fit_the_table_fails(store, options, cause):
    report = store.import_(write("a.csv", long("optimizer")), **options)
    assert (cause in report.failures[0], report.runs) == (True, [])
