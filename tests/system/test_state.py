"""The state of other libraries: saved in training, restored into fresh objects, and trained on."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.support import HANG


@pytest.fixture
def resume(init):
    """Train, save and train on. Then do the same from the checkpoint, with other fresh objects.

    Returns what `train` gave in the end, for the unbroken training and for the resumed one.
    """

    def both(build, train):
        with init() as run:
            run.register(**(objects := build(0)))
            train(**objects)
            run.checkpoint(1)
            expected = train(**objects)
        with init() as run:
            run.register(**(objects := build(1)))
            assert run.restore() == 1
            return expected, train(**objects)

    return both


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_goes_on_bit_for_bit(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    command = [sys.executable, Path(__file__).parent / "trainings" / "keras_state.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG)
    assert done.returncode == 0, done.stderr


class Net(nnx.Module):
    def __init__(self, rngs, width=2):
        self.layers = nnx.List([nnx.Linear(2, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.layers[1](self.layers[0](x)))


def test_an_nnx_module_and_optimizer_go_on_bit_for_bit(resume, store):
    def build(seed):
        model = Net(rngs := nnx.Rngs(seed))
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        return {"model": model, "optimizer": optimizer, "rngs": rngs}

    @nnx.jit
    def step(model, optimizer, rngs):
        x = jax.random.normal(rngs(), (4, 2))
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    def train(model, optimizer, rngs):
        for _ in range(2):
            step(model, optimizer, rngs)
        return bits([nnx.state(model, nnx.Not(nnx.RngKey)), nnx.state(optimizer)])

    adam = optax.adam(0.1)
    expected, resumed = resume(build, train)
    assert resumed == expected
    saved = store.run("r").checkpoint()
    assert saved.load()["model"]["layers"][0]["kernel"].shape == (2, 2)
    with pytest.raises(RuntimeError, match=r"layers.0.kernel has shape \(2, 3\)"):
        saved.load_into(model=Net(nnx.Rngs(0), width=3))
