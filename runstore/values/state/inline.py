"""A small tree of arrays as text, which an event can hold in place of a manifest and its blobs."""

import base64
from typing import Any

import msgspec

from runstore.values.state import manifest, nodes, tensors
from runstore.values.state.tree import Encoded

MAX_BYTES = 5 << 10  # of the tree and its arrays: 1,024 float32 fit


def pack(tree: Encoded) -> str | None:
    """Return the tree as text, or None if it is too large or needs a later format."""
    size = sum(tensors.size_of(value) for _, value in tree.arrays)
    if size > MAX_BYTES or nodes.format_needed([tree.root]) > 1:
        return None
    raw = {
        id(node): tensors.in_main_memory(tensors.bytes_of(value, node.form)).tobytes()
        for node, value in tree.arrays
    }
    packed = msgspec.msgpack.encode((tree.root, [raw[id(n)] for n in _arrays_in(tree.root)]))
    return base64.b64encode(packed).decode() if len(packed) <= MAX_BYTES else None


def unpack(text: str) -> Any:
    """Build the value that `pack` was given."""
    packed = base64.b64decode(text, validate=True)
    root, contents = msgspec.msgpack.decode(packed, type=tuple[nodes.Node, list[bytes]])
    arrays = {}
    for node, content in zip(_arrays_in(root), contents, strict=True):
        arrays[id(node)], raw = tensors.allocate(node.form, len(content))
        raw.data[:] = content
    return manifest.build(root, arrays)


def _arrays_in(root: nodes.Node) -> list[nodes.Array]:
    return [node for node in nodes.walk(root) if isinstance(node, nodes.Array)]
