"""Comparing two checkpoints entry by entry. Arrays whose hashes agree are not read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from runstore.history.checkpoints.loading import GLOBALS, CheckpointReader
from runstore.values.state import atoms, nodes, tensors
from runstore.values.state.manifest import Manifest

GENERATORS = "(generators)"  # in a path, the global random generators
COLUMNS = pl.Schema({"path": str, "rank": int, "max_difference": float, "detail": str})

_BATCH = 128 << 20  # bytes of each checkpoint that are in memory at a time, or one array
_PIECE = 1 << 20  # elements that are subtracted at a time
_LONG = 16  # a list of more numbers than this is one entry

_Path = tuple[str, ...]


class Difference(NamedTuple):
    """One entry that differs. A row of `Checkpoint.diff`."""

    path: str
    rank: int
    max_difference: float | None
    detail: str


def between(one: CheckpointReader, other: CheckpointReader) -> Iterator[Difference]:
    """Yield the entries that differ, for each rank that has a shard in both checkpoints."""
    readers, whole = (one, other), set[_Path]()
    for rank in sorted(set(one.ranks) & set(other.ranks)):
        manifests = [reader.manifests()[reader.ranks.index(rank)] for reader in readers]
        for name in {**manifests[0].trees, **manifests[1].trees}:
            top = (GENERATORS if name == GLOBALS else name,)
            own, others = (
                dict(_entries(each.trees[name], top)) if name in each.trees else {}
                for each in manifests
            )
            for path in {**own, **others}:
                if path not in own or path not in others:
                    where = "this checkpoint" if path in own else "the other"
                    yield Difference(".".join(path), rank, None, f"only in {where}")
            paths = [p for p in own if p in others and own[p] != others[p] and p not in whole]
            # A sharded tensor is compared whole, so once is enough.
            whole.update(path for path in paths if isinstance(own[path], nodes.SHARDS))
            for batch in _batches(paths, own):
                values = (
                    _load(reader, manifest, name, [entries[path] for path in batch])
                    for reader, manifest, entries in zip(
                        readers, manifests, (own, others), strict=True
                    )
                )
                for path, *pair in zip(batch, *values, strict=True):
                    if gap := _gap(*pair):
                        yield Difference(".".join(path), rank, *gap)


def _entries(node: nodes.Node, path: _Path) -> Iterator[tuple[_Path, nodes.Node]]:
    below: Any = None
    match node:
        case nodes.Owned(state=only) | nodes.Key(data=only) | nodes.Member(value=only):
            yield from _entries(only, path)
            return
        case nodes.Pairs():
            below = zip(node.keys, node.values, strict=True)
        case nodes.Named():
            below = zip(node.fields, node.items, strict=True)
        case nodes.Sparse():
            below = enumerate(node.parts)
        case nodes.Items(kind="list" | "tuple" | "deque", items=items):
            is_one = len(items) > _LONG and all(type(item) in (int, float) for item in items)
            below = None if is_one else enumerate(items)
    if below is None:
        yield path, node
    for key, child in below or ():
        yield from _entries(child, (*path, str(key)))


def _batches(paths: list[_Path], entries: dict[_Path, nodes.Node]) -> Iterator[list[_Path]]:
    batch, size = list[_Path](), 0
    for path in paths:
        batch.append(path)
        node = entries[path]
        is_shard = isinstance(node, nodes.SHARDS)
        size += _BATCH if is_shard else sum(extent.length for extent in nodes.extents_in(node))
        if size >= _BATCH or path is paths[-1]:
            yield batch
            batch, size = [], 0


def _load(reader: CheckpointReader, manifest: Manifest, name: str, some: list[nodes.Node]) -> Any:
    wanted = [node for node in some if isinstance(node, (nodes.Array, *nodes.SHARDS))]
    loaded = dict(
        zip(map(id, wanted), manifest.load_tensors(name, wanted, reader.manifests), strict=True)
    )
    return [loaded[id(node)] if id(node) in loaded else _small(node) for node in some]


def _small(node: nodes.Node) -> object:
    """Return the value of a node that is no tensor, or else something that compares as it does."""
    if isinstance(node, nodes.Atom) and node.kind in atoms.DECODERS:
        return atoms.DECODERS[node.kind](node.data)
    if isinstance(node, nodes.Items):
        return sorted(map(repr, node.items)) if "set" in node.kind else np.array(node.items)
    return node


def _gap(one: Any, other: Any) -> tuple[float | None, str] | None:
    """Return the largest difference between two values and a description, or None if equal."""
    if not (tensors.library_of(one) and tensors.library_of(other)):
        if repr(one) == repr(other):
            return None
        are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
        return abs(one - other) if are_numbers else None, f"{one!r:.40} and {other!r:.40}"
    for what in ("shape", "dtype"):
        if (own := _shown(getattr(one, what))) != (others := _shown(getattr(other, what))):
            return None, f"{what} {own} and {others}"
    one, other, count, largest = one.reshape(-1), other.reshape(-1), 0, None
    for start in range(0, len(one), _PIECE):
        a, b = (_as_numpy(each[start : start + _PIECE]) for each in (one, other))
        unequal = (a != b) & ((a == a) | (b == b))  # NaN equals NaN
        count += int(unequal.sum())
        if unequal.any() and a.dtype.kind in "biufc":
            exact = object if a.dtype.kind in "biu" else complex
            gaps = np.abs(a[unequal].astype(exact) - b[unequal].astype(exact)).astype(float)
            largest = max(
                largest or 0.0, float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
            )
    return (largest, f"{count:,} of {len(one):,} elements") if count else None


def _shown(shape_or_dtype: object) -> str:
    return str(tuple(shape_or_dtype) if isinstance(shape_or_dtype, tuple) else shape_or_dtype)


def _as_numpy(array: Any) -> Any:
    """Convert an array without rounding. NumPy lacks the narrow floats of the others."""
    if tensors.library_of(array) == "torch":
        return (array.double() if array.is_floating_point() else array).numpy()
    array = np.asarray(array)
    return array.astype(float) if array.dtype.type.__module__ == "ml_dtypes" else array
