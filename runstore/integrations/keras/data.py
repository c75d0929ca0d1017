"""The place of Keras's `fit` in its data, and how to go back there.

Keras draws an epoch's batches from an iterator, which with `steps_per_epoch` lasts for several
epochs. A resume makes that iterator again as it was made before, and draws it up to the place.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from runstore.errors import MismatchError
from runstore.values.live import generators


class Data:
    """Follows the `EpochIterator` of one `fit`. With `counts`, it can resume in mid-epoch."""

    def __init__(self, epochs: Any, counts: bool) -> None:
        self._epochs, self._adapter, self._counts = epochs, epochs.data_adapter, counts
        self.dataset = getattr(self._adapter, "py_dataset", None)
        self._open, self._enumerate = epochs._get_iterator, epochs._enumerate_iterator
        self._batches: _Batches | None = None  # the latest iterator
        self._resumed: _Batches | None = None  # until Keras asks for the epoch's iterator
        self._start: dict[str, Any] = {}
        self._calls = 0  # of the training function, in this epoch
        self._done = 0  # the calls that the next epoch has made already, before a resume
        if counts:
            epochs._get_iterator, epochs._enumerate_iterator = self._new_batches, self._steps

    @property
    def goes_on(self) -> bool:
        """Whether the epoch surely has more batches, so that it could be resumed from here."""
        epochs = self._epochs
        if not self._counts or (epochs._num_batches and epochs._steps_seen >= epochs._num_batches):
            return False
        return bool(self._calls * epochs.steps_per_execution < (epochs.num_batches or 0))

    def state(self, in_epoch: bool) -> dict[str, Any]:
        """Return the place: within an epoch, or after one."""
        return {
            **(self._start if in_epoch else self._counters()),
            "calls": self._calls * in_epoch,
            "batches": self._batches and self._batches.place,
            "generator": self.random_state()["own"],
            "length": self._adapter.num_batches,
        }

    def resume(self, state: dict[str, Any], fresh: dict[str, Any]) -> None:
        """Go back to a place. `fresh` is the `random_state` from before the restore."""
        epochs, adapter, restored = self._epochs, self._adapter, self.random_state()
        if state["length"] != adapter.num_batches:
            raise MismatchError(
                f"the data had {state['length']} batches, and now has {adapter.num_batches}"
            )
        if self.dataset is not None and not hasattr(self.dataset, "state_dict"):
            self.set_random_state(fresh)  # it may shuffle itself after each epoch
            for _ in range(adapter._epoch, state["passes"]):
                self.dataset.on_epoch_end()
        self.set_random_state(restored | {"own": state["generator"], "passes": state["passes"]})
        epochs._steps_seen, epochs._num_batches = state["seen"], state["known_length"]
        self._done = state["calls"]
        if self._counts and state["batches"]:
            self._batches = _Batches(self._open, self, state["batches"])
            if state["is_open"] and epochs.steps_per_epoch:
                epochs._current_iterator = self._batches
            elif self._done:
                self._resumed = self._batches

    def random_state(self) -> dict[str, Any]:
        """Return all that the order of the batches may depend on."""
        return {
            "global": generators.global_state(devices=False),
            "own": own.get() if (own := self._own_generator()) else None,
            "passes": getattr(self._adapter, "_epoch", 0),  # which seeds Keras's shuffling
        }

    def set_random_state(self, state: dict[str, Any]) -> None:
        """Put back what `random_state` gave."""
        generators.set_global_state(state["global"])
        if (own := self._own_generator()) and state["own"] is not None:
            own.set(state["own"])
        self._adapter._epoch = state["passes"]

    def _own_generator(self) -> generators.Access | None:
        loader = getattr(self._adapter, "_dataloader", None)
        return generators.access_to(getattr(loader, "generator", None))

    def _counters(self) -> dict[str, Any]:
        return {
            "passes": getattr(self._adapter, "_epoch", 0),
            "seen": self._epochs._steps_seen,
            "known_length": self._epochs._num_batches,
            "is_open": self._epochs._current_iterator is not None,
        }

    def _new_batches(self) -> "_Batches":
        self._batches, self._resumed = self._resumed or _Batches(self._open, self), None
        return self._batches

    def _steps(self) -> Iterator[Any]:
        """Yield the epoch's steps as Keras does, but for those that were done before a resume."""
        self._start, self._calls, self._done = self._counters(), self._done, 0
        for step in islice(self._enumerate(), self._calls, None):
            self._calls += 1
            yield step


class _Batches:
    """One pass over the data, which notes its `place`. Given one, it starts from there."""

    def __init__(
        self, open_pass: Callable[[], Any], data: Data, place: dict[str, Any] | None = None
    ) -> None:
        self._open, self._data = open_pass, data
        # Some iterators draw random numbers when they are made, and others at their first batch.
        self.place = place or {"made": data.random_state(), "begun": None, "taken": 0}
        self._batches: Iterator[Any] | None = None if place else iter(open_pass())

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._go_back()
        if not self.place["taken"]:
            self.place["begun"] = self._data.random_state()
        batch = next(self._batches)
        self.place["taken"] += 1
        return batch

    def _go_back(self) -> Iterator[Any]:
        data, taken, now = self._data, self.place["taken"], self._data.random_state()
        try:
            data.set_random_state(self.place["made"])
            batches: Iterator[Any] = iter(self._open())
            data.set_random_state(self.place["begun"] or now)
            if sum(1 for _ in islice(batches, taken)) < taken:
                raise MismatchError(f"the data now ends before its batch {taken}")
            return batches
        finally:
            data.set_random_state(now)
