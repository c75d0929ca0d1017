import argparse
import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from absl import flags
from matplotlib.figure import Figure

from runstore import RunstoreWarning
from runstore.compat import wandb
from runstore.compat.tensorboard import SummaryWriter
from tests.support import calls_in, curve, ours

PIXELS = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)
WANDB = "from runstore.compat import wandb"


def labels(store):
    return store.sql("select run_id, project, name, run_group, tags, notes from runs").rows()


def test_arguments_come_before_settings_and_those_before_variables(store, monkeypatch):
    for name, value in {"PROJECT": "p", "NAME": "x", "RUN_ID": "r", "TAGS": "a,b"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("WANDB_RUN_GROUP", "x")
    settings = wandb.Settings(run_group="g", run_name="y", start_method="fork")
    run = wandb.init(name="n", notes="why", job_type="train", entity="e", settings=settings)
    assert labels(store) == [("r", "p", "n", "g", ["a", "b", "train"], "why")]
    assert (wandb.run, run.tags, run.path) == (run, ("a", "b"), "e/p/r")


def test_values_that_are_not_committed_survive_a_kill_and_a_resume_goes_on_after_them(spawn):
    job = spawn()
    job(f"{WANDB}; wandb.init(id='r', config={{'lr': 1}}, tags=['t'])")
    job("wandb.log({'a': 0}); wandb.log({'a': 1}, commit=False); wandb.log({'b': 2}, step=5)")
    job.kill()
    run = wandb.init(id="r", resume="must", job_type="more")
    assert (run.resumed, run.step, run.config.lr, run.tags) == (True, 6, 1, ("t",))
    assert dict(run.summary) == {"a": 1, "b": 2}
    wandb.log({"a": 6})
    assert (curve("a"), curve("b")) == ([(0, 0), (1, 1), (6, 6)], [(5, 2)])


def test_a_step_that_goes_back_is_kept_and_leaves_the_count_alone():
    wandb.init(id="r")
    wandb.log({"a": 1}, step=10)
    wandb.log({"a": 2}, step=3, commit=True)
    wandb.log({"a": 3})
    assert (sorted(curve("a")), wandb.run.step) == ([(3, 2), (10, 1), (10, 3)], 11)


def test_a_resume_of_an_empty_run_starts_at_0_and_resume_from_rewinds():
    wandb.init(id="r").finish()
    with wandb.init(id="r", resume="allow") as run:
        for value in range(4):
            run.log({"a": value})
    wandb.init(resume_from="r?_step=1").log({"a": 9})
    assert curve("a") == [(0, 0), (1, 1), (2, 9)]


def test_must_and_never_raise_and_a_reused_id_without_resume_warns():
    with pytest.raises(KeyError, match="no run 'r'"):
        wandb.init(id="r", resume="must")
    wandb.init(id="r").finish()
    with pytest.raises(FileExistsError):
        wandb.init(id="r", resume="never")
    with pytest.warns(RunstoreWarning, match="resume is not set"):
        assert not wandb.init(id="r").resumed


def test_auto_resumes_only_a_run_that_did_not_finish():
    first = wandb.init(resume=True)
    wandb.join(exit_code=1)
    assert wandb.init(resume="auto").id == first.id
    wandb.finish()
    assert wandb.init(resume="auto").id != first.id


@pytest.mark.slow
def test_ids_that_only_wandb_allows_lead_to_runs_of_their_own(store):
    for project, run_id in [("p", "r"), ("q", "r"), ("p", "a b"), ("p", "a=b"), (None, "r")] * 2:
        with wandb.init(project=project, id=run_id, resume="allow") as run:
            assert run.id == run_id
    assert sorted(store.runs()["attempts"]) == [2, 2, 2, 4]


def test_reinit_returns_finishes_or_adds_to_the_open_run(store):
    first = wandb.init(id="first")
    with pytest.warns(RunstoreWarning, match="returns the open run"):
        assert wandb.init(reinit=False) is first
    wandb.init(id="beside", reinit="create_new")
    assert (wandb.run, store.run("first").status) == (first, "running")
    wandb.init(id="last", reinit=True)
    assert store.runs()["status"].to_list() == ["finished", "finished", "running"]
    with pytest.raises(RuntimeError, match="is finished"):
        first.log({"a": 1})


def test_calls_before_init_say_so_and_names_imported_before_it_work_after_it():
    log, config = wandb.log, wandb.config
    with pytest.raises(wandb.Error, match=r"call wandb.init\(\) before wandb.log"):
        log({"a": 1})
    wandb.init(id="r", config={"lr": 1})
    log({"a": config.lr})
    assert curve("a") == [(0, 1)]


def test_a_disabled_run_takes_all_calls_and_writes_nothing(root, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    Path("a.txt").write_text("a")
    with wandb.init(id="r", resume="must", config={"lr": 1}) as run:
        wandb.log({"a": 1, "i": wandb.Image(PIXELS)})
        wandb.summary["best"] = 2
        wandb.save("a.txt")
        wandb.log_artifact("a.txt")
        assert (wandb.config.lr, run.summary["a"], run.summary.best) == (1, 1, 2)
    assert not list(root.iterdir())


def test_config_takes_attributes_namespaces_flags_files_and_assignment(store):
    Path("config-defaults.yaml").write_text("epochs:\n  desc: How many\n  value: 3\n")
    values = flags.FlagValues()
    flags.DEFINE_integer("depth", 2, "", flag_values=values)
    values(["script"])
    wandb.init(id="r", config={"lr": 1, "out": "x"}, config_exclude_keys=["out"])
    wandb.config.lr = 2
    wandb.config.update(argparse.Namespace(seed=0), allow_val_change=True)
    wandb.config.update(values)
    wandb.config.setdefaults({"lr": 3, "wide": True})
    wandb.config = {"assigned": 1}
    copy.deepcopy(wandb.config).lr = 4
    expected = {"epochs": 3, "lr": 2, "seed": 0, "depth": 2, "wide": True, "assigned": 1}
    assert store.run("r").config == dict(wandb.config) == expected


def test_the_summary_never_bends_a_curve_after_a_resume_either(store):
    for attempt in (1, 2):
        with wandb.init(id="r", resume="allow") as run:
            if attempt == 1:
                run.log({"loss": 5, "val": {"acc": 1}})
            run.summary.update({"loss": attempt, "best": attempt})
    assert curve("loss") == [(0, 5)]
    assert curve("summary/loss") == curve("summary/best") == [(0, 2)]
    assert dict(run.summary) == {"loss": 2, "val/acc": 1, "best": 2}
    assert (run.summary["val"], store.run("r").status) == ({"acc": 1}, "finished")


def test_define_metric_repeats_the_step_metric_and_shapes_the_summary():
    wandb.init(id="r")
    wandb.define_metric("val/*", step_metric=wandb.define_metric("epoch"), summary="max,mean")
    for values in ({"epoch": 7}, {"val/acc": 3}, {"val/acc": 1, "epoch": 8}, {"other": 0}):
        wandb.log(values)
    assert curve("epoch") == [(0, 7), (1, 7), (2, 8)]
    assert wandb.summary["val/acc"] == {"max": 3, "mean": 2}


def test_a_step_metric_that_comes_later_in_its_step_is_not_also_repeated():
    wandb.init(id="r")
    wandb.define_metric("*", step_metric="epoch")
    for epoch in (5, 6):
        wandb.log({"acc": 0}, commit=False)
        wandb.log({"epoch": epoch})
    for step, key, value in ((10, "acc", 0), (10, "epoch", 7), (20, "acc", 0), (30, "epoch", 8)):
        wandb.log({key: value}, step=step)
    for step, key, value in ((40, "acc", 0), (35, "acc", 0), (35, "epoch", 9), (50, "acc", 0)):
        wandb.log({key: value}, step=step)
    wandb.finish()
    assert curve("epoch") == [(0, 5), (1, 6), (10, 7), (20, 7), (30, 8), (35, 9), (40, 9), (50, 9)]


def test_the_summary_has_the_last_step_for_a_script_to_resume_from():
    assert wandb.init(id="r").summary.get("_step") is None
    wandb.log({"a": 1}, step=7)
    wandb.finish()
    with wandb.init(id="r", resume="must") as run:
        assert run.summary["_step"] == 7
    assert run.summary["_step"] == 7


def test_settings_may_have_the_names_of_a_dicts_methods():
    config = wandb.init(config={"pop": 10, "values": [1]}).config
    assert (config.pop, config.values, config.setdefault("lr", 2)) == (10, [1], 2)


def test_api_keys_stay_out_of_labels_and_the_summary(store, monkeypatch):
    keys = [f"{n}-0123456789abcdef" for n in range(4)]
    monkeypatch.setattr("sys.argv", ["a.py", "--wandb-key", keys[0], f"comet.api_key={keys[1]}"])
    text = " ".join(keys[:3])
    run = wandb.init(notes=text, tags=[text], config={"command": text, "api_key": keys[2]})
    run.name = run.notes = text
    run.tags += (f"again {text}",)
    run.summary["other_api_key"] = keys[3]
    assert store.runs()["name"].item() == "<hidden> <hidden> <hidden>"
    assert "0123456789abcdef" not in "".join(store.sql("select payload from events")["payload"])


def test_what_has_no_kind_of_its_own_is_kept_as_text(store):
    wandb.init(id="r")
    with pytest.warns(RunstoreWarning, match="kept only as text") as caught:
        wandb.log({"names": ["a", None], "path": Path("p"), "loss": np.float32(1)})
    wandb.log({"path": Path("q")})
    assert len(ours(caught)) == 2
    assert store.run("r").results() == {"names": '["a", null]', "path": '"q"', "loss": 1}


@pytest.mark.parametrize(
    "data", [PIXELS, PIXELS / 255, PIXELS / 127.5 - 1, PIXELS * 1.0, PIXELS.transpose(2, 0, 1)]
)
def test_images_in_each_usual_range_give_the_same_pixels(data):
    assert np.array_equal(wandb.Image(data).image, PIXELS)


def test_media_is_stored_with_all_that_comes_with_it(store):
    Path("a.mp4").write_bytes(b"video")
    PIL.Image.fromarray(PIXELS).save("a.gif", append_images=[PIL.Image.fromarray(255 - PIXELS)])
    masks = {"truth": {"mask_data": np.eye(4, 5), "class_labels": {1: "cat"}}}
    table = wandb.Table(columns=["n", "picture"], data=[[1, wandb.Image(PIXELS)]])
    table.add_column("where", [Path("p")])
    wandb.init(id="r").log(
        {
            "grid": [wandb.Image(PIXELS, caption="a"), wandb.Image(PIXELS, caption="b")],
            "masked": wandb.Image(PIXELS, masks=masks),
            "sounds": [wandb.Audio(np.zeros(8), 8000), wandb.Audio(np.ones(4), 8000)],
            "clip": wandb.Video(np.zeros((2, 6, 3, 4, 5), np.uint8), fps=2),
            "gif": wandb.Video("a.gif"),
            "../movie": wandb.Video("a.mp4"),
            "cloud": wandb.Object3D(np.array([[0, 0, 0, 255.0, 128, 0], [1, 1, 1, 0, 0, 0]])),
            "density": wandb.Histogram(np_histogram=([0.25, 0.75], [0, 1, 2])),
            "table": wandb.plot.line(table, "n", "n"),
        }
    )
    found = store.run("r").results()
    assert (found["grid"].size, found["grid"].info["caption"]) == ((12, 4), "a\nb")
    assert np.array_equal(found["masked/masks/truth"], np.eye(4, 5))
    assert found["masked/masks/truth/labels"] == '{"1": "cat"}'
    assert found["sounds/1"].samples.tolist() == [1] * 4
    assert (len(found["clip"].frames), found["clip"].fps, len(found["gif"].frames)) == (6, 2, 2)
    assert found["cloud"].colors.tolist() == [[255, 128, 0], [0, 0, 0]]
    assert found["density"]["counts"].tolist() == [0.25, 0.75]
    assert found["table"].rows == [[1, "table/picture/0", "p"]]
    assert np.array_equal(found["table/picture/0"], PIXELS)
    assert store.run("r").files() == ["media/movie/0.mp4"]


def test_axes_and_data_frames_need_no_wrapper_and_a_table_is_not_taken_for_a_tensor(store):
    axes, frame = Figure(figsize=(1, 1), dpi=20).subplots(), pd.DataFrame({"a": [1, 2]})
    table = wandb.Table(dataframe=frame)
    assert not hasattr(table, "item")
    wandb.init(id="r").log({"axes": axes, "frame": frame, "table": table})
    found = store.run("r").results()
    assert found["axes"].size == (20, 20)
    assert found["frame"].rows == found["table"].rows == [[1], [2]]


def test_saved_files_are_stored_now_and_again_at_the_end(store):
    Path("out/sub").mkdir(parents=True)
    Path("out/a.pt").write_text("early")
    run = wandb.init(id="r")
    Path(run.dir, "own.txt").write_text("own")
    wandb.save("out/*.pt")
    wandb.save("out/sub/*", base_path="out", policy="end")
    wandb.save(f"{run.dir}/own.txt", policy="now")
    assert store.run("r").files() == ["out/a.pt", "own.txt"]
    for name in ("out/a.pt", "out/sub/b"):
        Path(name).write_text("later")
    wandb.finish()
    assert store.run("r").files() == ["out/a.pt", "own.txt", "sub/b"]
    with wandb.init().restore("out/a.pt", run_path="entity/project/r") as file:
        assert file.read() == "later"


def test_artifacts_count_versions_across_runs_and_come_back_by_alias():
    for content, aliases in (("first", ["best"]), ("second", None)):
        Path("model.pt").write_text(content)
        artifact = wandb.Artifact("model", type="model", metadata={"of": content})
        artifact.add_file("model.pt", name="weights/w.pt")
        Path("model.pt").unlink()
        with artifact.new_file("note.txt") as file:
            file.write("n")
        with wandb.init(project="p") as run:
            run.log_artifact(artifact, aliases=aliases).wait()
    assert artifact.name == "model:v1"
    run = wandb.init(project="q")
    for address, content in (("best", "first"), ("v0", "first"), ("latest", "second")):
        found = run.use_artifact(f"entity/p/model:{address}")
        assert Path(found.download(), "weights/w.pt").read_text() == found.metadata["of"] == content
    with pytest.raises(KeyError, match="no run of project 'q'"):
        run.use_artifact("model")


def test_an_alert_is_printed_and_kept(store, capsys):
    wandb.init(id="r").alert("Low", "acc fell", level=wandb.AlertLevel.WARN)
    assert store.run("r").load("alerts") == "WARN: Low: acc fell"
    assert "WARN: Low: acc fell" in capsys.readouterr().err
    wandb.alert("Low", "again, too soon")
    wandb.alert("Low", "again", wait_duration=0)
    wandb.alert("High", "loss")
    told = [("WARN: Low", "acc fell"), ("INFO: Low", "again"), ("INFO: High", "loss")]
    assert store.sql("select title, text from alerts order by seq").rows() == told


def test_a_worker_logs_to_the_run_that_it_is_sent(spawn, store):
    run, worker = wandb.init(id="r"), spawn()
    worker("import pickle; run = pickle.loads(sent)", sent=pickle.dumps(run))
    worker("run.log({'worker': 1}); run.finish()")
    run.log({"parent": 2})
    assert store.run("r").results() == {"worker": 1, "parent": 2}
    assert store.run("r").status == "running"


def test_with_sync_tensorboard_writers_log_to_the_run(store):
    wandb.init(id="r", sync_tensorboard=True)
    for folder in ("logs/train", "logs/val"):
        with SummaryWriter(folder) as writer:
            writer.add_scalar("loss", 1, 5)
    assert store.runs().select("run_id", "status").rows() == [("r", "running")]
    assert curve("loss") == curve("val/loss") == [(5, 1)]


def test_an_unsupported_attribute_warns_once_by_name_and_is_empty():
    run, image = wandb.init(), wandb.Image(np.zeros((2, 2)))

    def script():
        return [run.sync_dir, wandb.Artifact("a", "b").digest, image.format, image.to_json(run)]

    with pytest.warns(RunstoreWarning) as caught:
        script()
    names = ["Run.sync_dir", "Artifact.digest", "Image.format", "Image.to_json"]
    assert [str(w.message).split()[1] for w in caught] == [f"wandb.{name}" for name in names]
    assert not any(script())
    assert (wandb.Image.MAX_ITEMS, run.define_metric("a", hidden=True).hidden) == (108, True)


def test_an_unsupported_logger_warns_once_by_name_and_the_script_goes_on():
    def script():
        class Callback(wandb.keras.WandbMetricsLogger):
            pass

        Callback(log_freq=5)
        wandb.Api()
        wandb.run.display()
        wandb.log({"roc": wandb.plot.roc_curve([], []), "a": 1})

    wandb.init(id="r")
    with pytest.warns(RunstoreWarning) as caught:
        script()
    script()
    names = ["keras.WandbMetricsLogger", "Run.display", "plot.roc_curve"]
    assert [text.split()[1] for text in ours(caught)] == [f"wandb.{name}" for name in names]
    assert list(wandb.summary) == ["a"]


def test_the_summary_gives_values_back_with_their_types():
    with wandb.init(id="r") as run:
        run.define_metric("best", summary="max")
        run.log({"epoch": 4, "loss": 1.0, "best": 2, "count": np.int64(3)})
        with pytest.warns(RunstoreWarning, match="kept only as text"):
            run.summary.update(done=True, classes=["a", "b"])
        assert repr(dict(sorted(run.summary.items()))) == repr(
            {"best": {"max": 2}, "classes": ["a", "b"], "count": 3}
            | {"done": True, "epoch": 4, "loss": 1.0}
        )
    with wandb.init(id="r", resume="must") as run:
        assert list(range(run.summary["epoch"], 6)) == [4, 5]


@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_the_config_gives_back_what_the_store_cannot_hold(store, kind):
    given = {"seed": 2**100, "weights": {0: [{1}]}}
    with wandb.init(id="r", config=kind(**given, sizes=range(2))) as run:
        run.config.late = range(1)
        assert dict(run.config) == given | {"sizes": [0, 1], "late": [0]}
    stored = {"seed": str(2**100), "weights": {"0": [[1]]}, "sizes": [0, 1], "late": [0]}
    assert store.run("r").config == stored


def test_a_missing_artifact_or_one_of_another_type_raises_what_scripts_catch():
    with wandb.init() as run:
        with pytest.raises(wandb.errors.CommError, match="has logged 'm:latest'"):
            run.use_artifact("m:latest")
        run.log_model(__file__, "m")
        with pytest.raises(ValueError, match="has the type 'model'"):
            run.use_artifact("m:latest", type="dataset")


def test_setting_config_summary_and_labels_at_every_step_stays_as_cheap(root):
    run = wandb.init()
    (segment,) = root.glob("runs/*/*.wal")

    def set_all(step):
        wandb.config.epoch = wandb.summary["best"] = step
        run.notes, run.tags = f"at {step}", ["tag"]

    calls, sizes = [], []
    for step in range(60):
        calls.append(calls_in(set_all, step))
        sizes.append(segment.stat().st_size)
    assert min(calls[-10:]) <= min(calls[10:20])
    assert sizes[-1] - sizes[-2] < 500
