"""Numbers, steps and keys, from whichever library made them."""

import enum
import math
import numbers
import operator
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError, UnsupportedError, type_name

MAX_KEY = 1024  # characters
MAX_STEP = 2**63 - 1  # and its negative, which leaves one int64 that is below every step

# Immutable types that `struct` packs as a float64. NumPy's are added as they are met.
PLAIN_NUMBERS: set[type] = {float, int, bool}
# The types of torch's and JAX's arrays, as they are met. With no axes, `item` is all they need.
TENSORS: set[type] = set()


def item_of(value: Any) -> Any:
    """The Python scalar in a one-element array or tensor. Anything else comes back as it is."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and all(n == 1 for n in shape) and hasattr(value, "item"):
        if getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
            return value  # item() would turn dates and durations into bare integers
        if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(value):
            return math.nan  # item() would give the 0 that lies under the mask
        try:
            return value.item()
        except Exception as error:  # a meta tensor, or an array that JAX is tracing
            raise UnsupportedError(f"its value cannot be read: {error}") from error
    return value


def as_number(value: Any) -> float | None:
    """`value` as a float64, or None if it is not one real number."""
    if type(value) not in PLAIN_NUMBERS:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "fiub":
            PLAIN_NUMBERS.add(type(value))
        else:
            if type(value).__name__ in ("Tensor", "Parameter", "ArrayImpl"):
                if type(value).__module__.startswith(("torch", "jaxlib")):
                    TENSORS.add(type(value))
            value = item_of(value)
            is_complex = isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)
            if is_complex or not (
                isinstance(value, numbers.Number) and hasattr(value, "__float__")
            ):
                return None
    try:
        return float(value)
    except OverflowError:
        raise InvalidError("it is too large for a float64") from None


def as_step(step: Any, what: str = "step") -> int:
    value = item_of(step)
    if isinstance(value, float):
        if not value.is_integer():
            raise InvalidError(f"{what} must be a whole number, not {value}")
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UnsupportedError(f"{what} must be a whole number, not {type_name(step)}: {step!r}")
    whole = operator.index(value)
    if abs(whole) > MAX_STEP:
        raise InvalidError(f"{what} is out of range: it must fit in a signed 64-bit integer")
    return whole


def as_count(value: Any, what: str, least: int = 1) -> int:
    if (count := as_step(value, what)) < least:
        raise InvalidError(f"{what} must be at least {least}, not {count}")
    return count


def as_positive(value: Any, what: str) -> float:
    if (number := as_number(value)) is None or not 0 < number < math.inf:
        raise InvalidError(f"{what} must be a positive number, not {value!r}")
    return number


def as_text(text: str) -> str:
    """A plain `str` that UTF-8 can hold: lone surrogates are spelled out."""
    return str.encode(text, errors="backslashreplace").decode()


def checked_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UnsupportedError(f"{what} must be text, not {type_name(value)}: {value!r}")
    return as_text(value)


def checked_texts(values: object, what: str) -> list[str] | None:
    """One text or several as a list. None stays None."""
    if values is None:
        return None
    if isinstance(values, str):
        return [as_text(values)]
    if not isinstance(values, Iterable):
        raise UnsupportedError(f"{what} must be text or a list of it, not {type_name(values)}")
    texts = [checked_text(value, f"each of {what}") for value in values]
    return list(dict.fromkeys(sorted(texts) if isinstance(values, set | frozenset) else texts))


def as_path(path: object) -> Path:
    """Absolute, so that a later chdir does not move it."""
    if not isinstance(path, str | os.PathLike):
        raise UnsupportedError(f"a path is text or a Path, not {type_name(path)}")
    if "\0" in (text := os.fsdecode(path)):
        raise InvalidError(f"invalid path {text!r}")
    return Path(os.path.abspath(os.path.expanduser(text)))


def key_part(name: object) -> str:
    """One dict key as text. Numbers and enums serve too, as in `{"acc": {0: 0.9}}`."""
    name = item_of(name)
    if isinstance(name, str):
        return as_text(name)
    if isinstance(name, enum.Enum):
        return name.name
    if isinstance(name, int | float):
        return str(name)
    raise UnsupportedError(f"a key is text or a number, not {type_name(name)}")


def check_key(key: str) -> str:
    if not 0 < len(key) <= MAX_KEY:
        raise InvalidError(f"a key has 1 to {MAX_KEY} characters, not {len(key)}")
    return key
