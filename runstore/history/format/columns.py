"""Arrow arrays from and to NumPy's. `pyarrow.array` would import pandas, which takes a second."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def of_numbers(values: Any, kind: pa.DataType) -> pa.Array:
    """Make an array of numbers, times or bools, with no nulls."""
    if kind == pa.bool_():
        data = np.packbits(np.asarray(values, bool), bitorder="little")
    else:
        data = np.ascontiguousarray(values, _dtype(kind))
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def of_values(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Make an array of numbers, texts or lists of texts, any of which may be None."""
    children = None
    if pa.types.is_list(kind):
        ends = np.cumsum([0, *(len(value or ()) for value in values)])
        data = of_numbers(ends, pa.int32()).buffers()[1:]
        children = [of_texts([text for value in values for text in value or ()], kind.value_type)]
    elif kind == pa.string():
        data = of_texts([value or "" for value in values], kind).buffers()[1:]
    else:
        data = of_numbers([0 if value is None else value for value in values], kind).buffers()[1:]
    present = [value is not None for value in values]
    valid = None if all(present) else of_numbers(present, pa.bool_()).buffers()[1]
    return pa.Array.from_buffers(kind, len(values), [valid, *data], children=children)


def of_texts(values: Iterable[str], kind: pa.DataType) -> pa.Array:
    """Make an array of texts, with no nulls. It holds on to none of them."""
    data, offsets = bytearray(), [0]
    for value in values:
        data += value.encode()
        offsets.append(len(data))
    ends = np.array(offsets, np.int64)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(data)]
    if kind == pa.string():
        if ends[-1] >= 2**31:
            raise pa.ArrowCapacityError("the texts are too long for one array")
        buffers[1] = pa.py_buffer(ends.astype(np.int32))
    return pa.Array.from_buffers(kind, len(ends) - 1, buffers)


def of_labels(codes: Any, labels: Sequence[str]) -> pa.Array:
    """Make a dictionary array, in which each code is an index into `labels`."""
    indices = of_numbers(codes, pa.int32())
    return pa.DictionaryArray.from_arrays(indices, of_texts(labels, pa.string()), safe=False)


def as_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Convert a column of numbers, times or bools that has no nulls."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    data, span = array.buffers()[1] or b"", slice(array.offset, array.offset + len(array))
    if array.type == pa.bool_():
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[span].view(bool)
    return np.frombuffer(data, _dtype(array.type), span.stop)[span]


def sizes_of(texts: pa.ChunkedArray) -> NDArray[np.int64]:
    """Return the bytes in each row of a column of large strings."""
    ends = (np.frombuffer(c.buffers()[1], np.int64)[c.offset :][: len(c) + 1] for c in texts.chunks)
    return np.concatenate([np.empty(0, np.int64), *map(np.diff, ends)])


def _dtype(kind: pa.DataType) -> str:
    return f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.bit_width // 8}"
