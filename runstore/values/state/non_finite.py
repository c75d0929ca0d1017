"""Finding the arrays of a state that training has blown up, from their bytes."""

from typing import NamedTuple

import numpy as np

from runstore.values.state.tensors import Form, RawBytes

_BLOCK = 1 << 19  # bytes that are scanned at a time, so that the second pass finds them cached


class _Floats(NamedTuple):
    """How one type of float is laid out."""

    width: int  # bytes
    infinity: int  # its bits. Those of a NaN are higher, apart from the sign.


_HALF, _BRAIN = _Floats(2, 0x7C00), _Floats(2, 0x7F80)
_SINGLE, _DOUBLE = _Floats(4, 0x7F80 << 16), _Floats(8, 0x7FF0 << 48)
_FLOATS = {
    **dict.fromkeys(["float16", "<f2"], _HALF),
    **dict.fromkeys(["bfloat16", "ml_dtypes.bfloat16"], _BRAIN),
    **dict.fromkeys(["float32", "complex64", "<f4", "<c8"], _SINGLE),
    **dict.fromkeys(["float64", "complex128", "<f8", "<c16"], _DOUBLE),
}


def found_in(raw: RawBytes, form: Form) -> bool:
    """Whether these bytes of an array hold a NaN, or +inf.

    What is infinite on purpose does not count: -inf, as in a mask, and an array of only +inf,
    such as the best loss so far. NumPy's scalars are results and not weights, so they never count.
    """
    blocks = (raw.data[start : start + _BLOCK] for start in range(0, len(raw), _BLOCK))
    if not any(suspected_in(block, form) for block in blocks):
        return False
    floats = _FLOATS[form.dtype]
    signed = raw.view(f"<i{floats.width}")
    return not signed.min() == signed.max() == floats.infinity


def suspected_in(block: memoryview, form: Form) -> bool:
    """Whether a block of an array has a NaN or +inf. If none has, `found_in` need not be asked."""
    if form.library == "numpy-scalar" or not (floats := _FLOATS.get(form.dtype)):
        return False
    signed, unsigned = (np.frombuffer(block, f"<{kind}{floats.width}") for kind in "iu")
    minus_infinity = floats.infinity + (1 << 8 * floats.width - 1)
    return bool(signed.max() >= floats.infinity or unsigned.max() > minus_infinity)
