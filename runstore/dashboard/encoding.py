"""Requests from JSON, and answers into it."""

import json
import math
from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import Any, TypeVar

import msgspec
import numpy as np
import polars as pl

from runstore.errors import InvalidError

T = TypeVar("T")


def decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidError(f"the request is malformed: {error}") from None


def encode(answer: Any) -> bytes:
    """Frames become lists of rows, and times milliseconds since 1970.

    NaN and the infinities become text. In a NumPy array, which is for drawing, they become null.
    """
    return msgspec.json.encode(_plain(answer))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, pl.DataFrame):
        return _plain(value.to_dicts())
    if isinstance(value, datetime):
        return value.timestamp() * 1000
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(asdict(value))
    return value
