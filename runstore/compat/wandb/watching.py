"""wandb.watch: hooks on torch modules that log histograms."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import runstore

CHOICES = ("gradients", "parameters", "all", None)  # of what to watch


class Watches:
    """The hooks that a run has put on models."""

    def __init__(self, log: Callable[[Mapping[str, Any]], None]) -> None:
        self._log = log
        self._handles: list[tuple[Any, Any]] = []  # a model, and one of its hooks
        self._count = 0

    def add(
        self,
        models: list[Any],
        what: str | None,
        every: int,
        first: int | None,
        log: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> None:
        """Hook the models. With `log`, their histograms go to that function instead."""
        log = log or self._log
        for number, model in enumerate(models, self._count if first is None else first):
            self._count += 1
            prefix = f"graph_{number}" if number else ""
            if what in ("parameters", "all"):
                hook = _Forward(log, f"parameters/{prefix}", every)
                self._handles.append((model, model.register_forward_hook(hook)))
            for name, parameter in model.named_parameters():
                if what in ("gradients", "all") and parameter.requires_grad:
                    on_gradient = self._gradient_hook(log, f"gradients/{prefix}{name}", every)
                    self._handles.append((model, parameter.register_hook(on_gradient)))

    def remove(self, models: list[Any] | None) -> None:
        """Remove the hooks of these modules, or of all."""
        for entry in list(self._handles):
            if models is None or any(entry[0] is model for model in models):
                entry[1].remove()
                self._handles.remove(entry)

    def _gradient_hook(
        self, log: Callable[[Mapping[str, Any]], None], key: str, every: int
    ) -> Callable[[Any], None]:
        calls = count(1)

        def hook(gradient: Any) -> None:
            if next(calls) % every == 0 and gradient is not None:
                log({key: _histogram(gradient)})

        hook.__torch_unserializable__ = True  # type: ignore[attr-defined]  # or torch.save warns
        return hook


class _Forward:
    """A module takes its hooks along into a copy or a file, where this one does nothing."""

    def __init__(
        self,
        log: Callable[[Mapping[str, Any]], None] | None = None,
        prefix: str = "",
        every: int = 1,
    ) -> None:
        self._log, self._prefix, self._every, self._calls = log, prefix, every, 0

    def __call__(self, model: Any, *_: Any) -> None:
        self._calls += 1
        if self._log and self._calls % self._every == 0:
            self._log({self._prefix + name: _histogram(p) for name, p in model.named_parameters()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, ()


def _histogram(tensor: Any) -> Any:
    from runstore.compat import media

    return runstore.Histogram(media.as_array(tensor.abs() if tensor.is_complex() else tensor))
