"""A callback for the Hugging Face Trainer, and its checkpoints in the store."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import runstore
from runstore.errors import InvalidError, StateError, check_type, needs_extra
from runstore.integrations.transformers.sums import Sums

with needs_extra("transformers", "the Trainer callback"):
    from transformers import TrainerCallback

    from runstore.integrations import prepared


class RunstoreCallback(TrainerCallback):
    """For `Trainer(callbacks=[RunstoreCallback(project="digits", id="lr3e-4")])`.

    It takes the arguments of `runstore.init`, or an open run. It records the training arguments,
    the model's config and all that the Trainer logs, on the main process. History is rewound to
    the checkpoint that training resumes from.
    """

    def __init__(self, run: runstore.Run | None = None, **arguments: Any) -> None:
        self._run = prepared.SharedRun(run, arguments)
        self._is_main = True
        self._is_idle = False  # another callback records for this Trainer
        self._is_restored: bool | None = None  # known only if checkpoints are in the store
        self._sums: Sums | None = None  # only if they are in folders
        self._epoch_ends = False  # from its last step until on_epoch_end

    @property
    def run(self) -> runstore.Run:
        """The run. On other processes than the main one, it writes nothing."""
        return self._run.get(self._is_main)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_main = args.process_index == 0
        for other in (other for other, seen in _by_name.items() if seen is state):
            other._run, other._is_idle = self._run, True

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        self._is_main = state.is_world_process_zero
        if self._is_idle:
            return
        self._sums = Sums.of_caller(state) if self._is_restored is None else None
        if self._sums and state.global_step:
            self._sums.read()
        if not self._is_main:
            return
        run, config = self.run, args.to_dict()  # which masks tokens
        if hasattr(described := getattr(model, "config", None), "to_dict"):
            config["model"] = described.to_dict()  # type: ignore[union-attr]
        run.config.update(config)
        if run.name == run.id and args.run_name not in (None, args.output_dir):
            run.edit(name=args.run_name)
        if self._is_restored:
            return
        if state.global_step:
            run.rewind(state.global_step)
        else:
            self._run.start_afresh()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any
    ) -> None:
        if state.is_world_process_zero and logs and not self._is_idle:
            if self._sums and {"train_loss", "train_runtime"} <= logs.keys():
                logs = {**logs, "train_loss": self._sums.mean_loss()}
            self._run.log({_key(name): value for name, value in logs.items()}, state.global_step)

    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **_: Any
    ) -> None:
        self.on_log(args, state, control, metrics)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A stop waits for the evaluation at the end of an epoch, which a resume would skip.
        self._epoch_ends = float(state.epoch).is_integer()
        self._exit_if_stopped(args, state, partial(_ask_for_a_save, control))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._epoch_ends:
            self._epoch_ends = False
            self._exit_if_stopped(args, state, partial(_ask_for_a_save, control))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._sums = None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._sums:
            self._sums.write()
        if state.is_world_process_zero:
            self.run.flush()  # or a power cut could keep the checkpoint and lose what led to it
        self._exit_if_stopped(args, state, lambda: True)

    def _exit_if_stopped(self, args: Any, state: Any, save: Callable[[], bool]) -> None:
        # With checkpoints in folders, only the main process has the run to hear of a request.
        all_can_hear = args.world_size == 1 or self._is_restored is not None
        if all_can_hear and not (self._is_idle or self._epoch_ends):
            run = self._run.get()
            run.exit_if_stopped(state.global_step, all_ranks=args.world_size > 1, save=save)


def _ask_for_a_save(control: Any) -> bool:
    """Have the Trainer save next, and put the stop off until it has."""
    control.should_save = True
    return False


class ReportTo(RunstoreCallback):
    """What `report_to="runstore"` stands for. It gives way to a callback that the script gives."""

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_main = args.process_index == 0
        self._run.arguments.setdefault("project", getattr(args, "project", "huggingface"))
        _by_name[self] = state


# With the state that all callbacks of one Trainer are shown at the end of its __init__.
_by_name: weakref.WeakKeyDictionary[ReportTo, Any] = weakref.WeakKeyDictionary()


def store_checkpoints(trainer: Any, **arguments: Any) -> runstore.Run:
    """Have a Trainer keep its checkpoints in the store, and `train()` resume from the last.

    It takes the arguments of `runstore.init`, which add to those of the trainer's
    `RunstoreCallback` if it has one. `save_total_limit` gives the default of `keep`, and
    `metric_for_best_model` the objective. Every process must make this call. It returns the run,
    with which to register any other state that changes in training.
    """
    from transformers import Trainer

    from runstore.integrations.transformers import checkpoints

    check_type(trainer, Trainer, "trainer must be a Trainer")
    checkpoints.check(trainer)
    callback, args = _callback_of(trainer), trainer.args
    lazy = callback._run
    if lazy.is_given and arguments:
        raise InvalidError(f"the run is open already: pass {', '.join(arguments)} to init()")
    if not lazy.is_given:
        if lazy.current:
            raise StateError("the run is open already: call store_checkpoints() before using it")
        arguments = {**lazy.arguments, **arguments}
        if (args.save_total_limit or 0) > 0:
            arguments.setdefault("keep", runstore.Keep(last=args.save_total_limit))
        if (metric := args.metric_for_best_model) and not {"maximize", "minimize"} & {*arguments}:
            key = _key(f"eval_{metric.removeprefix('eval_')}")
            arguments["maximize" if args.greater_is_better else "minimize"] = key
        callback._run = lazy = prepared.SharedRun(None, arguments)
    run = prepared.open_on_every_process(lazy)
    checkpoints.attach(trainer, run, partial(setattr, callback, "_is_restored"))
    return run


def _callback_of(trainer: Any) -> RunstoreCallback:
    """Return the trainer's own callback, or else that of `report_to`, or else add one."""
    ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, RunstoreCallback)]
    if not ours:
        trainer.add_callback(added := ReportTo())
        added.on_init_end(trainer.args, trainer.state, trainer.control)
        ours = [added]
    for other in ours[:-1]:
        if isinstance(other, ReportTo):
            trainer.remove_callback(other)
    ours[-1]._is_main = trainer.args.process_index == 0
    return ours[-1]


def _key(name: str) -> str:
    """As in the Trainer's other integrations, so that curves compare."""
    stage, _, rest = name.partition("_")
    return f"{stage}/{rest}" if rest and stage in ("eval", "test") else f"train/{name}"
