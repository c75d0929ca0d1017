"""The place of Lightning's fit loop: where it can be saved whole, and how to go back there.

Lightning has no hook between two batches or two epochs. Its own checkpoints are saved before a
step's logging, validation or plateau schedulers, which a resume then skips. So this module follows
methods of the loops themselves, and adds what Lightning's dict lacks.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)

import runstore
from runstore.values.live.generators import global_state, set_global_state

PLACE = "runstore"  # the key in Lightning's dict for what is added to it


class Loops:
    """Follows one `fit`, and calls `save` after every `every` steps and after every epoch."""

    def __init__(
        self, trainer: Any, run: runstore.Run, every: int | None, save: Callable[[int], None]
    ) -> None:
        self._trainer, self._run, self._every, self._save = trainer, run, every, save
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._hooks = ExitStack()
        self._start: dict[str, Any] | None = (
            None  # the generators as the epoch began, until it ends
        )
        self._resumed: tuple[dict[str, Any], dict[str, Any]] | None = None  # until it is put to use
        self._sums: dict[str, Any] = {}  # of the epoch's means, until their keys are logged again
        self._saved_step: int | None = None

    def state(self) -> dict[str, Any]:
        """Return what an exact resume needs beyond Lightning's dict."""
        metrics = self._epoch._results.items() if self._start else ()
        sums = {
            key: (metric.value, getattr(metric, "cumulated_batch_size", None))
            for key, metric in metrics
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        return {
            "start": self._start,
            "generators": [generator.get_state() for generator in self._generators()],
            "loaders": self._loader_states(),
            "sums": self._sums | sums,
            "monitored": dict(self._trainer.callback_metrics),
        }

    def resume(self, checkpoint: dict[str, Any], generators: dict[str, Any]) -> None:
        """Have training go on from the checkpoint's place, with these global generators."""
        self._resumed = checkpoint[PLACE], generators
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    def attach(self) -> None:
        """Start following the loops, as training starts."""
        self._follow(self._epoch, "reset", self._reset_epoch)
        self._follow(self._epoch, "on_run_start", self._begin_epoch)
        self._follow(self._epoch, "on_advance_end", self._end_batch)
        self._follow(self._fit, "on_advance_end", self._end_epoch)
        # Lightning restores how long they have waited, but would train on for an epoch.
        for stopper in self._trainer.callbacks if self._resumed else ():
            if isinstance(stopper, EarlyStopping) and stopper.wait_count >= max(
                stopper.patience, 1
            ):
                self._trainer.should_stop = True
        if self._resumed:
            self._set_up_callbacks()
        if self._resumed and not self._resumed[0]["start"]:
            self._go_back()
            self._forget_the_restart()

    def detach(self) -> None:
        """Leave the loops as they were."""
        self._hooks.close()

    def _follow(self, loop: Any, name: str, hook: Callable[[Callable[[], None]], None]) -> None:
        method = getattr(loop, name)
        setattr(loop, name, lambda *args: hook(lambda: method(*args)))
        self._hooks.callback(delattr, loop, name)

    def _reset_epoch(self, proceed: Callable[[], None]) -> None:
        if not self._resumed:
            proceed()
            return
        with warnings.catch_warnings():  # Lightning does not know that the data will go back too
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            proceed()

    def _begin_epoch(self, proceed: Callable[[], None]) -> None:
        if self._resumed:
            self._go_back()
            proceed()
            self._forget_the_restart()
        else:
            self._start = self._random_state()
            proceed()

    def _end_batch(self, proceed: Callable[[], None]) -> None:
        self._add_saved_sums()
        proceed()
        loop = self._epoch
        if not loop._should_accumulate() and not loop._num_ready_batches_reached():
            if loop.done or (self._every and loop._batches_that_stepped % self._every == 0):
                self._save_once()
            self._exit_if_stopped()

    def _end_epoch(self, proceed: Callable[[], None]) -> None:
        proceed()
        self._start, self._sums = None, {}
        self._save_once()  # unless a stop has cut the epoch short, which then can go on later
        self._exit_if_stopped()

    def _exit_if_stopped(self) -> None:
        step, all_ranks = self._epoch._batches_that_stepped - 1, self._trainer.world_size > 1
        self._run.exit_if_stopped(step, all_ranks=all_ranks, save=self._save_once)

    def _save_once(self) -> None:
        if (step := self._epoch._batches_that_stepped - 1) != self._saved_step and step >= 0:
            self._saved_step = step
            self._save(step)

    def _set_up_callbacks(self) -> None:
        """Repeat what Lightning's callbacks set up as an epoch starts, which a resume may skip."""
        trainer = self._trainer
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        settings = list(map(dict, groups))
        for callback in trainer.callbacks:
            is_averaging = (
                isinstance(callback, StochasticWeightAveraging)
                and callback._scheduler_state
                and trainer.current_epoch <= callback.swa_end
            )
            if is_averaging or isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        for group, restored in zip(groups, settings, strict=True):
            group.update(restored)  # a scheduler takes a step as it is made

    def _go_back(self) -> None:
        """Put the data and the generators where they were."""
        assert self._resumed
        (state, generators), self._resumed = self._resumed, None
        fit, self._start, self._sums = self._fit, state["start"], state["sums"]
        loaders, fetcher = fit._combined_loader, fit._data_fetcher
        done = self._epoch.batch_progress.current.completed if self._start else 0
        if state["loaders"]:
            for loader in loaders.flattened:
                _set_sampler_epoch(loader, self._trainer.current_epoch - (not self._start))
            loaders._load_state_dicts(state["loaders"])
            iter(fetcher)
        elif self._start:
            self._set_random_state(self._start)
            if self._trainer.current_epoch:  # the first epoch's iterator is made before it begins
                iter(fetcher)
            skipped = sum(next(fetcher, None) is not None for _ in range(done))
            fetcher.fetched -= skipped  # Lightning adds them
        self._set_random_state({"global": generators, "own": state["generators"]})
        self._trainer.callback_metrics.update(state["monitored"])

    def _forget_the_restart(self) -> None:
        """Keep Lightning from making up for a step that it takes to be half done."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _add_saved_sums(self) -> None:
        for key in self._sums.keys() & self._epoch._results.keys():
            metric, (value, count) = self._epoch._results[key], self._sums.pop(key)
            is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
            combine = metric.meta.reduce_fx if is_extreme else torch.add
            metric.value = combine(metric.value, value.to(metric.value.device))
            if count is not None:
                metric.cumulated_batch_size = metric.cumulated_batch_size + int(count)

    def _loader_states(self) -> list[Any]:
        """The loaders' own states, if they tell all. If not, a resume draws the batches again."""
        loaders = self._fit._combined_loader
        is_wrapped = any(isinstance(each, DistributedSamplerWrapper) for each in self._samplers())
        states = [] if is_wrapped else loaders._state_dicts()
        return states if len(states) == len(loaders.flattened) else []

    def _samplers(self) -> list[Any]:
        """The loaders' samplers, and those that Lightning has wrapped to share them among ranks."""
        loaders = self._fit._combined_loader.flattened
        holders = [*loaders, *(getattr(loader, "batch_sampler", None) for loader in loaders)]
        samplers: list[Any] = [getattr(holder, "sampler", None) for holder in holders]
        wrappers = [each for each in samplers if isinstance(each, DistributedSamplerWrapper)]
        return samplers + [wrapper.dataset._sampler for wrapper in wrappers]

    def _generators(self) -> list[Any]:
        sources = [*self._fit._combined_loader.flattened, *self._samplers()]
        own = (getattr(source, "generator", None) for source in sources)
        return [generator for generator in own if isinstance(generator, torch.Generator)]

    def _random_state(self) -> dict[str, Any]:
        return {"global": global_state(), "own": [g.get_state() for g in self._generators()]}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        set_global_state(state["global"])
        for generator, saved in zip(self._generators(), state["own"], strict=False):
            generator.set_state(saved)
