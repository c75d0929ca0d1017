"""As much of Thrift's compact protocol as Parquet's page headers and footer use.

A struct is a dict by field number. PyArrow reads these too, but shows no pages, and may end the
process over a footer that is damaged.
"""

from typing import Any

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 4, 5, 6, 8, 9, 12
_MAX_DEPTH = 16

Fields = dict[int, Any]


class Long(int):
    """An integer that is written as an i64. A plain int is written as an i32."""


def read(data: bytes, start: int) -> tuple[Fields, int]:
    """Decode the struct at `start`, and say where it ends. Raises ValueError if there is none."""
    reader = _Reader(data, start)
    return reader.value(_STRUCT, 0), reader.at


def write(value: Any) -> bytes:
    """Encode a struct, or a value inside one."""
    if isinstance(value, bool):  # a field's, which is in its type
        return b""
    if isinstance(value, int):
        return _varint(value << 1 ^ value >> 63)
    if isinstance(value, bytes):
        return _varint(len(value)) + value
    if isinstance(value, list):  # of 1 to 14 items
        return bytes([len(value) << 4 | _kind_of(value[0])]) + b"".join(map(write, value))
    out, last = b"", 0
    for number, item in sorted(value.items()):
        out, last = out + bytes([number - last << 4 | _kind_of(item)]) + write(item), number
    return out + b"\0"


def _kind_of(value: Any) -> int:
    if isinstance(value, bool):
        return _TRUE if value else _FALSE
    return {int: _I32, Long: _I64, bytes: _BINARY, list: _LIST, dict: _STRUCT}[type(value)]


def _varint(number: int) -> bytes:
    low, rest = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])


class _Reader:
    """Decodes values from `data`, and moves `at` past each."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self.at = data, start

    def value(self, kind: int, depth: int) -> Any:
        """Decode the next value, which has the Thrift type `kind`."""
        if kind in (_I16, _I32, _I64):
            number = self._varint()
            return number >> 1 ^ -(number & 1)
        if kind == _BINARY:
            return self._take(self._varint())
        if kind == _LIST and depth < _MAX_DEPTH:
            count, item = divmod(self._take(1)[0], 16)
            count = count if count < 15 else self._varint()
            return [self.value(item, depth + 1) for _ in range(count)]
        if kind == _STRUCT and depth < _MAX_DEPTH:
            fields, number = Fields(), 0
            while head := self._take(1)[0]:
                ahead, item = divmod(head, 16)
                number = number + ahead if ahead else self.value(_I16, depth)
                is_flag = item in (_TRUE, _FALSE)
                fields[number] = item == _TRUE if is_flag else self.value(item, depth + 1)
            return fields
        raise ValueError(f"no value of type {kind} can stand at {self.at}")

    def _take(self, count: int) -> bytes:
        if not 0 <= self.at <= len(self._data) - count:
            raise ValueError("the data end too soon")
        self.at += count
        return self._data[self.at - count : self.at]

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._take(1)[0]
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ValueError("a number is too long")
