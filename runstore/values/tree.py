"""Named state trees to blobs and back, with no pickle.

A manifest blob holds each tree's structure. A large array has blobs of its own, in chunks. The
small arrays of one tree share blobs, so loading one tree reads no other.
"""

import enum
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from runstore.errors import DamageError, MismatchError, UnsupportedError, type_name
from runstore.storage.blobs import CHUNK_BYTES, Blobs
from runstore.values import atoms, tensors
from runstore.values.nodes import (
    Array,
    Atom,
    Extent,
    Items,
    Key,
    Member,
    Named,
    Node,
    Owned,
    Pairs,
    Sparse,
)

SMALL_BYTES = 1 << 20
MAX_DEPTH = 100

_COLLECTIONS: dict[Any, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)
}
_MAPPINGS: dict[Any, Any] = {k.__name__: k for k in (Counter, defaultdict, OrderedDict, dict)}
_FACTORIES: dict[Any, Any] = {k.__name__: k for k in (int, float, list, dict, set, str, Counter)}


class StateOf(NamedTuple):
    """In a tree to be saved, the state of an object. It loads as the state alone."""

    state: Any


class Stored(NamedTuple):
    digest: str  # of the manifest
    size: int  # bytes of state
    arrays: dict[str, list[Extent]]  # where the arrays of each tree went


def check(name: str, tree: object) -> None:
    """Raise if the tree cannot be stored."""
    _Encoder().encode(tree, name)


def save(blobs: Blobs, trees: Mapping[str, object]) -> Stored:
    """Store the trees durably. Nothing is written unless all of it can be stored."""
    encoders = {name: _Encoder() for name in trees}
    nodes = {name: encoders[name].encode(tree, name) for name, tree in trees.items()}
    arrays = {name: _write_arrays(blobs, encoder.arrays) for name, encoder in encoders.items()}
    manifest = msgspec.msgpack.encode(nodes)
    size = len(manifest) + sum(extent.length for tree in arrays.values() for extent in tree)
    return Stored(blobs.put(manifest, compress=True), size, arrays)


class Manifest:
    """The stored trees of one `save`, each read on demand."""

    def __init__(self, blobs: Blobs, digest: str) -> None:
        self._blobs = blobs
        self._shared: tuple[str, memoryview] | None = None  # the blob read last
        self._loading: str | None = None  # the tree that is being read for a live object
        try:
            self._nodes = msgspec.msgpack.decode(blobs.get(digest), type=dict[str, Node])
        except msgspec.DecodeError as error:
            raise DamageError(f"blob {digest} is not a manifest: {error}") from None

    @property
    def names(self) -> list[str]:
        return list(self._nodes)

    def load(self, name: str, like: object = None) -> Any:
        """Build a tree. `like` is the state that it is to replace, if any.

        The classes of named tuples and enums are taken from there, and an object's state needs
        an object there to take it.
        """
        self._loading = None if like is None else name
        try:
            return self._decode(self._nodes[name], like)
        finally:
            self._shared = None

    def _decode(self, node: Node, like: Any) -> Any:
        match node:
            case Atom():
                if node.kind not in atoms.DECODERS:
                    raise MismatchError(f"upgrade runstore to load a value of kind {node.kind!r}")
                return atoms.DECODERS[node.kind](node.data)
            case Array():
                return self._array(node)
            case Sparse():
                return _sparse_tensor(node, [self._decode(part, None) for part in node.parts])
            case Key():
                return tensors.jax_key(node.algorithm, self._decode(node.data, None))
            case Items():
                items = self._items(node.items, like)
                return (
                    deque(items, node.maxlen)
                    if node.kind == "deque"
                    else _COLLECTIONS[node.kind](items)
                )
            case Named():
                items = self._items(node.items, like)
                if getattr(like, "_fields", None) == node.fields:
                    return like._make(items)
                stand_in: Any = namedtuple(node.name, node.fields, rename=True)  # type: ignore[misc]
                return stand_in._make(items)
            case Member():
                value = self._decode(node.value, None)
                return type(like)(value) if isinstance(like, enum.Enum) else value
            case Owned():
                if self._loading and not isinstance(like, StateOf):
                    raise MismatchError(
                        f"{self._loading} held an object with state where it now has "
                        f"{type_name(like)}: make that object before loading"
                    )
                return self._decode(node.state, like and like.state)
            case Pairs():
                return self._mapping(node, like if isinstance(like, Mapping) else {})
        return node

    def _items(self, nodes: list[Node], like: Any) -> list[Any]:
        likes = like if isinstance(like, list | tuple) and like else [None]
        return [self._decode(n, likes[min(i, len(likes) - 1)]) for i, n in enumerate(nodes)]

    def _mapping(self, node: Pairs, like: Mapping[Any, Any]) -> Any:
        result = _MAPPINGS[node.kind]()
        like_key = next(iter(like), None)
        for key_node, value in zip(node.keys, node.values, strict=True):
            key = self._decode(key_node, like_key)
            result[key] = self._decode(value, like.get(key))
        if node.kind == "defaultdict":
            result.default_factory = getattr(like, "default_factory", _FACTORIES.get(node.extra))
        elif node.extra is not None:
            result._metadata = self._decode(node.extra, None)
        return result

    def _array(self, node: Array) -> Any:
        array, raw = tensors.allocate(node.form, sum(extent.length for extent in node.extents))
        start = 0
        for extent in node.extents:
            if not self._shared or self._shared[0] != extent.blob:
                self._shared = extent.blob, self._blobs.get(extent.blob)
            piece = self._shared[1][extent.offset : extent.offset + extent.length]
            if len(piece) != extent.length:
                raise DamageError(f"blob {extent.blob} is shorter than its manifest says")
            raw.data[start : start + extent.length] = piece
            start += extent.length
        return tensors.complete(array, node.form)


class _Encoder:
    """Turns a tree into nodes, and collects the arrays whose extents are still to be filled in."""

    def __init__(self) -> None:
        self.arrays: list[tuple[Array, Any]] = []

    def encode(self, value: Any, path: str, depth: int = 0) -> Node:
        kind = type(value)
        if (
            value is None
            or kind in (bool, float)
            or (kind is int and -(2**63) <= value < 2**64)
            or (kind is str and (value.isascii() or value.isprintable()))
        ):
            plain: Node = value
            return plain
        if depth > MAX_DEPTH:
            raise UnsupportedError(f"cannot store {path[:200]}: it holds itself or nests too deep")
        if isinstance(value, StateOf):
            return Owned(self.encode(value.state, path, depth + 1))
        if library := tensors.library_of(value):
            return self._array(value, library, path)
        if atom := atoms.encode(value):
            return Atom(*atom)
        if isinstance(value, enum.Enum):
            return Member(self.encode(value.value, path, depth + 1))
        if isinstance(value, Mapping):
            return self._mapping(value, path, depth + 1)
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                items = [self.encode(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)]
                if hasattr(value, "_fields"):
                    return Named(kind.__name__, tuple(value._fields), items)
                return Items(name, items, getattr(value, "maxlen", None))
        raise UnsupportedError(
            f"cannot store {path}, which is a {type_name(value)}: state holds arrays, numbers, "
            "text and containers of them"
        )

    def _mapping(self, value: Mapping[Any, Any], path: str, depth: int) -> Pairs:
        kind: Any = next((name for name, k in _MAPPINGS.items() if isinstance(value, k)), "dict")
        extra: Node = None
        if isinstance(value, defaultdict):
            extra = next((n for n, k in _FACTORIES.items() if k is value.default_factory), None)
        elif kind == "OrderedDict":
            extra = self.encode(getattr(value, "_metadata", None), f"{path}._metadata", depth)
        keys = [self.encode(key, f"a key of {path}", depth) for key in value]
        values = [self.encode(item, f"{path}[{key!r}]", depth) for key, item in value.items()]
        return Pairs(kind, keys, values, extra)

    def _array(self, value: Any, library: tensors.Library, path: str) -> Node:
        if library == "torch" and (sparse := _sparse_parts(value)):
            parts = [self.encode(part, path) for part in sparse[1]]
            return Sparse(sparse[0], tuple(value.shape), parts)
        if key := tensors.jax_key_parts(value):
            return Key(key[0], self.encode(key[1], path))
        try:
            node = Array(tensors.form_of(value, library), [])
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot store {path}: {error}") from None
        self.arrays.append((node, value))
        return node


def _write_arrays(blobs: Blobs, arrays: list[tuple[Array, Any]]) -> list[Extent]:
    shared = bytearray()
    sharers: list[Extent] = []

    def write_shared() -> None:
        digest = blobs.put(bytes(shared), compress=True)
        for extent in sharers:
            extent.blob = digest
        shared.clear()
        sharers.clear()

    for node, value in arrays:
        raw = tensors.bytes_of(value, node.form).data
        if len(raw) >= SMALL_BYTES:
            node.extents += [Extent(blobs.put(chunk), 0, len(chunk)) for chunk in _chunks(raw)]
        elif raw:
            node.extents.append(Extent("", len(shared), len(raw)))
            sharers += node.extents
            shared += raw
            if len(shared) >= CHUNK_BYTES:
                write_shared()
    if shared:
        write_shared()
    return [extent for node, _ in arrays for extent in node.extents]


def _chunks(raw: memoryview) -> Iterator[memoryview]:
    return (raw[start : start + CHUNK_BYTES] for start in range(0, len(raw), CHUNK_BYTES))


def _sparse_parts(tensor: Any) -> tuple[Any, list[Any]] | None:
    torch = tensors.import_torch()
    if tensor.layout == torch.sparse_coo:
        layout = "coalesced-coo" if tensor.is_coalesced() else "coo"
        return layout, [tensor._indices(), tensor._values()]
    if tensor.layout == torch.sparse_csr:
        return "csr", [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout == torch.sparse_csc:
        return "csc", [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return None


def _sparse_tensor(node: Sparse, parts: list[Any]) -> Any:
    torch = tensors.import_torch()
    if node.layout in ("csr", "csc"):
        make = torch.sparse_csr_tensor if node.layout == "csr" else torch.sparse_csc_tensor
        return make(*parts, node.shape, check_invariants=True)
    coalesced = node.layout == "coalesced-coo"
    return torch.sparse_coo_tensor(
        *parts, node.shape, check_invariants=True, is_coalesced=coalesced
    )
