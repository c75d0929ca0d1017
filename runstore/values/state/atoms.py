"""Small values that MessagePack has no form for, each as a kind and bytes."""

import os
import struct
import sys
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

from runstore.values.state import tensors

_COMPLEX = struct.Struct("<dd")


def _words(*numbers: int) -> bytes:
    return " ".join(map(hex, numbers)).encode()  # hex has no limit on its digits


def _numbers(data: bytes) -> list[int]:
    return [int(word, 16) for word in data.split()]


_ENCODERS: dict[type, tuple[str, Callable[[Any], bytes]]] = {
    int: ("int", _words),
    str: ("str", lambda text: text.encode(errors="surrogatepass")),
    bytes: ("bytes", bytes),
    bytearray: ("bytearray", bytes),
    complex: ("complex", lambda z: _COMPLEX.pack(z.real, z.imag)),
    range: ("range", lambda r: _words(r.start, r.stop, r.step)),
    Fraction: ("fraction", lambda f: _words(f.numerator, f.denominator)),
    Decimal: ("decimal", lambda d: str(d).encode()),
    date: ("date", lambda d: d.isoformat().encode()),
    datetime: ("datetime", lambda d: d.isoformat().encode()),
    timedelta: ("timedelta", lambda t: _words(t.days, t.seconds, t.microseconds)),
}

DECODERS: dict[str, Callable[[bytes], Any]] = {
    "int": lambda data: int(data, 16),
    "str": lambda data: data.decode(errors="surrogatepass"),
    "bytes": bytes,
    "bytearray": bytearray,
    "complex": lambda data: complex(*_COMPLEX.unpack(data)),
    "range": lambda data: range(*_numbers(data)),
    "fraction": lambda data: Fraction(*_numbers(data)),
    "decimal": lambda data: Decimal(data.decode()),
    "date": lambda data: date.fromisoformat(data.decode()),
    "datetime": lambda data: datetime.fromisoformat(data.decode()),
    "timedelta": lambda data: timedelta(*_numbers(data)),
    "path": lambda data: Path(os.fsdecode(data)),
    "torch.dtype": lambda data: tensors.torch_dtype(data.decode()),
    "torch.device": lambda data: tensors.import_torch().device(data.decode()),
    "torch.Size": lambda data: tensors.import_torch().Size(_numbers(data)),
}


def encode(value: Any) -> tuple[str, bytes] | None:
    """The kind and the bytes of a value, or None if it is no atom."""
    if type(value) in _ENCODERS:
        kind, to_bytes = _ENCODERS[type(value)]
        return kind, to_bytes(value)
    if isinstance(value, PurePath):
        return "path", os.fsencode(value)
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.dtype):
            return "torch.dtype", tensors.torch_dtype_name(value).encode()
        if isinstance(value, torch.device):
            return "torch.device", str(value).encode()
        if isinstance(value, torch.Size):
            return "torch.Size", _words(*value)
    return None
