"""Something unsupported may lose a log line, but never changes what a script trains or saves."""

import json
import pickle
import typing
from contextlib import contextmanager
from pathlib import Path

import pytest

from runstore import Error, RunstoreWarning
from runstore.compat import comet, tensorboard, tensorboardx, wandb
from tests.support import curve, ours, python


@contextmanager
def refused(match):
    """It raises, and warns as well for a script that swallows the error."""
    with pytest.warns(RunstoreWarning, match=match), pytest.raises(Error, match=match):
        yield


def evaluate(code):
    names = {"wandb": wandb, "comet_ml": comet, "tb": tensorboard, "tbx": tensorboardx}
    return eval(code, names | {"train": pytest.fail})


def logged(run, name="model", content="weights", **arguments):
    artifact = wandb.Artifact(name, "model")
    with artifact.new_file("w.txt") as file:
        file.write(content)
    return run.log_artifact(artifact, **arguments)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("wandb.integration.next_year.WandbCallback()", "Take it out"),
        ("wandb.sweep({})", "a loop of your own"),
        ("wandb.agent('id', train)", "a loop of your own"),
        ("wandb.Api().runs('p')", "runstore.open"),
        ("wandb.apis.public.Api().artifact('model:best')", "use_artifact"),
        ("wandb.keras.WandbModelCheckpoint('best.keras')", "keras.callbacks.ModelCheckpoint"),
        ("wandb.keras.WandbCallback()", "save_model=False"),
        ("wandb.xgboost.WandbCallback(True)", "log_model=False"),
        ("wandb.lightgbm.log_summary(1, save_model_checkpoint=True)", "save_model_checkpoint=F"),
        ("wandb.integration.ultralytics.add_wandb_callback(1, 1, True)", "checkpointing=False"),
        ("wandb.fastai.WandbCallback(None)", "Take it out"),
        ("wandb.integration.metaflow.wandb_log(train)", "Take it out"),
        ("wandb.integration.sagemaker.parse_sm_config()", "Take it out"),
        ("wandb.Artifact('a', 'b').get_path('w.pt')", "download"),
        ("wandb.Artifact('a', 'b', incremental=True)", "Add all files"),
        ("wandb.init().upsert_artifact('a')", "Take it out"),
        ("list(wandb.Artifact('a', 'b').manifest.entries)", "Take it out"),
        ("1 if wandb.Artifact('a', 'b').size else 0", "Take it out"),
        ("1 if wandb.some_switch else 0", "Take it out"),
        ("wandb.some_table['key']", "Take it out"),
        ("comet_ml.Optimizer({})", "a loop of your own"),
        ("comet_ml.API().get_experiments('w')", "runstore.open"),
        ("comet_ml.Artifact('data')", "log_asset"),
        ("comet_ml.start().get_artifact('data')", "export_file"),
        ("comet_ml.start().get_callback('fastai')", "Take it out"),
        ("comet_ml.integration.pytorch.load_model('experiment://k/m')", "export_file"),
        ("comet_ml.integration.ray.comet_worker(train)", "Take it out"),
        ("comet_ml.integration.metaflow.comet_flow(project_name='p')", "Take it out"),
        ("tb.RecordWriter(None)", "Take it out"),
        ("tbx.x2num.make_np(1)", "Take it out"),
    ],
)
def test_what_could_change_the_training_raises_and_says_what_to_do(code, advice):
    with refused(f"is not supported.*{advice}.*real package"):
        evaluate(code)


@pytest.mark.parametrize(
    "code",
    [
        "wandb.keras.WandbCallback(save_model=False)",
        "wandb.integration.keras.callbacks.metrics_logger.WandbMetricsLogger()",
        "wandb.lightgbm.wandb_callback()(None)",
        "wandb.lightgbm.log_summary(None)",
        "wandb.sklearn.plot_confusion_matrix([], [])",
        "wandb.tensorboard.patch(root_logdir='logs')",
        "wandb.Molecule.from_smiles('C')",
        "comet_ml.integration.pytorch.watch(None)",
        "comet_ml.start().log_confusion_matrix([], [])",
        "comet_ml.start().get_keras_callback()",
        "tb.summary.scalar('a', 1)",
        "tbx.GlobalSummaryWriter.getSummaryWriter().add_scalar('a', 1)",
    ],
)
def test_a_logger_warns_once_and_does_nothing(code):
    with pytest.warns(RunstoreWarning, match="is not supported, and does nothing") as caught:
        pickle.dumps([evaluate(code), evaluate(code)])  # as part of a model that is saved
    assert len(ours(caught)) == 1


def test_a_wrapper_gives_back_what_it_wraps_and_a_callback_lets_training_go_on():
    wrapped, integration = object(), wandb.integration

    def script():
        assert comet.integration.gymnasium.CometLogger(wrapped, None) is wrapped
        assert integration.ultralytics.add_wandb_callback(model=wrapped) is wrapped
        assert integration.catboost.WandbCallback().after_iteration(None) is True

    with pytest.warns(RunstoreWarning, match="does nothing"):
        script()


def test_a_subclass_can_be_defined_but_not_used_unless_its_base_only_logs():
    class Saver(wandb.keras.WandbModelCheckpoint):
        def __init__(self):
            pass

    class Logger(wandb.catboost.WandbCallback):
        def __init__(self):
            super().__init__(metric_period=2)

    with refused("WandbModelCheckpoint is not supported"):
        Saver()
    with pytest.warns(RunstoreWarning, match="does nothing"):
        assert Logger().after_iteration(None) is True


def test_a_name_that_is_not_relied_on_needs_no_warning():
    assert wandb.Molecule
    assert wandb.agent
    assert wandb.api.api_key
    assert not isinstance(1, wandb.sdk.Unknown)
    assert typing.Optional[wandb.Api]  # noqa: UP045
    assert issubclass(comet.exceptions.ExperimentNotFound, Exception)
    run = wandb.init(config={"callback": wandb.keras.WandbModelCheckpoint, "lr": 1})
    assert (run.config.lr, run.config_static.lr, run.settings.run_name) == (1, 1, run.name)


def test_each_way_of_importing_a_name_follows_the_rule():
    result = python("""
        import runstore.compat
        runstore.compat.install()
        import wandb.integration.sb3, wandb.wandb_agent
        from comet_ml.integration.pytorch import load_model, log_model, watch
        from wandb.integration.keras import WandbModelCheckpoint
        from wandb.wandb_agent import agent
        assert wandb.wandb_agent and log_model.__module__.startswith("runstore")
        watch(None)
        for call in (load_model, WandbModelCheckpoint, agent):
            try:
                call("x")
            except runstore.Error:
                print("raised")
    """)
    assert result.stdout == "raised\n" * 3, result.stderr
    assert result.stderr.count("could change what the script trains or saves") == 3


def test_the_parameters_of_a_real_sweep_win_over_the_scripts(store, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "s")
    with refused("Joining a sweep"):
        wandb.init()
    Path("sweep.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.5\n")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "sweep.yaml")
    run = wandb.init(id="r", config={"lr": 1, "depth": 2})
    with pytest.warns(RunstoreWarning, match="keeps the value that the sweep has chosen"):
        run.config.update({"lr": 1, "depth": 3})
    assert dict(run.config) == store.run("r").config == {"lr": 0.5, "depth": 3}


def test_a_model_that_is_linked_to_the_registry_is_stored():
    Path("w.txt").write_text("weights")
    run, drafts = wandb.init(), [wandb.Artifact(name, "model") for name in "ab"]
    for draft in drafts:
        draft.add_file("w.txt")

    def script():
        run.link_artifact(drafts[0], "registry/best")
        drafts[1].link("registry/best")
        wandb.link_model("w.txt", "best", name="c")

    with pytest.warns(RunstoreWarning, match="the argument is ignored"):
        script()
    assert [Path(run.use_model(name)).read_text() for name in "abc"] == ["weights"] * 3


def test_a_download_has_the_files_that_were_asked_for_or_raises():
    run, artifact = wandb.init(), wandb.Artifact("data", "dataset")
    for name in ("train/a", "test/b"):
        with artifact.new_file(name) as file:
            file.write(name)
    artifact.add_reference("s3://bucket/extra")
    run.log_artifact(artifact)
    found = run.use_artifact("data")
    with refused("Read s3://bucket/extra directly"):
        found.download()
    assert [x.name for x in Path(found.download("a", path_prefix="train")).iterdir()] == ["train"]
    assert len(list(Path(found.download("b", allow_missing_references=True)).iterdir())) == 2


def test_a_logged_artifact_takes_no_more_files_and_has_a_digest_of_its_own():
    run = wandb.init()
    first, second = logged(run), logged(run, content="better")
    with pytest.raises(Error, match="logged already"):
        first.add_file(__file__)
    assert run.use_artifact("model:v0").digest == first.digest != second.digest


def test_an_alias_that_is_given_later_counts_or_raises():
    with wandb.init() as run:
        first, second, _ = logged(run), logged(run), logged(run)
        second.aliases.append("best")
        second.save()
        run.log_artifact(first, aliases=["first"])
        assert [run.use_artifact(f"model:{x}").version for x in ("best", "first")] == ["v1", "v0"]
        with refused("Changing the alias 'best' of 'model:v0'"):
            run.log_artifact(first, aliases=["best"])
    found = wandb.init().use_artifact("model:v2")
    found.metadata["accuracy"] = 1
    with pytest.warns(RunstoreWarning, match="is not stored"):
        found.save()
    found.aliases.append("best")
    with refused("Changing the alias 'best' of 'model:v2'"):
        found.save()


def test_a_disabled_run_has_no_artifacts_as_in_wandb():
    run = wandb.init(mode="disabled")
    assert (run.use_artifact("model"), run.use_model("model")) == (None, None)


def test_comet_stores_a_torch_model(store):
    import torch

    model, experiment = torch.nn.Linear(2, 1), comet.start()
    comet.integration.pytorch.log_model(experiment, model, "net")
    store.run(experiment.id).export_file("models/net/model-data/comet-torch-model.pth", "out")
    torch.testing.assert_close(torch.load("out"), model.state_dict())


@pytest.mark.slow
def test_comet_stores_the_best_estimator_of_a_search(store):
    import joblib
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV

    search = GridSearchCV(Ridge(), {"alpha": [0.1, 99]}, cv=2)
    search.fit([[0], [1], [2], [3]], [0, 1, 2, 3])
    comet.integration.sklearn.log_model(experiment := comet.start(), "fit", search)
    store.run(experiment.id).export_file("models/fit/model-data/comet-sklearn-model.joblib", "out")
    assert joblib.load("out").coef_ == search.best_estimator_.coef_


def test_tensorboardx_writes_the_file_of_scalars_that_a_script_asks_for():
    with tensorboardx.SummaryWriter("logs") as writer:
        writer.add_scalars("acc", {"val": 0.5}, 3)
        writer.export_scalars_to_json("all.json")
    ((key, [point]),) = json.loads(Path("all.json").read_text()).items()
    assert (Path(key), point[1:]) == (Path("logs/acc/val"), [3, 0.5])
    assert curve("acc/val", None) == [(3, 0.5)]
