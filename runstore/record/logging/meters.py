"""Running means over windows of steps, with the logging and checkpoints that go with them."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from runstore.errors import (
    InvalidError,
    StateError,
    UnsupportedError,
    check_type,
    converting,
    type_name,
)
from runstore.values.scalars import as_number, check_key
from runstore.values.state import tensors
from runstore.values.state.tree import named_leaves

_ACCURACY = re.compile(r"(^|[^a-z])(acc|accuracy|top[-_]?\d+)($|[^a-z])", re.I)


class Host(Protocol):
    """What the meters use of their run."""

    def log(self, values: Mapping[Any, Any], step: int | None = None) -> None:
        """Record values at a step."""


@dataclass(frozen=True)
class Plan:
    """How often the meters log and save, and the calls with which they do so."""

    total: int | None
    log_every: int
    checkpoint_every: int | None
    restore: Callable[[], int]
    save: Callable[..., object]  # takes a step, and perhaps `name`
    end_of_step: Callable[[int], None]
    say: Callable[[str], None]


class Meters:
    """Running means for a loop of steps. `Run.meters` makes them.

    `for step in meters:` calls `start`, `end_step` and `finish` for you.
    """

    def __init__(self, run: Host, plan: Plan) -> None:
        self._run, self._plan = run, plan
        self._sums: dict[str, tuple[Any, Any]] = {}  # of weighted values, and of weights
        self._step: int | None = None
        self._first_step, self._began = 0, time.monotonic()  # of this attempt
        self._seconds_before = 0.0

    def add(self, values: Mapping[Any, Any], weight: Any = 1) -> None:
        """Add numbers or one-element tensors, grouped as in `{"train": {"loss": loss}}`.

        Tensors are summed on their device, so this waits for nothing and keeps no graph. A call
        that raises adds nothing.
        """
        check_type(values, Mapping, "add() takes a dict")
        with converting():
            weight, sums = _summable(weight, "weight"), {}
            for key, value in named_leaves(values, "/").items():
                if value is not None:
                    total, weights = self._sums.get(check_key(key), (0.0, 0.0))
                    sums[key] = total + _summable(value, repr(key)) * weight, weights + weight
        self._sums.update(sums)

    def start(self) -> int:
        """Restore the run and return its step. A new run gets a checkpoint named "start"."""
        self._step = self._first_step = self._plan.restore()
        self._began = time.monotonic()
        if self._step == 0 and self._plan.checkpoint_every:
            self._plan.save(0, name="start")
        return self._step

    def end_step(self) -> None:
        """Count a step. If it is time, log, print and reset the means, and save a checkpoint."""
        self._step = step = self._current() + 1
        plan = self._plan
        if step % plan.log_every == 0:
            self._report(step)
        if plan.checkpoint_every and step % plan.checkpoint_every == 0:
            plan.save(step)
        plan.end_of_step(step)

    def finish(self) -> None:
        """Log the last, partial window, and save a checkpoint named "final"."""
        self._report(step := self._current())
        if self._plan.checkpoint_every:
            self._plan.save(step, name="final")

    def __iter__(self) -> Iterator[int]:
        """The steps that are left, up to the total. After a `break`, call `finish` yourself."""
        step, total = self.start(), self._plan.total
        while total is None or step < total:
            yield (step := step + 1)
            self.end_step()
        self.finish()

    def state_dict(self) -> dict[str, Any]:
        """Return the sums of the current window, and the time spent so far."""
        sums = {key: (float(total), float(weights)) for key, (total, weights) in self._sums.items()}
        return {"sums": sums, "seconds": self._elapsed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved window and time."""
        self._sums, self._seconds_before = dict(state["sums"]), state["seconds"]
        self._began = time.monotonic()

    def _current(self) -> int:
        if self._step is None:
            raise StateError("call start() first, or iterate over the meters")
        return self._step

    def _elapsed(self) -> float:
        return self._seconds_before + time.monotonic() - self._began

    def _report(self, step: int) -> None:
        sums = self.state_dict()["sums"]
        self._sums = {}
        if means := {key: total / weights for key, (total, weights) in sums.items() if weights}:
            self._run.log(means, step)
            self._plan.say(self._line(step, means))

    def _line(self, step: int, means: dict[str, float]) -> str:
        total, groups = self._plan.total, dict[str, list[str]]()
        for key, mean in means.items():
            group, _, name = key.rpartition("/")
            is_share = _ACCURACY.search(name) and 0 <= mean <= 1
            groups.setdefault(group, []).append(f"{name} {mean:{'.1%' if is_share else '.4g'}}")
        fields = [f"step {step:>{len(str(total))}}/{total}" if total else f"step {step}"]
        fields += [" ".join([f"{name}:"] * bool(name) + shown) for name, shown in groups.items()]
        fields.append(f"elapsed {_clock(self._elapsed())}")
        if total and step > self._first_step:
            each = (time.monotonic() - self._began) / (step - self._first_step)
            fields.append(f"ETA {_clock(each * max(total - step, 0))}")
        return " | ".join(fields)


def _summable(value: Any, what: str) -> Any:
    library = tensors.library_of(value)
    if library in ("torch", "jax", "jax-weak"):
        if any(size != 1 for size in value.shape):
            raise InvalidError(f"{what} has shape {tuple(value.shape)}: take its mean first")
        if library == "torch":
            return value.detach().reshape(()).to(tensors.widest_float(value))
        return value.reshape(()).astype(float)  # as wide as JAX is set to allow
    try:
        number = as_number(value)
    except (InvalidError, UnsupportedError) as error:
        raise type(error)(f"cannot add {what}: {error}") from error.__cause__
    if number is None:
        raise UnsupportedError(f"{what} must be one number, not {type_name(value)}")
    return number


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
