"""Just enough of Protocol Buffers' encoding to read messages by their field numbers."""

import struct
from typing import Any, cast

_VARINT, _LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """A parsed message. A field that is absent reads as zero or empty."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[Any]] = {}  # a varint as an int, and all else as bytes
        at, size = 0, len(data)
        value: int | bytes
        while at < size:
            tag, at = _varint(data, at)
            if (kind := tag & 7) == _VARINT:
                value, at = _varint(data, at)
            else:
                length, at = _varint(data, at) if kind == _LENGTH else (_FIXED_SIZES[kind], at)
                value, at = data[at : at + length], at + length
            self.fields.setdefault(tag >> 3, []).append(value)
        if at != size:
            raise ValueError("a message is cut short")

    def __contains__(self, number: int) -> bool:
        return number in self.fields

    def raw(self, number: int) -> bytes:
        """A field's bytes."""
        return cast(bytes, self.fields.get(number, [b""])[-1])

    def text(self, number: int) -> str:
        """A string field."""
        return as_text(self.raw(number))

    def texts(self, number: int) -> list[str]:
        """A repeated string field."""
        return list(map(as_text, self.fields.get(number, ())))

    def integer(self, number: int) -> int:
        """A varint field, as a signed 64-bit integer."""
        return _signed(self.fields.get(number, [0])[-1])

    def double(self, number: int) -> float:
        """A float64 field."""
        return float(struct.unpack("<d", self.raw(number) or bytes(8))[0])

    def message(self, number: int) -> "Message":
        """A nested message."""
        return Message(self.raw(number))

    def messages(self, number: int) -> list["Message"]:
        """A repeated nested message."""
        return list(map(Message, self.fields.get(number, ())))

    def packed(self, number: int) -> bytes:
        """The bytes of a repeated field of fixed width."""
        return b"".join(self.fields.get(number, ()))

    def integers(self, number: int) -> list[int]:
        """A repeated varint field, packed or not."""
        values = []
        for entry in self.fields.get(number, ()):
            if isinstance(entry, int):
                values.append(entry)
                continue
            at = 0
            while at < len(entry):
                value, at = _varint(entry, at)
                values.append(value)
        return list(map(_signed, values))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = data[at]
    if value < 0x80:
        return value, at + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        at += 1
        value |= (data[at] & 0x7F) << shift
        if data[at] < 0x80:
            return value & (1 << 64) - 1, at + 1
    raise ValueError("a number is too long")


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def as_text(data: bytes) -> str:
    """Decode UTF-8, and spell out the bytes that are not."""
    return data.decode(errors="backslashreplace")
