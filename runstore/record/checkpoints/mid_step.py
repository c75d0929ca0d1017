"""Noticing a checkpoint that was saved in the middle of a training step.

Most right loops leave gradients lying about after an update, so a checkpoint cannot tell by itself
whether they are pending. It watches until the optimizer's next update, with hooks that only read.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from runstore.record.checkpoints.omissions import is_saved, sample_of
from runstore.values.state import shards
from runstore.values.state.tree import Encoded


class MidStep:
    """Watches each optimizer from a checkpoint until its next update, and warns once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._has_warned = warn, False
        self._watches: list[_Watch] = []

    def saved(self, step: int, optimizing: list[Any], trees: Mapping[str, Encoded]) -> None:
        """Begin to watch the optimizers among `optimizing`, which has their schedulers too."""
        self.stop()
        if self._has_warned:
            return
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
                self._watches.append(_Watch(step, optimizer, parameter, behind, self._found))

    def stop(self) -> None:
        """Remove the hooks."""
        while self._watches:
            self._watches.pop().stop()

    def _found(self, step: int, when: str) -> None:
        if self._has_warned:  # for another optimizer
            return
        self._has_warned = True
        self._warn(
            f"the checkpoint at step {step} was saved {when}, so a resume from it will not be "
            "exact: make checkpoint() the last thing in its step"
        )


class _Watch:
    """Sees what becomes of one gradient, and of the schedulers that are one step behind."""

    def __init__(
        self,
        step: int,
        optimizer: Any,
        parameter: Any,
        behind: list[Any],
        report: Callable[[int, str], None],
    ) -> None:
        self._step, self._parameter, self._behind, self._report = step, parameter, behind, report
        self._on_update, self._on_backward = optimizer.register_step_post_hook(self._updated), None
        self._was_added_to = False
        if parameter is not None:
            # A mark, since a weak reference would keep Module.to() from swapping a DTensor.
            parameter.grad._runstore_step, self._sample = step, sample_of(parameter.grad)
            self._on_backward = parameter.register_hook(self._before_adding)

    def stop(self) -> None:
        self._on_update.remove()
        self._forget()

    def _forget(self) -> None:
        if self._on_backward:
            self._on_backward.remove()
        self._parameter, self._behind = None, []

    def _before_adding(self, _: Any) -> None:
        if self._parameter is not None and not sys.modules["torch"].compiler.is_compiling():
            self._was_added_to = True
            if not _is_set(self._parameter.grad):
                self._parameter = None

    def _updated(self, optimizer: Any, *_: Any) -> None:
        if sys.modules["torch"].compiler.is_compiling():
            return
        gradient = None if self._parameter is None else self._parameter.grad
        is_kept = getattr(gradient, "_runstore_step", None) == self._step
        is_pending = is_kept and (self._was_added_to or sample_of(gradient) == self._sample)
        has_caught_up = any(each.last_epoch == self._step for each in self._behind)
        # torch is looping over the hooks, so only the last may be removed now.
        is_last = next(reversed(optimizer._optimizer_step_post_hooks)) == self._on_update.id
        (self.stop if is_last else self._forget)()
        if is_pending and self._was_added_to:
            self._report(self._step, "while gradients were being accumulated")
        elif is_pending:
            self._report(self._step, "before optimizer.step(), with gradients pending")
        elif has_caught_up:
            self._report(self._step, "before scheduler.step()")


def _with_gradient(optimizer: Any) -> Any:
    """Return the first parameter that has a gradient, unless that has been zeroed."""
    every = (each for group in optimizer.param_groups for each in group["params"])
    first = next((each for each in every if each.requires_grad and each.grad is not None), None)
    return first if first is not None and _is_set(first.grad) else None


def _is_set(gradient: Any) -> bool:
    if shards.is_distributed(gradient):
        gradient = gradient.to_local()  # or any() would be a collective call
    return gradient is not None and not gradient.is_sparse and bool(gradient.any())
