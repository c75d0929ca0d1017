"""The events of the store log: facts that belong to a whole store, and not to one run."""

from typing import Annotated

from msgspec import Meta, Struct

from runstore.events import Digest, Position

_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class StoreEvent(Struct, frozen=True, tag_field="type", omit_defaults=True):
    """The base of the store log's events. Of those with one type and `name`, the last counts.

    A subclass's tag is its stored `type`, in lower-case letters. Its fields hold only JSON's types.
    """

    time: Annotated[int, Meta(description="microseconds since 1970-01-01 UTC")]
    name: str


class SavedShard(Struct, frozen=True):
    """One rank's shard of a checkpoint: its manifest, and its event's size, place and time."""

    rank: Annotated[int, Meta(ge=0)]
    state: Digest
    bytes: int
    at: Position
    time: int


class Target(Struct, frozen=True, omit_defaults=True):
    """All that it takes to load a checkpoint without its run. Rank 0's shard comes first."""

    run_id: Annotated[str, Meta(pattern=r"^(?!\.+$)[A-Za-z0-9._-]{1,128}$(?!\n)")]
    generation: int
    step: _Int64
    shards: Annotated[tuple[SavedShard, ...], Meta(min_length=1)]
    name: str | None = None
    score: float | None = None


class Aliased(StoreEvent, frozen=True, tag="aliased"):
    """The alias `name` points to a checkpoint from now on. Without a `target`, it is removed."""

    target: Target | None = None


class ViewSaved(StoreEvent, frozen=True, tag="view_saved"):
    """The dashboard's view `name` has this `address` from now on. Without one, it is removed."""

    address: Annotated[str, Meta(description="what follows the # in the page's URL")] | None = None


def type_of(kind: type[StoreEvent]) -> str:
    """Return the `type` under which events of this class are stored."""
    return str(kind.__struct_config__.tag)


STORE_EVENTS = {type_of(kind): kind for kind in StoreEvent.__subclasses__()}
