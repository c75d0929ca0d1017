"""Which rank this process is."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from runstore.errors import InvalidError
from runstore.values.scalars import as_step

MAX_WORLD_SIZE = 1 << 20


@dataclass(frozen=True)
class Place:
    rank: int
    world_size: int | None
    launched: bool = False  # it is this rank of a real rendezvous


def place_of(rank: object, world_size: object) -> Place:
    found = _in_process_group() or _in_environment()
    size = None if world_size is None else as_step(world_size, "world_size")
    own = None if rank is None else as_step(rank, "rank")
    if found and size in (None, found.world_size) and own in (None, found.rank):
        return found
    if own is None:
        own, size = 0, 1 if size is None else size
    if own < 0:
        raise InvalidError(f"rank must not be negative, and is {own}")
    if not own < (own + 1 if size is None else size) <= MAX_WORLD_SIZE:
        raise InvalidError(
            f"rank {own} and world_size {size} must satisfy rank < world_size <= {MAX_WORLD_SIZE}"
        )
    return Place(own, size)


def process_group() -> Any:
    """torch.distributed, if this process has joined a group."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if joined else None


def _in_process_group() -> Place | None:
    distributed = process_group()
    return distributed and Place(distributed.get_rank(), distributed.get_world_size(), True)


def _in_environment() -> Place | None:
    """As torchrun sets it. SLURM's own variables make no rendezvous."""
    rank, size = number_in_env("RANK"), number_in_env("WORLD_SIZE")
    if rank is None or size is None or not os.environ.get("MASTER_ADDR"):
        return None
    return Place(rank, size, True) if rank < size <= MAX_WORLD_SIZE else None


def number_in_env(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else None
