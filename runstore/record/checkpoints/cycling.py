"""An endless iterator over a data loader, which resumes in mid-epoch."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, Generic, TypeVar

from runstore.errors import InvalidError, MismatchError, UnsupportedError, type_name
from runstore.record.process.preemption import shielding_children
from runstore.values.live import generators, modules

_Batch = TypeVar("_Batch")

_MAX_DEPTH, _MAX_ITEMS = 6, 100  # of what is searched for loaders; a larger container holds data


def cycle(loader: Iterable[_Batch]) -> "Cycle[_Batch]":
    """The batches of `loader`, epoch after epoch. Register the result to resume in mid-epoch.

    It calls `set_epoch` on a sampler or dataset that has one, and counts in `.epoch` from 0.
    """
    return Cycle(loader)


class Cycle(Generic[_Batch]):
    """An endless iterator over a loader. `cycle` makes one.

    Its state is a place in an epoch, and the generators as they were when that epoch began.
    """

    def __init__(self, loader: Iterable[_Batch]) -> None:
        if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
            raise UnsupportedError(
                f"cycle() needs what can be iterated again and again, not {type_name(loader)}"
            )
        self._wrapped = list({id(inner): inner for inner in _loaders_in(loader)}.values())
        if getattr(loader, "persistent_workers", False) and not self._wrapped:
            _forget_iterator(loader := copy.copy(loader))
        for inner in self._wrapped:  # in place, since the script may go on using the wrapper
            _forget_iterator(inner)
        # A wrapper may load a batch ahead, and without workers that draws from our generators.
        self._may_look_ahead = any(not inner.num_workers for inner in self._wrapped)
        self._loader: Any = loader
        # Some samplers make a generator only when an epoch begins, and seed it from its number.
        by_epoch = (s for s in _sources(loader, *self._wrapped) if hasattr(s, "set_epoch"))
        self._reseeding = [s for s in by_epoch if getattr(s, "generator", None) is None]
        self._batches: Iterator[_Batch] | None = None
        self._epoch = self._taken = 0
        self._start: dict[str, Any] | None = None  # the generators, when the epoch began
        self._before_last: dict[str, Any] | None = None  # and before the latest batch was drawn
        self._loaded: Any = None  # a StatefulDataLoader's own state, until it is put to use

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, from 0."""
        return self._epoch

    def __iter__(self) -> "Cycle[_Batch]":
        return self

    def __next__(self) -> _Batch:
        while True:
            # A wrapper starts its workers only when its first batch is drawn.
            with shielding_children() if self._batches is None else nullcontext():
                if self._batches is None:
                    self._batches = self._resume() if self._taken else self._begin()
                before = self._random_state() if self._may_look_ahead else None
                for batch in self._batches:
                    self._taken, self._before_last = self._taken + 1, before
                    return batch
            self._batches = None
            if not self._taken:
                raise InvalidError("the loader has no batches")
            self._epoch, self._taken = self._epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the epoch, and the state of the loader's generators."""
        own = self._loaded
        if self._batches is not None and modules.is_stateful_loader(self._loader):
            own = self._loader.state_dict()
        return {
            "epoch": self._epoch,
            "taken": self._taken,
            "length": self._length(),
            "start": self._start,
            "now": [access.get() for access in self._generators()],
            "loader": own,
            **({"before_last": self._before_last} if self._may_look_ahead else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved place. The batches before it are skipped at the next draw."""
        if state["length"] != self._length():
            raise MismatchError(
                f"the loader had {state['length']} batches, and now has {self._length()}"
            )
        self._set_own(state["now"])
        self._before_last = state.get("before_last")
        self._epoch, self._taken, self._start = state["epoch"], state["taken"], state["start"]
        self._batches, self._loaded = None, state["loader"]

    def _begin(self) -> Iterator[_Batch]:
        self._start, self._loaded = self._random_state(), None
        return self._open()

    def _resume(self) -> Iterator[_Batch]:
        """Begin the epoch as it began before, and go to the place. It leaves no trace."""
        now = self._random_state()
        try:
            self._set_random_state(self._start or now)
            if self._loaded is not None:
                if self._wrapped and self._loaded.get("_iterator_finished"):
                    return iter(())  # the wrapper has seen the end, and would start a new epoch
                self._loader.load_state_dict(self._loaded)
                batches = self._open()
                for inner in filter(modules.is_stateful_loader, self._wrapped):
                    _draw_order(inner)
                return batches
            places = self._places_of(batches := self._open())
            skipped = sum(1 for _ in islice(places, self._taken - 1))
            if self._before_last:
                self._set_random_state(self._before_last)
            if skipped + sum(1 for _ in islice(places, 1)) < self._taken:
                raise MismatchError(f"the loader now ends before its batch {self._taken}")
            return batches
        finally:
            self._set_random_state(now)

    def _open(self) -> Iterator[_Batch]:
        for source in _sources(self._loader, *self._wrapped):
            if callable(set_epoch := getattr(source, "set_epoch", None)):
                set_epoch(self._epoch)
        if hasattr(self._loader, "_num_iter_calls"):  # Fabric's wrapper sets the epoch from this
            self._loader._num_iter_calls = self._epoch
        batches: Iterator[_Batch] = iter(self._loader)
        return batches

    def _places_of(self, batches: Iterator[_Batch]) -> Iterator[object]:
        """What to advance to skip batches: only the sampler, where loading leaves no state."""
        data = sys.modules.get("torch.utils.data")
        plain = data and type(batches) is data.dataloader._SingleProcessDataLoaderIter
        if data and plain and not isinstance(self._loader.dataset, data.IterableDataset):
            places: Iterator[object] = getattr(batches, "_sampler_iter", batches)
            return places
        return batches

    def _generators(self) -> list[generators.Access]:
        """The loader's own generators, and then any others of the loaders that it wraps."""
        outer = self._generators_of(self._loader)
        inner = (g for g in self._generators_of(*self._wrapped) if not _is_among(g, outer))
        return list(filter(None, map(generators.access_to, [*outer, *inner])))

    def _generators_of(self, *loaders: Any) -> list[Any]:
        sources = (s for s in _sources(*loaders) if not _is_among(s, self._reseeding))
        return list(filter(generators.access_to, (getattr(s, "generator", None) for s in sources)))

    def _set_own(self, states: list[Any]) -> None:
        own = self._generators()
        if len(states) == len(self._generators_of(self._loader)):
            del own[len(states) :]  # earlier versions did not look inside wrappers
        for access, saved in zip(own, states, strict=True):
            access.set(saved)

    def _random_state(self) -> dict[str, Any]:
        own = [access.get() for access in self._generators()]
        return {"global": generators.global_state(devices=False), "own": own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        generators.set_global_state(state["global"])
        self._set_own(state["own"])

    def _length(self) -> int | None:
        try:
            return len(self._loader)
        except TypeError:
            return None


def rescale(batches: Cycle[Any], state: dict[str, Any], seeded: dict[str, Any], keep: bool) -> None:
    """Change a saved state to the same fraction of the epoch that `batches` has now.

    A rank that is new begins the epoch with the global generators in `seeded`. Unless it is to
    `keep` the loader's saved generators, it uses them as the script has seeded them.
    """
    now = batches.state_dict()
    state.pop("before_last", None)  # the batch that was loaded ahead is another one now
    if state["length"] and now["length"] and state["length"] != now["length"]:
        taken = state["taken"] * now["length"] // state["length"]
        state.update(taken=taken, length=now["length"], loader=None)
    if not keep:
        state["now"] = now["now"]
    if start := state["start"]:
        start["global"].update({kind: seeded[kind] for kind in start["global"] if kind in seeded})
        start["own"] = start["own"] if keep else now["now"]


def _loaders_in(wrapper: object, depth: int = 0) -> Iterator[Any]:
    """Yield the torch loaders that a wrapper holds, also in containers and further wrappers."""
    if not (data := sys.modules.get("torch.utils.data")) or depth > _MAX_DEPTH:
        return
    if isinstance(wrapper, Mapping | list | tuple):
        items = wrapper.values() if isinstance(wrapper, Mapping) else wrapper
        inside = items if len(wrapper) <= _MAX_ITEMS else ()
    elif issubclass(type(wrapper), data.DataLoader):  # Accelerate's wrapper deceives isinstance
        yield from [wrapper] if depth else ()
        return
    else:
        inside = getattr(wrapper, "__dict__", {}).values() if isinstance(wrapper, Iterable) else ()
    for item in inside:
        yield from _loaders_in(item, depth + 1)


def _forget_iterator(loader: Any) -> None:
    """Have a loader make a new iterator, with new workers, for each epoch.

    Workers that outlive an epoch have generators which no checkpoint can reach.
    """
    vars(loader).update(persistent_workers=False, _iterator=None)  # setattr is refused
    if modules.is_stateful_loader(loader):
        loader._initial_iter_for_state_dict = False  # which says that it has one ready


def _draw_order(loader: Any) -> None:
    """Have a wrapped StatefulDataLoader draw its epoch's order now, and not at its first batch."""
    loader.state_dict()  # this makes its iterator
    if isinstance(indices := loader._iterator._sampler_iter, islice):  # which skips lazily
        loader._iterator._sampler_iter = chain(list(islice(indices, 1)), indices)


def _sources(*loaders: Any) -> list[Any]:
    """The loaders, and what they draw their order from."""
    sources = list(loaders)
    for source in sources:
        for name in ("sampler", "batch_sampler", "dataset"):
            inner = getattr(source, name, None)
            if inner is not None and not _is_among(inner, sources):
                sources.append(inner)
    return sources


def _is_among(value: object, others: list[Any]) -> bool:
    return any(value is other for other in others)
