"""What `state_dict` leaves out of a torch module or optimizer, or `load_state_dict` cannot take.

- A metric of torchmetrics leaves out all that it has gathered.
- A 4-bit layer of bitsandbytes saves its scales, and refuses to load them.
- An optimizer casts the state that it loads to the dtype of its parameters.
"""

import copy
import json
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

# Lists a module's submodules, by the names that they have in its stored state.
Submodules = Callable[[], Iterable[tuple[str, Any]]]

_METRIC = "runstore_metric"  # in a submodule's metadata, which loaders pass over
_METRIC_ATTRIBUTES = ("_update_count", "_num_vals_seen", "min_val", "max_val")  # beside its states
_DTYPES = "parameter_dtypes"  # in an optimizer's state


def add_metrics(state: Any, submodules: Submodules) -> None:
    """Add the states of a module's metrics to its state, under the names that they load from."""
    for name, metric in _metrics(submodules) if hasattr(state, "_metadata") else ():
        added = [key for key in metric._defaults if _joined(name, key) not in state]
        state.update({_joined(name, key): getattr(metric, key) for key in added})
        attributes = {key: vars(metric)[key] for key in _METRIC_ATTRIBUTES if key in vars(metric)}
        state._metadata.setdefault(name, {})[_METRIC] = {"added": added, "attributes": attributes}


def without_metrics(state: Any) -> Any:
    """A module's stored state without the entries that `add_metrics` has added."""
    metrics = _stored_metrics(state).items()
    return _without(state, [_joined(name, key) for name, (states, _) in metrics for key in states])


def metrics_left_out(state: Any, submodules: Submodules) -> list[str]:
    """Name the metrics that a load passes over, since they are new, gone or of another shape."""
    live, stored = dict(_metrics(submodules)), _stored_metrics(state)
    names = sorted(live.keys() | stored.keys())
    left_out = (name for name in names if not _fits(live.get(name), stored.get(name)))
    return [f"the metric {name}" if name else "its values" for name in left_out]


def load_module(state: Any, submodules: Submodules, load: Callable[[Any], object]) -> None:
    """Load a module's state. `load` gets the part of it that `load_state_dict` takes."""
    metrics, scales = _stored_metrics(state), list(_stored_scales(state, submodules))
    load(_without(without_metrics(state), [key for _, entries in scales for key in entries]))
    for layer, entries in scales:
        _load_scales(layer, entries)
    for name, metric in _metrics(submodules) if metrics else ():
        if _fits(metric, metrics.get(name)):
            _load_metric(metric, *metrics[name])


def with_dtypes(optimizer: Any, state: Any) -> Any:
    """An optimizer's state, with the dtype of each parameter whose state has another one.

    With that, a load can tell such state from the state of a model whose dtype has since changed.
    """
    dtypes = {}
    for index, parameter in _parameters(optimizer, state):
        if _has_other_dtype(optimizer.state.get(parameter), parameter.dtype):
            dtypes[index] = parameter.dtype
    return {**state, _DTYPES: dtypes} if dtypes else state


def load_optimizer(optimizer: Any, state: Any) -> None:
    """Load an optimizer's state, and undo the casts that it makes."""
    if not isinstance(state, Mapping) or _DTYPES not in state:
        optimizer.load_state_dict(state)
        return
    rest = dict(state)
    dtypes = rest.pop(_DTYPES)
    kept = [(p, state["state"].get(i), dtypes.get(i)) for i, p in _parameters(optimizer, state)]
    optimizer.load_state_dict(rest)
    for parameter, stored, dtype in kept:
        if dtype == parameter.dtype and parameter in optimizer.state:
            optimizer.state[parameter] = _uncast(optimizer.state[parameter], stored, dtype)


def _parameters(optimizer: Any, state: Any) -> Iterator[tuple[Any, Any]]:
    """Each parameter with its key in the state, if that is laid out as torch's is."""
    if not (isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()):
        return
    with suppress(AttributeError, LookupError, TypeError):  # as a wrapper's own layout raises
        if isinstance(state["state"], Mapping) and isinstance(optimizer.state, Mapping):
            for stored, own in zip(state["param_groups"], optimizer.param_groups, strict=False):
                yield from zip(stored["params"], own["params"], strict=False)


def _has_other_dtype(value: Any, dtype: Any) -> bool:
    if not isinstance(value, (dict, list, tuple)):
        return False
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        own = dtype if key == "step" else getattr(item, "dtype", None)  # torch casts no step
        if _has_other_dtype(item, dtype) if own is None else own != dtype:
            return True
    return False


def _uncast(loaded: Any, stored: Any, dtype: Any) -> Any:
    """`loaded` with the stored tensors in place of those that have been cast to `dtype`."""
    tensor = sys.modules["torch"].Tensor
    if isinstance(loaded, tensor) and isinstance(stored, tensor):
        # A loader may have cast it back, which does not bring back the bits.
        was_cast = stored.dtype != dtype and loaded.dtype in (dtype, stored.dtype)
        return stored.to(loaded.device) if was_cast else loaded
    if isinstance(loaded, dict) and isinstance(stored, dict):
        loaded.update({key: _uncast(item, stored.get(key), dtype) for key, item in loaded.items()})
    elif type(loaded) is type(stored) and type(loaded) in (list, tuple):
        if len(loaded) == len(stored):
            return type(loaded)(_uncast(a, b, dtype) for a, b in zip(loaded, stored, strict=True))
    return loaded


def _metrics(submodules: Submodules) -> list[tuple[str, Any]]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    return [pair for pair in submodules() if isinstance(pair[1], kind)] if kind else []


def _stored_metrics(state: Any) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """The states and the attributes that `add_metrics` has added, by the metric's name."""
    metadata = getattr(state, "_metadata", None) or {}
    notes = {name: own[_METRIC] for name, own in metadata.items() if _METRIC in own}
    return {
        name: ({key: state[_joined(name, key)] for key in note["added"]}, note["attributes"])
        for name, note in notes.items()
    }


def _fits(metric: Any, stored: tuple[dict[str, Any], Any] | None) -> bool:
    if metric is None:
        return False
    needed = {key for key, is_saved in metric._persistent.items() if not is_saved}
    if stored is None:
        return not needed
    # A state that starts as one number may grow. One that starts with a shape keeps it.
    shapes = {key: v.shape for key, v in metric._defaults.items() if hasattr(v, "shape")}
    return needed <= stored[0].keys() <= metric._defaults.keys() and all(
        shapes[key].numel() <= 1 or shapes[key] == getattr(value, "shape", None)
        for key, value in stored[0].items()
        if key in shapes
    )


def _load_metric(metric: Any, states: dict[str, Any], attributes: dict[str, Any]) -> None:
    def moved(value: Any, device: Any) -> Any:
        if isinstance(value, list):
            return [moved(item, "cpu" if metric.compute_on_cpu else device) for item in value]
        return value.to(device) if hasattr(value, "to") else value

    attributes = {key: value for key, value in attributes.items() if key in _METRIC_ATTRIBUTES}
    for key, value in (states | attributes).items():
        setattr(metric, key, moved(value, metric.device))
    metric._computed = None  # the cached result


def _stored_scales(state: Any, submodules: Submodules) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each 4-bit layer with the entries of the state that describe its weight."""
    kind = getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", None)
    if kind and isinstance(state, OrderedDict):
        by_layer: dict[str, dict[str, Any]] = {}
        for key, value in state.items():
            name, separator, _ = f".{key}".rpartition(".weight.")
            if separator:
                by_layer.setdefault(name[1:], {})[key] = value
        for name, layer in submodules() if by_layer else ():
            if isinstance(layer, kind) and name in by_layer:
                yield layer, by_layer[name]


def _load_scales(layer: Any, entries: dict[str, Any]) -> None:
    from runstore.values.state.tensors import torch_dtype

    packed = next(value for key, value in entries.items() if ".quant_state." in key)
    settings = json.loads(bytes(packed.tolist()))
    for key in settings.keys() & {"dtype", "nested_dtype"}:
        torch_dtype(settings[key])  # or bitsandbytes would get any attribute of torch by that name
    arrays = {key.split(".")[-1]: value for key, value in entries.items() if value is not packed}
    kind = sys.modules["bitsandbytes.functional"].QuantState
    scales = kind.from_dict(arrays | settings, layer.weight.device)
    layer.quant_state = layer.weight.quant_state = scales


def _without(state: Any, keys: list[str]) -> Any:
    rest = copy.copy(state) if keys else state
    for key in keys:
        del rest[key]
    return rest


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
