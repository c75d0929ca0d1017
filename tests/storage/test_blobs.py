import struct

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from runstore.errors import DamageError
from runstore.storage import blobs as codec
from runstore.storage import planes, trash
from tests.support import blob_files, flip, weights

CONTENT = b"weights " * 20
CODECS = [{}, {"compress": True}, {"width": 4}]


@pytest.mark.parametrize("options", CODECS)
def test_content_is_stored_once_under_its_hash(root, blobs, blob_writer, options):
    digest = blob_writer().stage(CONTENT, **options)
    inode = blobs.path(digest).stat().st_ino
    assert blob_writer().put(CONTENT) == digest == blake3(CONTENT).hexdigest()
    assert [path.stat().st_ino for path in blob_files(root)] == [inode]
    assert blobs.get(digest) == CONTENT


@pytest.mark.parametrize("options", CODECS)
def test_a_flipped_bit_is_never_returned_and_storing_again_mends_it(blobs, blob_writer, options):
    digest = blob_writer().stage(CONTENT, **options)
    path = blobs.path(digest)
    for offset in range(path.stat().st_size):
        valid = path.read_bytes()
        flip(path, offset)
        try:
            assert blobs.get(digest) == CONTENT  # zstd ignores a few bits of its header
        except DamageError:
            blob_writer().stage(CONTENT, **options)
            assert path.read_bytes() == valid
        path.write_bytes(valid)


def test_a_missing_blob_is_named(blobs):
    with pytest.raises(DamageError, match=r"0{64} is missing"):
        blobs.get("0" * 64)


def stored_form(data, width):
    return b"".join(map(bytes, codec.encode(data, False, width)[1]))


@given(st.binary(min_size=1, max_size=40), st.integers(1, 9000), st.sampled_from([1, 2, 4, 8]))
def test_byte_planes_lose_nothing(pattern, repeats, width):
    data = pattern * repeats * width
    assert codec.decode(stored_form(data, width)) == (data, blake3(data).hexdigest())


@pytest.mark.parametrize("width", planes.WIDTHS)
@pytest.mark.parametrize("size", [0, 8, 56, 64, 72, 200])
def test_the_edges_of_blocks_do_not_show_in_the_stored_form(monkeypatch, width, size):
    monkeypatch.setattr(planes, "_BLOCK", 64)
    data, seen = np.random.default_rng(0).bytes(size), []
    digest, pieces = codec.encode(data, False, width, seen.append)
    assert (digest, b"".join(seen)) == (blake3(data).hexdigest(), data)
    raw_planes = (struct.pack("<I", size // width) + data[byte::width] for byte in range(width))
    stored = struct.pack("<3sBQB", b"RSB", 2, size, width) + b"".join(raw_planes)
    assert b"".join(pieces) == stored
    assert codec.decode(stored) == (data, digest)


def test_byte_planes_shrink_floats_and_most_of_all_those_with_few_bits():
    full = weights(0)
    halves = (full.view(np.uint32) >> 16).astype(np.uint16)
    for array, limit in ((full, 0.85), (halves, 0.69), (halves.astype(np.uint32) << 16, 0.35)):
        assert len(stored_form(array.tobytes(), array.itemsize)) < limit * array.nbytes


def test_a_blob_in_the_trash_is_still_read_and_the_next_sweep_puts_it_back(
    root, blobs, blob_writer
):
    digest, looks = blob_writer().put(CONTENT), iter([set()])
    with pytest.raises(StopIteration):  # the collector dies between its two looks
        trash.sweep(blobs, [digest], lambda _: next(looks))
    assert not blobs.path(digest).exists()
    assert blobs.get(digest) == CONTENT
    assert trash.sweep(blobs, [], lambda digests: digests) == []
    assert blob_files(root) == {blobs.path(digest)}
