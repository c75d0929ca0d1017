"""The stored form of a state tree: data only, with a closed set of types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from runstore.events import Digest
from runstore.values.state.tensors import Form


class _Node(Struct, array_like=True):
    """The base of the nodes, which are stored as arrays that start with their tag."""


class Atom(_Node, tag="atom"):
    """A small value that MessagePack has no form for, such as a date or a path."""

    kind: str
    data: bytes


class Extent(Struct, array_like=True):
    """A run of bytes in a blob."""

    blob: Digest
    offset: int
    length: int


class Array(_Node, tag="array"):
    """A dense array. Its bytes are those of its extents, in order."""

    form: Form
    extents: list[Extent]


class Sparse(_Node, tag="sparse"):
    """A sparse torch tensor. `parts` are the index arrays and then the values."""

    layout: Literal["coo", "coalesced-coo", "csr", "csc"]
    shape: tuple[int, ...]
    parts: list[Node]


class TensorShard(_Node, tag="shard"):
    """One rank's piece of a torch DTensor.

    `mesh` is the mesh's shape, and `coordinate` this rank's place in it. `offset` is where the
    piece starts in the whole tensor, or None if it is not simply a box of it.
    """

    path: str
    local: Array
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    mesh: tuple[int, ...]
    ranks: tuple[int, ...]
    coordinate: tuple[int, ...]
    placements: tuple[tuple[str, int, int], ...]  # kind, dim, split factor
    offset: tuple[int, ...] | None


class JaxShards(_Node, tag="jax-shards"):
    """One process's pieces of a JAX array that spans several. `form` is the whole array's.

    `offsets` says where each piece starts in the whole array.
    """

    path: str
    form: Form
    offsets: list[tuple[int, ...]]
    pieces: list[Array]


SHARDS = TensorShard, JaxShards


class Key(_Node, tag="key"):
    """JAX random keys."""

    algorithm: str
    data: Node


class Items(_Node, tag="items"):
    """A list, tuple, set or deque."""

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
    | TensorShard
    | JaxShards
    | Key
    | Items
    | Named
    | Member
    | Owned
    | Pairs
    | None
)

ABOUT = "__runstore__"  # as the last key of a mapping, it says that this stands for a composite

# What the readers of format 1 do not know: classes of nodes, values of a node's `kind`, and last
# keys that give a mapping another meaning. A store is raised to format 2 before it gets one.
FORMAT_2: set[type | str] = {JaxShards, ABOUT}


def format_needed(trees: Iterable[Node]) -> int:
    """Return the lowest format of a store that may hold these trees."""
    every = (node for tree in trees for node in walk(tree) if isinstance(node, _Node))
    return 2 if any(not FORMAT_2.isdisjoint(_features_of(node)) for node in every) else 1


def _features_of(node: _Node) -> tuple[object, ...]:
    about = [ABOUT] if isinstance(node, Pairs) and node.keys[-1:] == [ABOUT] else []
    return type(node), getattr(node, "kind", None), *about


class Index(Struct):
    """The front of a manifest: every blob that it uses, for those who need not know its trees."""

    blobs: list[Digest]


class Document(Index, omit_defaults=True):
    """A manifest. `hyperparameters` has the settings that the training was given, as text."""

    trees: dict[str, Node]
    hyperparameters: dict[str, str] = {}


def walk(node: Node) -> Iterator[Node]:
    """The node and all below it, but not the inside of shards."""
    yield node
    below: list[Node] = []
    match node:
        case Sparse(parts=below) | Items(items=below) | Named(items=below):
            pass
        case Key(data=only) | Member(value=only) | Owned(state=only):
            below = [only]
        case Pairs():
            below = [*node.keys, *node.values, node.extra]
    for child in below:
        yield from walk(child)


def extents_in(tree: Node) -> Iterator[Extent]:
    """Yield where the bytes of each array in a tree are stored, those of shards too."""
    for node in walk(tree):
        for array in [node] if isinstance(node, Array) else pieces_of(node):
            yield from array.extents


def pieces_of(node: Node) -> list[Array]:
    """The arrays inside a tensor shard. Any other node has none."""
    if isinstance(node, TensorShard):
        return [node.local]
    return node.pieces if isinstance(node, JaxShards) else []
