"""Arrays, tensors and lists of numbers, stored exactly, as a state tree of one array."""

from typing import Any

from runstore.errors import InvalidError, UnsupportedError, type_name
from runstore.events import Media
from runstore.storage.blobs import Blobs
from runstore.storage.holds import Hold
from runstore.values.scalars import item_of


def accepts(value: Any) -> bool:
    from runstore.values.tensors import library_of

    return isinstance(value, list | tuple) or library_of(value) not in (None, "numpy-scalar")


def encode(value: Any, hold: Hold) -> tuple[dict[str, Any], str | None]:
    from runstore.values import packing, tree

    if isinstance(value, list | tuple):
        value = from_list(value)
    digest = packing.Packer().save(hold, {"array": tree.encode("array", value)}).digest
    return {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}, digest


def decode(event: Media, blobs: Blobs) -> Any:
    from runstore.values.manifest import Manifest

    return Manifest(blobs, str(event.blob)).load("array")


def from_list(items: list[Any] | tuple[Any, ...]) -> Any:
    import numpy as np

    try:
        array = np.array(_numbers(items))
    except (ValueError, RecursionError):
        raise InvalidError("its rows differ in length") from None
    if array.dtype.kind not in "fiubc":
        raise UnsupportedError("a list must hold numbers")
    return array


def _numbers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_numbers(item) for item in value]
    if hasattr(value, "detach"):  # NumPy refuses tensors that need grad or are on a GPU
        return value.tolist()
    shape = getattr(value, "shape", None)
    if shape is None and not isinstance(value, int | float | complex):
        raise UnsupportedError(f"a list must hold numbers, not {type_name(value)}")
    return item_of(value) if shape == () else value
