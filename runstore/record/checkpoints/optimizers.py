"""Finding torch's optimizers and schedulers among registered objects, and reading their settings.

All of it goes by attributes, so that wrappers and other libraries' classes count too.
"""

import copy
import dataclasses
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

_MAX_DEPTH, _MAX_ITEMS = 8, 1000  # of what is searched; a larger container holds data
# What a group or a scheduler has besides its settings: progress, and how the step is computed.
_NO_SETTINGS = {
    *("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable"),
    *("last_epoch", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"),
    *("T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter", "verbose"),
}
SCHEDULED = " with a scheduler"  # ends the text of a learning rate that is a schedule's base

Holders = dict[str, dict[str, Any]]  # parameter groups and schedulers' attributes, by their paths


class Optimization(NamedTuple):
    """An optimizer and the schedulers that drive it. Paths start with a registered name."""

    path: str
    optimizer: Any
    schedulers: list[Any]  # the outermost, in the order of registration
    parts: dict[str, Any]  # those, and the schedulers and callable objects inside them

    def groups(self) -> Holders:
        """Return the parameter groups as they are now. A load replaces them."""
        groups = enumerate(self.optimizer.param_groups)
        return {f"{self.path}.param_groups[{index}]": group for index, group in groups}

    def holders(self) -> Holders:
        """Return all the dicts that hold its settings."""
        return self.groups() | {path: vars(part) for path, part in self.parts.items()}

    def settings(self, holders: Holders) -> dict[tuple[str, str], str]:
        """Return the settings in `holders` as text, by the holder's path and their name."""
        texts = {
            (path, name): text
            for path, holder in holders.items()
            for name, value in holder.items()
            if name not in _NO_SETTINGS and (text := text_of(value))
        }
        bases = next((h["base_lrs"] for h in holders.values() if "base_lrs" in h), ())
        for index, (path, group) in enumerate(holders.items()):
            if path not in self.parts and "initial_lr" in group:
                base = bases[index] if index < len(bases) else group["initial_lr"]
                texts[path, "lr"] = f"{text_of(base)}{SCHEDULED}"
        return texts | {(path, "class"): type(part).__name__ for path, part in self.parts.items()}


def find(objects: Mapping[str, Any]) -> list[Optimization]:
    """Find the optimizers and their schedulers in the objects, inside wrappers too."""
    if "torch" not in sys.modules:
        return []
    by_groups: dict[int, Optimization] = {}  # a wrapper shares its optimizer's list of groups
    schedulers: dict[str, Any] = {}
    for path, value in _search(objects):
        if _is_optimizer(value):
            by_groups.setdefault(id(value.param_groups), Optimization(path, value, [], {}))
        else:
            schedulers[path] = value
    parts = {path: dict(_parts(path, scheduler)) for path, scheduler in schedulers.items()}
    inner = {id(part) for of_one in parts.values() for part in [*of_one.values()][1:]}
    for path, scheduler in schedulers.items():
        if id(scheduler) not in inner:
            unregistered = Optimization(f"{path}.optimizer", scheduler.optimizer, [], {})
            owner = by_groups.setdefault(id(scheduler.optimizer.param_groups), unregistered)
            owner.schedulers.append(scheduler)
            owner.parts.update(parts[path])
    return list(by_groups.values())


def copied(value: Any) -> Any:
    """Copy containers and tensors, but neither parameters nor any other object."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = item if key == "params" else copied(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value.detach().clone() if isinstance(value, sys.modules["torch"].Tensor) else value


def text_of(value: Any) -> str | None:
    """Return a text that is the same for equal settings. None if the value is no plain data."""
    if value is None or isinstance(value, bool | str):
        return ascii(value)
    if isinstance(value, Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, Mapping):
        return text_of(sorted(value.items(), key=str))
    if isinstance(value, list | tuple):
        texts = list(map(text_of, value))
        return f"[{', '.join(filter(None, texts))}]" if all(texts) else None
    is_array = hasattr(value, "tolist") and not getattr(value, "requires_grad", False)
    return text_of(value.tolist()) if is_array else None


def follows_steps(scheduler: Any) -> bool:
    """Whether its rate depends only on how often it has stepped, and on no metric."""
    if not isinstance(scheduler, sys.modules["torch"].optim.lr_scheduler.LRScheduler):
        return False
    parameters = inspect.signature(scheduler.step).parameters.values()
    return all(p.default is not p.empty or p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters)


def steps_of(attributes: Mapping[str, Any]) -> int:
    """Return how far a scheduler has come. A chain keeps no count, so its first member tells."""
    if attributes.get("_schedulers") and "_milestones" not in attributes:
        first = attributes["_schedulers"][0]
        return steps_of(first if isinstance(first, Mapping) else vars(first))
    return int(attributes.get("last_epoch", 0))


def _search(objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each optimizer and scheduler once, under its shortest path."""
    pending, seen = deque((name, value, 0) for name, value in objects.items()), {}
    while pending:
        path, value, depth = pending.popleft()
        if id(value) not in seen and depth <= _MAX_DEPTH:
            seen[id(value)] = value
            if _is_optimizer(value) or _is_scheduler(value):
                yield path, value
            else:
                pending += ((path + step, item, depth + 1) for step, item in _inside(value))


def _inside(value: Any) -> list[tuple[str, Any]]:
    """What a container or a wrapper holds, each with the step that leads to it in a path."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"[{key!a}]", item) for key, item in items] if len(value) <= _MAX_ITEMS else []
    is_wrapper = hasattr(type(value), "state_dict") or dataclasses.is_dataclass(value)
    if is_wrapper and not isinstance(value, sys.modules["torch"].nn.Module):
        return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    return []


def _parts(path: str, part: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield a scheduler, and then the objects in it whose attributes its state includes."""
    yield path, part
    for name, value in vars(part).items() if depth < _MAX_DEPTH else ():
        for step, item in _inside(value) if isinstance(value, list | tuple) else [("", value)]:
            is_function = name in ("lr_lambdas", "_scale_fn_custom")
            if _is_scheduler(item) or (is_function and getattr(item, "__dict__", None)):
                yield from _parts(f"{path}.{name}{step}", item, depth + 1)


def _is_optimizer(value: Any) -> bool:
    has_state = hasattr(type(value), "state_dict")
    return has_state and isinstance(getattr(value, "param_groups", None), list)


def _is_scheduler(value: Any) -> bool:
    """A wrapper that holds an optimizer and a scheduler side by side is none."""
    own = getattr(value, "__dict__", {}) if hasattr(type(value), "state_dict") else {}
    if not _is_optimizer(own.get("optimizer")) or _is_optimizer(value):
        return False
    is_torchs = isinstance(value, sys.modules["torch"].optim.lr_scheduler.LRScheduler)
    return is_torchs or any(name in type(value).__name__ for name in ("Schedule", "LR", "Plateau"))
