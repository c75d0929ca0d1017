"""The Hugging Face Trainer's checkpoints, in a run.

The Trainer has no public way to save elsewhere than in a folder. So `InStore` goes between it and
any subclass. All that relies on its private names is here and in `sums`.
"""

import dataclasses
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from accelerate.utils import gather_object
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

import runstore
from runstore.errors import DamageError, StateError, warn
from runstore.integrations import prepared
from runstore.integrations.transformers.batches import Batches
from runstore.integrations.transformers.sums import Sums

_BEST = "best_model"  # the name of the Trainer's best checkpoint, which keeps it from being freed
_METHODS = ("_save_checkpoint", "_load_from_checkpoint", "_load_rng_state", "_run_epoch")
_OF_THE_MACHINE = re.compile(r"(time|_per_second|_mem_\w+)$")


def check(trainer: Any) -> None:
    """Raise if a trainer's checkpoints cannot go into a store."""
    if isinstance(trainer, InStore):
        raise StateError("store_checkpoints() has been called for this trainer already")
    if not all(hasattr(Trainer, name) for name in _METHODS):
        raise prepared.refusal(f"transformers {transformers.__version__}")
    prepared.check(trainer.accelerator)
    args = trainer.args
    if args.save_only_model:
        raise prepared.refusal("save_only_model, which leaves nothing to resume from")
    if args.push_to_hub and args.hub_strategy != "end":
        raise prepared.refusal("push_to_hub, which uploads folders, unless hub_strategy='end'")


def attach(trainer: Any, run: runstore.Run, began: Callable[[bool], None]) -> None:
    """Have a trainer save into a run and resume from it.

    As each training begins, `began` is told whether the run has been restored.
    """
    kind = type(trainer)
    bases = (InStore,) if kind is Trainer else (kind, InStore)
    trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    trainer._in_store = checkpoints = _Checkpoints(trainer, run, began)
    trainer.callback_handler.callbacks.insert(0, checkpoints)  # the others find all restored
    trainer.add_callback(_SaveLast())


class InStore(Trainer):
    """A Trainer whose checkpoints are in a run."""

    _in_store: "_Checkpoints"

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **options: Any
    ) -> Any:
        """Train on from the run's last checkpoint. A folder counts only if the run has none."""
        if trial is not None:
            raise prepared.refusal("hyperparameter_search, whose trials would share one run")
        checkpoints, eval_on_start = self._in_store, self.args.eval_on_start
        which: str | int = "last"
        while True:
            try:
                with tempfile.TemporaryDirectory(prefix="runstore-") as scratch:
                    folder = checkpoints.folder_for(which, scratch, resume_from_checkpoint)
                    output = super().train(folder, None, *args, **options)
                return output._replace(training_loss=output.metrics["train_loss"])
            except _OtherStepError as error:
                if error.step == which:
                    raise StateError("the run's checkpoints changed during the resume") from None
                which = error.step
            finally:
                self.args.eval_on_start = eval_on_start

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        """Log as the Trainer does, but with `train_loss` as the mean over all attempts."""
        if "train_loss" in logs and "train_runtime" in logs:
            logs["train_loss"] = self._in_store.sums.mean_loss()
        super().log(logs, *args, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self._in_store.save():  # the run is disabled
            super()._save_checkpoint(model, trial)

    def _load_from_checkpoint(self, *args: Any, **options: Any) -> None:
        if not self._in_store.is_resuming:
            super()._load_from_checkpoint(*args, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip the batches that are done, but for those that `Batches` is to load again."""
        if self._in_store.is_resuming and type(self).get_batch_samples is InStore.get_batch_samples:
            num_batches -= self._in_store.batches.plan_replay(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **options: Any) -> Any:
        """Take an update's batches, and note what the generators were for the last."""
        batches = self._in_store.batches.watching(epoch_iterator)
        return super().get_batch_samples(batches, *args, **options)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # The Trainer calls this once it has skipped the batches that are done, which draws.
        if self._in_store.is_resuming:
            self._in_store.batches.set_restored()
        else:
            super()._load_rng_state(checkpoint)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        # The Trainer makes an update before it looks whether training is over.
        if self._in_store.is_over:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **options)


class _OtherStepError(Exception):
    """The Trainer was set up for another step than the restored one, as after damage."""

    def __init__(self, step: int) -> None:
        self.step = step


class _Checkpoints(TrainerCallback):
    """Saves and restores one trainer. It is registered too, for what only the trainer knows."""

    def __init__(self, trainer: Any, run: runstore.Run, began: Callable[[bool], None]) -> None:
        self._trainer, self._run, self._began = trainer, run, began
        self.is_resuming = self.is_over = self._is_from_folder = False
        self.batches = Batches()
        self._windows: list[float] = []  # each process's losses since the last log, during a save
        self.sums = Sums(trainer)
        self._best_step: int | None = None

    def folder_for(self, which: str | int, scratch: str, given: Any) -> Any:
        """Return the folder for the Trainer to resume from, or None.

        It needs its own state before it makes the optimizer, and reads that only from a file.
        """
        progress: dict[str, Any] = {}
        is_damaged = False
        try:
            self._stored(which).load_into(trainer=progress)
        except DamageError:
            is_damaged = True  # restore() will say which checkpoint is valid, or raise
        except (KeyError, FileNotFoundError):
            pass
        self.is_resuming = bool(progress)
        if progress:
            TrainerState(**progress["state"]).save_to_json(str(Path(scratch, TRAINER_STATE_NAME)))
        elif given is True:
            output = self._trainer.args.output_dir
            given = get_last_checkpoint(output) if Path(output).is_dir() else None
        self._is_from_folder = bool(given) and not (progress or is_damaged)
        return scratch if progress else given if self._is_from_folder else None

    def save(self) -> bool:
        """Save a checkpoint, and return whether the run has taken it."""
        trainer, state = self._trainer, self._trainer.state
        trainer.store_flos()
        if is_best := state.best_global_step == state.global_step:
            self._best_step, state.best_model_checkpoint = state.global_step, None
        self._windows = gather_object([self.sums.take()["window"]])
        name, all_ranks = _BEST if is_best else None, trainer.args.world_size > 1
        try:
            return self._run.checkpoint(state.global_step, name=name, all_ranks=all_ranks)
        finally:
            self._windows = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        if not hasattr(trainer, "_tr_loss"):
            raise prepared.refusal(f"transformers {transformers.__version__}")
        self._run.register(
            model=trainer.model,
            optimizer=prepared.unwrapped(trainer.optimizer),
            scheduler=prepared.unwrapped(trainer.lr_scheduler),
            scaler=trainer.accelerator.scaler,
            trainer=self,
            before_last_batch=self.batches.copies,
        )
        self.sums, self._best_step, self.is_over = Sums(trainer), None, False
        self._began(not self._is_from_folder)
        if self._is_from_folder:
            self.sums.read()
            return
        if (step := self._run.restore()) != state.global_step:
            raise _OtherStepError(step)
        if self.is_resuming:
            self.batches.note_restored()
            self.is_over = step >= state.max_steps or any(map(_has_stopped, self._stateful()))
            args.eval_on_start = False  # the first attempt has done that

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.accelerator.wait_for_everyone()  # until the last checkpoint is whole
        if args.load_best_model_at_end and self._best_step is not None:
            try:
                self._stored(self._best_step).load_into(model=self._trainer.model)
            except (KeyError, FileNotFoundError) as error:
                if not state.best_model_checkpoint:
                    warn(f"the best model is not loaded, so the model is the last one: {error}")

    def state_dict(self) -> dict[str, Any]:
        """Return the TrainerState with the callbacks' states, and the sums behind the logs."""
        trainer = self._trainer
        state = dataclasses.asdict(dataclasses.replace(trainer.state, log_history=[]))
        # Without times, equal trainings have equal checkpoints. The run has them as metrics.
        state["log_history"] = [
            {key: value for key, value in row.items() if not _OF_THE_MACHINE.search(key)}
            for row in trainer.state.log_history
        ]
        now = TrainerState(stateful_callbacks=self._stateful())
        state["stateful_callbacks"] = now.stateful_callbacks
        # The processes' states are kept alike, so that they suit another number of processes.
        del state["is_local_process_zero"], state["is_world_process_zero"]
        sums = self.sums.take()
        sums["window"] = self._windows or [sums["window"]]
        return {"state": state, "sums": sums, "best_step": self._best_step}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Put back all but the TrainerState, which the Trainer has read by now."""
        args, windows = self._trainer.args, saved["sums"]["window"]
        fits = len(windows) == args.world_size
        window = windows[args.process_index] if fits else sum(windows) / len(windows)
        self.sums.put_back({**saved["sums"], "window": window})
        self._best_step = saved["best_step"]
        states = {
            name: list(each) if isinstance(each, list) else [each]
            for name, each in saved["state"]["stateful_callbacks"].items()
        }
        for callback in self._stateful():
            with suppress(KeyError, IndexError):  # a callback that is new
                for name, value in states[type(callback).__name__].pop(0)["attributes"].items():
                    setattr(callback, name, value)

    def _stateful(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _stored(self, which: str | int) -> runstore.Checkpoint:
        return runstore.open(self._run.store_path).run(self._run.id).checkpoint(which)


class _SaveLast(TrainerCallback):
    """Puts off a save at an epoch's last step until that epoch has been logged and evaluated.

    A resume begins with the next epoch, so it would leave those out.
    """

    def __init__(self) -> None:
        self._is_due = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ends = state.epoch % 1 == 0 or control.should_training_stop
        if ends and "epoch" in (args.logging_strategy, args.eval_strategy, args.save_strategy):
            self._is_due, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save, self._is_due = control.should_save or self._is_due, False


def _has_stopped(callback: Any) -> bool:
    """Whether early stopping has ended the training. Other stops, as for time, are to go on."""
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    return bool(callback.early_stopping_patience_counter >= callback.early_stopping_patience)
