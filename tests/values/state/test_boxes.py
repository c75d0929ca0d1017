"""Any part of a tensor comes right from any pieces, and no other chunk is read."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runstore.storage.blobs import digest_of
from runstore.values.state import shards
from runstore.values.state.boxes import Gatherer
from runstore.values.state.nodes import Array, Extent
from runstore.values.state.tensors import Form


class InMemory(dict):
    """Blobs that count what is read."""

    def __init__(self):
        self.read = []

    def get(self, digest, limit):
        self.read.append(digest)
        return self[digest]

    def piece(self, tensor, order, chunk):
        data = tensor.permute(order).contiguous().numpy().tobytes()
        chunks = [data[start : start + chunk] for start in range(0, len(data), chunk)]
        self.update({digest_of(b"." + each): b"." + each for each in chunks})
        extents = [Extent(digest_of(b"." + each), 1, len(each)) for each in chunks]
        return Array(Form("torch", "int32", tuple(tensor.shape), order), extents)


def part_of(tensor, region):
    for axis, runs in enumerate(region):
        tensor = tensor.index_select(axis, torch.tensor([*itertools.chain(*runs)], dtype=int))
    return tensor


def regions(shape, mesh, placements):
    places = itertools.product(*map(range, mesh))
    return {shards.region_on_mesh(shape, mesh, place, placements) for place in places}


dims = st.integers(0, 2)
placement = st.one_of(
    st.just(shards.REPLICATE),
    st.tuples(st.just("shard"), dims, st.just(0)),
    st.tuples(st.just("strided"), dims, st.integers(2, 3)),
)
layouts = st.tuples(st.tuples(*[st.integers(1, 3)] * 2), st.tuples(placement, placement))
orders = st.permutations([0, 1, 2]).map(tuple)


@given(st.tuples(*[st.integers(1, 7)] * 3), layouts, layouts, orders, orders, st.integers(3, 200))
def test_any_layout_is_filled_from_any_other(shape, saved, wanted, saved_order, order, chunk):
    whole, blobs = torch.arange(np.prod(shape), dtype=torch.int32).reshape(shape), InMemory()
    pieces = [
        (region, blobs.piece(part_of(whole, region), saved_order, chunk))
        for region in regions(shape, *saved)
    ]
    gatherer, form = Gatherer(blobs), Form("torch", "int32", shape, order)
    parts = {region: gatherer.plan(form, region, pieces) for region in regions(shape, *wanted)}
    gatherer.fill()
    assert all(part.equal(part_of(whole, region)) for region, part in parts.items())
    assert len(blobs.read) == len(set(blobs.read))


def test_only_the_chunks_that_overlap_are_read():
    whole, blobs = torch.arange(100, dtype=torch.int32).reshape(10, 10), InMemory()
    piece, gatherer = blobs.piece(whole, (0, 1), 60), Gatherer(blobs)
    part = gatherer.plan(
        piece.form, ((range(4, 6),), (range(10),)), [(shards.all_of((10, 10)), piece)]
    )
    gatherer.fill()
    assert part.equal(whole[4:6])
    assert set(blobs.read) == {extent.blob for extent in piece.extents[2:4]}


def test_a_gap_between_the_pieces_is_noticed():
    piece = InMemory().piece(torch.zeros(3, dtype=torch.int32), (0,), 12)
    assert Gatherer(None).plan(piece.form, shards.all_of([4]), [(((range(3),),), piece)]) is None


@pytest.mark.parametrize("size", [12, 13, 16])
def test_fsdp_cuts_what_tensor_parallelism_has_cut(size):
    placements = ("strided", 0, 3), ("shard", 0, 0)
    for fsdp, tensor in itertools.product(range(4), range(3)):
        ((run,),) = shards.region_on_mesh([size], (4, 3), (fsdp, tensor), placements)
        expected = torch.arange(size).chunk(3)[tensor].chunk(4)[fsdp : fsdp + 1]
        assert list(run) == [index for chunk in expected for index in chunk.tolist()]
