"""Noticing a checkpoint that was saved in the middle of a training step.

Most right loops leave gradients lying about after an update, so a checkpoint cannot tell by itself
whether they are pending. It watches until the optimizer's next update, with hooks that only read.
"""

import sys
from collections.abc import Mapping
from typing import Any

from runstore.errors import warn
from runstore.record.checkpoints.omissions import is_saved, sample_of
from runstore.values.state import shards
from runstore.values.state.tree import Encoded

_ADVICE = "so a resume from it will not be exact: make checkpoint() the last thing in its step"


class MidStep:
    """Watches each optimizer from a checkpoint until its next update, and warns once."""

    def __init__(self) -> None:
        self._watches: list[_Watch] = []

    def saved(self, step: int, optimizing: list[Any], trees: Mapping[str, Encoded]) -> None:
        """Begin to watch the optimizers among `optimizing`, which has their schedulers too."""
        has_warned = any(watch.has_warned for watch in self._watches)
        self.stop()
        if has_warned:
            return
        self._watches = []
        # A wrapper, such as Accelerate's, has no hooks of its own.
        for optimizer in (o for o in optimizing if "_optimizer_step_post_hooks" in vars(o)):
            behind = [
                each
                for each in optimizing
                if vars(each).get("optimizer") is optimizer
                and vars(each).get("last_epoch") == step - 1
            ]
            parameter = _with_gradient(optimizer)
            if parameter is not None and is_saved(parameter.grad, trees):
                parameter = None
            if behind or parameter is not None:
                self._watches.append(_Watch(step, optimizer, parameter, behind))

    def stop(self) -> None:
        """Remove the hooks."""
        for watch in self._watches:
            watch.stop()


class _Watch:
    """Sees what becomes of one gradient, and of the schedulers that are one step behind."""

    def __init__(self, step: int, optimizer: Any, parameter: Any, behind: list[Any]) -> None:
        self._step, self._parameter, self._behind = step, parameter, behind
        self._hooks = [optimizer.register_step_post_hook(self._updated)]
        self._was_added_to = self.has_warned = False
        if parameter is not None:
            # A weak reference to it would make Module.to() fail for DTensors, which it swaps.
            self._token = parameter.grad._runstore_token = object()
            self._sample = sample_of(parameter.grad)
            self._hooks.append(parameter.register_hook(self._before_adding))

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._parameter, self._behind = None, []

    def _before_adding(self, _: Any) -> None:
        if self._parameter is not None and not sys.modules["torch"].compiler.is_compiling():
            self._was_added_to = True
            if not _is_set(self._parameter.grad):
                self._parameter = None

    def _updated(self, *_: Any) -> None:
        if sys.modules["torch"].compiler.is_compiling():
            return
        gradient = None if self._parameter is None else self._parameter.grad
        is_kept = gradient is not None and vars(gradient).get("_runstore_token") is self._token
        is_pending = is_kept and (self._was_added_to or sample_of(gradient) == self._sample)
        has_caught_up = any(each.last_epoch == self._step for each in self._behind)
        self.stop()
        self.has_warned = is_pending or has_caught_up
        saved = f"the checkpoint at step {self._step} was saved"
        if is_pending:
            when = "while gradients were being accumulated" if self._was_added_to else ""
            warn(f"{saved} {when or 'before optimizer.step()'}, with gradients pending, {_ADVICE}")
        elif has_caught_up:
            warn(f"{saved} before scheduler.step(), {_ADVICE}")


def _with_gradient(optimizer: Any) -> Any:
    """Return the first parameter that has a gradient, unless that has been zeroed."""
    every = (each for group in optimizer.param_groups for each in group["params"])
    first = next((each for each in every if each.requires_grad and each.grad is not None), None)
    return first if first is not None and _is_set(first.grad) else None


def _is_set(gradient: Any) -> bool:
    if shards.is_distributed(gradient):
        gradient = gradient.to_local()  # or any() would be a collective call
    return gradient is not None and not gradient.is_sparse and bool(gradient.any())
