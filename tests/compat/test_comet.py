import io
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from runstore import RunstoreWarning
from runstore.compat import comet
from tests.support import curve


def test_an_existing_experiment_is_found_by_its_key_alone_and_goes_on(store):
    first = comet.Experiment(project_name="p")
    first.add_tag("a")
    first.log_metric("loss", 1)
    first.log_asset(io.StringIO("first"), "notes.txt")
    first.end()
    again = comet.ExistingExperiment(previous_experiment=(key := first.get_key()))
    again.add_tags(["b"])
    again.log_metric("loss", 2)
    again.log_asset_data("second", "notes.txt")
    assert store.runs().select("run_id", "project", "tags").rows() == [(key, "p", ["a", "b"])]
    assert curve("loss", key) == [(0, 1), (1, 2)]
    assert store.run(key).files() == ["notes (1).txt", "notes.txt"]
    with pytest.raises(KeyError, match="no run"):
        comet.ExistingExperiment(previous_experiment="0" * 32)


def test_a_metric_goes_to_the_latest_step_or_else_the_epoch():
    experiment = comet.Experiment(experiment_key="r")
    experiment.log_metric("a", 1, epoch=2)
    experiment.log_metric("a", 2, step=50)
    experiment.log_metrics({"a": 3}, epoch=3)
    assert (curve("a"), curve("epoch")) == ([(2, 1), (50, 2), (50, 3)], [(2, 2), (50, 3)])


def test_an_epoch_that_is_also_among_the_metrics_is_logged_once():
    experiment = comet.Experiment(experiment_key="r")
    experiment.log_metrics({"epoch": 2, "a": 1}, epoch=2)
    assert (curve("a"), curve("epoch")) == ([(2, 1)], [(2, 2)])


def test_start_gives_the_running_experiment_or_ends_it_and_late_values_are_kept(store):
    first = comet.start(experiment_config=comet.ExperimentConfig(name="n", tags=["t"]))
    assert comet.start() is first is comet.get_running_experiment()
    second = comet.start(mode="create")
    assert store.runs().select("name", "tags", "status").row(0) == ("n", ["t"], "finished")
    first.log_metric("late", 1)
    comet.end()
    assert store.run(first.get_key()).results() == {"late": 1}
    assert store.run(second.get_key()).status == "finished"


def test_figures_assets_and_models_are_stored(store):
    Path("out").mkdir()
    Path("out/a.txt").write_text("a")
    experiment = comet.Experiment(experiment_key="r")
    experiment.log_figure("plot", Figure(figsize=(1, 1), dpi=20), metadata={"epoch": 1})
    experiment.log_image(np.ones((3, 4, 3)), "white", image_channels="first")
    experiment.log_asset("out/a.txt")
    experiment.log_asset("out/a.txt", overwrite=True)
    experiment.log_asset_folder("out", log_file_name=True)
    experiment.log_model("net", "out")
    with pytest.warns(RunstoreWarning, match="does not exist"):
        experiment.log_asset("absent")
    found = store.run("r").results()
    assert (found["plot"].size, found["plot/metadata"]) == ((20, 20), '{"epoch": 1}')
    assert found["white"].size == (3, 4)
    assert store.run("r").files() == ["a.txt", "models/net/out/a.txt", "out/a.txt"]


def test_an_asset_that_may_overwrite_takes_its_name_from_later_ones(store):
    experiment = comet.Experiment(experiment_key="r")
    experiment.log_asset_data("first", "a.txt", overwrite=True)
    experiment.log_asset_data("second", "a.txt")
    assert store.run("r").files() == ["a (1).txt", "a.txt"]


def test_a_disabled_experiment_writes_nothing(root):
    experiment = comet.ExistingExperiment(disabled=True)
    experiment.set_name("n")
    experiment.log_metrics({"a": 1})
    experiment.log_asset_data("text")
    experiment.end()
    assert (experiment.disabled, list(root.iterdir())) == (True, [])


def test_an_experiment_has_what_it_was_given_as_attributes():
    experiment = comet.start(experiment_config=(options := comet.ExperimentConfig(tags=["t"])))
    with experiment.train():
        experiment.log_parameter("lr", 0.5)
        experiment.log_metric("loss", 2)
    experiment.log_other("a", "b")
    assert (experiment.params, experiment.metrics) == ({"train_lr": 0.5}, {"train_loss": 2})
    assert (experiment.others, experiment.tags, options.name) == ({"a": "b"}, {"t"}, None)
    with pytest.warns(RunstoreWarning, match="Experiment.offline_directory is not supported"):
        assert not experiment.offline_directory
    assert not experiment.offline_directory
    assert not hasattr(experiment, "add_image")


def test_an_unsupported_call_warns_once_by_name():
    experiment = comet.Experiment()
    with pytest.warns(RunstoreWarning, match="Experiment.log_embedding is not supported"):
        experiment.log_embedding([], [])
    experiment.log_embedding([], [])
