"""Reading and setting the state of random generators, without drawing from them."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from runstore.errors import warn

_GPUS = ("cuda", "xpu")  # modules of torch with the same functions, and a generator for each device
_KERAS_GLOBALS = "keras.src.backend.common.global_state"


class Access(NamedTuple):
    """The functions that read and set one generator's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def access_to(value: Any) -> Access | None:
    """How to read and set `value`'s state, if it is a random generator."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Access(value.getstate, value.setstate)
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.RandomState):
            return Access(lambda: value.get_state(legacy=False), value.set_state)
        bits = value.bit_generator if isinstance(value, numpy.Generator) else value
        if isinstance(bits, numpy.BitGenerator):
            return Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return Access(value.get_state, value.set_state)
    return None


def global_state(devices: bool = True) -> dict[str, Any]:
    """The global generators of the libraries in use, with or without those of GPUs."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = numpy.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        for kind in _GPUS if devices else ():
            if getattr(torch, kind).is_initialized():
                state[kind] = getattr(torch, kind).get_rng_state_all()
        if devices and torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
    if keras := sys.modules.get(_KERAS_GLOBALS):
        if seeds := keras.get_global_attribute("global_seed_generator"):
            state["keras"] = seeds.state.numpy()
    return state


def set_global_state(state: dict[str, Any]) -> None:
    """Put the global generators back into a state that `global_state` gave."""
    if "keras" in state and (seeds := sys.modules.get("keras.src.random.seed_generator")):
        # First, because making this generator draws from Python's.
        seeds.global_seed_generator().state.assign(state["keras"])
    random.setstate(state["python"])
    if "numpy" in state:
        import numpy.random

        numpy.random.set_state(state["numpy"])
    if "torch" in state:
        import torch

        torch.set_rng_state(state["torch"])
        for kind in _GPUS:
            if state.get(kind):
                _set_on_gpus(getattr(torch, kind), kind.upper(), state[kind])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])


def _set_on_gpus(module: Any, kind: str, states: list[Any]) -> None:
    if present := module.device_count():
        module.init()  # or a manual_seed() from before would be applied after this
        module.set_rng_state_all(states[:present])
    if len(states) != present:
        warn(
            f"the checkpoint has generators for {len(states)} {kind} devices and this process "
            f"sees {present}: random draws on the GPU may differ from an unbroken run's"
        )
