"""Taking the state of live objects, and putting it back into them in place."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import numpy as np

from runstore.errors import MismatchError, UnsupportedError, type_name, warn
from runstore.values.config.mapping import Config
from runstore.values.live import adapters, generators, modules
from runstore.values.state import composites, shards, tensors
from runstore.values.state.tree import MAX_DEPTH, StateOf, encode

_CONTAINERS = Mapping, list, tuple


def check_restorable(name: str, value: object) -> None:
    """Raise if a load could not put state back into `value` in place."""
    if not (_has_own_state(value) or _is_container(value)):
        if hasattr(value, "batch_sampler"):
            raise UnsupportedError(f"{name!r} has no state: register runstore.cycle({name})")
        if composites.is_record(value) or isinstance(value, Mapping):
            raise UnsupportedError(
                f"{name!r} ({type_name(value)}) cannot be changed in place: register a dict that "
                f"holds it, such as {{{name!r}: {name}}}, and read and assign it through that dict"
            )
        raise UnsupportedError(
            f"{name!r} ({type_name(value)}) cannot be restored in place: pass an object "
            "with state_dict() and load_state_dict(), a random generator, or a dict that holds it"
            + f". For a plain object's attributes, pass vars({name})"
            * hasattr(value, "__dict__")
        )
    if isinstance(value, dict) and value.keys() == {"state", "param_groups"}:
        raise UnsupportedError(f"{name!r} is an optimizer's state_dict(): pass the optimizer")


def check_storable(name: str, value: object) -> None:
    """Raise if `value` holds what no checkpoint can, as far as that shows without disturbing it."""
    for owner in _stateful_in(value):
        if adapter := modules.adapter_of(owner):
            adapter.check_ready(name)
    encode(name, capture(value, gently=True), sharded=True, early=not is_plain(value))


def classes_in(value: object) -> set[str] | None:
    """The classes of composites that a load into `value` could rebuild. None if that is unknown."""
    if _has_own_state(value) and not hasattr(value, "param_groups"):
        return None
    return set(composites.Templates(value).by_label)


def is_plain(value: object) -> bool:
    """Whether a value is data alone, with no object or generator in it."""
    return not any(map(_has_own_state, _walk(value)))


def capture(value: Any, depth: int = 0, *, gently: bool = False) -> Any:
    """The state of `value` as a tree of plain data. Arrays are not copied.

    `gently`, an object has None for its state unless taking that is known to be harmless.
    """
    if depth > MAX_DEPTH:
        raise UnsupportedError("cannot store a container that holds itself or nests too deep")
    access = generators.access_to(value)
    if access or _is_stateful(value):
        state = access.get() if access else (_gentle_state if gently else modules.state_of)(value)
        if not access and _holds_objects(value, state):
            state = capture(state, depth + 1, gently=gently)
        return StateOf(state, modules.copies_state(value), value) if depth else state
    if is_plain(value):
        return value
    if isinstance(value, list | tuple):
        return [capture(item, depth + 1, gently=gently) for item in value]
    entries = value if isinstance(value, Mapping) else composites.parts_of(value)
    return {key: capture(item, depth + 1, gently=gently) for key, item in entries.items()}


def as_it_is(target: Any) -> StateOf:
    """Capture the state that a load is about to replace, for `Manifest.load`'s `like`."""
    return StateOf(capture(target), modules.copies_state(target), target)


def meshes_in(objects: Mapping[str, Any]) -> list[Any]:
    """The device meshes that the objects use. A new optimizer has them only in its parameters."""
    if not shards.are_possible():
        return []
    owners = list(_stateful_in(objects))
    inside = [objects, *([_raw_state(o), getattr(o, "param_groups", None)] for o in owners)]
    meshes = (item.device_mesh for item in _walk(inside) if shards.is_distributed(item))
    return list({id(mesh): mesh for mesh in meshes}.values())


def are_sharded(objects: Mapping[str, Any]) -> bool:
    """Whether the objects have tensors of which each rank holds only a part."""
    if meshes_in(objects):
        return True
    if "jax" not in sys.modules:
        return False
    states = [objects, *(capture(owner) for owner in _stateful_in(objects))]
    return any(map(shards.spans_processes, _walk(states)))


def check_fit(target: Any, state: Any, path: str, *, resuming: bool = False) -> None:
    """Raise, with nothing changed yet, if a module in `target` differs from the stored one.

    When `resuming`, also warn of parts that will not be restored.
    """
    if _is_stateful(target):
        if differences := modules.differences(target, state):
            raise MismatchError(f"{path} does not fit the checkpoint:\n{differences}")
        if resuming and (parts := ", ".join(modules.omissions(target, state))):
            warn(f"{path} is restored without {parts}, which it or the checkpoint lacks")
    elif isinstance(target, Mapping) and isinstance(state, Mapping):
        for key in (key for key in target if key in state):
            check_fit(target[key], state[key], f"{path}[{key!r}]", resuming=resuming)
    elif composites.is_record(target) and isinstance(state, Mapping):
        check_fit(composites.parts_of(target), state, path, resuming=resuming)
    elif isinstance(target, list | tuple) and isinstance(state, list | tuple):
        for index, pair in enumerate(zip(target, state, strict=False)):
            check_fit(*pair, f"{path}[{index}]", resuming=resuming)


class Loader:
    """Puts stored state back into the objects of one load."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._with_generators = True
        # Memory that some other value will write, or has. Two entries may start as one array
        # (`{"w": w, "ema": w}`) and have parted by the time of the checkpoint.
        self._taken: set[int] = set()
        self._nesting: dict[int, Any] = {}  # the live states that hold objects, by their owner's id
        for owner in (owners := list(_stateful_in(objects))):
            state = _raw_state(owner)
            self._taken.update(map(_address, _arrays_in(state)))
            if id(owner) not in self._nesting and _holds_objects(owner, state):
                self._nesting[id(owner)] = state
                owners += _stateful_in(state)

    def load(self, target: Any, state: Any, path: str, *, with_generators: bool) -> None:
        """Put `state` into `target` in place. `path` names it in errors."""
        self._with_generators = with_generators
        if self._restore(target, state, path) is not target:
            raise MismatchError(
                f"cannot load {path}: it is a {type_name(target)}, "
                f"and was saved as a {type_name(state)}"
            )

    def _restore(self, target: Any, state: Any, path: str) -> Any:
        """`target` with `state` in it where that can be done in place, else a new value."""
        access = generators.access_to(target)
        if access or _is_stateful(target):
            if id(target) in self._nesting:
                state = self._with_live_objects(self._nesting[id(target)], state, path)
            try:
                if not access:
                    modules.load(target, state)
                elif self._with_generators:
                    access.set(state)
            except Exception as error:
                raise MismatchError(f"{path} does not fit the checkpoint: {error}") from error
            return target
        if isinstance(target, Config):
            return target  # the run keeps it
        if isinstance(target, set | deque) and isinstance(state, type(target)):
            if not self._take(id(target)):
                return state
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(state)
            return target
        if isinstance(target, MutableMapping) and isinstance(state, Mapping):
            return self._restore_mapping(target, state, path)
        if isinstance(target, list | tuple) and isinstance(state, list | tuple):
            return self._restore_sequence(target, state, path)
        if composites.is_record(target) and type(state) in (type(target), dict):
            return self._restore_record(target, state, path)
        if not is_plain(target):
            raise MismatchError(f"{path} does not fit the checkpoint, which has {type_name(state)}")
        if tensors.library_of(target) in ("numpy", "torch"):
            return self._restore_array(target, state, path)
        return state

    def _with_live_objects(self, live: Any, state: Any, path: str) -> Any:
        """Restore the objects in an owner's `live` state, and return `state` with them in it."""
        if _is_stateful(live) or not (isinstance(live, Mapping) and isinstance(state, dict)):
            return self._restore(live, state, path)
        for key in (key for key in live if key in state and not is_plain([live[key]])):
            state[key] = self._restore(live[key], state[key], f"{path}[{key!r}]")
        return state

    def _restore_record(self, target: Any, state: Any, path: str) -> Any:
        if not self._take(id(target)):
            return state if is_plain(target) else target
        own = composites.parts_of(target)
        stored = state if isinstance(state, dict) else composites.parts_of(state)
        parts = {k: self._restore(own.get(k), v, f"{path}.{k}") for k, v in stored.items()}
        try:
            return composites.filled(target, parts)
        except MismatchError as error:
            raise MismatchError(f"{path} does not fit the checkpoint: {error}") from None

    def _restore_mapping(
        self, target: MutableMapping[Any, Any], state: Mapping[Any, Any], path: str
    ) -> Any:
        for key, value in target.items():
            if key not in state and not is_plain([value]):
                raise MismatchError(f"the checkpoint has no state for {path}[{key!r}]")
        if not self._take(id(target)):
            return state if is_plain(target) else target
        items = [(k, self._restore(target.get(k), v, f"{path}[{k!r}]")) for k, v in state.items()]
        target.clear()
        for key, value in items:
            target[key] = value
        return target

    def _restore_sequence(self, target: Any, state: Any, path: str) -> Any:
        has_objects = not is_plain(target)
        if len(target) != len(state) and has_objects:
            raise MismatchError(f"{path} has {len(target)} items, and {len(state)} were saved")
        if isinstance(target, list) and not self._take(id(target)):
            return target if has_objects else state
        items = [
            self._restore(target[i] if i < len(target) else None, item, f"{path}[{i}]")
            for i, item in enumerate(state)
        ]
        if isinstance(target, list) and isinstance(state, list):
            target[:] = items
            return target
        kind = target if has_objects else state
        if len(items) == len(target) and type(kind) is type(target):
            if all(new is old for new, old in zip(items, target, strict=True)):
                return target
        return kind._make(items) if hasattr(kind, "_make") else type(kind)(items)

    def _restore_array(self, target: Any, state: Any, path: str) -> Any:
        library = tensors.library_of(target)
        if state is target:  # a lazy tensor, which had no values then either
            return target
        if shards.is_distributed(target) and shards.is_distributed(state):
            local = target.detach().to_local()
            return target if self._restore_array(local, state.to_local(), path) is local else state
        if library != tensors.library_of(state):
            return state
        fits = target.shape == state.shape and target.dtype == state.dtype
        if library == "numpy":
            if not (fits and target.flags.writeable):
                return state
            if self._take(_address(target)):
                np.copyto(target, state)
            return target if target.tobytes() == state.tobytes() else state
        if target.requires_grad and target.is_leaf and not fits:
            # A new tensor in its place would be cut off from its optimizer.
            raise MismatchError(
                f"{path} is {target.dtype} of shape {tuple(target.shape)}, "
                f"and was saved as {state.dtype} of shape {tuple(state.shape)}"
            )
        if target.requires_grad and target.is_leaf and composites.protocol_of(target):
            target.detach().copy_(state)
            return target
        if not fits or not _is_dense(target) or not _is_dense(state):
            return state
        if self._take(_address(target)) or target.requires_grad:
            target.detach().copy_(state)
            return target
        return target if target.equal(state := state.to(target.device)) else state

    def _take(self, address: int) -> bool:
        """Reserve the memory at an address for one value. False if another has it."""
        free = address not in self._taken
        self._taken.add(address)
        return free


def _is_stateful(value: object) -> bool:
    if adapters.adapter_of(value):
        return True
    # Asked of the type first, because a dict that reads by attribute may answer to any name.
    owner = type(value) if isinstance(value, Mapping) else value
    return not isinstance(value, type) and all(
        callable(getattr(owner, method, None)) for method in ("state_dict", "load_state_dict")
    )


def _raw_state(owner: Any) -> Any:
    """An object's state, under whatever names are the quickest to get."""
    return (adapters.adapter_of(owner) or owner).state_dict()


def _gentle_state(owner: Any) -> Any:
    with suppress(Exception):  # it may not be ready yet
        return modules.state_of(owner) if modules.is_passive(owner) else None
    return None


def _holds_objects(owner: object, state: object) -> bool:
    """Whether an object's state has other objects in it, as that of a warm-up scheduler may."""
    if modules.copies_state(owner):
        return False  # its state is large, and is data
    # A container that has a state_dict() of its own is stored as a container here.
    return any(_has_own_state(x) and not isinstance(x, _CONTAINERS) for x in _walk(state))


def _has_own_state(value: object) -> bool:
    return _is_stateful(value) or generators.access_to(value) is not None


def _is_container(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_has_own_state, value))
    if composites.is_record(value) and not composites.is_mutable(value):
        parts = composites.parts_of(value).values()
        return bool(parts) and all(map(_has_own_state, parts))
    return isinstance(value, MutableMapping | list | set | deque) or composites.is_record(value)


def _walk(value: Any) -> Iterator[Any]:
    """All that is inside containers and records, at any depth."""
    pending, seen = [value], {}
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    while pending:
        if type(item := pending.pop()) is tensor:  # by far the most common
            yield item
            continue
        if type(item) in (int, float, str) or id(item) in seen:
            continue
        if isinstance(item, _CONTAINERS) and not _is_stateful(item):
            seen[id(item)] = item
            pending += item.values() if isinstance(item, Mapping) else item
        elif composites.is_record(item) and not _is_stateful(item):
            seen[id(item)] = item
            pending += composites.parts_of(item).values()
        else:
            yield item


def _stateful_in(value: object) -> Iterator[Any]:
    return (item for item in _walk(value) if _is_stateful(item))


def _arrays_in(value: object) -> Iterator[Any]:
    for item in _walk(value):
        library = tensors.library_of(item)
        if library == "numpy" or (library == "torch" and _is_dense(item)):
            yield item


def _is_dense(tensor: Any) -> bool:
    torch = tensors.import_torch()
    if tensor.layout != torch.strided or composites.protocol_of_tensor(tensor):
        return False
    if type(tensor) is not torch.Tensor and shards.is_distributed(tensor):
        return False
    return not any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())
