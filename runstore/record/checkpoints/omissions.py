"""Finding torch modules, optimizers and schedulers that change in training and are not saved.

An unregistered EMA model leaves no trace in the curves, so comparing them cannot find it. Instead,
the first checkpoints look at every such object in the process. They only read attributes: calling
`state_dict()` on a stranger could start a collective call.
"""

import gc
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

from runstore.errors import first_few
from runstore.values.state import nodes, shards, tensors
from runstore.values.state.tree import Encoded

LOOKS = 4  # at the process: one at restore(), and one at each of the first checkpoints

_TENSORS = 64  # of each object, spread evenly
_VALUES = 16  # of each tensor

Sample = tuple[tuple[int, ...], str]  # a tensor's shape, and some of its values


@dataclass
class _Watched:
    """An object as it was at the last look, and in how many looks in a row it had changed."""

    alive: weakref.ref[Any]
    state: object
    changes: int = 0


class Omissions:
    """Looks for unsaved objects in the process, and warns of them once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._looks = 0
        self._watched: dict[int, _Watched] = {}
        self._optimizing: list[weakref.ref[Any]] = []

    @property
    def optimizers_and_schedulers(self) -> list[Any]:
        """Those that the last look has found, registered or not."""
        return [each for alive in self._optimizing if (each := alive()) is not None]

    def look(self, objects: Mapping[str, Any], trees: Mapping[str, Encoded] | None = None) -> None:
        """Note what has changed since the last look. With the saved `trees`, warn of the rest."""
        if self._looks >= LOOKS or "torch" not in sys.modules:
            return
        self._looks += 1
        every = _in_process()
        self._optimizing = [weakref.ref(each) for each in every if not _is_module(each)]
        registered = {id(each) for each in _within(objects.values())}
        inner = {id(child) for each in filter(_is_module, every) for child in each.children()}
        earlier, self._watched, changing = self._watched, {}, []
        inner |= registered
        for each in (each for each in every if id(each) not in inner):
            state = _progress(each) or list(map(sample_of, _tensors(each, registered)))
            now = self._watched[id(each)] = _Watched(weakref.ref(each), state)
            if (then := earlier.get(id(each))) and then.alive() is each and then.state != state:
                now.changes = then.changes + 1
                # One change may be a teacher's weights being loaded.
                changing += [each] * (now.changes > 1)
        if trees and (unsaved := _unsaved(changing, every, registered, trees)):
            self._looks = LOOKS
            self._warn(
                f"{first_few(list(dict.fromkeys(map(_described, unsaved))), 5)} "
                f"{'changes' if len(unsaved) == 1 else 'change'} in training, but no checkpoint "
                "holds it, so a resume will not be exact: pass it to register(), before restore()"
            )


def sample_of(array: Any) -> Sample | None:
    """Return enough of an array to tell it from others, or None if it has no plain values."""
    with suppress(Exception):
        if tensors.library_of(array) == "torch":
            array = array.detach()
            array = array.to_local() if shards.is_distributed(array) else array
            tensors.form_of(array, "torch")
            if not array.untyped_storage().nbytes():  # FSDP frees it between uses
                return None
        flat = array.reshape(-1)
        return tuple(array.shape), repr(flat[:: max(len(flat) // _VALUES, 1)].tolist())
    return None


def is_saved(tensor: Any, trees: Mapping[str, Encoded]) -> bool:
    """Whether the trees hold a tensor's values, as they do if a framework has handed them over."""
    own = sample_of(tensor)
    arrays = [array for tree in trees.values() for _, array in tree.arrays]
    if own is None or any(tuple(a.shape) == own[0] and sample_of(a) == own for a in arrays):
        return True
    # Of a sharded tensor, they may hold the whole.
    return tuple(tensor.shape) != own[0] and any(a.shape == tensor.shape for a in arrays)


def _unsaved(
    changing: list[Any], every: list[Any], registered: set[int], trees: Mapping[str, Encoded]
) -> list[Any]:
    if not changing:
        return []
    # Schedulers have no tensors. Each saved count of steps stands for one of them.
    spare = Counter(
        node.values[node.keys.index("last_epoch")]
        for tree in trees.values()
        for node in nodes.walk(tree.root)
        if isinstance(node, nodes.Pairs) and "last_epoch" in node.keys
    )
    spare.subtract(p[0] for each in every if id(each) in registered and (p := _progress(each)))
    unsaved = []
    for each in changing:
        if progress := _progress(each):
            spare[progress[0]] -= 1
            unsaved += [each] * (spare[progress[0]] < 0)
        elif not all(is_saved(tensor, trees) for tensor in _tensors(each, registered)):
            unsaved.append(each)
    return unsaved


def _in_process() -> list[Any]:
    torch = sys.modules["torch"]
    kinds = [torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [each for each in _instances(kinds) if not _is_module(each) or "_modules" in vars(each)]


def _instances(classes: list[type]) -> list[Any]:
    """Find the objects of exactly these classes, among the millions that a process may have.

    The collector's list includes tuples that other threads are still filling, and a thread that
    finds another reference to its tuple fails. So no other thread may run while that list exists.
    It is made, searched and dropped within one call of `list`, which runs no Python code.
    """
    known = set(map(object.__hash__, classes))  # a metaclass may have a hash of its own
    every: list[Any] = []
    fill = map(every.extend, map(operator.call, [gc.get_objects]))
    search = compress(every, map(known.__contains__, map(object.__hash__, map(type, every))))
    drop = map(operator.call, [every.clear])
    was_enabled = gc.isenabled()
    gc.disable()  # a collection would run finalizers
    try:
        return list(chain(filter(None, fill), search, filter(None, drop)))
    finally:
        if was_enabled:
            gc.enable()


def _within(values: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    """Yield registered objects, with what their state is likely to cover.

    An optimizer's does not cover the model, nor does a scheduler's cover its optimizer.
    """
    optimizer = sys.modules["torch"].optim.Optimizer
    for value in values if depth < 4 else ():
        yield value
        if _is_module(value):
            yield from value.modules()
        elif isinstance(value, Mapping | list | tuple):
            yield from _within(value.values() if isinstance(value, Mapping) else value, depth + 1)
        elif hasattr(value, "state_dict") and not isinstance(value, optimizer):
            own = getattr(value, "__dict__", {})
            is_scheduler = "last_epoch" in own or "scheduler" in type(value).__name__.lower()
            yield from () if is_scheduler else _within(own.values(), depth + 1)


def _tensors(owner: Any, registered: set[int]) -> list[Any]:
    """Pick some of the tensors that make up a module's or an optimizer's state."""
    torch, own = sys.modules["torch"], list[Any]()
    with suppress(Exception):  # it may be half made, or change under us in another thread
        if not _is_module(owner):
            own = [value for state in owner.state.values() for value in state.values()]
        for module in owner.modules() if _is_module(owner) else ():
            if id(module) not in registered:
                own += module._parameters.values()
                # A frozen teacher that is left in training mode updates statistics, unused.
                if not hasattr(module, "track_running_stats"):
                    skipped = module._non_persistent_buffers_set
                    own += (each for name, each in module._buffers.items() if name not in skipped)
    own = [t for t in own if isinstance(t, torch.Tensor) and not hasattr(t, "_fsdp_flattened")]
    return own[:: len(own) // _TENSORS + 1]


def _progress(owner: Any) -> tuple[int] | None:
    """Return how many steps a scheduler has made, or None for another kind of object."""
    is_scheduler = isinstance(owner, sys.modules["torch"].optim.lr_scheduler.LRScheduler)
    return (getattr(owner, "last_epoch", 0),) if is_scheduler else None


def _is_module(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].nn.Module)


def _described(value: object) -> str:
    """Name an object by its class, and by the caller's variable for it if there is one."""
    frame, kind = sys._getframe().f_back, type(value).__name__
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith("runstore."):
            for name, each in (*frame.f_locals.items(), *frame.f_globals.items()):
                if each is value:
                    return f"`{name}` ({kind})"
        frame = frame.f_back
    return f"an object of class {kind}"
