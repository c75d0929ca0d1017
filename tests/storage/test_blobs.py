import pytest
from blake3 import blake3

from runstore.errors import DamageError
from runstore.storage import layout
from runstore.storage.blobs import Blobs
from tests.support import flip

CONTENT = b"weights " * 20


@pytest.mark.parametrize("compress", [False, True])
def test_content_is_stored_once_under_its_hash(root, compress):
    blobs = Blobs(root)
    digest = blobs.put(CONTENT, compress=compress)
    inode = layout.blob(root, digest).stat().st_ino
    assert blobs.put(CONTENT) == digest == blake3(CONTENT).hexdigest()
    assert [path.stat().st_ino for path in root.glob("blobs/*/*")] == [inode]
    assert blobs.get(digest) == CONTENT


@pytest.mark.parametrize("compress", [False, True])
def test_a_flipped_bit_is_never_returned_and_storing_again_mends_it(root, compress):
    blobs = Blobs(root)
    digest = blobs.put(CONTENT, compress=compress)
    path = layout.blob(root, digest)
    for offset in range(path.stat().st_size):
        sound = path.read_bytes()
        flip(path, offset)
        try:
            assert blobs.get(digest) == CONTENT  # zstd ignores a few bits of its header
        except DamageError:
            blobs.put(CONTENT, compress=compress)
            assert path.read_bytes() == sound
        path.write_bytes(sound)


def test_a_missing_blob_is_named(root):
    with pytest.raises(DamageError, match=r"0{64} is missing"):
        Blobs(root).get("0" * 64)
