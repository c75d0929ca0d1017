"""The events that make up a run's history, and their MessagePack and JSON forms.

An event with a `key` and a `step` is a *record*, and so is each number of a `Metrics` event.
One without a `key` is a *control event*, and one with a key and no step is a *note*. These rules
hold for types that this version does not know, which is what lets it compact them.
"""

import json
import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from runstore.errors import decoding

MAX_DEPTH = 100  # of the maps and lists in an event

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$", description="BLAKE3 hash of a blob")]
_Int64 = Annotated[int, Meta(le=2**63 - 1)]
Ending = Literal["finished", "failed", "interrupted"]
Mode = Literal["max", "min"]


class Position(Struct, frozen=True, order=True):
    """A place in one rank's logs."""

    attempt: _Int64
    seq: _Int64


class Process(Struct, frozen=True):
    """A writer. Its pid and start time identify it within `scope`, a boot and namespace."""

    host: str
    scope: str
    pid: Annotated[int, Meta(ge=0, lt=2**31)]
    start_time: int = msgspec.field(name="birth")


class Objective(Struct, frozen=True):
    """The metric that decides which checkpoint is best."""

    key: str
    mode: Mode


class HydraJob(Struct, frozen=True, omit_defaults=True):
    """The Hydra job that has opened an attempt.

    `configures` says that the attempt's config is the job's. `start` differs each time that a
    scheduler starts the same job.
    """

    name: str
    overrides: tuple[str, ...]
    configures: bool = False
    start: str | None = None


class Event(Struct, frozen=True, tag_field="type", omit_defaults=True):
    """The base of all events. A subclass's tag is stored as its `type`."""

    time: Annotated[int, Meta(description="microseconds since 1970-01-01 UTC")]


class Metrics(Event, frozen=True, tag="metrics", gc=False):
    """The numbers of one log() call. `values` holds a little-endian float64 for each key."""

    step: int
    keys: tuple[str, ...]
    values: bytes


class Text(Event, frozen=True, tag="text"):
    """A logged string."""

    step: int
    key: str
    text: str


class Media(Event, frozen=True, tag="media"):
    """Any other logged value. `kind` says how to read `meta` and `blob`."""

    step: int
    key: str
    kind: str
    meta: dict[str, Any]
    blob: Digest | None = None


class Started(Event, frozen=True, tag="started"):
    """An attempt begins. It is the first event of every log.

    `seen` says how far each attached log had got. `fences` names an attempt that was presumed
    dead, and the point from which anything that it still writes is superseded. `world_size` is
    null for a rank that was not told it. A `queued` attempt only prepares the run for its job.
    `flags_changes` says that its saves leave the flags that the reference index depends on.
    """

    run_id: str
    project: str
    token: str
    process: Process
    world_size: int | None = 1
    attached: bool = False
    seen: tuple[Position, ...] = ()
    fences: Position | None = None
    queued: bool = False
    hydra: HydraJob | None = None
    flags_changes: bool = False


class Described(Event, frozen=True, tag="described"):
    """New values for a run's labels. Absent fields stay as they were."""

    name: str | None = None
    group: str | None = None
    notes: str | None = None
    tags: tuple[str, ...] | None = None
    objective: Objective | None = None


class Configured(Event, frozen=True, tag="configured"):
    """Values to merge into the config, nested dicts key by key.

    Of those that are `initial`, given to init(), only the ones count that differ from what this
    rank gave before. So starting a script again does not undo its later updates.
    """

    values: dict[str, Any]
    initial: bool = False


class ConfigCorrection(Struct, frozen=True):
    """A new value for the config entry at `path`.

    `logged` is the scripts' own value as JSON, or null if they have set none. The correction holds
    while that stays the same. If both are null, the entry is removed.
    """

    path: tuple[str, ...]
    value: Any
    logged: str | None


class Corrected(Event, frozen=True, tag="corrected"):
    """A correction of the run's project, config or keys. It needs format 2.

    `keys` has the name of each key that it affects, by the key under which records are logged.
    Those that are also in `hidden` are not shown.
    """

    project: str | None = None
    config: tuple[ConfigCorrection, ...] = ()
    keys: dict[str, str] = {}
    hidden: tuple[str, ...] = ()


class Launched(Event, frozen=True, tag="launched"):
    """How the attempt's process was started."""

    command: tuple[str, ...]
    directory: str
    python: str
    platform: str
    slurm_job: str | None = None


class Inspected(Event, frozen=True, tag="inspected"):
    """The attempt's code and hardware. `details` and each of `source` is a MessagePack blob."""

    details: Digest
    source: tuple[Digest, ...] = ()
    gpus: tuple[str, ...] = ()
    git_commit: str | None = None
    git_branch: str | None = None
    git_remote: str | None = None
    git_dirty: bool | None = None


class Console(Event, frozen=True, tag="console"):
    """A line of output, with the key "stdout" or "stderr", or a record of logging, with "log"."""

    key: str
    text: str
    level: str | None = None
    logger: str | None = None


class System(Event, frozen=True, tag="system"):
    """Readings of the process and its machine. Those that were asked for have a `label`."""

    key: str
    values: dict[str, float]
    label: str | None = None


class Alerted(Event, frozen=True, tag="alerted"):
    """alert() was called when the run was at `at_step`. The key is "alert".

    It is a note, so no resume supersedes it and no commit repeats it.
    """

    key: str
    at_step: int
    title: str
    text: str = ""


class Checkpointed(Event, frozen=True, tag="checkpointed"):
    """This rank's shard of a checkpoint is durable.

    `mark` is the first sequence number after the checkpoint() call. `nearby_score` is the
    objective's value in the log() call just before, if that was at another step. `ranks` is how
    many shards make it whole. `beside` has, by rank, the newest attempt that the writer knew of.
    `non_finite` counts, by registered name, the arrays that hold NaN or +inf, and is absent if they
    were not examined. `origin` takes the place of `mark` if the state was loaded from a checkpoint
    of this step: it is where that one's call stood.
    """

    step: int
    mark: int
    state: Digest
    bytes: int
    name: str | None = None
    score: float | None = None
    nearby_score: float | None = None
    ranks: int = 1
    beside: tuple[int, ...] = ()
    non_finite: dict[str, int] | None = None
    origin: Position | None = None


class Dropped(Event, frozen=True, tag="dropped"):
    """Some checkpoints are dropped. Each is named by its position in rank 0's logs.

    Their scores still count, unless they are `void`: damaged, or never to be whole.
    """

    checkpoints: tuple[Position, ...]
    void: bool = False


class Forked(Event, frozen=True, tag="forked"):
    """The run began as a checkpoint of another. What it inherited is its attempt 0."""

    parent: str
    step: int


class AbsentRank(Struct, frozen=True, omit_defaults=True):
    """A rank that a smaller job no longer has, so that rank 0 restores or rewinds for it.

    That counts as done just after the rank's `attempt`. `mark` is as in `Restored`.
    """

    rank: _Int64
    attempt: _Int64
    mark: Position | None = None


class Restored(Event, frozen=True, tag="restored"):
    """restore() was called.

    `checkpoint` is where rank 0's shard stands in rank 0's logs, absent if the run had none.
    `mark` is where this rank called checkpoint(), absent if it has no shard in it.
    `accelerated` says whether the process trains on a GPU or the like, and is absent if unknown.
    `new_hyperparameters` says that the script's settings replaced others in the checkpoint.
    """

    step: int
    checkpoint: Position | None = None
    mark: Position | None = None
    seen: tuple[Position, ...] = ()
    accelerated: bool | None = None
    new_hyperparameters: bool = False
    absent: tuple[AbsentRank, ...] = ()


class Rewound(Event, frozen=True, tag="rewound"):
    """rewind() was called, for `keys` alone if they are given. `accelerated` is as for Restored."""

    step: int
    keys: tuple[str, ...] | None = None
    seen: tuple[Position, ...] = ()
    accelerated: bool | None = None
    absent: tuple[AbsentRank, ...] = ()


class Saved(Event, frozen=True, tag="saved"):
    """A file was stored. Its content is that of `blobs`, in order."""

    path: str
    bytes: int
    blobs: tuple[Digest, ...]


class Used(Event, frozen=True, tag="used"):
    """The run consumed an input. It is written when the name is new or its fingerprint changes.

    `kind` is "file", "folder", "checkpoint" or "artifact". The last two have a source.
    """

    name: str
    kind: str
    fingerprint: str
    source_run_id: str | None = None
    source_step: int | None = None


class Imported(Event, frozen=True, tag="imported"):
    """The log so far was made from another tool's files, which lay at `path`.

    `origin` identifies the run there, and `part` this attempt. `taken` has, for some of its
    series of records, how many have been imported and a hash of them.
    """

    origin: str
    path: str
    part: str
    taken: dict[str, tuple[int, str]]


class Ended(Event, frozen=True, tag="ended"):
    """An attempt ends by itself. One that is killed has no such event."""

    status: Ending
    exit_code: int | None = None
    error: str | None = None
    traceback: str | None = None


EVENTS: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()
}


class Head(Struct, frozen=True):
    """The fields that mean the same in every event, known or not."""

    type: str
    time: int
    key: str | None = None
    step: int | None = None


encode = msgspec.msgpack.Encoder().encode
_decode_head = msgspec.msgpack.Decoder(Head).decode
_SCALARS = {str, int, float, bool, type(None)}


def now() -> int:
    """Return the time as events have it: in microseconds since 1970-01-01 UTC."""
    return time.time_ns() // 1000


def decode_head(body: bytes) -> Head:
    """Decode the fields that all events share. Raises DecodeError if `body` lacks them."""
    try:
        return _decode_head(body)
    except (RecursionError, UnicodeDecodeError) as error:
        raise msgspec.DecodeError(str(error)) from None


def decode(body: bytes) -> Event | None:
    """Decode an event, or return None if a later version introduced its type.

    Raises DecodeError for what no version writes, since the archive could not hold it.
    """
    kind = EVENTS.get(decode_head(body).type)
    try:
        fields = msgspec.msgpack.decode(body)
    except (RecursionError, ValueError, TypeError, OverflowError) as error:
        raise msgspec.DecodeError(str(error)) from None
    if any(type(n) is int and not -(2**63) <= n < 2**63 for n in fields.values()):
        raise msgspec.DecodeError("a number is out of range")
    if kind is not Metrics and not _is_json(fields, MAX_DEPTH):
        raise msgspec.DecodeError("it nests too deep, or holds what JSON cannot")
    return msgspec.msgpack.decode(body, type=kind) if kind else None


def _is_json(value: object, levels: int) -> bool:
    if isinstance(value, dict) and set(map(type, value)) <= {str}:
        value = list(value.values())
    if not (isinstance(value, list) and levels):
        return False
    return set(map(type, value)) <= _SCALARS or all(
        type(item) in _SCALARS or _is_json(item, levels - 1) for item in value
    )


def to_json(value: object) -> str:
    """Encode a value as compact JSON, in which NaN and the infinities stay as they are."""
    # Not msgspec's encoder, which would turn them into null.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def body_to_json(body: bytes) -> str:
    """Return the JSON form of any encoded event but `Metrics`, with unknown fields too."""
    return to_json(msgspec.msgpack.decode(body))


def from_json(payload: str) -> Event | None:
    """Decode an event from its JSON form, or return None if its type is unknown."""
    with decoding("a stored event"):
        return decode(encode(json.loads(payload)))
