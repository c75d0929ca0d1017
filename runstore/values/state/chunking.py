"""The bytes of arrays to blobs and back.

A large array has blobs of its own, in chunks. The small arrays of one tree share *bundles*, so
loading one tree reads no other. Those that have not changed since the last save are bundled apart
from those that have, which makes their bundle the same blob each time. The pieces of sharded
tensors are bundled apart too, so that what ranks have in common is stored once. They are also cut
finer, because a rank of another job may want only part of each.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from runstore.errors import DamageError, InvalidError, StorageError
from runstore.storage import root as store_root
from runstore.storage import workers
from runstore.storage.blobs import CHUNK_BYTES, Blobs, digest_of
from runstore.storage.pins import BlobWriter
from runstore.values.state import non_finite, shards, tensors
from runstore.values.state.nodes import (
    SHARDS,
    Array,
    Document,
    Extent,
    Node,
    extents_in,
    format_needed,
    pieces_of,
    walk,
)
from runstore.values.state.tensors import RawBytes
from runstore.values.state.tree import Encoded

SMALL_BYTES = 1 << 20
SHARDED_CHUNKS = 16  # at least, in a sharded tensor, unless that would make them tiny
_LEAST_CHUNK, _LEAST_SLICED = 256 << 10, 32 << 10  # bytes
MAX_MANIFEST = 256 << 20  # bytes of a state that are not in arrays
MAX_CHUNK = 2 * CHUNK_BYTES  # a bundle is closed once it has passed the size of a chunk


class Stored(NamedTuple):
    """What one save has stored."""

    digest: str  # of the manifest
    size: int  # bytes of state
    arrays: dict[str, list[str]]  # by tree: digests that change if its arrays do
    non_finite: dict[str, int]  # by tree: how many arrays have blown up, if any


class _Chunk(NamedTuple):
    """The bytes of one blob to be stored: a chunk of a large array, or a bundle."""

    raw: Any
    width: int
    extents: list[Extent]  # whose blob it is
    node: Array | None = None  # the large array that it is a piece of


class _Copied(NamedTuple):
    """Stands for an array whose bytes `TreeWriter.snapshot` has copied."""

    raw: RawBytes
    shape: tuple[int, ...]
    dtype: Any


class TreeWriter:
    """Saves one set of trees again and again."""

    def __init__(self, *, scans: bool = False) -> None:
        """With `scans`, each save also counts the arrays that are not finite."""
        self._scans = scans
        self._small: set[str] = set()  # the digests of the last save's small arrays
        self._buffer = np.empty(0, np.uint8)  # kept, because fresh memory is slow to touch

    def snapshot(self, trees: Mapping[str, Encoded]) -> dict[str, Encoded]:
        """Copy the trees' arrays. The copies are valid until the next call."""
        arrays = [pair for tree in trees.values() for pair in tree.arrays]
        tensors.wait_for(value for _, value in arrays)
        ends = np.cumsum([0, *(tensors.size_of(value) for _, value in arrays)]).tolist()
        if len(self._buffer) < ends[-1]:
            self._buffer = np.empty(ends[-1], np.uint8)
        copies = {
            id(node): _Copied(self._buffer[start:end], value.shape, value.dtype)
            for (node, value), start, end in zip(arrays, ends, ends[1:], strict=False)
        }

        def pairs() -> Iterator[tuple[RawBytes, Any]]:
            for node, value in arrays:
                source = tensors.bytes_of(value, node.form)
                yield from zip(_chunks(copies[id(node)].raw), _chunks(source), strict=True)

        workers.each(lambda pair: tensors.copy_to(*pair), pairs(), alone=ends[-1] < SMALL_BYTES)
        return {
            name: Encoded(tree.root, [(node, copies[id(node)]) for node, _ in tree.arrays])
            for name, tree in trees.items()
        }

    def save(
        self,
        blob_writer: BlobWriter,
        trees: Mapping[str, Encoded],
        carried: Mapping[str, Node] | None = None,
        hyperparameters: dict[str, str] | None = None,
    ) -> Stored:
        """Store the trees durably. After a failure it may be called again.

        The manifest also gets the `carried` trees, whose blobs `blob_writer` must have already.
        """
        arrays = [pair for tree in trees.values() for pair in tree.arrays]
        tensors.wait_for(value for _, value in arrays)
        size = sum(tensors.size_of(value) for _, value in arrays)
        small: dict[str, list[str]] = {name: [] for name in trees}
        blown_up: set[int] = set()  # the ids of their nodes

        def scan(raw: RawBytes, node: Array) -> None:
            if self._scans and id(node) not in blown_up and non_finite.found_in(raw, node.form):
                blown_up.add(id(node))

        def store(chunk: _Chunk) -> None:
            raw, node, suspected = tensors.in_main_memory(chunk.raw), chunk.node, False

            def visit(block: memoryview) -> None:
                nonlocal suspected
                if node and self._scans and not suspected:
                    suspected = non_finite.suspected_in(block, node.form)

            digest = blob_writer.stage(raw.data, width=chunk.width, visit=visit)
            if node and suspected:
                scan(raw, node)
            for extent in chunk.extents:
                extent.blob = digest

        chunks = (c for name, tree in trees.items() for c in self._cut(tree, small[name], scan))
        workers.each(store, chunks, alone=size < SMALL_BYTES)
        roots = {name: tree.root for name, tree in trees.items()} | dict(carried or {})
        taken = [extent for root in (carried or {}).values() for extent in extents_in(root)]
        size += sum(extent.length for extent in taken)
        used = {extent.blob for node, _ in arrays for extent in node.extents}
        document = Document(sorted(used | {e.blob for e in taken}), roots, hyperparameters or {})
        manifest = msgspec.msgpack.encode(document)
        if len(manifest) > MAX_MANIFEST:
            raise InvalidError(
                f"the state has {len(manifest)} bytes outside arrays, over the limit of "
                f"{MAX_MANIFEST}: keep long lists and texts in arrays"
            )
        store_root.upgrade(blob_writer.blobs.root, format_needed(roots.values()))
        digest = blob_writer.put(manifest, compress=True)
        self._small = set().union(*small.values())
        contents = {name: small[name] + _large_blobs(tree) for name, tree in trees.items()}
        owners = (n for n, t in trees.items() for node, _ in t.arrays if id(node) in blown_up)
        return Stored(digest, size + len(manifest), contents, dict(Counter(owners)))

    def _cut(
        self, tree: Encoded, small: list[str], scan: Callable[[RawBytes, Array], None]
    ) -> Iterator[_Chunk]:
        """Yield a tree's chunks and bundles. `small` gets the digest of each small array."""
        bundles: dict[object, _Chunk] = {}  # by width, slice, and whether they are unchanged
        bundled: dict[object, list[Extent]] = {}
        whole_counts = _whole_counts(tree.root)
        for node, value in tree.arrays:
            raw = value.raw if isinstance(value, _Copied) else tensors.bytes_of(value, node.form)
            width, node.extents = tensors.width_of(value), []
            whole = whole_counts.get(id(node), 0) * value.dtype.itemsize  # 0 unless it is sharded
            if len(raw) >= SMALL_BYTES:
                for chunk in _chunks(raw, _chunk_size(whole)):
                    node.extents.append(Extent("", 0, len(chunk)))
                    yield _Chunk(chunk, width, node.extents[-1:], node)
            elif len(raw):
                scan(raw := tensors.in_main_memory(raw), node)
                small.append(digest := digest_of(raw.data))
                if (digest, whole) not in bundled:
                    extents = bundled[digest, whole] = []
                    slices = _slices(raw, width, whole)
                    for index, data in enumerate(slices):
                        kind = width, bool(whole), index, len(slices), digest in self._small
                        bundle = bundles.setdefault(kind, _Chunk(bytearray(), width, []))
                        extents.append(Extent("", len(bundle.raw), len(data)))
                        bundle.extents.append(extents[-1])
                        bundle.raw.extend(data.data)
                        if len(bundle.raw) >= CHUNK_BYTES // len(slices):
                            yield _closed(bundles.pop(kind))
                node.extents += bundled[digest, whole]
        yield from map(_closed, bundles.values())


def load_arrays(blobs: Blobs, nodes: Sequence[Array]) -> list[Any]:
    """Read the nodes' bytes into new arrays for `tensors.complete`, checking every blob."""
    extents = [extent for node in nodes for extent in node.extents]
    if any(not 0 <= e.offset <= e.offset + e.length <= MAX_CHUNK for e in extents):
        raise DamageError("a manifest names bytes that no blob of an array has")
    check_room_for(sum(extent.length for extent in extents))
    arrays, wanted = [], dict[str, list[tuple[int, memoryview]]]()
    for node in nodes:
        array, raw = tensors.allocate(node.form, sum(extent.length for extent in node.extents))
        arrays.append(array)
        start = 0
        for extent in node.extents:
            out = raw.data[start : start + extent.length]
            wanted.setdefault(extent.blob, []).append((extent.offset, out))
            start += extent.length

    def fill(digest: str) -> None:
        offset, first = wanted[digest][0]
        content = blobs.get(digest, into=None if offset else first, limit=MAX_CHUNK)
        for offset, out in wanted[digest]:
            piece = np.frombuffer(content, np.uint8)[offset : offset + len(out)]
            if len(piece) != len(out):
                raise DamageError(f"{blobs.path(digest)} is shorter than its manifest says")
            if out is not content:
                np.copyto(np.frombuffer(out, np.uint8), piece)

    workers.each(fill, wanted, alone=len(wanted) < 2)
    return arrays


def check_room_for(size: int) -> None:
    """Raise if so many bytes cannot fit in memory. One small blob may stand for any number."""
    if size > MAX_MANIFEST:
        import psutil

        if size > (memory := psutil.virtual_memory().total + psutil.swap_memory().total):
            raise StorageError(f"it takes {size} bytes to load, and this machine has {memory}")


def _large_blobs(tree: Encoded) -> list[str]:
    large = (node for node, value in tree.arrays if tensors.size_of(value) >= SMALL_BYTES)
    return [extent.blob for node in large for extent in node.extents]


def _whole_counts(root: Node) -> dict[int, int]:
    """By the id of each piece of a sharded tensor, the number of elements in that tensor."""
    sharded = (node for node in walk(root) if isinstance(node, SHARDS))
    return {id(p): math.prod(shards.whole_form(n).shape) for n in sharded for p in pieces_of(n)}


def _chunk_size(whole: int) -> int:
    """The size of an array's chunks. `whole` is that of the tensor that it is a piece of, or 0."""
    units = max(whole // SHARDED_CHUNKS // _LEAST_CHUNK, 1)
    return min(units * _LEAST_CHUNK, CHUNK_BYTES) if whole else CHUNK_BYTES


def _slices(raw: RawBytes, width: int, whole: int) -> list[RawBytes]:
    """Cut a small piece of a sharded tensor evenly. Each slice is bundled with its like."""
    count = max(round(SHARDED_CHUNKS * len(raw) / whole), 1) if whole else 1
    if count == 1 or len(raw) < _LEAST_SLICED:
        return [raw]
    return [rows.reshape(-1) for rows in np.array_split(raw.reshape(-1, width), count)]


def _chunks(raw: Any, most: int | None = None) -> Iterator[Any]:
    size = most or CHUNK_BYTES
    return (raw[start : start + size] for start in range(0, len(raw), size))


def _closed(bundle: _Chunk) -> _Chunk:
    return bundle._replace(raw=np.frombuffer(bundle.raw, np.uint8))
