"""The records of a run-ID.wandb file, which is laid out as a LevelDB log."""

from collections.abc import Iterator
from pathlib import Path
from struct import Struct
from zlib import crc32

from runstore.errors import InvalidError
from runstore.interchange.imports.report import Reading, refuse_pointer

_MAGIC, _VERSION = b":W&B\xe1\xbe", b"\0"
_BLOCK = 32768  # bytes; a record that does not fit in what is left of one is cut into fragments
_HEADER = Struct("<IHB")  # the CRC-32 of the last and the fragment, its length, and its place
_WHOLE, _FIRST, _LAST = 1, 2, 4


def records(path: Path, reading: Reading) -> Iterator[bytes]:
    """Yield the valid records of a log, and report the rest.

    Damage costs the rest of its block, since only blocks show where a fragment starts.
    """
    with path.open("rb") as file:
        block, offset = file.read(_BLOCK), 0
        refuse_pointer(block)
        if not (_MAGIC + _VERSION).startswith(block[:7]):
            known = block.startswith(_MAGIC)
            raise InvalidError("it is of a later W&B format" if known else "it is not a W&B log")
        at, torn = len(_MAGIC + _VERSION), False
        pieces: list[bytes] = []
        while block:
            following = file.read(_BLOCK)
            while at <= _BLOCK - _HEADER.size and at < len(block):
                checksum, length, place = _HEADER.unpack(block[at : at + 7].ljust(7, b"\0"))
                end = at + _HEADER.size + length
                if end > len(block) or crc32(block[at + 6 : end]) != checksum or not place:
                    pieces = []
                    if rest := block[at:].rstrip(b"\0"):  # zeros pad a block
                        torn = not following and at + len(rest) < end <= _BLOCK
                        if not torn:
                            where = f"bytes {offset + at} to {offset + len(block)}"
                            reading.fail(path, f"{where} are damaged; the rest is imported")
                    break
                if place in (_WHOLE, _FIRST):
                    pieces = [block[at + _HEADER.size : end]]
                elif pieces:
                    pieces.append(block[at + _HEADER.size : end])
                if pieces and place in (_WHOLE, _LAST):
                    yield b"".join(pieces)
                    pieces = []
                at = end
            block, offset, at = following, offset + _BLOCK, 0
    if torn or pieces:
        reading.note(path, "it ends in the middle of a record, which is left out")
