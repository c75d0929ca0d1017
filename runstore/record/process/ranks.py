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
    """A process's rank in its job, and the job's size if that is known."""

    rank: int
    world_size: int | None
    launched: bool = False  # torchrun or torch.distributed gave it this rank


def place_of(rank: object, world_size: object) -> Place:
    """Work out the place from the arguments of `init`, torch.distributed and the environment."""
    detected = _in_process_group() or _in_environment()
    size = None if world_size is None else as_step(world_size, "world_size")
    own = None if rank is None else as_step(rank, "rank")
    if detected and size in (None, detected.world_size) and own in (None, detected.rank):
        return detected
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
    """Return torch.distributed if this process has joined a group, and else None."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if joined else None


def _in_process_group() -> Place | None:
    distributed = process_group()
    return distributed and Place(distributed.get_rank(), distributed.get_world_size(), True)


def _in_environment() -> Place | None:
    """The place that torchrun sets. SLURM's own variables do not make processes one job."""
    rank, size = number_in_env("RANK"), number_in_env("WORLD_SIZE")
    if rank is None or size is None or not os.environ.get("MASTER_ADDR"):
        return None
    return Place(rank, size, True) if rank < size <= MAX_WORLD_SIZE else None


def number_in_env(variable: str) -> int | None:
    """Return an environment variable as a whole number, or None if it is not one."""
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else None
