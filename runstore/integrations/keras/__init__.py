"""A callback for Keras 3."""

import copy
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import runstore
from runstore.errors import InvalidError, UnsupportedError, needs_extra
from runstore.integrations.keras.data import Data
from runstore.integrations.opening import LazyRun
from runstore.values.scalars import as_count

with needs_extra("keras", "the Keras callback"):
    import keras

# The attributes that Keras's own callbacks change in training.
_CALLBACK_STATE = {
    "EarlyStopping": ("wait", "best", "best_epoch", "best_weights", "stopped_epoch"),
    "ReduceLROnPlateau": ("wait", "best", "cooldown_counter"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "History": ("epoch", "history"),
}


class RunstoreCallback(keras.callbacks.Callback):
    """For `model.fit(..., callbacks=[RunstoreCallback(project="digits", id="lr3e-4")])`.

    It takes the arguments of `runstore.init`, or an open run. It logs and saves after each epoch,
    logs the running means every `log_every` batches, and saves every `checkpoint_every` batches.
    `fit` resumes from the run's last checkpoint if it has one.
    """

    def __init__(
        self,
        run: runstore.Run | None = None,
        *,
        log_every: int = 100,
        checkpoint_every: int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self._run, self._log_every = LazyRun(run, arguments), as_count(log_every, "log_every")
        every = checkpoint_every
        self._save_every = None if every is None else as_count(every, "checkpoint_every")
        self._state: dict[str, Any] = {}  # registered, and filled only for a save or a restore
        self._others: list[Any] = []
        self._fitted: tuple[Any, Any] = None, None  # the model and optimizer of the last fit
        self._step = self._epoch = self._batch = 0
        self._is_cut_short = False
        self._mid_epoch: tuple[list[tuple[Any, Any]], dict[str, Any]] | None = None

    @property
    def run(self) -> runstore.Run:
        """The run. It stays open until the script ends, or until its `finish`."""
        return self._run.get()

    def on_train_begin(self, logs: Any = None) -> None:
        if not (fit := _locals_of_fit()):
            raise UnsupportedError("RunstoreCallback trains only in Keras's own model.fit()")
        every = fit["callbacks"].callbacks
        if every[-1] is not self:
            # It must restore after the others have reset themselves, and save after they have
            # acted. Keras is going through this list, and so calls this method again at its end.
            every[every.index(self)] = keras.callbacks.Callback()
            every.append(self)
            return
        if (model := self.model) is self._fitted[0] and model.optimizer is not self._fitted[1]:
            raise InvalidError(
                "the model was compiled again, and a resume would undo that: give each stage of "
                "a training a RunstoreCallback with an id of its own"
            )
        self._fitted = model, model.optimizer
        fit["callbacks"]._async_train = False  # or a batch could end after the next has begun
        # TensorFlow's iterators are drawn inside its graphs, where they cannot be counted.
        self._data = Data(fit["epoch_iterator"], counts=keras.backend.backend() != "tensorflow")
        self._others, self._step, self._mid_epoch = every[:-1], 0, None
        self.run.register(model=model, keras=self._state)
        if hasattr(self._data.dataset, "state_dict"):
            self.run.register(data=self._data.dataset)
        fresh = self._data.random_state()
        try:
            self._step = self.run.restore()
            if self._state:
                self._data.resume(self._state["data"], fresh)
                self._resume(self._state)
        finally:
            self._state.clear()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._is_cut_short, self._model._initial_epoch = epoch, False, None
        if self._mid_epoch:  # undo what Keras and the callbacks have done to begin it again
            (values, callbacks), self._mid_epoch = self._mid_epoch, None
            for variable, value in values:
                variable.assign(value)
            self._load_callbacks(callbacks)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batch = batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution this is the last of several, and may lie beyond the epoch's end.
        before, end = self._step, min(batch + 1, self.params.get("steps") or batch + 1)
        self._step += end - self._batch

        def is_due(every: int | None) -> bool:
            return bool(every and self._step // every > before // every)

        if is_due(self._log_every):
            self._log(logs, "batch/")
        # Not `self.model`, which has JAX copy the state back into the variables.
        if self._data.goes_on and (self._model.stop_training or is_due(self._save_every)):
            self._is_cut_short = self._model.stop_training
            self._save(in_epoch=True)
        if self._data.goes_on:
            self.run.exit_if_stopped(self._step, save=lambda: self._save(in_epoch=True))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._log({**(logs or {}), "epoch": epoch})
        if not self._is_cut_short:  # or else a resume would skip the rest of it
            self._save(in_epoch=False)
        self.run.exit_if_stopped(self._step, save=lambda: None)

    def on_train_end(self, logs: Any = None) -> None:
        self._model._initial_epoch = None

    def on_test_end(self, logs: Any = None) -> None:
        if not _locals_of_fit():
            self._step = self.run.step
            self._log(logs, "test/")

    def _log(self, logs: Mapping[str, Any] | None, prefix: str = "") -> None:
        self._run.log({prefix + key: value for key, value in (logs or {}).items()}, self._step)

    def _save(self, in_epoch: bool) -> None:
        self._state.update(
            epoch=self._epoch + (not in_epoch),
            data=self._data.state(in_epoch),
            callbacks={key: _state_of(each, names) for key, each, names in self._stateful()},
        )
        try:
            self.run.checkpoint(self._step)
        finally:
            self._state.clear()

    def _resume(self, state: dict[str, Any]) -> None:
        model = self.model
        self._load_callbacks(state["callbacks"])
        stoppers = (c for c in self._others if isinstance(c, keras.callbacks.EarlyStopping))
        has_stopped = any(c.stopped_epoch and c.wait >= c.patience for c in stoppers)
        model._initial_epoch = self.params["epochs"] if has_stopped else state["epoch"]
        if state["data"]["calls"]:
            scalars = [each for each in getattr(model.optimizer, "variables", ()) if not each.ndim]
            values = [(v, v.numpy().copy()) for v in (*model.metrics_variables, *scalars)]
            self._mid_epoch = values, copy.deepcopy(state["callbacks"])

    def _load_callbacks(self, states: Mapping[str, Any]) -> None:
        for key, callback, names in self._stateful():
            if key in states and names:
                vars(callback).update(states[key])
            elif key in states:
                callback.load_state_dict(states[key])

    def _stateful(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        """Yield each callback that has state, with its key and, if it is Keras's, attributes."""
        seen: Counter[str] = Counter()
        for callback in self._others:
            kinds = (
                k for k in _CALLBACK_STATE if isinstance(callback, getattr(keras.callbacks, k))
            )
            has_own = hasattr(callback, "state_dict")
            if kind := type(callback).__name__ if has_own else next(kinds, None):
                seen[kind] += 1
                yield f"{kind}/{seen[kind]}", callback, () if has_own else _CALLBACK_STATE[kind]


def _state_of(callback: Any, names: tuple[str, ...]) -> Any:
    if not names:
        return callback.state_dict()
    return {name: value for name, value in vars(callback).items() if name in names}


def _locals_of_fit() -> Mapping[str, Any] | None:
    """Find the variables of the `fit` that is under way.

    Keras gives a callback neither the data nor the other callbacks, and a resume needs both.
    """
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_code.co_varnames:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None
