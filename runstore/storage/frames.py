"""The frame around each opaque record: magic, checksum, length and sequence number."""

from collections.abc import Iterator
from struct import Struct
from zlib import crc32

# 0xFF never occurs in UTF-8, so logged text cannot pass for a frame.
MAGIC = b"\xffRS\x01"
MAX_BODY = 64 << 20

_HEADER = Struct("<4sIIQ")  # magic, CRC-32, length of the body, sequence number
HEADER_SIZE = _HEADER.size
_pack, _unpack = _HEADER.pack, _HEADER.unpack_from

# The CRC starts from the sequence number, and so covers it. A wrong length changes the body.
_SEED = 0xFFFF_FFFF


def frame(seq: int, body: bytes) -> bytes:
    return _pack(MAGIC, crc32(body, seq % _SEED), len(body), seq) + body


def scan(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield (start, end, seq, body) of each sound frame, passing over anything between them."""
    start, size = 0, len(data)
    while 0 <= start <= size - HEADER_SIZE:
        magic, checksum, length, seq = _unpack(data, start)
        end = start + HEADER_SIZE + length
        if magic == MAGIC and length and end <= size:
            body = data[start + HEADER_SIZE : end]
            if crc32(body, seq % _SEED) == checksum:
                yield start, end, seq, body
                start = end
                continue
        start = data.find(MAGIC, start + 1)


def is_torn(tail: bytes) -> bool:
    """Whether the bytes after the last sound frame are an unfinished write rather than damage.

    A write in progress or cut short leaves the start of a frame. A power cut may also leave
    zeros where the file had grown and its data had not landed.
    """
    if not tail.strip(b"\0"):
        return True
    if len(tail) < HEADER_SIZE:
        return MAGIC.startswith(tail[: len(MAGIC)])
    magic, checksum, length, seq = _unpack(tail)
    body = tail[HEADER_SIZE:]
    whole_but_for_its_length = bool(body) and crc32(body, seq % _SEED) == checksum
    return magic == MAGIC and len(body) < length and not whole_but_for_its_length
