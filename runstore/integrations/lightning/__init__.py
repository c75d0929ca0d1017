"""A logger for Lightning, and two ways to keep its checkpoints in the store."""

import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import runstore
from runstore.errors import (
    InvalidError,
    NotFoundError,
    check_type,
    needs_extra,
    warn,
)
from runstore.integrations.lightning import hyperparameters, stubs
from runstore.integrations.lightning.stubs import Stub
from runstore.integrations.opening import LazyRun
from runstore.values.live.generators import global_state, set_global_state
from runstore.values.scalars import as_count

with needs_extra("lightning", "the Lightning logger"):
    import torch.distributed
    from lightning.pytorch import Callback
    from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.plugins.io import TorchCheckpointIO
    from lightning.pytorch.utilities import rank_zero_only
    from lightning.pytorch.utilities.exceptions import SIGTERMException
    from lightning.pytorch.utilities.migration import migrate_checkpoint
    from lightning.pytorch.utilities.seed import isolate_rng

    from runstore.integrations.lightning import loops, shards

_STATE = "lightning"  # the name under which a checkpoint holds Lightning's dict


class RunstoreLogger(Logger):
    """For `Trainer(logger=RunstoreLogger(project="digits", id="lr3e-4"))`.

    It takes the arguments of `runstore.init`, or an open run. Only rank 0 records. History is
    rewound to the checkpoint that `fit` resumes from. ModelCheckpoint's default folder is
    `save_dir/project/id/checkpoints`.
    """

    def __init__(
        self,
        run: runstore.Run | None = None,
        *,
        save_dir: str | os.PathLike[str] = "lightning_logs",
        **arguments: Any,
    ) -> None:
        super().__init__()
        self._run, self._save_dir = LazyRun(run, arguments), os.path.abspath(save_dir)
        self._state: _State | None = None  # if checkpoints go into the store
        self._loaded: tuple[str, str] | None = None  # the path and name of one of the run's own
        self._is_restored = False
        self._score: tuple[int | None, Any] = None, None  # the objective's last step and value
        self._error: BaseException | None = None
        self._saves_on_all_ranks = False

    @property
    def experiment(self) -> runstore.Run:
        """The run. On other ranks than 0, it writes nothing."""
        if self._saves_on_all_ranks and torch.distributed.is_initialized():
            if rank_zero_only.rank == 0:
                self._run.place(0, torch.distributed.get_world_size())
        return self._run.get(rank_zero_only.rank == 0)

    @property
    def name(self) -> str:
        """The project."""
        return str(self._run.arguments.get("project", "default"))

    @property
    def version(self) -> str:
        """The run's id."""
        # Every rank has to come to the same folder, or only some would find "last".
        known = self._run.current.id if self._run.current else self._run.arguments.get("id")
        return known or self.experiment.id

    @property
    def save_dir(self) -> str:
        return self._save_dir

    def log_hyperparams(self, params: object, *_: Any, **__: Any) -> None:
        self.experiment.config.update(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log the values on rank 0, and remember the objective's as the next score."""
        if rank_zero_only.rank == 0:
            self._run.log(metrics, step)
            arguments = self._run.arguments
            objective = arguments.get("maximize") or arguments.get("minimize")
            if objective and objective in metrics:
                self._score = step, metrics[objective]

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Attach to the model's trainer, of which no other call tells. No graph is stored."""
        try:
            trainer = model.trainer
        except (AttributeError, RuntimeError):
            return
        if not hasattr(trainer, "fit_loop"):  # Fabric
            return
        if self._state and not trainer.strategy.lightning_restore_optimizer:
            warn("this strategy does not load through RunstoreCheckpointIO: see RunstoreCheckpoint")
        if not any(isinstance(c, _Watch) and c.logger is self for c in trainer.callbacks):
            trainer.callbacks.append(_Watch(self))
        loaded, self._loaded = self._loaded, None
        if loaded and trainer.state.fn == "fit" and loaded[0] == str(trainer.ckpt_path):
            # Now, before the loaders draw. With several ranks, rank 0's generators alone would
            # be restored, and ranks that were seeded alike would part.
            with isolate_rng() if trainer.world_size > 1 else nullcontext():
                self._registered().restore(rewind_to=loaded[1])
            self._is_restored = True

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self.experiment.flush()  # or a power cut could keep the file and lose what led to it

    def finalize(self, status: str) -> None:
        """End the run after a failure. After a success it stays open, as a test may follow."""
        error, self._error = self._error, None
        if status == "failed":
            self._run.end(error or SystemExit(1))

    def _registered(self) -> runstore.Run:
        (run := self.experiment).register(**{_STATE: self._state})
        return run

    def _train_starts(self, trainer: Any) -> None:
        is_restored, self._is_restored = self._is_restored, False
        if is_restored or not trainer.is_global_zero:
            return
        run = self._registered()
        step = _last_step(trainer.fit_loop.state_dict(), trainer.global_step)
        if step < 0:
            self._run.start_afresh()
        elif trainer.ckpt_path:
            run.rewind(step)


class RunstoreCheckpoint(Checkpoint):
    """For `Trainer(logger=logger, callbacks=RunstoreCheckpoint(logger))`, with FSDP too.

    It takes the place of ModelCheckpoint, and writes no files. Every rank saves into the logger's
    run after each epoch, and after each `every_n_train_steps` updates. `fit` resumes from the run's
    last checkpoint if it has one. The logger's `keep` says which stay.
    """

    best_model_path = "best"  # what Lightning turns ckpt_path="best" into

    def __init__(self, logger: RunstoreLogger, *, every_n_train_steps: int | None = None) -> None:
        check_type(logger, RunstoreLogger, "logger must be a RunstoreLogger")
        every, logger._saves_on_all_ranks = every_n_train_steps, True
        self._logger, self._state = logger, _State(keeps=True)
        self._every = None if every is None else as_count(every, "every_n_train_steps")
        self._loops: loops.Loops | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        """Open the run on every rank, and stand in for Lightning's reading of a checkpoint."""
        if self._logger not in trainer.loggers or self._logger._state:
            raise InvalidError(
                "RunstoreCheckpoint needs its logger in Trainer(logger=...), and no "
                "RunstoreCheckpointIO"
            )
        shards.check_supported(trainer.strategy)
        if trainer.fast_dev_run:
            return
        self._join(trainer)
        connector = trainer._checkpoint_connector

        def resume_start(path: Any = None, **options: Any) -> None:
            del connector.resume_start
            if not self._load(trainer, path):
                connector.resume_start(path, **options)

        connector.resume_start = resume_start

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._loops:
            self._loops.attach()

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._loops:
            self._loops.detach()
        self._loops = None

    on_exception = teardown

    def _join(self, trainer: Any) -> None:
        lazy, size = self._logger._run, trainer.world_size
        if size > 1 and lazy.is_given:
            raise InvalidError("with several ranks, give RunstoreLogger an id, not an open run")
        # Rank 0 goes first, since it may overwrite the run, or pull it.
        run_id = trainer.strategy.broadcast(self._logger.experiment.id)
        if not trainer.is_global_zero:
            lazy.arguments |= {"id": run_id, "resume": "allow"}
            lazy.place(trainer.global_rank, size)
        lazy.get().register(**{_STATE: self._state})
        trainer.strategy.barrier()

    def _load(self, trainer: Any, path: Any) -> bool:
        """Load from the store what `fit` or "best" stands for. False if it has nothing for it."""
        run, is_fit, is_best = self._logger._run.get(), trainer.state.fn == "fit", path == "best"
        if is_fit:
            save = partial(self._save, trainer)
            self._loops = loops.Loops(trainer, run, self._every, save)
        has_one = _named(run, "last") is not None
        if not (is_best or (is_fit and (has_one or not path))):
            return False
        self._logger._is_restored = is_fit
        self._state.content = live = shards.layout(trainer) if has_one else {}
        before = global_state()
        try:
            if not is_fit:
                run.load_state("best")
            elif has_one or is_best or not self._logger._run.began_here:
                run.restore(rewind_to="best" if is_best else None)
        finally:
            checkpoint, self._state.content = self._state.content, {}
        if checkpoint is live:  # the run is new, or disabled
            return True
        if self._loops and loops.PLACE in checkpoint:
            # Setting up draws random numbers as it did the first time. Only then do they go on.
            self._loops.resume(checkpoint, global_state())
            set_global_state(before)
        shards.load(trainer, checkpoint)
        connector = trainer._checkpoint_connector
        connector._ckpt_path = f"run {run.id}"  # which tells others that this is a resume
        connector._loaded_checkpoint = migrate_checkpoint(checkpoint)[0]
        return True

    def _save(self, trainer: Any, step: int) -> None:
        assert self._loops
        checkpoint = hyperparameters.storable(shards.dump(trainer))
        self._state.content = checkpoint | {loops.PLACE: self._loops.state()}
        strategy = trainer.strategy
        self._state.owners = [strategy.model, *strategy.optimizers, *strategy._lightning_optimizers]
        try:
            self._logger._run.get().checkpoint(step, all_ranks=trainer.world_size > 1)
        finally:
            self._state.content, self._state.owners = {}, []
        strategy.barrier()  # so that it is whole before any rank goes on, or ends


class RunstoreCheckpointIO(TorchCheckpointIO):
    """For `Trainer(logger=logger, plugins=RunstoreCheckpointIO(logger))`.

    Checkpoints go into the logger's run, with no pickle. Each .ckpt file is a line of text that
    names one. What ModelCheckpoint removes or overwrites is freed. Ordinary .ckpt files still load.
    """

    def __init__(self, logger: RunstoreLogger) -> None:
        check_type(logger, RunstoreLogger, "logger must be a RunstoreLogger")
        super().__init__()
        self._logger = logger
        self._state = logger._state = logger._state or _State()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if "://" in str(path) or storage_options is not None:
            raise InvalidError(f"cannot save {path}: use a local path, and no storage_options")
        if "loops" not in checkpoint:  # the weights that a spawned rank hands to its parent
            super().save_checkpoint(checkpoint, path)
            return
        run, name = self._logger._registered(), self._name_of(path)
        step = _last_step(checkpoint["loops"]["fit_loop"], checkpoint["global_step"])
        scored_at, score = self._logger._score
        old = _named(run, name) if os.path.exists(path) or run.resumed else None
        self._state.content = hyperparameters.storable(checkpoint)
        try:
            is_saved = run.checkpoint(step, name=name, score=score if scored_at == step else None)
        finally:
            self._state.content = {}
        if not is_saved:  # the run is disabled
            super().save_checkpoint(checkpoint, path)
            return
        stubs.write(Path(path), Stub(run.store_path, run.id, name, step))
        if old:
            run.drop_checkpoint(old)

    def load_checkpoint(self, path: Any, *args: Any, **options: Any) -> dict[str, Any]:
        if not (stub := self._stub_at(path)):
            return dict(super().load_checkpoint(path, *args, **options))
        try:
            checkpoint = runstore.open(stub.store).run(stub.run).checkpoint(stub.name)
        except (KeyError, FileNotFoundError) as error:
            raise NotFoundError(f"{path} names a checkpoint that is gone: {error}") from None
        # The file of that name may lag behind, after a kill. A copy of it is simply out of date.
        if checkpoint.step != stub.step and stub.name != self._name_of(path):
            raise NotFoundError(f"{path} is a copy of {stub.name}, which was saved again since")
        if rank_zero_only.rank == 0 and _is_in(stub, self._logger._run.current):
            self._logger._loaded = str(path), stub.name
        return dict(checkpoint.load()[_STATE])

    def remove_checkpoint(self, path: Any) -> None:
        self._logger._loaded, stub = None, self._stub_at(path)
        if stub and not os.path.islink(path) and stub.name == self._name_of(path):
            if _is_in(stub, run := self._logger.experiment):
                with suppress(KeyError):  # a rewind has abandoned it
                    run.drop_checkpoint(stub.name)
        super().remove_checkpoint(path)

    def _name_of(self, path: Any) -> str:
        logger, file = self._logger, Path(path).resolve()
        folder = Path(logger.save_dir, logger.name, logger.version, "checkpoints").resolve()
        return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()

    def _stub_at(self, path: Any) -> Stub | None:
        stub = stubs.read(Path(path))
        if stub and not stub.store.is_dir():  # one was moved without the other
            return stub._replace(store=self._logger.experiment.store_path.resolve())
        return stub


class _State:
    """What is registered. Lightning gives it the state to save, and does its own loading."""

    def __init__(self, keeps: bool = False) -> None:
        self.content: dict[str, Any] = {}
        self._keeps = keeps
        self.owners: list[Any] = []  # whose state it is, for the check that nothing is left out

    def state_dict(self) -> dict[str, Any]:
        """Return Lightning's dict."""
        return self.content

    def load_state_dict(self, content: dict[str, Any]) -> None:
        """Keep the dict for Lightning, unless it has loaded it already."""
        if self._keeps:
            self.content = content


class _Watch(Callback):
    """Tells the logger what Lightning tells only to callbacks."""

    def __init__(self, logger: RunstoreLogger) -> None:
        self.logger = logger

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.logger._train_starts(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # With several ranks, only rank 0 has the run to hear of a request.
        if trainer.world_size == 1 and not self.logger._saves_on_all_ranks:
            if not trainer.fit_loop._should_accumulate():
                self.logger.experiment.exit_if_stopped(save=partial(_save_last, trainer))

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        # It is a SystemExit with no code, which would count as a success.
        is_signal = isinstance(error, SIGTERMException)
        self.logger._error = KeyboardInterrupt() if is_signal else error


def _save_last(trainer: Any) -> None:
    """Have ModelCheckpoint, if there is one, write the file that `ckpt_path="last"` loads."""
    if isinstance(saver := trainer.checkpoint_callback, ModelCheckpoint):
        wanted, saver.save_last = saver.save_last, True
        try:
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
        finally:
            saver.save_last = wanted


def _last_step(loop: Mapping[str, Any], global_step: int) -> int:
    """The step under which Lightning logs the last batch that is done. The first has step 0."""
    counter: int = loop["epoch_loop.state_dict"]["_batches_that_stepped"]
    batches = loop["epoch_loop.batch_progress"]["total"]["processed"]
    # The counter moves on only after a batch's validation. With several optimizers, global_step
    # runs ahead of it, and with accumulation the batches do.
    return counter - 1 if counter in (global_step, batches) else counter


def _named(run: runstore.Run, name: str) -> runstore.Checkpoint | None:
    with suppress(KeyError, FileNotFoundError):
        return runstore.open(run.store_path).run(run.id).checkpoint(name)
    return None


def _is_in(stub: Stub, run: runstore.Run | None) -> bool:
    return run is not None and (stub.store, stub.run) == (run.store_path.resolve(), run.id)
