"""Which part of a sharded tensor a rank has: of a torch DTensor, or of a JAX array.

Nothing here talks to other ranks.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from runstore.errors import UnsupportedError
from runstore.values.state import tensors
from runstore.values.state.nodes import Array, JaxShards, TensorShard

_MODULE = "torch.distributed.tensor"

# A part of a tensor: for each axis, the runs of indices that it has. Usually one, making it a box.
Region = tuple[tuple[range, ...], ...]
Placements = tuple[tuple[str, int, int], ...]  # for each axis of a mesh: kind, dim, split factor
REPLICATE = "replicate", 0, 0


def are_possible() -> bool:
    """Whether torch's DTensors are loaded, without which no value can be one."""
    return hasattr(sys.modules.get(_MODULE), "DTensor")


def is_distributed(value: object) -> bool:
    """Whether a value is a DTensor."""
    return are_possible() and isinstance(value, sys.modules[_MODULE].DTensor)


def spans_processes(value: Any) -> bool:
    """Whether a value is a JAX array of which this process has only a part."""
    is_jax = tensors.library_of(value) == "jax"
    return is_jax and not (value.is_fully_addressable or value.is_fully_replicated)


def describe(value: Any, path: str, local: Array) -> TensorShard:
    """The node for this rank's piece of a DTensor, whose data is `local`."""
    mesh = value.device_mesh
    node = TensorShard(
        path,
        local,
        tuple(value.shape),
        tuple(value.stride()),
        *layout_of(mesh),
        coordinate=coordinate_in(mesh),
        placements=placements_of(value),
        offset=None,
    )
    region = _stored_region(node)
    if region is not None and all(len(runs) == 1 for runs in region):
        node.offset = tuple(runs[0].start for runs in region)
    return node


def describe_jax(value: Any, path: str, node_for: Callable[[Any], Array]) -> JaxShards:
    """The node for this process's pieces of a JAX array. Replicas among them count once."""
    own = {region_at(shard.index, value.shape): shard.data for shard in value.addressable_shards}
    offsets = [tuple(runs[0].start for runs in region) for region in own]
    return JaxShards(path, tensors.form_of(value, "jax"), offsets, [*map(node_for, own.values())])


def whole_form(node: Array | TensorShard | JaxShards) -> tensors.Form:
    """The form of the tensor that a node holds, or holds a part of."""
    if isinstance(node, TensorShard):
        return replace(node.local.form, shape=node.shape)
    return node.form


def pieces_in(node: Array | TensorShard | JaxShards) -> dict[Region, Array]:
    """The arrays of a node, by where they lie in the whole tensor. None that is irregular."""
    if isinstance(node, Array):
        return {all_of(node.form.shape): node}
    if isinstance(node, TensorShard):
        return {} if (region := _stored_region(node)) is None else {region: node.local}
    return {
        tuple((range(a, a + n),) for a, n in zip(offset, piece.form.shape, strict=True)): piece
        for offset, piece in zip(node.offsets, node.pieces, strict=True)
    }


def all_of(shape: Sequence[int]) -> Region:
    """The region that is the whole of a tensor."""
    return tuple((range(size),) for size in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    """The shape of the array that holds a region."""
    return tuple(sum(map(len, runs)) for runs in region)


def region_at(index: Sequence[slice], shape: Sequence[int]) -> Region:
    """The region that a slice for each axis selects."""
    return tuple((range(size)[cut],) for cut, size in zip(index, shape, strict=True))


def region_on_mesh(
    shape: Sequence[int], mesh: Sequence[int], coordinate: Sequence[int], placements: Placements
) -> Region:
    """The region of a DTensor that belongs at one place in a mesh of the shape `mesh`."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for (kind, dim, split), count, index in zip(placements, mesh, coordinate, strict=True):
        if kind != "replicate":
            cuts[dim].append((count, index, split or 1))
    return tuple(tuple(_cut([range(n)], own)) for n, own in zip(shape, cuts, strict=True))


def layout_of(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A device mesh's shape and its ranks."""
    return tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist())


def coordinate_in(mesh: Any) -> tuple[int, ...]:
    """This rank's place in a device mesh. It is empty for a rank outside it."""
    return tuple(mesh.get_coordinate() or ())


def placements_of(value: Any) -> Placements:
    """A DTensor's placements, as they are stored."""
    return tuple(map(_described, value.placements))


def distribute(
    local: Any, mesh: Any, placements: Placements, shape: Sequence[int], stride: Sequence[int]
) -> Any:
    """Make a DTensor of this rank's piece."""
    return sys.modules[_MODULE].DTensor.from_local(
        local.to(mesh.device_type),
        mesh,
        [_placement(*placement) for placement in placements],
        run_check=False,  # which would be a collective call
        shape=tensors.import_torch().Size(shape),
        stride=tuple(stride),
    )


def _stored_region(node: TensorShard) -> Region | None:
    """None if the rank was outside the mesh, or its piece was not cut as torch cuts."""
    if not node.coordinate:
        return None
    region = region_on_mesh(node.shape, node.mesh, node.coordinate, node.placements)
    return region if shape_of(region) == node.local.form.shape else None


def _cut(runs: list[range], cuts: list[tuple[int, int, int]]) -> list[range]:
    """Apply the cuts of one axis. Each is a count of pieces, an index and a split factor."""
    if not cuts:
        return runs
    (count, index, split), *later = cuts
    if split > 1 and split == math.prod(pieces for pieces, _, _ in later):
        # FSDP cuts what tensor parallelism has cut before, though it comes first in the mesh.
        return _chunk(_cut(runs, later), count, index)
    groups = (_chunk(runs, split, group) for group in range(split))
    return _cut([run for group in groups for run in _chunk(group, count, index)], later)


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """One of `count` pieces as torch.chunk cuts them, which may leave the last ones empty."""
    each = -(-sum(map(len, runs)) // count)
    start, taken = each * index, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + each, 0)])
        start -= len(run)
    return [run for run in taken if run] or taken[:1]


def _described(placement: Any) -> tuple[str, int, int]:
    if hasattr(placement, "split_factor"):
        return "strided", placement.dim, placement.split_factor
    if placement.is_shard():
        return "shard", placement.dim, 0
    if placement.is_replicate():
        return REPLICATE
    raise UnsupportedError(f"its placement {placement!r} is a reduction that is still to be done")


def _placement(kind: str, dim: int, split_factor: int) -> Any:
    types = sys.modules[_MODULE].placement_types
    if kind == "strided":
        return types._StridedShard(dim, split_factor=split_factor)
    return types.Shard(dim) if kind == "shard" else types.Replicate()
