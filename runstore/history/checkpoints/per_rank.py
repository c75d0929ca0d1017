"""Finding what is neither the same on all ranks nor a sharded tensor."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct, msgpack
from msgspec.structs import astuple, replace

from runstore.errors import DamageError
from runstore.storage.blobs import Blobs
from runstore.values.state import chunking, nodes, tensors
from runstore.values.state.nodes import Array, Node


def differences(blobs: Blobs, path: str, leader: Node, others: Iterable[Node]) -> list[str]:
    """List the paths at which another rank's tree differs from the leader's, which is at `path`."""
    paths: dict[str, None] = {}
    for other in others:
        suspects = {}
        for where, arrays in _unequal(leader, other, path):
            if where not in paths and arrays:
                suspects[where] = arrays
            else:
                paths[where] = None
        with suppress(DamageError):  # in what this rank does not load, so it only cannot tell
            both = [array for pair in suspects.values() for array in pair]
            loaded = zip(chunking.load_arrays(blobs, both), both, strict=True)
            raw = [tensors.bytes_of(value, array.form).tobytes() for value, array in loaded]
            for where, first, second in zip(list(suspects), raw[::2], raw[1::2], strict=True):
                if first == second:
                    del suspects[where]
        paths |= dict.fromkeys(suspects)
    return list(paths)


def _unequal(first: Any, second: Any, path: str) -> Iterator[tuple[str, tuple[Array, ...]]]:
    """Yield the paths that differ. Where only their bytes can tell, the two arrays come too."""
    if type(first) is not type(second):
        yield path, ()
    elif isinstance(first, nodes.SHARDS):
        return
    elif isinstance(first, Array):
        if replace(first.form, device="") != replace(second.form, device=""):
            yield path, ()
        elif first.extents != second.extents:
            is_small = sum(extent.length for extent in first.extents) < chunking.SMALL_BYTES
            yield path, (first, second) if is_small else ()
    elif isinstance(first, nodes.Pairs) and first.keys == second.keys:
        for key, *values in zip(first.keys, first.values, second.values, strict=True):
            yield from _unequal(values[0], values[1], f"{path}[{key!r}]")
    elif isinstance(first, list) and len(first) == len(second):
        for index, items in enumerate(zip(first, second, strict=True)):
            yield from _unequal(*items, f"{path}[{index}]")
    elif isinstance(first, Struct) and not isinstance(first, nodes.Pairs):
        for fields in zip(astuple(first), astuple(second), strict=True):
            yield from _unequal(*fields, path)
    elif msgpack.encode(first) != msgpack.encode(second):  # by which NaN equals itself
        yield path, ()
