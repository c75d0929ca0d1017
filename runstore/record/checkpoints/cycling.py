"""An endless iterator over a data loader, which resumes in mid-epoch."""

import copy
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from runstore.errors import InvalidError, MismatchError, UnsupportedError, type_name
from runstore.record.process.preemption import shielding_children
from runstore.values.state import generators, modules

_Batch = TypeVar("_Batch")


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
        if getattr(loader, "persistent_workers", False):
            # Workers that outlive an epoch have generators which no checkpoint can reach.
            loader = copy.copy(loader)
            vars(loader).update(persistent_workers=False, _iterator=None)  # setattr is refused
        self._loader: Any = loader
        self._batches: Iterator[_Batch] | None = None
        self._epoch = self._taken = 0
        self._start: dict[str, Any] | None = None  # the generators, when the epoch began
        self._loaded: Any = None  # a StatefulDataLoader's own state, until it is put to use

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, from 0."""
        return self._epoch

    def __iter__(self) -> "Cycle[_Batch]":
        return self

    def __next__(self) -> _Batch:
        while True:
            if self._batches is None:
                self._batches = self._resume() if self._taken else self._begin()
            for batch in self._batches:
                self._taken += 1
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
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved place. The batches before it are skipped at the next draw."""
        if state["length"] != self._length():
            raise MismatchError(
                f"the loader had {state['length']} batches, and now has {self._length()}"
            )
        for access, saved in zip(self._generators(), state["now"], strict=True):
            access.set(saved)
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
                self._loader.load_state_dict(self._loaded)
                return self._open()
            batches = self._open()
            if sum(1 for _ in islice(self._places_of(batches), self._taken)) < self._taken:
                raise MismatchError(f"the loader now ends before its batch {self._taken}")
            return batches
        finally:
            self._set_random_state(now)

    def _open(self) -> Iterator[_Batch]:
        for source in self._sources():
            if callable(set_epoch := getattr(source, "set_epoch", None)):
                set_epoch(self._epoch)
        with shielding_children():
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

    def _sources(self) -> list[Any]:
        """The loader, and what it draws its order from."""
        sources = [self._loader]
        for source in sources:
            for name in ("sampler", "batch_sampler", "dataset"):
                inner = getattr(source, name, None)
                if inner is not None and not any(inner is known for known in sources):
                    sources.append(inner)
        return sources

    def _generators(self) -> list[generators.Access]:
        own = (getattr(source, "generator", None) for source in self._sources())
        return list(filter(None, map(generators.access_to, own)))

    def _random_state(self) -> dict[str, Any]:
        own = [access.get() for access in self._generators()]
        return {"global": generators.global_state(devices=False), "own": own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        generators.set_global_state(state["global"])
        for access, saved in zip(self._generators(), state["own"], strict=True):
            access.set(saved)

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
    if state["length"] and now["length"] and state["length"] != now["length"]:
        taken = state["taken"] * now["length"] // state["length"]
        state.update(taken=taken, length=now["length"], loader=None)
    if not keep:
        state["now"] = now["now"]
    if start := state["start"]:
        start["global"].update({kind: seeded[kind] for kind in start["global"] if kind in seeded})
        start["own"] = start["own"] if keep else now["now"]
