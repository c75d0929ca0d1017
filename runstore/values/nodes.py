"""The stored form of a state tree: data only, with a closed set of types."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from runstore.events import Digest
from runstore.values.tensors import Form


class _Node(Struct, array_like=True):
    pass


class Atom(_Node, tag="atom"):
    kind: str
    data: bytes


class Extent(Struct, array_like=True):
    """A run of bytes in a blob."""

    blob: Digest
    offset: int
    length: int


class Array(_Node, tag="array"):
    form: Form
    extents: list[Extent]


class Sparse(_Node, tag="sparse"):
    """A sparse torch tensor. `parts` are the index arrays and then the values."""

    layout: Literal["coo", "coalesced-coo", "csr", "csc"]
    shape: tuple[int, ...]
    parts: list[Node]


class Key(_Node, tag="key"):
    """JAX random keys."""

    algorithm: str
    data: Node


class Items(_Node, tag="items"):
    kind: Literal["list", "tuple", "set", "frozenset", "deque"]
    items: list[Node]
    maxlen: int | None = None


class Named(_Node, tag="named"):
    """A named tuple. Its name is a label, and is never imported."""

    name: str
    fields: tuple[str, ...]
    items: list[Node]


class Member(_Node, tag="member"):
    """A member of an enum."""

    value: Node


class Owned(_Node, tag="owned"):
    """The state of an object or a generator that was inside a registered container."""

    state: Node


class Pairs(_Node, tag="pairs"):
    """A mapping. `extra` is a defaultdict's factory, or the `_metadata` of a module's state."""

    kind: Literal["dict", "OrderedDict", "Counter", "defaultdict"]
    keys: list[Node]
    values: list[Node]
    extra: Node = None


Node = (
    bool
    | int
    | float
    | str
    | Atom
    | Array
    | Sparse
    | Key
    | Items
    | Named
    | Member
    | Owned
    | Pairs
    | None
)
