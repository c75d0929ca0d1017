"""Loading stored tensors in the layout of the live ones that they replace.

The live tensor says which part this rank needs. That is filled from the rank's own piece if that
covers it, and else from the pieces of all ranks. Nothing here talks to other ranks.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from runstore.errors import MismatchError
from runstore.storage.blobs import Blobs
from runstore.values.state import composites, nodes, shards, tensors
from runstore.values.state.boxes import Gatherer
from runstore.values.state.nodes import Array, JaxShards, Node, TensorShard
from runstore.values.state.shards import Placements, Region
from runstore.values.state.tree import StateOf

Tensor = Array | TensorShard | JaxShards


class _Parameter(NamedTuple):
    """Stands for the state that a new optimizer does not have yet for this parameter."""

    tensor: Any


def tensors_in(node: Node, like: Any) -> Iterator[tuple[Tensor, Any]]:
    """Yield the tensors of a tree that may be sharded, each with the live value in its place."""
    match node:
        case Array() | TensorShard() | JaxShards():
            yield node, like
        case nodes.Owned():
            yield from tensors_in(node.state, _state_in(like))
        case nodes.Key():
            parts = tensors.jax_key_parts(like)
            yield from tensors_in(node.data, parts and parts[1])
        case nodes.Items() | nodes.Named():
            likes = like if isinstance(like, list | tuple) else ()
            for index, item in enumerate(node.items):
                own = likes[index] if index < len(likes) else None
                yield from tensors_in(item, like if isinstance(like, _Parameter) else own)
        case nodes.Pairs():
            for value, own in zip(node.values, _values_for(node.keys, like), strict=True):
                yield from tensors_in(value, own)
        case _:
            yield from ((n, None) for n in nodes.walk(node) if isinstance(n, nodes.SHARDS))


def plain_tensors_in(tree: Node) -> list[Tensor]:
    """List the tensors that are values of a tree, and not parts of a value such as a JAX key."""
    match tree:
        case Array() | TensorShard() | JaxShards():
            return [] if shards.whole_form(tree).library == "numpy-scalar" else [tree]
        case nodes.Owned():
            return plain_tensors_in(tree.state)
        case (
            nodes.Items(kind="list" | "tuple", items=below)
            | nodes.Named(items=below)
            | nodes.Pairs(values=below)
        ):
            return [tensor for node in below for tensor in plain_tensors_in(node)]
    return []


def is_resharded(node: Tensor, like: Any) -> bool:
    """Whether a tensor was saved sharded, or must be laid out as `like` is."""
    if not isinstance(node, Array):
        return True
    if node.form.library != "torch":
        return _takes_sharding(node.form, like)
    if isinstance(like, _Parameter) and shards.is_distributed(like.tensor):
        # A moment has its parameter's shape, or has a 1 where it is a mean over an axis.
        shape, own = node.form.shape, like.tensor.shape
        return len(shape) == len(own) and all(n in (1, m) for n, m in zip(shape, own, strict=True))
    return shards.is_distributed(like)


class Resharder:
    """Loads tensors of one tree. `peers` gives the same tree as each rank has saved it."""

    def __init__(
        self, blobs: Blobs, meshes: Sequence[Any], peers: Callable[[], Iterable[Node]]
    ) -> None:
        self._gatherer, self._meshes, self._peers = Gatherer(blobs), meshes, peers

    def load(self, wanted: Iterable[tuple[Tensor, Any]]) -> dict[int, Any]:
        """Load each node in the layout of its live value, or else whole. The keys are their ids."""
        makers = [(id(node), self._plan(node, like)) for node, like in wanted]
        self._gatherer.fill()
        return dict(_made(makers))

    def _plan(self, node: Tensor, like: Any) -> Callable[[], Any]:
        """Plan the reading of a tensor, and return what makes its value afterwards."""
        form = shards.whole_form(node)
        if form.library == "torch" and (layout := self._layout_for(node, like)):
            return self._plan_dtensor(node, *layout)
        if _takes_sharding(form, like):
            return self._plan_jax(node, like.sharding)
        whole = self._part(node, shards.all_of(form.shape))
        return lambda: tensors.complete(whole, form)

    def _plan_dtensor(self, node: Tensor, mesh: Any, placements: Placements) -> Callable[[], Any]:
        form, here = shards.whole_form(node), shards.coordinate_in(mesh)
        if isinstance(node, TensorShard):
            stride = node.stride
        else:
            stride = tensors.import_torch().empty(form.shape, device="meta").stride()
        if same := self._saved_as(node, shards.layout_of(mesh), placements, here):
            local = self._part(same, shards.all_of(same.form.shape))  # even if it is irregular
        elif here:
            region = shards.region_on_mesh(form.shape, mesh.shape, here, placements)
            local = self._part(node, region)
        else:
            local = tensors.allocate(replace(form, shape=(0,), order=()), 0)[0]
        return lambda: shards.distribute(local, mesh, placements, form.shape, stride)

    def _plan_jax(self, node: Tensor, sharding: Any) -> Callable[[], Any]:
        form = shards.whole_form(node)
        indices = sharding.addressable_devices_indices_map(form.shape).values()
        regions = {shards.region_at(index, form.shape) for index in indices}
        parts = {region: self._part(node, region) for region in regions}
        jax = sys.modules["jax"]
        if form.library == "jax-weak":  # which the other way would make strong
            return lambda: jax.device_put(tensors.complete(parts[()], form), sharding)
        return lambda: jax.make_array_from_callback(
            form.shape, sharding, lambda index: parts[shards.region_at(index, form.shape)]
        )

    def _layout_for(self, node: Tensor, like: Any) -> tuple[Any, Placements] | None:
        """The mesh and placements that a torch tensor is to have, or None if it is to be whole."""
        saved = node if isinstance(node, TensorShard) else None
        shape = shards.whole_form(node).shape
        guide = like.tensor if isinstance(like, _Parameter) else like
        if shards.is_distributed(guide):
            mesh = guide.device_mesh
            if saved and shape != tuple(guide.shape) and len(saved.mesh) == mesh.ndim:
                return mesh, saved.placements
            fits = [a == b for a, b in zip(shape, guide.shape, strict=False)]
            return mesh, tuple(
                placement if placement[1] < len(fits) and fits[placement[1]] else shards.REPLICATE
                for placement in shards.placements_of(guide)
            )
        if not (saved and self._meshes) or tensors.library_of(guide):
            return None
        # No tensor is in its place, but the objects are sharded.
        by_layout = {shards.layout_of(mesh): mesh for mesh in reversed(self._meshes)}
        alike = [mesh for mesh in by_layout.values() if mesh.ndim == len(saved.mesh)]
        if (saved.mesh, saved.ranks) in by_layout:
            return by_layout[saved.mesh, saved.ranks], saved.placements
        if len(alike) != 1:
            raise MismatchError(
                f"{saved.path} was saved on a mesh of shape {saved.mesh}, and nothing says how to "
                "shard it now: put a tensor with the new layout in its place before loading"
            )
        return alike[0], saved.placements

    def _saved_as(
        self, node: Tensor, layout: object, placements: Placements, here: tuple[int, ...]
    ) -> Array | None:
        """The piece that was saved at this place in the mesh, if the layout is as it was."""
        if not isinstance(node, TensorShard):
            return None
        if ((node.mesh, node.ranks), node.placements) != (layout, placements):
            return None
        if node.coordinate == here:
            return node.local
        return next((p.local for p in self._peers_of(node) if p.coordinate == here), None)

    def _part(self, node: Tensor, wanted: Region) -> Any:
        form, pieces = shards.whole_form(node), shards.pieces_in(node)
        if (part := self._gatherer.plan(form, wanted, [*pieces.items()])) is not None:
            return part
        assert not isinstance(node, Array)  # which covers any part of itself
        for peer in self._peers_of(node):
            for region, piece in shards.pieces_in(peer).items():
                pieces.setdefault(region, piece)  # one of its replicas will do
        if (part := self._gatherer.plan(form, wanted, [*pieces.items()])) is None:
            raise MismatchError(
                f"the pieces of {node.path} cannot be joined: load it into a model that is "
                "sharded as it was"
            )
        return part

    def _peers_of(self, node: TensorShard | JaxShards) -> list[Any]:
        return self._by_tensor.get(_tensor_of(node), [])

    @cached_property
    def _by_tensor(self) -> dict[object, list[Any]]:
        by_tensor: dict[object, list[Any]] = {}
        for node in (node for tree in self._peers() for node in nodes.walk(tree)):
            if isinstance(node, nodes.SHARDS):
                by_tensor.setdefault(_tensor_of(node), []).append(node)
        return by_tensor


def _made(makers: list[tuple[int, Callable[[], Any]]]) -> Iterator[tuple[int, Any]]:
    """Make the values, letting go of each one's main memory once it is on its device."""
    while makers:
        key, make = makers.pop()
        yield key, make()


def _tensor_of(node: TensorShard | JaxShards) -> object:
    """What the pieces of one tensor have in common. Stages of a pipeline differ in their ranks."""
    form = shards.whole_form(node)
    return node.path, form.library, form.dtype, form.shape, getattr(node, "ranks", None)


def _takes_sharding(form: tensors.Form, like: Any) -> bool:
    """Whether a stored array is to go to the devices of a JAX array that was put on them."""
    if not all(str(name).startswith("jax") for name in (form.library, tensors.library_of(like))):
        return False
    if form.shape != like.shape or not like.committed:
        return False
    if form.library == "jax-weak" and not like.is_fully_addressable:
        return False  # putting it on other processes' devices would be a collective call
    dtype = tensors.allocate(replace(form, shape=(0,)), 0)[0].dtype
    return bool(sys.modules["jax"].dtypes.canonicalize_dtype(dtype) == dtype)  # or it would round


def _state_in(like: Any) -> Any:
    """An object's state. In an optimizer's, each parameter stands for what it has none of yet."""
    if not isinstance(like, StateOf):
        return None
    groups, state = getattr(like.owner, "param_groups", None), like.state
    if not (isinstance(groups, list) and isinstance(state, Mapping)):
        return state
    if not isinstance(known := state.get("state"), Mapping):
        return state
    parameters = enumerate(p for group in groups for p in group["params"])
    by_index = {index: known.get(index) or _Parameter(p) for index, p in parameters}
    return {**state, "state": {**known, **by_index}}


def _values_for(keys: list[Node], like: Any) -> list[Any]:
    """The live value for each key of a stored mapping."""
    if isinstance(like, _Parameter):
        return [None if key == "step" and not like.tensor.ndim else like for key in keys]
    like = composites.as_mapping(like)
    # A key that is a node, such as a tuple, goes by its place.
    in_order = list(like.values()) if len(like) == len(keys) else [None] * len(keys)
    pairs = zip(keys, in_order, strict=True)
    return [like.get(key) if isinstance(key, str | int | float) else own for key, own in pairs]
