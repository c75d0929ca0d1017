import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.interchange.imports.files import event, event_file, scalar, summary, write
from tests.interchange.imports.logs import LOGS, lines, ray_row, shape, write_logs

SHAPES = {
    "dvclive": {
        "dvclive": {
            "train/loss": [(0, 0.9), (1, 0.7)],
            "eval/loss": [(0, 1.1), (1, 0.8)],
            "best": [(1, 3)],
        }
    },
    "sacred": {"sacred": {"loss": [(10, 0.9), (20, 0.6)]}},
    "mmengine": {"mmengine": {"loss": [(50, 1.5)], "accuracy/top1": [(1, 40)]}},
    "sb3": {
        "sb3": {
            "rollout/ep_rew_mean": [(512, 10.5), (1024, 14)],
            "monitor/r": [(10, 1), (30, 2), (60, 3)],
            "monitor/l": [(10, 10), (30, 20), (60, 30)],
        }
    },
    "spinningup": {"spinningup": {"AverageEpRet": [(0, -10.5), (1, -8.25)]}},
    "ray": {"ray": {"loss": [(1, 0.25), (2, 0.5)]}},
    "timm": {"timm": {"train_loss": [(0, 2), (1, 1)]}},
    "fastai": {
        "fastai": {"train_loss": [(0, 3), (1, 2), (2, 1)], "time": [(0, 5), (1, 65), (2, 3600)]}
    },
    "chart": {"red": {"loss": [(0, 2), (1, 1)]}, "blue": {"loss": [(0, 3)]}},
    "runs": {"red": {"acc": [(0, 0.7)]}, "blue": {"acc": [(0, 0.8)]}},
    "downloads": {"base": {"loss": [(1, 2)], "acc": [(1, 0.5)]}},
    "pair": {"pair log": {"train/loss": [(0, 2), (1, 1)], "val/loss": [(1, 3)]}},
    "spaces": {"spaces": {"lr": [(0, 0.5)], "my_loss/a": [(0, 1)], "my_loss/b": [(0, 2)]}},
}
CONFIGS = {
    "dvclive": {"batch": 4},
    "sacred": {"betas": [1, 2]},
    "mmengine": {"model": {"depth": 50, "sizes": [1, 2], "made": "open('made', 'w')"}},
    "spinningup": {"exp_name": "ppo"},
    "ray": {"lr": 0.1},
    "runs": {"lr": 0.1},
}


@pytest.mark.parametrize("tool", SHAPES)
def test_one_training_is_one_run_and_stays_so_when_it_is_moved(store, tool):
    write_logs(tool)
    report = store.import_("logs")
    assert (report.failures, shape(store)) == ([], SHAPES[tool])
    assert store.run(report.runs[0]).config == CONFIGS.get(tool, {})
    assert len(report.notes) == (tool in ("fastai", "runs"))
    shutil.move("logs", "moved/logs")
    assert store.import_("moved").unchanged == sorted(report.runs)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "path", ["dvclive/metrics.json", "dvclive/plots/metrics/eval", "ray/progress.csv"]
)
def test_one_file_of_a_tool_brings_its_whole_run(store, path):
    write_logs(tool := path.split("/")[0])
    runs = store.import_(f"logs/{path}").runs
    assert (shape(store), store.import_("logs").unchanged) == (SHAPES[tool], runs)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("chart/export.csv", "\n", ",\n"),
        ("runs/export.csv", '"State","Notes"', '"STATE","NOTES"'),
        ("sb3/0.monitor.csv", "r,l,t", "R,L,T"),
        ("sb3/1.monitor.csv", "#", "sep=,\n#"),
        ("sb3/progress.csv", "time/total_timesteps", "Time/Total Timesteps"),
        ("sacred/metrics.json", "[10, 20]", '["10", "20"]'),
    ],
)
def test_a_tools_file_that_was_saved_again_gives_the_same_runs(store, path, old, new):
    tool, name = path.split("/")
    write_logs(tool)
    assert old in LOGS[tool][name]
    write(f"logs/{path}", LOGS[tool][name].replace(old, new))
    report = store.import_("logs")
    assert (report.failures, shape(store)) == ([], SHAPES[tool])
    assert store.run(report.runs[0]).config == CONFIGS.get(tool, {})


def test_a_run_in_several_files_grows_by_rows_files_and_results(store):
    write("logs/dvclive/plots/metrics/train/loss.tsv", "step\tloss\n0\t0.")
    write("logs/dvclive/metrics.json", '{"step": 0, "best": 2}')
    runs = store.import_("logs").runs
    write_logs("dvclive")
    assert (store.import_("logs").runs, shape(store)) == (runs, SHAPES["dvclive"])
    assert store.import_("logs").unchanged == runs


def test_a_folder_that_is_trained_into_again_gives_another_run(store):
    write_logs("dvclive")
    store.import_("logs")
    write("logs/dvclive/plots/metrics/train/loss.tsv", "step\tloss\n0\t5\n")
    store.import_("logs")
    assert sorted(store.metrics("train/loss")["value"]) == [0.7, 0.9, 5]
    assert len(store.runs()) == 2


def test_a_run_of_sacred_from_its_start_to_its_failure(store):
    def state():
        query = "select status, run_group, started_at, ended_at, step from runs"
        return store.import_("logs").failures, store.sql(query).rows()

    details = {"experiment": {"name": "digits"}, "start_time": "2024-05-01T08:00:00"}
    write("logs/secret", "not the run's")
    write_logs("sacred")
    for name, content in [("metrics.json", "{}"), ("cout.txt", "Hi\n"), ("model.pt", "weights")]:
        write(f"logs/sacred/{name}", content)
    write("logs/sacred/run.json", json.dumps(details | {"status": "RUNNING"}))
    began, ended = (datetime(2024, 5, 1, hour, tzinfo=UTC) for hour in (8, 10))
    assert state()[1][0][:3] == ("crashed", "digits", began)
    write_logs("sacred")
    details |= {"status": "FAILED", "stop_time": "2024-05-01T10:00:00", "fail_trace": ["a\n", "B"]}
    write("logs/sacred/run.json", json.dumps(details | {"artifacts": ["model.pt", "../secret"]}))
    assert state() == ([], [("failed", "digits", began, ended, 20)])
    assert sorted(store.sql("select path from files")["path"]) == ["cout.txt", "model.pt"]


@pytest.mark.parametrize("metrics", [None, "{}", LOGS["sacred"]["metrics.json"]])
def test_the_curves_in_sacreds_info_are_read_unless_its_metrics_have_some(store, metrics):
    info = {"won": [0.5, 1], "won_T": [40, 90], "ret": [3], "ret_T": [40], "sizes": [1, 2, 3]}
    write("logs/sacred/info.json", json.dumps(info))
    write("logs/sacred/run.json", '{"status": "COMPLETED"}')
    if metrics:
        write("logs/sacred/metrics.json", metrics)
    report = store.import_("logs")
    own = {"sacred": {"won": [(40, 0.5), (90, 1)], "ret": [(40, 3)]}}
    expected = own if metrics in (None, "{}") else SHAPES["sacred"]
    assert (report.failures, report.notes, shape(store)) == ([], [], expected)
    assert store.import_("logs").unchanged == report.runs


def test_mmengines_times_of_validation_have_curves_of_their_own(store):
    rows = [{"loss": 1, "step": 69}, {"top1": 40, "step": 1}]
    write("a/scalars.json", lines(*(row | {"time": 2, "data_time": 1} for row in rows)))
    store.import_("a")
    curves = shape(store)["a"]
    assert [curves[key] for key in ("time", "val/time", "top1")] == [[(69, 2)], [(1, 2)], [(1, 40)]]


@pytest.mark.parametrize(("second", "status"), [(1, "finished"), (2, "failed")])
def test_a_trial_of_ray_has_failed_unless_it_went_on_after_its_error(store, second, status):
    write("sweep/a/result.json", lines(ray_row(1), ray_row(2)))
    write("sweep/a/error.txt", f"Failure # 1 (occurred at 2024-05-01_09-00-0{second})\nOops\n")
    store.import_("sweep")
    assert store.sql("select status, run_group from runs").rows() == [(status, "sweep")]


def test_the_event_files_of_a_trial_are_a_run_only_if_the_script_wrote_them(store):
    write("a/result.json", lines(ray_row(1)))
    hparams = event(1, 0, summary("_hparams_/experiment", b"", "hparams"))
    event_file("a", 0, [scalar(1, 1, 0.25, "ray/tune/loss"), hparams])
    assert len(store.import_("a", dry_run=True).runs) == 1
    event_file("a", 5, [scalar(6, 1, 3, "own")])
    assert len(store.import_("a", dry_run=True).runs) == 2


def test_the_downloads_from_wandb_in_a_folder_join_by_the_names_of_the_runs(store):
    chart = LOGS["chart"]["export.csv"]
    for number, content in enumerate([chart, chart, LOGS["runs"]["export.csv"]]):
        write(f"logs/wandb_export_{number}.csv", content)
    store.import_("logs")
    assert shape(store) == {
        "red": {"loss": [(0, 2), (1, 1)], "acc": [(1, 0.7)]},
        "blue": {"loss": [(0, 3)], "acc": [(0, 0.8)]},
    }
    query = "select status, tags, notes, epoch(ended_at - started_at) from runs order by name"
    assert store.sql(query).rows() == [("failed", [], "Hm", 5), ("finished", ["a", "b"], None, 60)]
    write("logs/wandb_export_3.csv", chart.replace('"3"', '"4"'))
    assert "a run of their own" in store.import_("logs").notes[-1]
    assert (len(store.runs()), sorted(store.metrics("loss")["value"])) == (3, [1, 2, 3, 4])


def test_a_chart_of_a_group_against_time_keeps_its_bounds_and_its_own_steps(store):
    header = "Relative Time (Process),g - _step,g - loss,g - loss__MIN,g - loss__MAX,Remark"
    (note,) = store.import_(write("a.csv", f"{header}\n0.5,10,2,1,3,good\n")).notes
    assert "'Remark' is left out" in note
    assert shape(store) == {"g": {"loss": [(10, 2)], "loss/min": [(10, 1)], "loss/max": [(10, 3)]}}


def test_a_download_whose_times_are_spoilt_still_has_its_values_under_its_key(store):
    report = store.import_(write("run-a-tag-loss.csv", "Wall time,Step,Value\n17,1,2\n"))
    assert (report.failures, shape(store)["a"]["loss"]) == ([], [(1, 2)])


def test_a_log_of_a_pair_that_is_there_in_two_formats_is_read_once(store):
    write_logs("pair")
    write("logs/pair/val_log.jsonl", lines({"epoch": 1, "loss": 3}))
    assert (store.import_("logs").notes, shape(store)) == ([], SHAPES["pair"])


def test_files_that_only_have_the_name_of_a_tools_log_are_not_taken_for_it(store):
    write("logs/notes/progress.txt", "We are nearly done.\n")
    write("logs/a/progress.csv", "step,loss\n0,1\n")
    write("logs/a/train.csv", "step,loss\n0,2\n")
    for hour in (3, 4):
        write(f"logs/b/20240501_0{hour}0000.json", lines({"step": 0, "loss": hour}) * 2)
    report = store.import_("logs")
    assert (report.failures, report.notes) == ([], [])
    assert [run["loss"][0][1] for _, run in sorted(shape(store).items())] == [1, 2, 3, 4]
