"""Numbers, steps and keys, from whichever library made them."""

import enum
import math
import numbers
import operator
import os
import sys
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

from runstore.errors import InvalidError, UnsupportedError, as_refusal, type_name
from runstore.storage.log.frames import MAX_BODY

MAX_KEY = 1024  # characters
MAX_STEP = 2**63 - 1  # and its negative, which leaves one int64 that is below every step
MAX_EXACT = 2**53  # a float64 holds every integer up to here

# Immutable types that `struct` packs as a float64. NumPy's are added as they are met.
PLAIN_NUMBERS: set[type] = {float, bool}
WIDE_INTEGERS: set[type] = {int}  # likewise, but those past MAX_EXACT may be rounded
# The types of torch's and JAX's arrays, as they are met. With no axes, `item` is all they need.
TENSORS: set[type] = set()

_ATTOSECONDS = {unit: 1000**n for n, unit in enumerate(("as", "fs", "ps", "ns", "us", "ms", "s"))}
# NumPy's month and year are the averages of the Gregorian calendar.
_SECONDS = {"m": 60, "h": 3600, "D": 86_400, "W": 604_800, "M": 2_629_746, "Y": 31_556_952}
_ATTOSECONDS |= {unit: seconds * 10**18 for unit, seconds in _SECONDS.items()}


def item_of(value: Any) -> Any:
    """The Python scalar in a one-element array or tensor. Anything else comes back as it is."""
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and all(n == 1 for n in shape) and hasattr(value, "item"):
        if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(value):
            return math.nan  # item() would give the 0 that lies under the mask
        if getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M"):
            return value  # item() would turn dates and durations into bare integers
        try:
            return value.item()
        except Exception as error:  # a meta tensor, or an array that JAX is tracing
            raise UnsupportedError(f"its value cannot be read: {error}") from error
    return value


def in_seconds(value: Any) -> Any:
    """A duration as seconds, or an array of them as lists. NaT is NaN, and all else is None."""
    if (pandas := sys.modules.get("pandas")) and value is getattr(pandas, "NaT", math.nan):
        return math.nan
    if isinstance(value, timedelta):
        if not hasattr(value, "to_timedelta64"):
            return value.total_seconds()
        value = value.to_timedelta64()  # which keeps pandas' nanoseconds
    if getattr(getattr(value, "dtype", None), "kind", "") != "m":
        return None
    numpy = sys.modules["numpy"]
    if (array := numpy.asarray(value)).ndim:
        return [in_seconds(item) for item in array]
    if numpy.isnat(array):
        return math.nan
    unit, multiple = numpy.datetime_data(array.dtype)
    if unit not in _ATTOSECONDS:
        raise InvalidError("a duration needs a unit, as in np.timedelta64(90, 's')")
    return int(array.astype(numpy.int64)) * multiple * _ATTOSECONDS[unit] / 10**18


def as_number(value: Any) -> float | None:
    """`value` as a float64, or None if it is not one real number. A duration is its seconds."""
    try:
        is_known = type(value) in PLAIN_NUMBERS or type(value) in WIDE_INTEGERS
        real = value if is_known else _as_real(value)
        return None if real is None else float(real)
    except OverflowError:
        raise InvalidError("it is too large for a float64") from None
    except Exception as error:
        raise as_refusal(error)  # noqa: B904 - it has its cause


def _as_real(value: Any) -> Any:
    kind, numpy = type(value), sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "fiub":
        is_wide = value.dtype.kind in "iu" and value.dtype.itemsize > 4
        (WIDE_INTEGERS if is_wide else PLAIN_NUMBERS).add(kind)
        return value
    if kind.__name__ in ("Tensor", "Parameter", "ArrayImpl"):
        if kind.__module__.startswith(("torch", "jaxlib")):
            TENSORS.add(kind)
    value = item_of(value)
    if type(value) is float:
        return value
    shape = getattr(value, "shape", ())
    if isinstance(shape, tuple) and any(n != 1 for n in shape):
        return None
    if (seconds := in_seconds(value)) is not None:
        while isinstance(seconds, list):
            (seconds,) = seconds
        return seconds
    is_complex = isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)
    is_number = isinstance(value, numbers.Number) and hasattr(value, "__float__")
    return value if is_number and not is_complex else None


def rounded_integer(value: Any, number: float) -> int | None:
    """The integer in `value`, if `number`, which `as_number` made of it, is not equal to it."""
    whole = item_of(value)
    return whole if isinstance(whole, int) and whole != number else None


def check_event_size(size: int, what: str) -> None:
    """Refuse what takes `size` bytes or more, if one event cannot hold that."""
    if size > MAX_BODY:
        raise InvalidError(
            f"{what} takes {size} bytes or more, over the limit of {MAX_BODY} for one event: "
            "keep large data in a file, and store it with run.save()"
        )


def as_step(step: Any, what: str = "step") -> int:
    """Convert a whole number of any library to an int that fits in 64 bits, or raise."""
    value = item_of(step)
    if isinstance(value, float):
        if not value.is_integer():
            raise InvalidError(f"{what} must be a whole number, not {value}")
        value = int(value)
    is_whole = isinstance(value, numbers.Integral) and hasattr(value, "__index__")  # no duration
    if isinstance(value, bool) or not is_whole:
        raise UnsupportedError(f"{what} must be a whole number, not {type_name(step)}: {step!r}")
    whole = operator.index(value)
    if abs(whole) > MAX_STEP:
        raise InvalidError(f"{what} is out of range: it must fit in a signed 64-bit integer")
    return whole


def as_count(value: Any, what: str, least: int = 1) -> int:
    """Convert a whole number to an int, and refuse one below `least`."""
    if (count := as_step(value, what)) < least:
        raise InvalidError(f"{what} must be at least {least}, not {count}")
    return count


def as_positive(value: Any, what: str) -> float:
    """Convert a finite number above 0 to a float, or raise."""
    if (number := as_number(value)) is None or not 0 < number < math.inf:
        raise InvalidError(f"{what} must be a positive number, not {value!r}")
    return number


def as_text(text: str) -> str:
    """A plain `str` that UTF-8 can hold: lone surrogates are spelled out."""
    return str.encode(text, errors="backslashreplace").decode()


def checked_text(value: object, what: str) -> str:
    """Convert a `str` as `as_text` does, and refuse any other type."""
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
    """Convert a user's path to an absolute one, so that a later chdir does not move it."""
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
    """Return the key, or raise if it is empty or too long."""
    if not 0 < len(key) <= MAX_KEY:
        raise InvalidError(f"a key has 1 to {MAX_KEY} characters, not {len(key)}")
    return key
