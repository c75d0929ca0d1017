"""Values that are stored as a mapping of their parts, and are rebuilt from a live template.

They are dataclasses, JAX's pytrees, and torch tensors that are not plain data. The mapping says
under `ABOUT` what it was. That is a label for finding a template, and nothing is imported by it.
"""

import copy
import dataclasses
import enum
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from runstore.errors import MismatchError, UnsupportedError, type_name
from runstore.values.state import shards, tensors
from runstore.values.state.nodes import ABOUT, Pairs


class Protocol:
    """One way to take values apart and to put them together again."""

    label = ""  # of all its values, if they need no template. Other values have their class's name.

    def parts(self, value: Any) -> dict[Any, Any]:
        """Return a value's parts by name, without copying them."""
        return {}

    def about(self, value: Any) -> dict[str, Any]:
        """Return what else it takes to rebuild a value."""
        return {}

    def build(self, template: Any, parts: dict[Any, Any], about: Mapping[str, Any]) -> Any:
        """Make a new value like `template`, which stays as it is."""
        raise NotImplementedError


class _Dataclass(Protocol):
    """A dataclass: its fields, and any other attributes that it was given."""

    def parts(self, value: Any) -> dict[Any, Any]:
        names = [*_fields(value), *getattr(value, "__dict__", ())]
        return {n: getattr(value, n) for n in names if n[:2] != "__" and hasattr(value, n)}

    def build(self, template: Any, parts: dict[Any, Any], about: Mapping[str, Any]) -> Any:
        _check_names(template, [n for n in _fields(template) if hasattr(template, n)], parts)
        return _with_attributes(copy.copy(template), parts)


class _Pytree(Protocol):
    """A class that is registered with JAX. What it declares static stays as the template has it."""

    def parts(self, value: Any) -> dict[Any, Any]:
        return self._flatten(value)[0]

    def build(self, template: Any, parts: dict[Any, Any], about: Mapping[str, Any]) -> Any:
        own, structure = self._flatten(template)
        _check_names(template, list(own), parts, exactly=True)
        return structure.unflatten([parts[name] for name in own])

    @staticmethod
    def _flatten(value: Any) -> tuple[dict[Any, Any], Any]:
        flatten = sys.modules["jax"].tree_util.tree_flatten_with_path
        children, structure = flatten(value, is_leaf=lambda item: item is not value)
        names = [
            next((getattr(key, a) for a in ("name", "key", "idx") if hasattr(key, a)), str(key))
            for (key,), _ in children
        ]
        return dict(zip(names, (child for _, child in children), strict=True)), structure


class _Subclass(Protocol):
    """A tensor that wraps others, as torchao's do. Its template may be its class alone."""

    def parts(self, value: Any) -> dict[Any, Any]:
        return {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}

    def about(self, value: Any) -> dict[str, Any]:
        context = value.__tensor_flatten__()[1]
        return {"shape": tuple(value.shape), "stride": value.stride(), "context": context}

    def build(self, template: Any, parts: dict[Any, Any], about: Mapping[str, Any]) -> Any:
        context, shape = about["context"], tensors.import_torch().Size(about["shape"])
        if not isinstance(template, type):
            parts = _on_devices_of(self.parts(template), parts)
            context = _on_devices_of(self.about(template)["context"], context)
        return template.__tensor_unflatten__(parts, context, shape, about["stride"])


class _Quantized(Protocol):
    """A tensor of one of torch's own quantized dtypes."""

    label = "quantized tensor"

    def parts(self, value: Any) -> dict[Any, Any]:
        if value.qscheme() == tensors.import_torch().per_tensor_affine:
            rest = {"scale": value.q_scale(), "zero_point": value.q_zero_point()}
        else:
            rest = {
                "scale": value.q_per_channel_scales(),
                "zero_point": value.q_per_channel_zero_points(),
                "axis": value.q_per_channel_axis(),
            }
        return {"integers": value.int_repr(), **rest}

    def build(self, template: Any, parts: dict[Any, Any], about: Mapping[str, Any]) -> Any:
        torch, arguments = tensors.import_torch(), parts.values()
        if "axis" in parts:
            return torch._make_per_channel_quantized_tensor(*arguments)
        return torch._make_per_tensor_quantized_tensor(*arguments)


class _Unchanged(Protocol):
    """A value with nothing to store, which the live object must have in the same place."""

    def __init__(self, label: str) -> None:
        self.label = label

    def build(self, template: Any, parts: dict[Any, Any], about: Mapping[str, Any]) -> Any:
        if protocol_of(template, with_code=True) is not self:
            raise MismatchError(f"it was saved as a {self.label}, and is a {type_name(template)}")
        return template


_DATACLASS, _PYTREE, _SUBCLASS, _QUANTIZED = _Dataclass(), _Pytree(), _Subclass(), _Quantized()
_LAZY, _CODE = _Unchanged("lazy tensor with no values yet"), _Unchanged("function or class")
_BY_LABEL = {protocol.label: protocol for protocol in (_QUANTIZED, _LAZY, _CODE)}


def protocol_of(value: Any, *, with_code: bool = False) -> Protocol | None:
    """How to take a value apart, if it is a composite. `with_code`, functions count as such."""
    if library := tensors.library_of(value):
        return protocol_of_tensor(value) if library == "torch" else None
    if is_record(value):
        return _PYTREE if _is_pytree(value) else _DATACLASS
    if with_code and callable(value):
        is_code = inspect.isroutine(inspect.unwrap(value)) or inspect.isclass(value)
        return _CODE if is_code else None
    return None


def protocol_of_tensor(tensor: Any) -> Protocol | None:
    """How to take a torch tensor apart, if it is a composite."""
    torch = sys.modules["torch"]
    if type(tensor) is torch.Tensor:
        fits = tensor.is_quantized and tensor.dtype in (torch.qint8, torch.quint8, torch.qint32)
        return _QUANTIZED if fits else None
    if torch.nn.parameter.is_lazy(tensor):
        return _LAZY
    if tensors.wraps_others(tensor) and hasattr(tensor, "__tensor_flatten__"):
        return None if shards.is_distributed(tensor) or tensor.is_nested else _SUBCLASS
    return None


def is_record(value: object) -> bool:
    """Whether a value is a dataclass or a pytree, other than a container."""
    if not (hasattr(type(value), "__dataclass_fields__") or _is_pytree(value)):
        return False
    return value is not None and not isinstance(value, (Mapping, list, tuple, enum.Enum))


def parts_of(value: Any) -> dict[Any, Any]:
    """A composite's parts by name."""
    return (protocol_of(value) or _CODE).parts(value)


def as_mapping(value: Any) -> Mapping[Any, Any]:
    """The mapping that would be stored for a live value. It is empty if none would be."""
    if isinstance(value, Mapping):
        return _children(value) or value
    protocol = protocol_of(value)
    return take_apart(value, protocol, "a live value") if protocol else {}


def take_apart(value: Any, protocol: Protocol, path: str) -> dict[Any, Any]:
    """The mapping that is stored for a composite. `path` names it in errors."""
    try:
        about = {"class": protocol.label or type(value).__name__, **protocol.about(value)}
        return {**protocol.parts(value), ABOUT: about}
    except Exception as error:
        raise UnsupportedError(f"cannot store {path}, a {type_name(value)}: {error}") from error


def label_in(node: Pairs) -> str | None:
    """The label of the composite that a node stands for, or None if it is only a mapping."""
    about = node.values[-1] if node.keys[-1:] == [ABOUT] else None
    return str(about.values[0]) if isinstance(about, Pairs) else None


def without_label(stored: Any) -> Any:
    """A stored mapping for a reader with no live objects. A tensor keeps what explains it."""
    if ABOUT in stored and stored[ABOUT].keys() == {"class"}:
        del stored[ABOUT]
    return stored


def is_mutable(record: Any) -> bool:
    """Whether a record's parts can be assigned."""
    settings = getattr(record, "__dataclass_params__", None)
    if settings is None or settings.frozen:
        return False
    return not _is_pytree(record) or parts_of(record).keys() <= set(_fields(record))


def filled(record: Any, parts: dict[Any, Any]) -> Any:
    """The record itself with these parts in it where that can be done, or else a new one."""
    own = parts_of(record)
    if own.keys() == parts.keys() and all(parts[name] is own[name] for name in own):
        return record
    built = (_PYTREE if _is_pytree(record) else _DATACLASS).build(record, parts, {})
    return _with_attributes(record, parts) if is_mutable(record) else built


def rebuild(stored: dict[Any, Any], template: Any) -> Any:
    """Make of a stored mapping the composite that it was."""
    about = stored.pop(ABOUT)
    protocol = _BY_LABEL.get(about["class"]) or protocol_of(template) or _SUBCLASS
    return protocol.build(template, stored, about)


def as_class_of(like: Any, stored: dict[Any, Any]) -> Any:
    """A mapping in the class of `like`, if that is a pytree such as Flax's FrozenDict."""
    own = _children(like) if isinstance(like, Mapping) else None
    fits = own is not None and own.keys() == stored.keys()
    return _PYTREE.build(like, stored, {}) if fits else stored


class Templates:
    """Finds the templates for the composites of one tree in the live value."""

    def __init__(self, live: object) -> None:
        self._live = live

    def find(self, label: str, like: Any) -> Any:
        """The template for a stored composite. `like` is the live value in its place, if any."""
        if type(like).__name__ == label or label in _BY_LABEL:
            return like
        if label in self.by_label:
            return self.by_label[label]
        if is_record(like):
            return like  # whose class has been renamed
        raise MismatchError(
            f"it was saved as a {label}, and is a {type_name(like)}. Classes come from live "
            f"objects, so put a {label} there before loading"
        )

    @cached_property
    def by_label(self) -> dict[str, Any]:
        """A template for each class of composite that is anywhere in the live value."""
        templates, seen, pending = {}, {}, [self._live]
        while pending:
            if type(item := pending.pop()) in (int, float, str) or id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, Mapping | list | tuple | set | frozenset | deque):
                pending += item.values() if isinstance(item, Mapping) else item
            elif protocol := protocol_of(item):
                templates[type(item).__name__] = item
                pending += [protocol.parts(item), protocol.about(item)]
            elif (torch := sys.modules.get("torch")) and isinstance(item, torch.optim.Optimizer):
                templates = {kind.__name__: kind for kind in _tensor_classes(item)} | templates
                pending += [item.param_groups, getattr(item, "optimizer", None)]  # if it wraps one
        return templates


def _tensor_classes(optimizer: Any) -> Iterator[type]:
    """The tensor classes that an optimizer's own code names. A new one has no state to ask."""
    tensor = tensors.import_torch().Tensor
    for base in type(optimizer).__mro__:
        for kind in list(getattr(sys.modules.get(base.__module__), "__dict__", {}).values()):
            if inspect.isclass(kind) and hasattr(kind, "__tensor_unflatten__"):
                if issubclass(kind, tensor):
                    yield kind


def _is_pytree(value: object) -> bool:
    tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
    return tree_util is not None and not tree_util.all_leaves([value])


def _children(mapping: Mapping[Any, Any]) -> dict[Any, Any] | None:
    """The entries of a mapping that is a pytree, as JAX sees them. Indexing may wrap them."""
    if isinstance(mapping, dict) or not _is_pytree(mapping):
        return None
    children = _PYTREE.parts(mapping)
    return children if children.keys() == set(mapping) else None


def _on_devices_of(live: Any, stored: Any) -> Any:
    """`stored` with the devices of `live`, which differ from rank to rank."""
    torch = tensors.import_torch()
    if isinstance(live, torch.device) and isinstance(stored, torch.device):
        return live
    if isinstance(live, torch.Tensor) and isinstance(stored, torch.Tensor):
        return stored if live.is_meta else stored.to(live.device)
    if type(live) is type(stored) is dict:
        return {key: _on_devices_of(live.get(key), value) for key, value in stored.items()}
    if type(live) is type(stored) and type(live) in (list, tuple) and len(live) == len(stored):
        return type(live)(map(_on_devices_of, live, stored))
    if type(live) is type(stored) and is_record(live):
        return filled(stored, _on_devices_of(parts_of(live), parts_of(stored)))
    return stored


def _fields(value: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(value)]


def _with_attributes(value: Any, attributes: Mapping[str, Any]) -> Any:
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)  # which a frozen dataclass allows too
    return value


def _check_names(template: Any, own: list[Any], parts: Any, *, exactly: bool = False) -> None:
    if set(own) - set(parts) or (exactly and len(own) != len(parts)):
        raise MismatchError(f"a {type_name(template)} has {own}, and was saved with {list(parts)}")
