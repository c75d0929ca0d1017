"""Filling any part of a tensor from the stored pieces that overlap it.

All is a copy between boxes. A part of a tensor is one box or a few, and so is each chunk of a
stored piece. A chunk is read only if one of its boxes meets one that is wanted.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from runstore.errors import DamageError
from runstore.storage import workers
from runstore.storage.blobs import Blobs
from runstore.values.state import chunking, tensors
from runstore.values.state.nodes import Array, Extent
from runstore.values.state.shards import Region, shape_of
from runstore.values.state.tensors import Form, RawBytes

_Box = tuple[range, ...]


class _Copy(NamedTuple):
    """Says that `out` gets the part `taken` of the box of bytes at `offset` in a blob."""

    offset: int
    shape: tuple[int, ...]
    taken: tuple[slice, ...]
    out: RawBytes


class Gatherer:
    """Allocates parts of tensors, and then fills them all with one read of each blob."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._copies: dict[str, list[_Copy]] = {}  # by blob
        self._size = 0

    def plan(self, form: Form, wanted: Region, pieces: Sequence[tuple[Region, Array]]) -> Any:
        """Return the array that `fill` will fill, or None if the pieces do not cover `wanted`.

        `form` gives its library, dtype and order. No two of the pieces may overlap.
        """
        form, width = replace(form, shape=shape_of(wanted)), item_size(form)
        overlaps = [(piece, *pair) for region, piece in pieces for pair in _meet(region, wanted)]
        if sum(math.prod(map(len, box)) for _, box, _ in overlaps) != math.prod(form.shape):
            return None
        self._size += (size := math.prod(form.shape) * width)
        chunking.check_room_for(self._size)
        array, raw = tensors.allocate(form, size)
        # From here on, the bytes of an element are one more axis.
        axes = _stored_axes(form)
        stored = raw.reshape([(*form.shape, width)[axis] for axis in axes])
        elements = stored.transpose(np.argsort(axes))
        for piece, source, dest in overlaps:
            axes = _stored_axes(piece.form)
            out = elements[_slices(dest)].transpose(axes)
            shape = tuple((*piece.form.shape, width)[axis] for axis in axes)
            self._take(piece.extents, shape, tuple((*source, range(width))[a] for a in axes), out)
        return array

    def fill(self) -> None:
        """Read the blobs that were planned for, checking each against its hash."""

        def copy_from(digest: str) -> None:
            content = np.frombuffer(self._blobs.get(digest, limit=chunking.MAX_CHUNK), np.uint8)
            for offset, shape, taken, out in self._copies[digest]:
                if (end := offset + math.prod(shape)) > len(content):
                    path = self._blobs.path(digest)
                    raise DamageError(f"{path} is shorter than its manifest says")
                np.copyto(out, content[offset:end].reshape(shape)[taken])

        workers.each(copy_from, self._copies, alone=len(self._copies) < 2)
        self._copies = {}

    def _take(self, extents: list[Extent], shape: tuple[int, ...], box: _Box, out: Any) -> None:
        """Plan the copy of one box of a stored piece, whose bytes have this shape."""
        ends = [0, *accumulate(extent.length for extent in extents)]
        if ends[-1] != math.prod(shape) or any(min(e.offset, e.length) < 0 for e in extents):
            raise DamageError("a manifest names bytes that no blob of an array has")
        for extent, start, end in zip(extents, ends, ends[1:], strict=False):
            offset = extent.offset
            for held in _boxes_between(start, end, shape):
                sizes = tuple(map(len, held))
                for source, dest in _meet(_region(held), _region(box)):
                    copy = _Copy(offset, sizes, _slices(source), out[_slices(dest)])
                    self._copies.setdefault(extent.blob, []).append(copy)
                offset += math.prod(sizes)


def item_size(form: Form) -> int:
    """The bytes in one element of an array."""
    return int(tensors.allocate(replace(form, shape=(0,), order=()), 0)[0].dtype.itemsize)


def _meet(first: Region, second: Region) -> Iterator[tuple[_Box, _Box]]:
    """Yield each box that two parts of a tensor share, as it lies within each of them."""
    by_axis = (list(_shared_runs(*runs)) for runs in zip(first, second, strict=True))
    for pairs in product(*by_axis):
        yield tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def _shared_runs(first: Sequence[range], second: Sequence[range]) -> Iterator[tuple[range, range]]:
    for (a, a_shift), (b, b_shift) in product(_with_shifts(first), _with_shifts(second)):
        if (start := max(a.start, b.start)) < (stop := min(a.stop, b.stop)):
            yield range(start + a_shift, stop + a_shift), range(start + b_shift, stop + b_shift)


def _with_shifts(runs: Sequence[range]) -> Iterator[tuple[range, int]]:
    """Each run, and what turns its indices into those of the runs laid end to end."""
    starts = accumulate(map(len, runs), initial=0)
    return ((run, start - run.start) for run, start in zip(runs, starts, strict=False))


def _boxes_between(start: int, end: int, shape: tuple[int, ...]) -> Iterator[_Box]:
    """Cut the elements from `start` to `end` of an array in C order into boxes, in that order."""
    row = math.prod(shape[1:])
    while start < end:
        index, within = divmod(start, row)
        if not within and (rows := (end - start) // row):
            yield range(index, index + rows), *map(range, shape[1:])
            start += rows * row
        else:
            stop = min(within + end - start, row)
            for box in _boxes_between(within, stop, shape[1:]):
                yield range(index, index + 1), *box
            start += stop - within


def _stored_axes(form: Form) -> list[int]:
    return [*(form.order or range(len(form.shape))), len(form.shape)]


def _region(box: _Box) -> Region:
    return tuple((run,) for run in box)


def _slices(box: _Box) -> tuple[slice, ...]:
    return tuple(slice(run.start, run.stop) for run in box)
