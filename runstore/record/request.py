"""The arguments of init(), checked before anything is written."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from runstore import events
from runstore.errors import InvalidError, UnsupportedError, type_name
from runstore.events import Described, Objective
from runstore.history.checkpoints import Checkpoint
from runstore.history.retention import Keep
from runstore.values.scalars import check_key, checked_text, checked_texts

Resume = Literal["allow", "never", "overwrite", "must", "attach"]

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz023456789"  # 32, without the ones that read alike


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
    keep: Keep | None = None
    fork: Checkpoint | None = None


def random_id() -> str:
    """From the operating system, so that a seeded script neither repeats it nor is disturbed."""
    return id_from(os.urandom(10))


def id_from(noise: bytes) -> str:
    return "".join(_ID_LETTERS[byte % 32] for byte in noise[:10])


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


def check_keep(keep: object) -> Keep | None:
    if keep is not None and not isinstance(keep, Keep):
        raise UnsupportedError(f"keep must be a runstore.Keep(...), not {type_name(keep)}")
    return keep


def check_fork(fork: object, resume: Resume) -> Checkpoint | None:
    if fork is not None and not isinstance(fork, Checkpoint):
        raise UnsupportedError(
            f"fork must be a checkpoint, as store.run(id).checkpoint() gives, not {type_name(fork)}"
        )
    if fork is not None and resume == "attach":
        raise InvalidError("an attached run only adds records, so it cannot be a fork")
    return fork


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
