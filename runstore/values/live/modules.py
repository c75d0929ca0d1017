"""The state of objects that need more than their own `state_dict` and `load_state_dict`.

A torch module is stored under the names that it has without DDP or torch.compile around it or
its submodules. So a checkpoint loads whichever way the model is wrapped.
"""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from runstore.errors import first_lines
from runstore.values.live import adapters, supplements

_SHOWN = 10  # differences of each kind
# The settings that tell one kind of optimizer from another.
_TELLING = {"alpha", "betas", "etas", "lambd", "lr_decay", "momentum", "rho"}
# A module's extra state, and the text in which bitsandbytes packs a weight's settings.
_OF_ANY_SHAPE = re.compile(r"_extra_state$|\.quant_state\.bitsandbytes__")
_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
)


def state_of(owner: Any) -> Any:
    """An object's `state_dict()`, with no wrapper's name in a module's keys."""
    if adapter := adapter_of(owner):
        return adapter.state_dict()
    if _is_optimizer(owner):
        return supplements.with_dtypes(owner, owner.state_dict())
    if not _is_module(owner):
        return owner.state_dict()
    module = unwrapped(owner)
    state = module.state_dict()
    if _has_wrapped_submodules(module):
        state = _renamed(state, partial(_bare, module))
    supplements.add_metrics(state, partial(_submodules, module))
    return state


def load(owner: Any, state: Any) -> None:
    """Give an object the state that `state_of` took."""
    if adapter := adapter_of(owner, state):
        adapter.load_state_dict(state)
    elif _is_optimizer(owner):
        supplements.load_optimizer(owner, state)
    elif _is_module(owner):
        module = unwrapped(owner)
        supplements.load_module(state, partial(_submodules, module), partial(_load_module, module))
    else:
        owner.load_state_dict(state)
        if is_stateful_loader(owner):
            # This makes its iterator now. Made later, that would draw from restored generators.
            owner.state_dict()


def _load_module(module: Any, state: Any) -> None:
    if _has_wrapped_submodules(module) and isinstance(state, Mapping):
        paths = [*module.state_dict(), *(name for name, _ in module.named_modules())]
        actual = {_bare(module, path): path for path in paths}
        state = _renamed(state, lambda name: actual.get(name, name))
    module.load_state_dict(state)


def adapter_of(owner: Any, stored: object = None) -> adapters.Adapter | None:
    """The adapter that takes an object's state and loads `stored`, if it needs one."""
    if adapters.predates_adapter(stored):
        return None
    return adapters.adapter_of(unwrapped(owner) if _is_module(owner) else owner)


def omissions(owner: Any, stored: Any) -> list[str]:
    """Name the parts that a load passes over, since the object or the stored state lacks them."""
    if adapter := adapter_of(owner):
        return adapter.omissions({"variables": {}} if adapters.predates_adapter(stored) else stored)
    if _is_module(owner):
        return supplements.metrics_left_out(stored, partial(_submodules, unwrapped(owner)))
    return []


def is_passive(owner: Any) -> bool:
    """Whether taking an object's state is known to do nothing else.

    Only torch's own code is known to. Any other may draw random numbers or call the other ranks.
    """
    members = unwrapped(owner).modules() if _is_module(owner) else [owner]
    return all(map(_has_only_torchs_code, members))


def _has_only_torchs_code(owner: Any) -> bool:
    for name in ("state_dict", "_save_to_state_dict", "get_extra_state"):
        if (method := getattr(type(owner), name, None)) or name == "state_dict":
            home = getattr(method, "__globals__", {}).get("__name__", "")
            if not home.startswith("torch.") or name in vars(owner):
                return False
    hooks = any(vars(owner).get(name) for name in _STATE_HOOKS)
    return not (hooks or any("distributed" in kind.__module__ for kind in type(owner).__mro__))


def differences(owner: Any, stored: Any) -> str:
    """What is known to keep a module or an optimizer from taking `stored`, a line each."""
    if not isinstance(stored, Mapping):
        return ""
    if _is_optimizer(owner):
        return _of_optimizer(owner, stored.get("param_groups", ()))
    if adapter := adapter_of(owner, stored):
        return _of_arrays(*adapter.to_compare(stored))
    if not _is_module(owner) or _adapts(unwrapped(owner)) or adapter_of(owner):
        return ""
    return _of_arrays(state_of(owner), supplements.without_metrics(stored))


def _of_arrays(own: Mapping[str, Any], stored: Mapping[str, Any]) -> str:
    shapes = {
        name: (tuple(own[name].shape), tuple(value.shape))
        for name, value in stored.items()
        if hasattr(value, "shape") and hasattr(own.get(name), "shape")
    }
    kinds = (
        [f"{name} is not in the checkpoint" for name in own if name not in stored],
        [f"{name} is only in the checkpoint" for name in stored if name not in own],
        [
            f"{name} has shape {now}, and was saved with {then}"
            for name, (now, then) in shapes.items()
            if now != then and not _OF_ANY_SHAPE.search(name)
        ],
    )
    lines = (line for of_kind in kinds for line in first_lines(of_kind, _SHOWN, "more like it"))
    return "\n".join(f"  {line}" for line in lines)


def _of_optimizer(optimizer: Any, groups: Any) -> str:
    if not type(optimizer).__module__.startswith("torch.optim"):
        return ""
    both = optimizer.param_groups, groups
    now, then = ([len(group.get("params", ())) for group in each] for each in both)
    if now != then:
        return f"  its groups have {now} parameters, and were saved with {then}"
    now_own, then_own = (sorted(_TELLING & set(each[0])) for each in both)
    if now_own != then_own:
        return f"  it is another kind of optimizer: it has {now_own}, and was saved with {then_own}"
    return ""


def copies_state(owner: object) -> bool:
    """Whether an object copies the tensors that it loads to its own device."""
    return _is_module(owner) or _is_optimizer(owner)


def is_stateful_loader(value: object) -> bool:
    """Whether it is torchdata's StatefulDataLoader."""
    torchdata = sys.modules.get("torchdata.stateful_dataloader")
    return torchdata is not None and isinstance(value, torchdata.StatefulDataLoader)


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _is_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def _submodules(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """A module and all within it, by the names that they have without wrappers."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _submodules(unwrapped(child), f"{name}.{key}" if name else key)


def _inner_name(module: Any) -> str | None:
    """The attribute under which a wrapper keeps the real module."""
    nn = sys.modules["torch"].nn
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in getattr(module, "_modules", ()) else None


def unwrapped(module: Any) -> Any:
    """The module inside any wrappers of DDP, DataParallel and torch.compile."""
    while name := _inner_name(module):
        module = module._modules[name]
    return module


def _has_wrapped_submodules(module: Any) -> bool:
    return any(map(_inner_name, module.modules()))


def _bare(module: Any, path: str) -> str:
    """A parameter's or submodule's path without the names that wrappers add."""
    kept = []
    for name in path.split("."):
        if name not in ("_orig_mod", _inner_name(module)):
            kept.append(name)
        module = getattr(module, "_modules", {}).get(name)
    return ".".join(kept)


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Any:
    result: Any = OrderedDict((rename(name), value) for name, value in state.items())
    if metadata := getattr(state, "_metadata", None):
        result._metadata = OrderedDict((rename(name), value) for name, value in metadata.items())
    return result


def _adapts(module: Any) -> bool:
    """Whether it has code of its own for loading, which may rename or resize."""
    nn = sys.modules["torch"].nn
    plain = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(
        inner._load_state_dict_pre_hooks or type(inner)._load_from_state_dict not in plain
        for inner in module.modules()
    )
