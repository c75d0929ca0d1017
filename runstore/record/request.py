"""The arguments of init(), checked before anything is written."""

import dataclasses
import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec.structs import replace

from runstore import events, printing
from runstore.errors import InvalidError, UnsupportedError, needs_extra, type_name
from runstore.events import Described, HydraJob, Objective
from runstore.history.checkpoints.catalog import Checkpoint
from runstore.history.checkpoints.retention import Keep
from runstore.naming import StorePath
from runstore.remote.backends import address
from runstore.remote.backends.address import Address
from runstore.values.masking import Mask
from runstore.values.scalars import check_event_size, check_key, checked_text, checked_texts

Resume = Literal["allow", "never", "overwrite", "must", "attach"]

CAPTURES = ("provenance", "source", "console", "system")

_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz023456789"  # 32, without the ones that read alike


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `init` or `prepare` was asked for, with every default filled in."""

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
    capture: frozenset[str] = frozenset()
    source_ignore: tuple[str, ...] = ()
    check_resume: bool = False
    echo: bool = False
    timestamp: bool = False
    queued: bool = False
    temporary: bool = False
    remote: Address | None = None
    has_new_id: bool = False  # a random one, which no store can have
    hydra: HydraJob | None = None
    mask: Mask = field(default_factory=Mask)

    def __post_init__(self) -> None:
        first = events.Configured(events.now(), self.config, initial=True)
        check_event_size(len(events.encode(first)), "the config")
        check_event_size(len(events.encode((self.project, self.labels))), "the text of the labels")

    @property
    def attached(self) -> bool:
        """Whether the attempt only adds to the run, beside its training."""
        return self.resume == "attach" or self.queued

    @property
    def speaks(self) -> bool:
        """Whether this process prints more than warnings. Of several ranks, only rank 0 does."""
        return not (self.quiet or self.rank)

    def notify(self, message: str) -> None:
        """Print a notice, if this process is the one that speaks."""
        if self.speaks:
            printing.notify(message)


def random_id() -> str:
    """Make a run id. It leaves `random` alone, so a seed neither repeats it nor is disturbed."""
    return id_from(os.urandom(10))


def id_from(noise: bytes) -> str:
    """Make a run id from the first ten of these bytes."""
    return "".join(_ID_LETTERS[byte % 32] for byte in noise[:10])


def check_mode(resume: Resume, run_id: object) -> Resume:
    """Return `resume`, or raise if it is unknown or lacks the id that it needs."""
    if resume not in get_args(Resume):
        choices = ", ".join(map(repr, get_args(Resume)))
        raise InvalidError(f"resume must be one of {choices}, not {resume!r}")
    if run_id is None and resume in ("must", "attach"):
        raise InvalidError(f"resume={resume!r} needs the id of the run")
    return resume


def check_keep(keep: object) -> Keep | None:
    """Return `keep`, or raise if it is neither None nor a `Keep`."""
    if keep is not None and not isinstance(keep, Keep):
        raise UnsupportedError(f"keep must be a runstore.Keep(...), not {type_name(keep)}")
    return keep


def check_fork(fork: object, resume: Resume) -> Checkpoint | None:
    """Return `fork`, or raise if it is no checkpoint or does not go with `resume`."""
    if fork is not None and not isinstance(fork, Checkpoint):
        raise UnsupportedError(
            f"fork must be a checkpoint, as store.run(id).checkpoint() gives, not {type_name(fork)}"
        )
    if fork is not None and resume == "attach":
        raise InvalidError("an attached run only adds records, so it cannot be a fork")
    return fork


def with_remote(request: Request, remote: StorePath, has_id: bool, temporary: bool) -> Request:
    """Check `remote`, and add it to the request."""
    if remote is None:
        return request
    where = address.other_than(request.root, remote)
    if temporary:
        raise InvalidError("a temporary run is thrown away, so it takes no remote")
    if not has_id and request.world_size != 1:
        raise InvalidError("with remote=, ranks need an id to find their run by")
    if not isinstance(where, Path):
        with needs_extra("s3", "object storage"):
            if not find_spec("boto3"):  # it is loaded only by the process that syncs
                raise ModuleNotFoundError(name="boto3")
    return dataclasses.replace(request, remote=where, has_new_id=not has_id)


def check_capture(capture: object) -> frozenset[str]:
    """Return the names of what is to be recorded unasked."""
    if isinstance(capture, bool):
        return frozenset(CAPTURES if capture else ())
    for name in (names := checked_texts(capture, "capture") or ()):
        if name not in CAPTURES:
            raise InvalidError(f"capture takes True, False or some of {CAPTURES}, not {name!r}")
    return frozenset(names)


def with_objective(labels: Described, maximize: object, minimize: object) -> Described:
    """Check `maximize` and `minimize`, and add the objective to the labels."""
    if maximize is not None and minimize is not None:
        raise InvalidError("give maximize or minimize, not both")
    objective = None
    if maximize is not None:
        objective = Objective(check_key(checked_text(maximize, "maximize")), "max")
    elif minimize is not None:
        objective = Objective(check_key(checked_text(minimize, "minimize")), "min")
    return replace(labels, objective=objective)
