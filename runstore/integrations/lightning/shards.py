"""Lightning's checkpoint dict under each strategy, with sharded tensors as DTensors.

The FSDP strategies write and read their own files, and put the state into the model as they read.
So that last part is done here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from lightning_utilities.core.apply_func import apply_to_collection

from runstore.errors import UnsupportedError, type_name


def check_supported(strategy: Any) -> None:
    """Raise for a strategy that keeps the optimizers' state to itself, as DeepSpeed does."""
    if not (strategy.lightning_restore_optimizer or _is_sharded(strategy)):
        raise UnsupportedError(
            f"{type_name(strategy)} saves in a way of its own: use the logger with ModelCheckpoint"
        )


def dump(trainer: Any) -> dict[str, Any]:
    """Return Lightning's dict with this rank's share of the state. Every rank must call this."""
    with _without_gathering(trainer.strategy):
        checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(False)
    return _with_dtensors(checkpoint, trainer.strategy)


def layout(trainer: Any) -> dict[str, Any]:
    """Return the sharded part of the dict as it is now, for a restore to take its layout from."""
    if not _is_sharded(strategy := trainer.strategy):
        return {}
    optimizers = trainer.optimizers if trainer.state.fn == "fit" else []
    with _without_gathering(strategy):
        live = {
            "state_dict": strategy.lightning_module_state_dict(),
            "optimizer_states": list(map(strategy.optimizer_state, optimizers)),
        }
    return _with_dtensors(live, strategy)


def load(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Do what the strategy does as it reads a checkpoint. Every rank must call this."""
    strategy, strict = trainer.strategy, trainer.lightning_module.strict_loading
    states = checkpoint.get("optimizer_states", []) if trainer.state.fn == "fit" else []
    if isinstance(strategy, FSDPStrategy):
        _load_fsdp1(strategy, checkpoint["state_dict"], states, strict)
    elif isinstance(strategy, ModelParallelStrategy):
        from torch.distributed.checkpoint import state_dict as api

        model, options = strategy.model, api.StateDictOptions
        api.set_model_state_dict(model, checkpoint["state_dict"], options=options(strict=strict))
        for optimizer, state in _paired(strategy, states):
            # Not strict, since a parameter that has had no gradient has no state.
            api.set_optimizer_state_dict(model, optimizer, state, options=options(strict=False))
    elif strategy.reduce_boolean_decision(not all(states), all=False):
        # ZeroRedundancyOptimizer gives all its state to rank 0, and each rank needs it back.
        checkpoint["optimizer_states"] = strategy.broadcast(states)


def _load_fsdp1(strategy: Any, weights: dict[str, Any], states: list[Any], strict: bool) -> None:
    from lightning.fabric.strategies.fsdp import _get_sharded_state_dict_context
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, weights = strategy.model, dict(weights)
    with _get_sharded_state_dict_context(model):
        for name, live in model.state_dict().items():
            if name in weights and isinstance(live, _sharded_tensor()):
                for shard in live.local_shards():
                    shard.tensor.detach().copy_(weights[name].to_local())
                weights[name] = live
        model.load_state_dict(weights, strict=strict)
        for optimizer, state in _paired(strategy, states):
            flat = FullyShardedDataParallel.optim_state_dict_to_load(model, optimizer, state)
            optimizer.load_state_dict(flat)


def _paired(strategy: Any, states: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(strategy.optimizers if states else [], states, strict=True)


def _is_sharded(strategy: Any) -> bool:
    return isinstance(strategy, FSDPStrategy | ModelParallelStrategy)


@contextmanager
def _without_gathering(strategy: Any) -> Iterator[None]:
    """Have the strategy give each rank its shard, even if it is set to write a single file."""
    sharded = {"_state_dict_type": "sharded", "_save_distributed_checkpoint": True}
    before = {name: getattr(strategy, name) for name in sharded if hasattr(strategy, name)}
    try:
        for name in before:
            setattr(strategy, name, sharded[name])
        yield
    finally:
        for name, value in before.items():
            setattr(strategy, name, value)


def _with_dtensors(state: dict[str, Any], strategy: Any) -> dict[str, Any]:
    """Replace FSDP1's ShardedTensors. Both kinds are cut along the first axis by torch.chunk."""
    if not isinstance(strategy, FSDPStrategy):
        return state
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    def converted(whole: Any) -> Any:
        mesh = DeviceMesh.from_group(whole._process_group, strategy.root_device.type)
        shape, shards = whole.size(), whole.local_shards()
        local = shards[0].tensor if shards else torch.empty(0, *shape[1:], dtype=whole.dtype)
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local.detach(), mesh, [Shard(0)], shape=shape, stride=stride)

    return dict(apply_to_collection(state, _sharded_tensor(), converted))


def _sharded_tensor() -> Any:
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor

    return ShardedTensor
