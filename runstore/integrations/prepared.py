"""The processes of an Accelerator, and the objects that it has prepared. The Trainer has one too.

All that relies on Accelerate's private names is in this module.
"""

import os
from collections.abc import Iterator
from typing import Any

from accelerate import PartialState
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import broadcast_object_list

import runstore
from runstore.errors import StateError, UnsupportedError
from runstore.integrations.opening import LazyRun

# The other arguments of init() describe the run, or say how it starts, and are for rank 0 alone.
_FOR_EVERY_RANK = "project store remote keep capture source_ignore secrets temporary disabled quiet"


class SharedRun(LazyRun):
    """A run that the main process opens so that the others can join it, provided it has an id."""

    def _open(self) -> runstore.Run:
        has_id = self.arguments.get("id") or os.environ.get("RUNSTORE_RUN_ID")
        if has_id and (size := _world_size()) > 1:
            self.arguments = {"world_size": size, **self.arguments}
        return super()._open()


def open_on_every_process(lazy: LazyRun) -> runstore.Run:
    """Return the run, opened as this process's rank. It is a collective call."""
    if lazy.is_given or (size := _world_size()) == 1:
        return lazy.get()
    rank, shared = PartialState().process_index, [dict[str, Any]()]
    if rank == 0:
        run = lazy.get()  # first, since it may overwrite or fork
        shared[0] = {k: v for k, v in lazy.arguments.items() if k in _FOR_EVERY_RANK.split()}
        shared[0] |= {"id": run.id, "world_size": lazy.arguments.get("world_size")}
    arguments = broadcast_object_list(shared)[0]
    if arguments["world_size"] != size:
        raise StateError("several processes need the run's id: pass id=, or set RUNSTORE_RUN_ID")
    if rank:
        lazy.arguments = {**arguments, "rank": rank}
    return lazy.get()


def check(accelerator: Any) -> None:
    """Raise if an Accelerator holds state in a form that only its own files can take."""
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise refusal({"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(kind, kind))
    if kind == "FSDP" and not getattr(accelerator, "is_fsdp2", False):
        raise refusal("FSDP of version 1")


def refusal(what: str) -> UnsupportedError:
    """Make the error for a setting that checkpoints in the store do not work with."""
    return UnsupportedError(
        f"checkpoints cannot go into the store with {what}. Without store_checkpoints(), they "
        "stay in folders and the run is still recorded."
    )


def objects_of(accelerator: Any) -> dict[str, Any]:
    """Name all that `save_state` saves: "model", "model_1", "optimizer" and so on."""
    if accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook:
        raise refusal("hooks on save_state or load_state, which need a folder")
    # A loader in a registered cycle() gets its state from that, and must not get it twice.
    customs = accelerator._custom_objects
    cycles = (getattr(each, "__dict__", {}) for each in customs if isinstance(each, Iterator))
    held = {id(value) for attributes in cycles for value in attributes.values()}
    loaders = [each for each in accelerator._dataloaders if id(each) not in held]
    kinds = {
        "model": accelerator._models,
        "optimizer": map(unwrapped, accelerator._optimizers),
        "scheduler": map(unwrapped, accelerator._schedulers),
        "loader": (each for each in loaders if getattr(each, "use_stateful_dataloader", False)),
        "custom": customs,
        "scaler": [accelerator.scaler],
        "accelerator": [_Accumulation(accelerator)],
    }
    return {
        f"{kind}_{index}" if index else kind: each
        for kind, objects in kinds.items()
        for index, each in enumerate(objects)
    }


def unwrapped(value: Any) -> Any:
    """Return the optimizer or scheduler inside Accelerate's wrappers, which have no state."""
    while isinstance(value, AcceleratedOptimizer | AcceleratedScheduler):
        value = value.optimizer if isinstance(value, AcceleratedOptimizer) else value.scheduler
    return value


class _Accumulation:
    """The count of batches by which `accumulate` knows when to update."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        """Return the count."""
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Put the count back."""
        self._accelerator.step = state["step"]


def _world_size() -> int:
    # PartialState() would start the process group, which is for the script to do.
    return int(PartialState._shared_state.get("num_processes", 1))
