"""Writing state as files that plain torch and safetensors load."""

import json
import sys
from collections import OrderedDict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runstore.errors import InvalidError, UnsupportedError, decoding, storage_errors
from runstore.storage import fs, layout
from runstore.values.state import tensors
from runstore.values.state.tree import named_leaves

_TORCH_SUFFIXES = (".pt", ".pth")
_MAX_RANGE = 10**7


def check_target(path: Path) -> None:
    """Raise if state cannot be exported to a file with this suffix."""
    if path.suffix not in (*_TORCH_SUFFIXES, ".safetensors"):
        raise InvalidError(
            f"cannot export to {path.name!r}: end it in .pt or .safetensors, or give a format"
        )
    if path.suffix in _TORCH_SUFFIXES:
        try:
            import torch  # noqa: F401
        except ImportError:
            raise InvalidError("a .pt file needs torch: install it, or use .safetensors") from None


def write(state: Any, path: Path) -> None:
    """Export state as a .pt or .safetensors file, which appears whole or not at all."""
    temp_file = layout.temp_file_in(path.parent)
    with storage_errors(f"write {path}"), decoding(f"the state for {path}"):
        fs.make_folder(path.parent)
        try:
            temp_file.touch()
            mode = temp_file.stat().st_mode  # safetensors puts a private file in its place
            save = _write_torch if path.suffix in _TORCH_SUFFIXES else _write_safetensors
            save(state, temp_file)
            temp_file.chmod(mode)
            fs.sync_path(temp_file)
            fs.rename(temp_file, path)
        finally:
            fs.discard(temp_file)
        fs.sync_folder(path.parent)


def is_array(value: object) -> bool:
    """Whether a safetensors file holds a value as a tensor, and not in its metadata."""
    return tensors.library_of(value) not in (None, "numpy-scalar")


def _write_torch(state: Any, path: Path) -> None:
    try:
        with path.open("wb") as file:
            tensors.import_torch().save(for_torch(state), file)
    except RuntimeError as error:  # which is how torch reports a full disk
        raise OSError(str(error)) from error


def for_torch(value: Any) -> Any:
    """The same data in the types that `torch.load` accepts by default."""
    torch = tensors.import_torch()
    if isinstance(value, torch.Tensor | torch.dtype | torch.device | torch.Size):
        return value
    if isinstance(value, np.generic):
        return for_torch(value.item())
    if tensors.library_of(value):
        array = _as_numpy(value)
        try:
            return _as_tensor(array)
        except TypeError:  # text, dates or records
            return for_torch(array.tolist())
    if isinstance(value, Mapping):
        kind: Any = type(value) if type(value).__name__ in ("OrderedDict", "Counter") else dict
        result: Any = kind({for_torch(key): for_torch(item) for key, item in value.items()})
        if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
            result._metadata = value._metadata
        return result
    if isinstance(value, tuple | frozenset):
        return tuple(map(for_torch, value))
    if isinstance(value, range) and value[_MAX_RANGE:]:
        raise UnsupportedError(f"a .pt file holds a range as a list, and {value} is too long")
    if isinstance(value, list | set | deque | range):
        return (set if isinstance(value, set) else list)(map(for_torch, value))
    plain = value is None or isinstance(value, int | float | complex | str | bytes | bytearray)
    return value if plain else str(value)


def _write_safetensors(state: Any, path: Path) -> None:
    import safetensors

    arrays, others = {}, {}
    for name, value in named_leaves(state, ".").items():
        if not is_array(value):
            others[name] = value.item() if isinstance(value, np.generic) else value
        else:
            arrays[name] = value if tensors.library_of(value) == "torch" else _as_numpy(value)
    metadata = {"runstore": json.dumps(others, default=str)}
    try:
        if any(tensors.library_of(value) == "torch" for value in arrays.values()):
            from safetensors.torch import save_file

            dense = {name: _as_tensor(v).to_dense().contiguous() for name, v in arrays.items()}
            save_file(dense, path, {"format": "pt", **metadata})
        else:
            from safetensors.numpy import save_file as save_arrays

            save_arrays(arrays, path, metadata)
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        if "I/O" in str(error):
            raise OSError(str(error)) from error
        raise UnsupportedError(f"safetensors cannot hold this state ({error}): use .pt") from error


def _as_numpy(value: Any) -> Any:
    key = tensors.jax_key_parts(value)
    array = np.asarray(key[1] if key else value)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_tensor(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return value
    if value.dtype.type.__module__ == "ml_dtypes" and hasattr(torch, value.dtype.name):
        bits = torch.tensor(value.view(f"i{value.dtype.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name))
    return torch.from_numpy(value if value.flags.writeable else value.copy())
