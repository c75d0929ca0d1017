"""Reading stored trees back."""

import enum
from collections import deque, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec

from runstore.errors import DamageError, MismatchError, decoding, from_later_version, type_name
from runstore.storage.blobs import Blobs
from runstore.values.state import atoms, chunking, composites, nodes, resharding, tensors
from runstore.values.state.tree import COLLECTIONS, FACTORIES, MAPPINGS, StateOf

_Read = TypeVar("_Read", bound=nodes.Index)
Peers = Callable[[], Iterable["Manifest"]]  # gives the manifests of all ranks


def blobs_of(blobs: Blobs, digest: str) -> list[str]:
    """The digests of all the blobs that a manifest needs, with its own last."""
    return [*_read(blobs, digest, nodes.Index).blobs, digest]


def build(tree: nodes.Node, arrays: dict[int, Any]) -> Any:
    """Build a tree for no live object, from its filled arrays, which are by their nodes' ids."""
    return _Builder(None, arrays, {}).decode(tree, None)


class Manifest:
    """The stored trees of one save, each read on demand."""

    def __init__(self, blobs: Blobs, digest: str) -> None:
        self._blobs, self._digest = blobs, digest
        document = _read(blobs, digest, nodes.Document)
        self.trees, self.hyperparameters = document.trees, document.hyperparameters

    @property
    def names(self) -> list[str]:
        """The names of its trees."""
        return list(self.trees)

    def load(
        self,
        name: str,
        like: StateOf | None = None,
        meshes: Sequence[Any] = (),
        peers: Peers = tuple,
    ) -> Any:
        """Build a tree. `like` is the state that it is to replace, if any.

        The classes of named tuples, enums and composites are taken from there, and an object's
        state needs an object there to take it. Tensors are laid out as those of `like` are, from
        the pieces of all `peers` if need be. A shard with no tensor in its place becomes a DTensor
        on one of `meshes`. Without either, tensors are whole and on the CPU.
        """
        tree = nodes.Owned(self.trees[name])
        with self._decoding(name):
            sharded = [p for p in resharding.tensors_in(tree, like) if resharding.is_resharded(*p)]
            return self._build(name, like, self._resharder(name, meshes, peers).load(sharded))

    def outline(
        self, name: str, stands_in: Callable[[resharding.Tensor], Any], peers: Peers
    ) -> Any:
        """Build a tree in which tensors are not read, but are what `stands_in` makes of them."""
        with self._decoding(name):
            unread = resharding.plain_tensors_in(tree := self.trees[name])
            ready = {id(node): stands_in(node) for node in unread}
            rest = (
                n for n in nodes.walk(tree) if isinstance(n, nodes.SHARDS) and id(n) not in ready
            )
            ready |= self._resharder(name, (), peers).load((node, None) for node in rest)
            return self._build(name, None, ready)

    def load_tensors(
        self,
        name: str,
        wanted: Sequence[resharding.Tensor],
        peers: Peers = tuple,
    ) -> list[Any]:
        """Load some of a tree's tensors, whole and on the CPU."""
        with self._decoding(name):
            loaded = self._resharder(name, (), peers).load((node, None) for node in wanted)
        return [loaded[id(node)] for node in wanted]

    def _build(self, name: str, like: StateOf | None, ready: dict[int, Any]) -> Any:
        tree = self.trees[name]
        wanted = [n for n in nodes.walk(tree) if isinstance(n, nodes.Array) and id(n) not in ready]
        arrays = dict(zip(map(id, wanted), chunking.load_arrays(self._blobs, wanted), strict=True))
        return _Builder(name if like else None, arrays, ready).decode(nodes.Owned(tree), like)

    def _resharder(self, name: str, meshes: Sequence[Any], peers: Peers) -> resharding.Resharder:
        return resharding.Resharder(
            self._blobs, meshes, lambda: (peer.trees.get(name) for peer in peers())
        )

    def _decoding(self, name: str) -> AbstractContextManager[None]:
        return decoding(f"{name!r} in {self._blobs.path(self._digest)}")


def _read(blobs: Blobs, digest: str, kind: type[_Read]) -> _Read:
    try:
        return msgspec.msgpack.decode(blobs.get(digest, limit=chunking.MAX_MANIFEST), type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        # It matches its hash, so no accident has changed it. If it starts as a manifest does, then
        # what is unknown is in its trees.
        if isinstance(error, msgspec.ValidationError) and kind is not nodes.Index:
            _read(blobs, digest, nodes.Index)
            raise from_later_version(blobs.path(digest), f"a node ({error})") from None
        raise DamageError(f"{blobs.path(digest)} is not a manifest: {error}") from None


class _Builder:
    """Turns the nodes of one tree back into values."""

    def __init__(self, loading: str | None, arrays: dict[int, Any], ready: dict[int, Any]) -> None:
        self._loading = loading  # the tree's name, if it is read for a live object
        self._arrays = arrays  # by the id of their nodes
        self._ready = ready  # likewise, the values that need no more work
        self._moves = False  # whether tensors are moved to their devices
        self._templates: composites.Templates | None = None
        self._key: object = None  # of the entry that is being built, for errors

    def decode(self, node: nodes.Node, like: Any) -> Any:
        """Build a node's value. `like` is the value that it is to replace, if any."""
        if id(node) in self._ready:
            return self._ready.pop(id(node))
        match node:
            case nodes.Atom():
                if node.kind not in atoms.DECODERS:
                    raise MismatchError(f"upgrade runstore to load a value of kind {node.kind!r}")
                return atoms.DECODERS[node.kind](node.data)
            case nodes.Array():
                array = tensors.complete(self._arrays.pop(id(node)), node.form)
                moves = self._moves and node.form.library == "torch"
                return tensors.at_home(array, node.form, like) if moves else array
            case nodes.Sparse():
                return _sparse_tensor(node, [self.decode(part, None) for part in node.parts])
            case nodes.Key():
                return tensors.jax_key(node.algorithm, self.decode(node.data, None))
            case nodes.Items():
                items = self._items(node.items, like)
                if node.kind == "deque":
                    return deque(items, node.maxlen)
                return COLLECTIONS[node.kind](items)
            case nodes.Named():
                items = self._items(node.items, like)
                if getattr(like, "_fields", None) == node.fields:
                    return like._make(items)
                stand_in: Any = namedtuple(node.name, node.fields, rename=True)  # type: ignore[misc]
                return stand_in._make(items)
            case nodes.Member():
                value = self.decode(node.value, None)
                return type(like)(value) if isinstance(like, enum.Enum) else value
            case nodes.Owned():
                return self._owned(node, like)
            case nodes.Pairs():
                return self._pairs(node, like)
        return node

    def _owned(self, node: nodes.Owned, like: object) -> Any:
        if not self._loading:
            return self.decode(node.state, None)
        if not isinstance(like, StateOf):
            raise MismatchError(
                f"{self._loading} held an object with state where it now has "
                f"{type_name(like)}: make that object before loading"
            )
        self._templates = self._templates or composites.Templates(like)
        outside, self._moves = self._moves, not like.copies
        state = self.decode(node.state, like.state)
        self._moves = outside
        return state

    def _items(self, items: list[nodes.Node], like: Any) -> list[Any]:
        likes = like if isinstance(like, list | tuple) and like else [None]
        return [self.decode(n, likes[min(i, len(likes) - 1)]) for i, n in enumerate(items)]

    def _pairs(self, node: nodes.Pairs, like: Any) -> Any:
        """Build a mapping, or the composite that it stands for."""
        if not self._templates:
            return composites.without_label(self._mapping(node, {}))
        key, label = self._key, composites.label_in(node)
        if label is None:
            return composites.as_class_of(like, self._mapping(node, composites.as_mapping(like)))
        with self._naming(key):
            template = self._templates.find(label, like)
        stored = self._mapping(node, composites.as_mapping(template))
        with self._naming(key):
            return composites.rebuild(stored, template)

    @contextmanager
    def _naming(self, key: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            entry = "" if key is None else f"{key!r} in "
            raise MismatchError(f"cannot load {entry}{self._loading}: {error}") from error

    def _mapping(self, node: nodes.Pairs, like: Mapping[Any, Any]) -> Any:
        result = MAPPINGS[node.kind]()
        like_key = next(iter(like), None)
        for key_node, value in zip(node.keys, node.values, strict=True):
            key = self._key = self.decode(key_node, like_key)
            result[key] = self.decode(value, like.get(key))
        if node.kind == "defaultdict":
            result.default_factory = getattr(like, "default_factory", FACTORIES.get(node.extra))
        elif node.extra is not None:
            result._metadata = self.decode(node.extra, None)
        return result


def _sparse_tensor(node: nodes.Sparse, arrays: list[Any]) -> Any:
    torch = tensors.import_torch()
    if node.layout in ("csr", "csc"):
        make = torch.sparse_csr_tensor if node.layout == "csr" else torch.sparse_csc_tensor
    else:
        make = partial(torch.sparse_coo_tensor, is_coalesced=node.layout == "coalesced-coo")
    return make(*arrays, node.shape, check_invariants=True)
