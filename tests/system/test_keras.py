import shutil

import numpy as np
import pytest

import runstore
from tests.docs.pages import reading
from tests.support import curve
from tests.system.trainings.forking import KILLED, STOPPED, Scripts, points


@pytest.fixture(scope="module")
def backends():
    started = {}
    for backend in ("torch", "jax"):
        started[backend] = Scripts("with_keras", KERAS_BACKEND=backend)
    yield started
    for scripts in started.values():
        scripts.close()


@pytest.fixture
def script(backends):
    return backends["torch"]


def assert_same_weights_and_history():
    np.testing.assert_equal(dict(np.load("r.npz")), dict(np.load("whole.npz")))


@pytest.mark.parametrize(
    ("backend", "setting"),
    [
        ("torch", {}),
        ("torch", {"together": 4, "data": "dataset"}),
        ("torch", {"data": "loader"}),
        ("torch", {"data": "endless"}),
        ("torch", {"data": "half_passes"}),
        ("jax", {}),
        ("jax", {"together": 2, "data": "endless"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_a_killed_training_ends_as_an_unbroken_one(backends, store, backend, setting):
    script = backends[backend]
    script("fit", id="whole", **setting)
    for at in [(0, 4), (1, 0), (3, 4)][backend == "jax" :]:
        script("fit", at=at, ending=KILLED, **setting)
    script("fit", **setting)
    assert points(store, "r") == points(store, "whole")
    assert_same_weights_and_history()
    assert len(curve("val_loss")) == 5, "it has stopped early"
    assert "differs" not in store.sql("select verdict from resumes")["verdict"]


def test_the_callback_does_not_change_what_is_trained(script, store):
    script("fit", id="whole", data="loader", saves=False)
    script("fit", data="loader")
    assert_same_weights_and_history()
    assert curve("val_loss") == list(
        zip(range(6, 31, 6), np.load("r.npz")["val_loss"], strict=True)
    )
    assert [step for step, _ in curve("batch/loss")] == list(range(1, 31))
    assert curve("test/loss") == [(30, dict(curve("val_loss"))[12])]
    assert store.run("r").checkpoint("best").step == 12


def test_a_training_that_stopped_early_stays_stopped(script, store):
    script("fit")
    shutil.move("r.npz", "whole.npz")
    script("fit")
    assert_same_weights_and_history()
    assert store.run("r").checkpoint().step == 30


def test_a_training_that_was_stopped_in_mid_epoch_resumes_on_an_empty_disk(script, store, tmp_path):
    script("fit", id="whole")
    script("fit", at=(1, 2), stops=True, remote=str(tmp_path / "remote"))
    assert store.run("r").checkpoint().step == 9
    shutil.rmtree(store.path)
    script("fit", remote=str(tmp_path / "remote"))
    assert_same_weights_and_history()
    assert runstore.open().sql("select step from resumes where step > 0").item() == 9


def test_the_manuals_example_runs(script):
    with reading("docs/how-to/frameworks.md", "Keras") as page:
        script("from_the_docs", block=page.take("python").code)
    assert len(curve("val_loss", "lr3e-4")) == 3
    assert len(curve("test/loss", "lr3e-4")) == 1


def test_misuse_gets_a_clear_error(script):
    script("misuse")


def test_a_stopped_training_saves_at_once_and_ends_as_an_unbroken_one(script, store):
    script("fit", id="whole")
    for at, step in [((0, 2), 3), ((1, 5), 12)]:
        script("fit", at=at, ending=STOPPED)
        assert (store.run("r").status, store.run("r").checkpoint().step) == ("interrupted", step)
    script("fit")
    assert_same_weights_and_history()
    assert points(store, "r") == points(store, "whole")
