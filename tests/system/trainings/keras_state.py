"""Checks of Keras's state, on the backend that KERAS_BACKEND names."""

import warnings

import keras
import numpy as np
import pytest

import runstore

warnings.simplefilter("error", runstore.RunstoreWarning)
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def build(seed, width=4, compiled=True):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    inner = [layers.Dense(width), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *inner])
    if compiled:
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    return model


def fit(model, epochs, callbacks=()):
    model.fit(X, Y, batch_size=8, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return values(*model.variables, *model.optimizer.variables)


def values(*variables):
    return [variable.numpy().tobytes() for variable in variables]


def init(name):
    return runstore.init(id=name, quiet=True, capture=False)


def a_model_that_is_saved_within_fit_goes_on_bit_for_bit():
    with init("fit") as run:
        run.register(model=(model := build(0)))
        run.checkpoint(0)  # its optimizer is not built yet
        steps = iter(range(1, 9))
        save = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: run.checkpoint(next(steps))
        )
        expected = fit(model, 4, [save])
    for step in (2, 0):
        with init("fit") as run:
            run.register(model=(model := build(1)))
            run.restore(rewind_to=step)
            assert fit(model, 4 - step) == expected


def a_model_loads_without_its_optimizer_and_only_a_resume_warns():
    saved = runstore.open().run("fit").checkpoint()
    saved.load_into(model=(model := build(2, compiled=False)))
    stored = saved.load()["model"]["variables"]
    assert values(*model.variables) == [np.asarray(v).tobytes() for v in stored.values()]
    with pytest.raises(RuntimeError, match=r"kernel has shape \(3, 5\), and was saved with"):
        saved.load_into(model=build(2, width=5))
    with init("fit") as run:
        run.register(model=model)
        with pytest.warns(runstore.RunstoreWarning, match="without optimizer"):
            run.restore()


def the_parts_of_a_custom_loop_are_restored():
    def parts(seed):
        weight, optimizer = keras.Variable(np.full(2, seed, "float32")), keras.optimizers.Adam()
        optimizer.build([weight])
        seeds, mean = keras.random.SeedGenerator(seed), keras.metrics.Mean()
        return {"weight": weight, "optimizer": optimizer, "seeds": seeds, "mean": mean}

    def train(weight, optimizer, seeds, mean):
        for _ in range(2):
            noise = keras.random.normal((2,), seed=seeds) + keras.random.normal((2,))
            optimizer.apply([noise], [weight])
            mean.update_state(noise)
        return values(weight, *mean.variables)

    with init("loop") as run:
        run.register(**(objects := parts(0)))
        train(**objects)
        run.checkpoint(1)
        expected = train(**objects)
    keras.backend.clear_session(free_memory=False)
    with init("loop") as run:
        run.register(**(objects := parts(1)))
        run.restore()
        assert train(**objects) == expected


def what_a_resume_could_not_fill_is_refused_at_register():
    with init("unbuilt") as run:
        with pytest.raises(TypeError, match="model has no weights yet"):
            run.register(model=keras.Sequential([keras.layers.Dense(1)]))
        with pytest.raises(TypeError, match=r"optimizer has no state yet.*build\(\)"):
            run.register(optimizer=keras.optimizers.Adam())


def a_model_that_was_saved_as_a_torch_module_still_loads():
    class AsModule:
        load_state_dict = print

        def state_dict(self):
            return model.state_dict()

    keras.backend.clear_session(free_memory=False)
    with init("module") as run:
        model = build(0)
        run.register(model=AsModule())
        run.checkpoint(1)
        keras.backend.clear_session(free_memory=False)
        run.register(model=(fresh := build(1)))
        with pytest.warns(runstore.RunstoreWarning, match="without optimizer"):
            run.restore()
        assert values(*fresh.weights) == values(*model.weights)


a_model_that_is_saved_within_fit_goes_on_bit_for_bit()
a_model_loads_without_its_optimizer_and_only_a_resume_warns()
the_parts_of_a_custom_loop_are_restored()
what_a_resume_could_not_fill_is_refused_at_register()
if keras.backend.backend() == "torch":
    a_model_that_was_saved_as_a_torch_module_still_loads()
