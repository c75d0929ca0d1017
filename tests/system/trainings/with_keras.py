"""Tiny Keras trainings, with dropout and shuffling: six batches an epoch."""

import random

import keras
import numpy as np
import pytest

import runstore
import runstore.store
from runstore.integrations.keras import RunstoreCallback
from tests.system.trainings.forking import die

if keras.backend.backend() == "torch":
    import torch._dynamo  # noqa: F401, which would be imported in each fork

X = np.random.default_rng(0).normal(size=(22, 4)).astype("float32")
Y = X.sum(1, keepdims=True)
SCORES = [0.5, 0.2, 0.4, 0.3, 0.6, 0.1]  # by epoch


class Scoring(keras.callbacks.Callback):
    """Scores each epoch, and has state of its own."""

    def __init__(self):
        super().__init__()
        self.state = {"begun": 0}

    def on_epoch_begin(self, epoch, logs=None):
        self.state["begun"] += 1

    def on_epoch_end(self, epoch, logs=None):
        logs.update(score=SCORES[epoch], **self.state)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Trouble(keras.callbacks.Callback):
    def __init__(self, at, stops):
        super().__init__()
        self.at, self.stops = at, stops

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if self.at and (self.epoch, batch) >= tuple(self.at):
            self.model.stop_training = self.stops or die()


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = list(range(len(X)))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows] + np.random.normal(size=4).astype("float32"), Y[rows]

    def on_epoch_end(self):
        random.shuffle(self.order)


def endless():
    while True:
        rows = np.random.randint(len(X), size=4)
        yield X[rows], Y[rows]


def loader():
    from torch import from_numpy
    from torch.utils.data import DataLoader, TensorDataset

    return DataLoader(TensorDataset(from_numpy(X), from_numpy(Y)), 4, shuffle=True)


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4},
    "half_passes": lambda: {"x": X, "y": Y, "batch_size": 2, "steps_per_epoch": 5},
    "dataset": lambda: {"x": Shuffling()},
    "endless": lambda: {"x": endless(), "steps_per_epoch": 6, "shuffle": False},
    "loader": lambda: {"x": loader(), "shuffle": False},
}


def model_of(together=1):
    layers = keras.layers
    model = keras.Sequential([layers.Dense(5), layers.Dropout(0.3), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"], steps_per_execution=together)
    return model


def fit(id="r", at=None, stops=False, data="arrays", together=1, saves=True, **options):
    if data == "loader":
        import torch

        torch.manual_seed(0)
    keras.utils.set_random_seed(0)
    model = model_of(together)
    ours = RunstoreCallback(
        id=id, minimize="score", log_every=1, checkpoint_every=2, capture=False, **options
    )
    watch = {"monitor": "score", "mode": "min"}
    callbacks = [
        *[ours] * saves,
        Scoring(),
        Trouble(at, stops),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, **watch),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **watch),
    ]
    arguments = DATA[data]() | {"validation_data": (X[:4], Y[:4]), "validation_batch_size": 4}
    history = model.fit(epochs=6, callbacks=callbacks, verbose=0, **arguments).history
    if not stops:
        model.evaluate(X[:4], Y[:4], callbacks=[ours] * saves, verbose=0)
    np.savez(f"{id}.npz", *model.get_weights(), **history)


def misuse():
    with pytest.raises(ValueError, match="checkpoint_every"):
        RunstoreCallback(checkpoint_every=0)
    with pytest.raises(TypeError, match="did you mean 'project'"):
        RunstoreCallback(projcet="digits")
    with pytest.raises(TypeError, match=r"own model\.fit"):
        RunstoreCallback().on_train_begin()
    callback = RunstoreCallback(id="r", capture=False)
    (model := model_of()).fit(X, Y, callbacks=callback, verbose=0)
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    with pytest.raises(ValueError, match="compiled again"):
        model.fit(X, Y, epochs=2, callbacks=callback, verbose=0)
    with pytest.raises(runstore.errors.MismatchError, match="had 1 batches, and now has 2"):
        model_of().fit(X, Y, batch_size=11, epochs=2, callbacks=callback, verbose=0)


def from_the_docs(block):
    exec(block, {"model": model_of(), "x": X, "y": Y, "x_test": X, "y_test": Y})
