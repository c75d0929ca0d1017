"""A callback for the Hugging Face Trainer."""

from collections.abc import Mapping
from typing import Any

import runstore
from runstore.errors import needs_extra
from runstore.integrations.opening import LazyRun

with needs_extra("transformers", "the Trainer callback"):
    from transformers import TrainerCallback


class RunstoreCallback(TrainerCallback):
    """For `Trainer(callbacks=[RunstoreCallback(project="digits", id="lr3e-4")])`.

    It takes the arguments of `runstore.init`, or an open run. It records the training arguments,
    the model's config and all that the Trainer logs, on the main process. History is rewound to
    the checkpoint that training resumes from.
    """

    def __init__(self, run: runstore.Run | None = None, **arguments: Any) -> None:
        self._run = LazyRun(run, arguments)
        self._is_main = True

    @property
    def run(self) -> runstore.Run:
        """The run. On other processes than the main one, it writes nothing."""
        return self._run.get(self._is_main)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_main = args.process_index == 0

    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, **_: Any
    ) -> None:
        self._is_main = state.is_world_process_zero
        if not self._is_main:
            return
        run, config = self.run, args.to_dict()  # which masks tokens
        if hasattr(described := getattr(model, "config", None), "to_dict"):
            config["model"] = described.to_dict()  # type: ignore[union-attr]
        run.config.update(config)
        if run.name == run.id and args.run_name not in (None, args.output_dir):
            run.edit(name=args.run_name)
        if state.global_step:
            run.rewind(state.global_step)
        else:
            self._run.start_afresh()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any
    ) -> None:
        if state.is_world_process_zero and logs:
            self._run.log({_key(name): value for name, value in logs.items()}, state.global_step)

    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **_: Any
    ) -> None:
        self.on_log(args, state, control, metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self.run.flush()  # or a power cut could keep the checkpoint and lose what led to it


def _key(name: str) -> str:
    """As in the Trainer's other integrations, so that curves compare."""
    stage, _, rest = name.partition("_")
    return f"{stage}/{rest}" if rest and stage in ("eval", "test") else f"train/{name}"
