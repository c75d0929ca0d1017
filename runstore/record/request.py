"""The arguments of init(), checked before anything is written."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from runstore import events
from runstore.errors import InvalidError
from runstore.events import Described, Objective
from runstore.values.scalars import as_step, check_key, checked_text, checked_texts

Resume = Literal["allow", "never", "overwrite", "must", "attach"]

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz023456789"  # 32, without the ones that read alike
_MAX_WORLD_SIZE = 1 << 20


@dataclass(frozen=True)
class Request:
    root: Path
    run_id: str
    project: str
    resume: Resume
    rank: int
    world_size: int | None
    labels: Described
    config: dict[str, Any]
    quiet: bool


def random_id() -> str:
    """From the operating system, so that a seeded script neither repeats it nor is disturbed."""
    return "".join(_ID_LETTERS[byte % 32] for byte in os.urandom(10))


def check_project(project: object) -> str:
    if not (text := checked_text(project, "project")):
        raise InvalidError("project must not be empty")
    return text


def check_resume(resume: Resume, run_id: object) -> Resume:
    if resume not in get_args(Resume):
        choices = ", ".join(map(repr, get_args(Resume)))
        raise InvalidError(f"resume must be one of {choices}, not {resume!r}")
    if run_id is None and resume in ("must", "attach"):
        raise InvalidError(f"resume={resume!r} needs the id of the run")
    return resume


def check_ranks(rank: object, world_size: object, run_id: object) -> tuple[int, int | None]:
    own = 0 if rank is None else as_step(rank, "rank")
    if own < 0:
        raise InvalidError(f"rank must not be negative, and is {own}")
    size = own + 1 if world_size is None else as_step(world_size, "world_size")
    if not own < size <= _MAX_WORLD_SIZE:
        raise InvalidError(
            f"rank {own} and world_size {size} must satisfy rank < world_size <= {_MAX_WORLD_SIZE}"
        )
    if own and run_id is None:
        raise InvalidError(f"rank {own} needs the run's id: give every rank the same one")
    return own, None if world_size is None and rank is not None else size


def labels_of(
    name: object, group: object, notes: object, tags: object, maximize: object, minimize: object
) -> Described:
    def optional(value: object, what: str) -> str | None:
        return None if value is None else checked_text(value, what)

    if maximize is not None and minimize is not None:
        raise InvalidError("give maximize or minimize, not both")
    objective = None
    if maximize is not None:
        objective = Objective(check_key(checked_text(maximize, "maximize")), "max")
    elif minimize is not None:
        objective = Objective(check_key(checked_text(minimize, "minimize")), "min")
    return Described(
        events.now(),
        optional(name, "name"),
        optional(group, "group"),
        optional(notes, "notes"),
        None if tags is None else tuple(checked_texts(tags, "tags") or ()),
        objective,
    )
