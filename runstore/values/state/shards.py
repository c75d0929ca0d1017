"""torch's DTensors, of which each rank stores its own piece. Nothing here talks to other ranks."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from runstore.errors import MismatchError, UnsupportedError
from runstore.values.state import tensors
from runstore.values.state.nodes import Array, TensorShard

_MODULE = "torch.distributed.tensor"


def are_possible() -> bool:
    """Whether torch's DTensors are loaded, without which no value can be one."""
    return hasattr(sys.modules.get(_MODULE), "DTensor")


def is_distributed(value: object) -> bool:
    """Whether a value is a DTensor."""
    return are_possible() and isinstance(value, sys.modules[_MODULE].DTensor)


def describe(value: Any, path: str, local: Array) -> TensorShard:
    """The node for this rank's piece of a DTensor, whose data is `local`."""
    mesh = value.device_mesh
    coordinate = tuple(mesh.get_coordinate() or ())
    placements = tuple(map(_described, value.placements))
    offset = None
    if coordinate and all(kind != "strided" for kind, _, _ in placements):
        starts, sizes = [0] * value.ndim, list(value.shape)
        for (kind, dim, _), count, index in zip(placements, mesh.shape, coordinate, strict=True):
            if kind == "shard":  # as torch.chunk cuts, which may leave the last pieces empty
                each = -(-sizes[dim] // count)
                start = min(each * index, sizes[dim])
                starts[dim], sizes[dim] = starts[dim] + start, min(each, sizes[dim] - start)
        offset = tuple(starts) if tuple(sizes) == local.form.shape else None
    whole = tuple(value.shape), tuple(value.stride()), *_layout(mesh)
    return TensorShard(
        path, local, *whole, coordinate=coordinate, placements=placements, offset=offset
    )


class Joiner:
    """Makes tensors of the shards of one tree."""

    def __init__(
        self,
        load: Callable[[list[Array]], list[Any]],
        meshes: Sequence[Any],
        of_peers: Callable[[], Iterable[TensorShard]],
    ) -> None:
        self._load, self._meshes, self._of_peers = load, meshes, of_peers

    def tensor_of(self, shard: TensorShard, like: Any) -> Any:
        """Load a shard as a DTensor if it replaces one, or may. Else as the whole tensor."""
        meshes = [like.device_mesh] if is_distributed(like) else self._meshes
        if not meshes or (tensors.library_of(like) and not is_distributed(like)):
            return self._whole(shard)
        mesh = next((m for m in meshes if _layout(m) == (shard.mesh, shard.ranks)), None)
        placements = getattr(like, "placements", None)
        if mesh is None or (placements and tuple(map(_described, placements)) != shard.placements):
            raise MismatchError(
                f"{shard.path} was saved on a mesh of shape {shard.mesh} as {shard.placements}, "
                "and is laid out differently now: load it into an unsharded model instead"
            )
        here = tuple(mesh.get_coordinate() or ())
        pieces = [shard] if shard.coordinate == here else self._pieces.get(shard.path, [])
        own = next((piece for piece in pieces if piece.coordinate == here), None)
        if own is None:
            raise MismatchError(f"no rank saved the piece of {shard.path} at {here}")
        return sys.modules[_MODULE].DTensor.from_local(
            self._locals([own])[0].to(mesh.device_type),
            mesh,
            [_placement(*placement) for placement in shard.placements],
            run_check=False,  # which would be a collective call
            shape=tensors.import_torch().Size(shard.shape),
            stride=shard.stride,
        )

    @cached_property
    def _pieces(self) -> dict[str, list[TensorShard]]:
        pieces: dict[str, list[TensorShard]] = {}
        for shard in self._of_peers():
            pieces.setdefault(shard.path, []).append(shard)
        return pieces

    def _whole(self, shard: TensorShard) -> Any:
        torch = tensors.import_torch()
        every = [p for p in (shard, *self._pieces.get(shard.path, ())) if p.shape == shard.shape]
        boxes = {(p.offset, p.local.form.shape): p for p in every if p.offset is not None}
        whole = torch.empty(shard.shape, dtype=tensors.torch_dtype(shard.local.form.dtype))
        filled = 0
        for (offset, shape), local in zip(boxes, self._locals(boxes.values()), strict=True):
            whole[tuple(slice(a, a + n) for a, n in zip(offset, shape, strict=True))] = local
            filled += local.numel()
        if filled != whole.numel():
            raise MismatchError(
                f"the pieces of {shard.path} cannot be joined: load it into a model that is "
                "sharded as it was"
            )
        return whole

    def _locals(self, pieces: Iterable[TensorShard]) -> list[Any]:
        return self._load([piece.local for piece in pieces])


def _layout(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist())


def _described(placement: Any) -> tuple[str, int, int]:
    if hasattr(placement, "split_factor"):
        return "strided", placement.dim, placement.split_factor
    if placement.is_shard():
        return "shard", placement.dim, 0
    if placement.is_replicate():
        return "replicate", 0, 0
    raise UnsupportedError(f"its placement {placement!r} is a reduction that is still to be done")


def _placement(kind: str, dim: int, split_factor: int) -> Any:
    types = sys.modules[_MODULE].placement_types
    if kind == "strided":
        return types._StridedShard(dim, split_factor=split_factor)
    return types.Shard(dim) if kind == "shard" else types.Replicate()
