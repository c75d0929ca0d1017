"""Arrays of NumPy, torch and JAX as a dtype, a shape and bytes, exactly."""

import json
import math
import sys
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from runstore.errors import DamageError, MismatchError, UnsupportedError, type_name
from runstore.storage import host
from runstore.storage.planes import WIDTHS

Library = Literal["numpy", "numpy-scalar", "torch", "jax", "jax-weak"]
RawBytes = NDArray[np.uint8]

_ACCELERATORS = ("cuda", "xpu", "mps")
_HUGE_BYTES = 4 << 20  # from which NumPy asks for huge pages too. torch never does by default.


class Form(Struct, frozen=True, array_like=True):
    """All about an array but its bytes, which are in C order over the axes in `order`."""

    library: Library
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()  # empty for the usual order; set for channels-last tensors
    device: str = ""  # of a torch tensor off the CPU; without its index if that was the current one


def library_of(value: object) -> Library | None:
    """The library that made an array, or None if the value is no array."""
    if isinstance(value, np.ndarray):
        return "numpy"
    if isinstance(value, np.generic):
        return "numpy-scalar"
    # A library that is not loaded cannot have made the value.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return "torch"
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        # A weak scalar takes the dtype of what it meets, so losing that would change results.
        return "jax-weak" if value.ndim == 0 and getattr(value, "weak_type", False) else "jax"
    return None


def form_of(value: Any, library: Library) -> Form:
    """Describe an array, or raise if it is of a kind that cannot be stored."""
    if library != "torch":
        if isinstance(value, np.ma.MaskedArray):
            raise UnsupportedError("a masked array would lose its mask")
        return Form(library, _dtype_name(value.dtype), tuple(value.shape))
    torch = import_torch()
    is_subclass = type(value) is not torch.Tensor
    if is_subclass and (wraps_others(value) or torch.nn.parameter.is_lazy(value)):
        raise UnsupportedError(f"a {type_name(value)} has no plain data")
    if value.is_meta or value.is_quantized or value.is_nested:
        unusual = "meta" if value.is_meta else "quantized" if value.is_quantized else "nested"
        raise UnsupportedError(f"it is a {unusual} tensor")
    if value.layout != torch.strided:
        raise UnsupportedError(f"it has the layout {value.layout}")
    order: tuple[int, ...] = ()
    if not value.is_contiguous():
        by_stride = tuple(sorted(range(value.ndim), key=value.stride, reverse=True))
        if value.permute(by_stride).is_contiguous():
            order = by_stride
    return Form("torch", torch_dtype_name(value.dtype), tuple(value.shape), order)


def wraps_others(tensor: Any) -> bool:
    """Whether a torch tensor's class computes with it in a way of its own."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def home_of(tensor: Any) -> str:
    """A torch tensor's device, as `Form.device` has it."""
    kind: str = tensor.device.type
    if kind not in _ACCELERATORS:
        return ""
    backend = getattr(import_torch(), kind)
    is_current = kind == "mps" or tensor.device.index == backend.current_device()
    return kind if is_current else str(tensor.device)


def at_home(tensor: Any, form: Form, like: object) -> Any:
    """Move a tensor to the accelerator of `like`, or else to its saved device, if present."""
    torch = import_torch()
    if isinstance(like, torch.Tensor) and like.device.type in _ACCELERATORS:
        return tensor.to(like.device)
    kind, _, index = form.device.partition(":")
    backends = torch.backends if kind == "mps" else torch  # torch 2.4 has no mps.is_available
    if kind not in _ACCELERATORS or not getattr(backends, kind).is_available():
        return tensor
    is_present = index and int(index) < getattr(torch, kind).device_count()
    return tensor.to(form.device if is_present else kind)


def bytes_of(value: Any, form: Form) -> Any:
    """The array's bytes, on its own device, and without a copy where they already lie in order."""
    if math.prod(form.shape) == 0:
        return np.empty(0, np.uint8)
    if form.library != "torch":
        return np.frombuffer(np.ascontiguousarray(value).reshape(-1).view(np.uint8), np.uint8)
    tensor = value.detach()
    if form.order:
        tensor = tensor.permute(form.order)
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    flat = tensor.as_strided((tensor.numel(),), (1,)).view(import_torch().uint8)
    return flat.numpy() if flat.is_cpu else flat


def in_main_memory(raw: Any) -> RawBytes:
    """Bring bytes that `bytes_of` gave to the CPU, if they are not there."""
    return raw if isinstance(raw, np.ndarray) else np.asarray(raw.cpu())


def copy_to(out: RawBytes, raw: Any) -> None:
    """Copy bytes that `bytes_of` gave, from any device, into `out`."""
    if isinstance(raw, np.ndarray):
        np.copyto(out, raw)
    else:
        import_torch().from_numpy(out).copy_(raw)


def wait_for(values: Iterable[Any]) -> None:
    """Let queued work on these arrays end. Other threads do not see the caller's CUDA stream."""
    if torch := sys.modules.get("torch"):
        for device in {v.device for v in values if isinstance(v, torch.Tensor) and v.is_cuda}:
            torch.cuda.synchronize(device)


def widest_float(tensor: Any) -> Any:
    """The most exact float dtype that a tensor's device has."""
    torch = import_torch()
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def size_of(value: Any) -> int:
    """An array's size in bytes."""
    return math.prod(value.shape) * int(value.dtype.itemsize)


def width_of(value: Any) -> int:
    """The bytes in each real number of an array, or 1 where that has no meaning."""
    dtype = value.dtype
    is_complex = getattr(dtype, "is_complex", False) or getattr(dtype, "kind", "") == "c"
    width: int = dtype.itemsize // (2 if is_complex else 1)
    return width if width in WIDTHS else 1


def identity_of(value: Any, form: Form) -> object:
    """A key that is equal for two views of the same memory, as tied weights are."""
    if form.library != "torch":
        return id(value)
    return form, value.device, value.data_ptr(), value.stride(), value.is_conj(), value.is_neg()


def allocate(form: Form, size: int) -> tuple[Any, RawBytes]:
    """A new array in main memory and its `size` bytes, to be filled and passed to `complete`."""
    dtype = torch_dtype(form.dtype) if form.library == "torch" else _numpy_dtype(form.dtype)
    if math.prod(form.shape) * dtype.itemsize != size:
        raise DamageError(f"{size} bytes are not a {form.dtype} array of shape {form.shape}")
    if form.library != "torch":
        array = np.empty(form.shape, dtype)
        return array, array.reshape(-1).view(np.uint8) if size else np.empty(0, np.uint8)
    order = form.order or range(len(form.shape))
    tensor = import_torch().empty([form.shape[axis] for axis in order], dtype=dtype, device="cpu")
    if size >= _HUGE_BYTES:
        host.prefer_huge_pages(tensor.data_ptr(), size)
    if form.order:
        tensor = tensor.permute([form.order.index(axis) for axis in range(len(form.shape))])
    return tensor, bytes_of(tensor, form)


def complete(array: Any, form: Form) -> Any:
    """Turn a filled array from `allocate` into a value of the library that made it."""
    if form.library == "numpy-scalar":
        return array[()]
    if form.library in ("jax", "jax-weak"):
        try:
            import jax.numpy as jnp
        except ImportError:
            return array
        # Without JAX's 64-bit mode, converting would round.
        converted = jnp.asarray(array.item() if form.library == "jax-weak" else array)
        return converted if converted.dtype == array.dtype else array
    return array


def jax_key_parts(value: Any) -> tuple[str, Any] | None:
    """The algorithm and the data of JAX random keys, which have no plain dtype."""
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return str(jax.random.key_impl(value)), jax.random.key_data(value)
    return None


def jax_key(algorithm: str, data: Any) -> Any:
    """Make JAX random keys of what `jax_key_parts` gave. Without JAX, return the data."""
    try:
        import jax
    except ImportError:
        return data
    return jax.random.wrap_key_data(data, impl=algorithm)


def import_torch() -> Any:
    """Import torch, or raise an error that says why it is needed."""
    try:
        import torch
    except ImportError:
        raise MismatchError("this state holds torch objects: install torch to load it") from None
    return torch


def torch_dtype_name(dtype: object) -> str:
    """The name under which a torch dtype is stored."""
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> Any:
    """The torch dtype with this stored name."""
    torch = import_torch()
    dtype = vars(torch).get(name)  # getattr would import a submodule that a stored name asks for
    if not isinstance(dtype, torch.dtype):
        raise MismatchError(f"this version of torch has no dtype {name!r}")
    return dtype


def _dtype_name(dtype: Any) -> str:
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise UnsupportedError(f"arrays of dtype {dtype} are not plain data")
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    return json.dumps(dtype.descr) if dtype.names else dtype.str


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith("ml_dtypes."):
        try:
            import ml_dtypes  # noqa: F401 - teaches NumPy names such as bfloat16
        except ImportError:
            raise MismatchError(f"install ml_dtypes to load an array of {name}") from None
        name = name.removeprefix("ml_dtypes.")
    is_record = name.startswith("[")
    dtype = np.lib.format.descr_to_dtype(json.loads(name)) if is_record else np.dtype(name)
    if dtype.hasobject:
        raise DamageError(f"a stored array claims the dtype {name}")
    return dtype
