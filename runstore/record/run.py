"""`Run`, which a script writes through. It delegates to the folders of this package."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from msgspec.structs import replace

from runstore import events, printing
from runstore.errors import Error, InvalidError, NoAttributeError, StateError, UnsupportedError
from runstore.events import Alerted, Configured, Ended, Objective
from runstore.history.checkpoints.catalog import Checkpoint
from runstore.history.maintenance.editing import labels_of
from runstore.record.attempt.recorder import Recorder
from runstore.record.capture.watcher import Watcher
from runstore.record.checkpoints.resume import Resumer
from runstore.record.checkpoints.saving import Saver
from runstore.record.early_exit import EarlyExit
from runstore.record.logging.inputs import Inputs
from runstore.record.logging.logger import Logger
from runstore.record.logging.workspace import Workspace
from runstore.record.process import exits
from runstore.record.process.preemption import Preemption
from runstore.storage import fs
from runstore.values.config.mapping import Config
from runstore.values.config.plain import leaves, plain_config
from runstore.values.scalars import as_count, as_path, as_step, checked_text

if TYPE_CHECKING:
    from runstore.record.logging.meters import Meters


class Run:
    """An open run. `runstore.init` makes one; `finish` or the end of a `with` block closes it."""

    def __init__(
        self, recorder: Recorder, name: str, config: dict[str, Any], objective: Objective | None
    ) -> None:
        self._recorder, self._name = recorder, name
        self._config = Config(
            config, lambda new: recorder.write_control(Configured(events.now(), new))
        )
        self._logger = Logger(recorder)
        self._saver = Saver(recorder, self._logger, objective)
        self._resumer = Resumer(recorder, self._logger, self._saver)
        self._preemption = Preemption()
        self._early_exit = EarlyExit(
            recorder, self._preemption, self._saver, self._resumer, self.checkpoint, self._end
        )
        self._owns_store = recorder.request.temporary
        self._workspace = Workspace(recorder)
        self._inputs = Inputs(recorder)
        self._watcher = Watcher(recorder)
        exits.watch(self)
        self._watcher.start()

    @property
    def id(self) -> str:
        """The id, which stays the same when the run is resumed."""
        return self._recorder.request.run_id

    @property
    def name(self) -> str:
        """The name that it was given, or else its id."""
        return self._name

    @property
    def store_path(self) -> Path:
        """The folder of the store, as for `runstore.open(run.store_path)`."""
        return self._recorder.request.root

    @property
    def step(self) -> int:
        """The highest live step, or the restored one if that is higher. 0 on a new run."""
        return self._resumer.step

    @property
    def resumed(self) -> bool:
        """Whether the run had been opened before."""
        return self._recorder.resumed

    @property
    def is_open(self) -> bool:
        """Whether it has not ended yet. In a forked child, its parent's run is not open."""
        return exits.is_watched(self)

    @property
    def config(self) -> Config:
        """The config of all attempts, merged. Assignment and `update` are recorded."""
        return self._config

    def edit(
        self,
        *,
        name: str | None = None,
        tags: Iterable[str] | None = None,
        group: str | None = None,
        notes: str | None = None,
    ) -> None:
        """Replace the labels that are given."""
        self._recorder.write_control(labels := labels_of(name, group, notes, tags))
        if labels.name is not None:
            self._name = labels.name or self.id

    def export_config(self, path: str | os.PathLike[str]) -> None:
        """Write the config as a .yaml or .json file."""
        from runstore.values.config import config_files

        config_files.write(plain_config(self._config), as_path(path))

    def log(
        self,
        values: Mapping[Any, Any],
        step: int | None = None,
        *,
        prefix: str = "",
        suffix: str = "",
        skip_invalid: bool = False,
        progress: bool = False,
    ) -> None:
        """Record values at a step. Once this returns, they survive the death of the process.

        Numbers and one-element tensors are metrics. Text, images, figures, arrays and runstore's
        value types are stored too, and None is skipped. Nested dicts flatten with "/", and
        `prefix` and `suffix` go around each key as they are. The default step is one past the
        highest live one.

        A value that cannot be stored raises after the others were logged, or with `skip_invalid`
        warns, once for its key. `progress` shows a bar while images and the like are stored.
        """
        logger = self._logger
        if skip_invalid or progress or logger.echoes:
            logger.log_anything(values, step, prefix, suffix, skip_invalid, progress)
        else:
            logger.log(values, step, prefix, suffix)

    def log_memory(self, tag: str) -> dict[str, float]:
        """Record the memory in use under `tag`, in the view `system`, and return the readings."""
        return self._watcher.memory(checked_text(tag, "tag"))

    def alert(self, title: str, text: str = "") -> None:
        """Record an alert at the current step, for the view `alerts` and for `runstore watch`."""
        hide = self._recorder.request.mask.text
        title, text = hide(checked_text(title, "title")), hide(checked_text(text, "text"))
        self._recorder.write(events.encode(Alerted(events.now(), "alert", self.step, title, text)))

    def meters(
        self,
        total: int | None = None,
        *,
        log_every: int = 100,
        checkpoint_every: int | None = None,
        background: bool = False,
        all_ranks: bool = False,
        new_hyperparameters: bool = False,
    ) -> "Meters":
        """Running means for a loop of `total` steps, as in `for step in meters: meters.add(...)`.

        Every `log_every` steps they are logged, printed and reset. With `checkpoint_every` there
        are checkpoints that often, and at the start and the end. The loop restores the run, so
        register everything before it. `background` and `all_ranks` are as for `checkpoint`, and
        `new_hyperparameters` is as for `restore`.
        """
        from runstore.record.logging.meters import Meters, Plan

        def say(line: str) -> None:
            if self._recorder.request.speaks:
                printing.say(line)

        if "meters" in self._resumer.objects:
            raise StateError("the run has its meters already: one set can hold many groups")
        total = None if total is None else as_count(total, "total", least=0)
        every = None if checkpoint_every is None else as_count(checkpoint_every, "checkpoint_every")
        save = partial(self.checkpoint, background=background, all_ranks=all_ranks)
        restore = partial(self.restore, new_hyperparameters=new_hyperparameters)
        end_of_step = partial(
            self._early_exit.after_meters, all_ranks=all_ranks, has_checkpoints=bool(every)
        )
        plan = Plan(total, as_count(log_every, "log_every"), every, restore, save, end_of_step, say)
        self.register(meters=(meters := Meters(self, plan)))
        self._recorder.stop_listener.expect_calls()
        return meters

    def last(self, key: str, default: Any = None) -> Any:
        """The latest live value that this rank logged under `key`, in any attempt."""
        return self._logger.last(key, default)

    def history(self, key: str) -> list[tuple[int, Any]]:
        """Each step and live value that this rank logged under `key`, in the order logged."""
        return self._logger.history(key)

    def register(self, **objects: Any) -> None:
        """Name what checkpoints hold, as in `register(model=model, optimizer=optimizer)`.

        Each is an object with `state_dict` and `load_state_dict`, a random generator, an object of
        Keras 3 or Flax NNX, or a dataclass, dict or list of arrays, plain values and such objects.
        All are restored in place, so what cannot change, such as a `TrainState`, goes into a dict.
        None is skipped. The global generators of Python, NumPy and torch are always included.
        """
        self._resumer.register(objects)

    def checkpoint(
        self,
        step: int | None = None,
        *,
        score: float | None = None,
        name: str | None = None,
        background: bool = False,
        all_ranks: bool = False,
        if_best: bool = False,
    ) -> bool:
        """Save the registered objects, durably. Make it the last thing in its step.

        `step` counts the updates completed. It defaults to `Run.step`, or just after `load_state`
        to the step that was loaded. Without `score`, the score is the objective's value at this
        step, or else in the log() call just before.
        Saving a step again replaces its unnamed checkpoint; using a name again moves the name.

        With `background`, it returns once the state is copied, and a failure is raised by the
        next checkpoint, flush or finish. With `all_ranks`, for sharded state, the checkpoint
        exists only once every rank has made this call. With `if_best`, it is saved only if its
        score is a new best. Returns whether it is saved.
        """
        self._recorder.check_may_control("checkpoint")
        return self._saver.save(
            self._resumer.objects,
            self._resumer.step_to_save(step),
            score=score,
            name=name,
            background=background,
            all_ranks=all_ranks,
            if_best=if_best,
        )

    def drop_checkpoint(self, which: Checkpoint | str | int) -> None:
        """Drop a checkpoint of this run, or the one with that name or step, and free its disk.

        It is for a framework that decides what to keep. Otherwise, see `Keep`.
        """
        self._recorder.check_may_control("drop_checkpoint")
        self._saver.drop(which)

    def catch_preemption(self, *signals: int) -> None:
        """Have SIGTERM and SIGUSR1, or the signals given, take effect in `exit_if_preempted`.

        Handlers that you have installed before are still called. Under submitit its signal is
        caught too, and it requeues the job once the run has saved and ended.
        """
        self._recorder.check_may_control("catch_preemption")
        self._preemption.catch(signals)
        self._recorder.stop_listener.expect_calls()

    def exit_if_preempted(self, step: int | None = None, *, all_ranks: bool = False) -> None:
        """If a caught signal has come: checkpoint, end as "interrupted", and raise SystemExit.

        Call it at the end of each step. With `all_ranks` it is a collective call, which makes
        all ranks stop at the same step. It also does all that `exit_if_stopped` does.
        """
        self._early_exit.if_preempted(step, all_ranks)

    def exit_if_stopped(
        self,
        step: int | None = None,
        *,
        all_ranks: bool = False,
        save: Callable[[], bool | None] | None = None,
    ) -> None:
        """If `Store.stop` has asked for it: checkpoint, end as "interrupted", and raise SystemExit.

        Call it at the end of each step, on every rank that has opened the run. They all stop at
        the same step, with no collective call. `all_ranks` is as for `checkpoint`. `save` is
        called in place of `checkpoint`, and may return False to put the stop off to the next call.
        """
        self._early_exit.if_stopped(step, all_ranks, save)

    def restore(
        self, *, rewind_to: str | int | None = None, new_hyperparameters: bool = False
    ) -> int:
        """Load the last checkpoint, rewind history to it, and return its step.

        With no checkpoint it returns 0, and supersedes what earlier attempts logged.
        `rewind_to` ("best", a step or a name) goes further back, and abandons what came after.
        With `new_hyperparameters`, the settings of torch's optimizers and schedulers, such as the
        learning rate, are the script's, and all else is the checkpoint's.
        """
        return self._resumer.restore(rewind_to, new_hyperparameters)

    def load_state(self, which: str | int) -> int:
        """Load the registered objects from "best", "last", a step or a name. Returns the step.

        It changes neither history nor the global generators.
        """
        return self._resumer.load_state(which)

    def rewind(self, step: int, keys: Iterable[str] | None = None) -> None:
        """Supersede all above `step`, for scripts that keep their own checkpoint files.

        With `keys`, only the records of those keys, and no checkpoint.
        """
        self._resumer.rewind(step, keys)

    def save(self, path: str | os.PathLike[str], *, name: str | None = None) -> None:
        """Store a file, a folder or a glob's matches, as they are now.

        `name` is the path to store the file or folder under, in place of its own.
        """
        from runstore.values import files

        self._recorder.check_open()
        if not self._recorder.disabled:
            self._workspace.save(files.find(path, self._recorder.request.root, name))

    def use(self, what: Checkpoint | str | os.PathLike[str], name: str | None = None) -> str | None:
        """Record that the run consumes a checkpoint, a file or a folder, in the view `inputs`.

        Data is fingerprinted by its content and not copied. A resume warns if the input of this
        `name` has changed. The default name is the file's or folder's, or the checkpoint's run id.
        Returns the fingerprint, or None if the run is disabled or rank 0 is left to read the data.
        """
        return self._inputs.use(what, name)

    def path(self, name: str | os.PathLike[str] = "") -> Path:
        """A path in the run's own folder, for a library to write to. `finish` stores what is there.

        The folders above it are made, and it too if it ends in "/". They outlast a resume.
        """
        return self._workspace.path(name)

    def flush(self) -> None:
        """Make all so far survive a power cut, a checkpoint in the background included."""
        try:
            self._saver.wait()
        finally:
            self._recorder.sync()

    def finish(self, exit_code: int = 0) -> None:
        """End the attempt and compact the run. A non-zero code marks it as failed."""
        code = as_step(exit_code, "exit_code")
        if abs(code) >= 2**32:
            raise InvalidError(f"exit_code {code} is out of range")
        self._end(exits.by_exit_code(code))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(exits.by_exception(error))

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("name", "tags", "group", "notes"):  # which W&B's runs take, and record
            raise NoAttributeError(f"a run's {name} is set with run.edit({name}=...)")
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a Run cannot be pickled or copied. In another process, open it with "
            f"runstore.init({self._recorder.request.project!r}, id={self.id!r}, resume='attach')"
        )

    def __repr__(self) -> str:
        return f"<Run {self.id} of project {self._recorder.request.project}>"

    def _repr_html_(self) -> str:
        from runstore import markup

        request = self._recorder.request
        facts = {"project": request.project, "name": self._name, "step": self.step}
        config = markup.entries("config", dict(leaves(self._config)))
        return markup.card(f"Run {self.id}", facts | {"store": request.root}, config)

    def _end(self, ended: Ended) -> None:
        failure = self._saver.finish()
        try:
            self._workspace.finish()
            if ended.status == "finished":
                self._inputs.finish()
        except Error as error:
            failure = failure or error
        self._watcher.stop()
        if failure and ended.status == "finished":
            ended = exits.by_exception(failure)
        self._preemption.release()
        self._recorder.end(replace(ended, time=events.now()))
        exits.release(self)
        if self._owns_store:
            with suppress(OSError):
                fs.remove_tree(self._recorder.request.root)
        self._preemption.requeue_if_due()
        if failure:
            raise failure

    def _after_fork(self) -> None:
        self._recorder.after_fork()
        self._logger.after_fork()
        self._saver.after_fork()
        self._preemption.after_fork()
        self._workspace.after_fork()
        self._inputs.after_fork()
        self._watcher.after_fork()
        self._owns_store = False
