"""The frame around each opaque record: magic, checksum, length and sequence number."""

from collections.abc import Iterator
from struct import Struct
from zlib import crc32

# 0xFF never occurs in UTF-8, so logged text cannot pass for a frame.
MAGIC = b"\xffRS\x01"
MAX_BODY = 64 << 20
MAX_SEQ = 10**18 - 1

_FRONT = Struct("<4sI")  # magic, and the CRC-32 of all that follows
_CHECKED = Struct("<IQ")  # length of the body, sequence number
_HEADER = Struct("<4sIIQ")
HEADER_SIZE = _HEADER.size
_pack_front, _pack_checked, _unpack = _FRONT.pack, _CHECKED.pack, _HEADER.unpack_from

_SPACER = bytes(4096)
_SECTOR = 512
_RESCANS = 64  # how many times a segment's size may be summed for frames that then fail


def frame(salt: int, seq: int, body: bytes) -> bytes:
    """Frame a body. The CRC starts from `salt`, so another file's block cannot pass for ours."""
    checked = _pack_checked(len(body), seq) + body
    return _pack_front(MAGIC, crc32(checked, salt)) + checked


def frame_twice(salt: int, seq: int, body: bytes) -> bytes:
    """Frame a body in two copies, so far apart that no disk block holds some of both."""
    once = frame(salt, seq, body)
    return once + _SPACER + once


def scan(salt: int, data: bytes, start: int = 0) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield (start, end, seq, body) of each valid frame, passing over anything between them."""
    size, front = len(data), _FRONT.size
    patience = _RESCANS * size
    while 0 <= start <= size - HEADER_SIZE:
        magic, checksum, length, seq = _unpack(data, start)
        end = start + HEADER_SIZE + length
        if magic == MAGIC and end <= size and seq <= MAX_SEQ:
            if crc32(data[start + front : end], salt) == checksum:
                yield start, end, seq, data[start + HEADER_SIZE : end]
                start = end
                continue
            # Forged headers that each claim the rest of the file would take quadratic time.
            if (patience := patience - length) < 0:
                return
        start = data.find(MAGIC, start + 1)


def is_spacer(gap: bytes) -> bool:
    """Whether the bytes between two frames are all zeros, as between the copies of one."""
    return not gap.strip(b"\0")


def is_torn(salt: int, tail: bytes, offset: int) -> bool:
    """Whether the bytes after the last valid frame are an unfinished write rather than damage.

    A write in progress or cut short leaves the start of a frame. After a power cut, zeros may
    follow from a sector's edge on, where the file had grown and its data had not landed.
    `offset` is where `tail` starts in the file.
    """
    landed = len(tail.rstrip(b"\0"))
    landed += -(offset + landed) % _SECTOR
    if len(tail) - landed >= 16:  # fewer may be the end of a frame
        tail = tail[:landed]
    tail = tail.lstrip(b"\0")
    if len(tail) < HEADER_SIZE:
        return MAGIC.startswith(tail[: len(MAGIC)])
    magic, checksum, length, seq = _unpack(tail)
    body = tail[HEADER_SIZE:]
    whole_but_for_its_length = _unpack(frame(salt, seq, body))[1] == checksum
    return magic == MAGIC and len(body) < length and not whole_but_for_its_length
