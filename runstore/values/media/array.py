"""Arrays, lists of numbers and trees of arrays, stored exactly, as a checkpoint's state is."""

import io
import zipfile
from typing import Any

import numpy as np

from runstore.errors import InvalidError, UnsupportedError, type_name
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.pins import BlobWriter
from runstore.values.scalars import in_seconds, item_of
from runstore.values.state import chunking, inline, tensors, tree
from runstore.values.state.manifest import Manifest


class Arrays:
    """An array, or nested dicts and lists of arrays, that `Run.log` keeps as one exact value.

    Without it, a dict is flattened into keys, and an array of one element is a metric.
    """

    def __init__(self, value: Any) -> None:
        self.value = value


def accepts(value: Any) -> bool:
    """Whether it is an array, a list or `Arrays`."""
    is_array = tensors.library_of(value) not in (None, "numpy-scalar")
    return is_array or isinstance(value, Arrays | list | tuple)


def encode(value: Any, blob_writer: BlobWriter) -> tuple[dict[str, Any], str | None]:
    """Store it as a tree: in `meta` if it is small, and else under a manifest."""
    if isinstance(value, Arrays):
        value = value.value
    elif isinstance(value, list | tuple):
        value = as_numpy(value)
    meta: dict[str, Any] = {}
    if tensors.library_of(value):
        meta = {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    encoded = tree.encode("the value", value, logged=True)
    if data := inline.pack(encoded):
        return meta | {"data": data}, None
    return meta, _save(encoded, blob_writer)


def decode(event: Media, blobs: Blobs) -> Any:
    """Load the array or the tree."""
    if event.blob is None:
        return inline.unpack(event.meta["data"])
    return Manifest(blobs, str(event.blob)).load("array")


def suffixes(event: Media) -> tuple[str, ...]:
    """NumPy's: .npy for one array, and .npz for any."""
    return (".npy", ".npz") if "shape" in event.meta else (".npz",)


def export(event: Media, blobs: Blobs, suffix: str) -> bytes | memoryview:
    """The arrays as a file that `np.load` reads."""
    value, buffer = decode(event, blobs), io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, as_numpy(value), allow_pickle=False)
        return buffer.getbuffer()
    with zipfile.ZipFile(buffer, "w") as archive:  # np.savez takes some names for its options
        for name, leaf in tree.named_leaves(value, "/").items():
            if leaf is not None:
                array = as_numpy(leaf) if tensors.library_of(leaf) else np.asarray(leaf)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(str) if array.dtype.hasobject else array)
    return buffer.getbuffer()


def store(value: Any, blob_writer: BlobWriter) -> str:
    """Store a tree of arrays for `decode` to read back, and return its manifest's digest."""
    return _save(tree.encode("the value", value, logged=True), blob_writer)


def _save(encoded: tree.Encoded, blob_writer: BlobWriter) -> str:
    return chunking.TreeWriter().save(blob_writer, {"array": encoded}).digest


def as_numpy(value: Any) -> Any:
    """Convert to a NumPy array, maybe not a copy. Floats that NumPy lacks become float32."""
    if isinstance(value, list | tuple):
        return _from_list(value)
    if tensors.library_of(value) == "torch":
        tensor = value.detach().cpu().to_dense()
        common = str(tensor.dtype) in ("torch.float16", "torch.float32", "torch.float64")
        tensor = tensor.float() if tensor.is_floating_point() and not common else tensor
        return tensor.numpy(force=True)
    if key := tensors.jax_key_parts(value):
        value = key[1]
    elif type_name(value).startswith("open3d.") and hasattr(value, "numpy"):
        value = value.cpu().numpy()
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise UnsupportedError(f"a {type_name(value)} is not an array of numbers")
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _from_list(items: list[Any] | tuple[Any, ...]) -> Any:
    try:
        array = np.array(_numbers(items))
    except (ValueError, RecursionError):
        raise InvalidError("its rows differ in length") from None
    if array.dtype.kind not in "fiubc":
        raise UnsupportedError("a list must hold numbers that fit into 64 bits")
    return array


def _numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_numbers(item) for item in value]
    if hasattr(value, "detach"):  # NumPy refuses tensors that need grad or are on a GPU
        return value.tolist()
    if type(value) not in (float, int) and (seconds := in_seconds(value)) is not None:
        return seconds
    shape = getattr(value, "shape", None)
    if shape is None and not isinstance(value, int | float | complex):
        raise UnsupportedError(f"a list must hold numbers, not {type_name(value)}")
    return item_of(value) if shape == () else value
