"""Turning state into nodes, with no pickle. What cannot be stored is refused by its path."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from runstore.errors import InvalidError, UnsupportedError, type_name
from runstore.values.state import atoms, composites, nodes, shards, tensors
from runstore.values.state.nodes import Array, Node

MAX_DEPTH = 100

COLLECTIONS: dict[Any, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
SEQUENCES = (list, tuple, deque)
MAPPINGS: dict[Any, Any] = {k.__name__: k for k in (Counter, defaultdict, OrderedDict, dict)}
FACTORIES: dict[Any, Any] = {k.__name__: k for k in (int, float, list, dict, set, str, Counter)}


class StateOf(NamedTuple):
    """In a tree to be saved, the state of an object. It loads as the state alone."""

    state: Any
    copies: bool = False  # the object copies what it loads to the right device
    owner: Any = None  # the object


class Encoded(NamedTuple):
    """A tree whose array nodes have no extents yet, and the arrays that they stand for."""

    root: Node
    arrays: list[tuple[Array, Any]]
    classes: Mapping[str, str] = {}  # that a load will need templates of, each with a path


def encode(
    name: str, tree: object, *, sharded: bool = False, logged: bool = False, early: bool = False
) -> Encoded:
    """Turn a tree into nodes, without copying its arrays.

    DTensors are refused unless all ranks save their `sharded` state. A `logged` value is never
    loaded into live objects, so it has no devices and no composites. An `early` trial passes over
    tensors on the meta device, which may yet get their values.
    """
    encoder = _Encoder(sharded, logged, early)
    return Encoded(encoder.encode(tree, name), list(encoder.arrays.values()), encoder.classes)


def check_data(name: str, tree: object) -> None:
    """Raise unless a tree is data alone, which loads as it was with no live object to go by."""
    encode(name, tree, sharded=True, logged=True)


class _Encoder:
    """Turns one tree into nodes, and collects its arrays."""

    def __init__(self, sharded: bool, logged: bool, early: bool) -> None:
        self.arrays: dict[object, tuple[Array, Any]] = {}  # by identity
        self.classes: dict[str, str] = {}
        self._sharded, self._logged, self._early = sharded, logged, early
        self._in_composite = self._in_object = False

    def encode(self, value: Any, path: str, depth: int = 0) -> Node:
        """The node for a value. `path` names it in errors."""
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
            outside, self._in_object = self._in_object, True
            owned = nodes.Owned(self.encode(value.state, path, depth + 1))
            self._in_object = outside
            return owned
        if library := tensors.library_of(value):
            if library == "torch" and (protocol := composites.protocol_of_tensor(value)):
                return self._composite(value, protocol, path, depth + 1)
            if self._early and getattr(value, "is_meta", False):
                return None
            return self._array(value, library, path)
        if atom := atoms.encode(value):
            return nodes.Atom(*atom)
        if isinstance(value, enum.Enum):
            return nodes.Member(self.encode(value.value, path, depth + 1))
        if isinstance(value, Mapping):
            return self._mapping(value, path, depth + 1)
        for name, collection in COLLECTIONS.items():
            if isinstance(value, collection):
                items = [self.encode(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)]
                if hasattr(value, "_fields"):
                    return nodes.Named(kind.__name__, tuple(value._fields), items)
                return nodes.Items(name, items, getattr(value, "maxlen", None))
        protocol = composites.protocol_of(value, with_code=self._in_composite)
        return self._composite(value, protocol, path, depth + 1)

    def _composite(
        self, value: Any, protocol: composites.Protocol | None, path: str, depth: int
    ) -> nodes.Pairs:
        if protocol is None or self._logged:
            raise UnsupportedError(
                f"cannot store {path}, which is a {type_name(value)}: state holds arrays, numbers, "
                "text and containers of them"
            )
        parts = composites.take_apart(value, protocol, path)
        if not (protocol.label or self._in_object):
            self.classes.setdefault(type(value).__name__, path)
        outside, self._in_composite = self._in_composite, True
        keys = [self.encode(key, f"a key of {path}", depth) for key in parts]
        values = [self.encode(part, f"{path}.{key}", depth) for key, part in parts.items()]
        self._in_composite = outside
        return nodes.Pairs("dict", keys, values)

    def _mapping(self, value: Mapping[Any, Any], path: str, depth: int) -> nodes.Pairs:
        kind: Any = next((name for name, k in MAPPINGS.items() if isinstance(value, k)), "dict")
        extra: Node = None
        if isinstance(value, defaultdict):
            extra = next((n for n, k in FACTORIES.items() if k is value.default_factory), None)
        elif kind == "OrderedDict":
            extra = self.encode(getattr(value, "_metadata", None), f"{path}._metadata", depth)
        keys = [self.encode(key, f"a key of {path}", depth) for key in value]
        values = [self.encode(item, f"{path}[{key!r}]", depth) for key, item in value.items()]
        return nodes.Pairs(kind, keys, values, extra)

    def _array(self, value: Any, library: tensors.Library, path: str) -> Node:
        if library == "torch" and (sparse := _sparse_arrays(value)):
            arrays = [self.encode(array, path) for array in sparse[1]]
            return nodes.Sparse(sparse[0], tuple(value.shape), arrays)
        if key := tensors.jax_key_parts(value):
            return nodes.Key(key[0], self.encode(key[1], path))
        try:
            if shards.spans_processes(value):
                if not self._sharded:
                    raise UnsupportedError(
                        "it spans several processes, which needs checkpoint(all_ranks=True), and "
                        "their rank and world_size in init()"
                    )
                return shards.describe_jax(value, path, lambda piece: self._dense(piece, library))
            if not shards.is_distributed(value):
                return self._dense(value, library)
            if not self._sharded:
                raise UnsupportedError("it is a DTensor, which needs checkpoint(all_ranks=True)")
            return shards.describe(value, path, self._dense(value.to_local(), library))
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot store {path}: {error}") from None

    def _dense(self, value: Any, library: tensors.Library) -> Array:
        form = tensors.form_of(value, library)
        if not self._logged and library == "torch":
            form = replace(form, device=tensors.home_of(value))
        return self.arrays.setdefault(tensors.identity_of(value, form), (Array(form, []), value))[0]


def _sparse_arrays(tensor: Any) -> tuple[Any, list[Any]] | None:
    torch = tensors.import_torch()
    if tensor.layout == torch.sparse_coo:
        layout = "coalesced-coo" if tensor.is_coalesced() else "coo"
        return layout, [tensor._indices(), tensor._values()]
    if tensor.layout == torch.sparse_csr:
        return "csr", [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout == torch.sparse_csc:
        return "csc", [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return None


def named_leaves(value: Any, separator: str) -> dict[str, Any]:
    """Each value in a tree under its path."""
    by_name: dict[str, Any] = {}
    for path, leaf in _leaves(value, ()):
        if (name := separator.join(path) or "value") in by_name:
            raise InvalidError(f"two values would both be named {name!r}")
        by_name[name] = leaf
    return by_name


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, SEQUENCES):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    else:
        yield path, value
        return
    if len(path) > MAX_DEPTH:
        raise InvalidError("it holds itself, or nests too deep")
    for key, item in items:
        yield from _leaves(item, (*path, str(key)))
