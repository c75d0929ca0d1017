"""Sorting the argument of log() into numbers, other values, and what cannot be stored."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runstore.errors import (
    Error,
    InvalidError,
    StorageError,
    UnsupportedError,
    as_refusal,
    first_lines,
    type_name,
    warn_once,
)
from runstore.values.scalars import (
    MAX_EXACT,
    PLAIN_NUMBERS,
    TENSORS,
    WIDE_INTEGERS,
    as_number,
    check_key,
    key_part,
    rounded_integer,
)

MAX_DEPTH = 32
MAX_KEYS = 100_000  # in one call

_QUICK_DEPTH = 4


def plain_numbers(values: dict[Any, Any], prefix: str, suffix: str) -> dict[str, Any] | None:
    """Flatten nested dicts of numbers and 0-d tensors quickly. It checks no key.

    Returns None if there is anything else, or anything wrong, which `Flattened` will then name.
    """
    flat: dict[str, Any] = {}
    try:
        return flat if _gather(values, prefix, suffix, flat, 1) == len(flat) else None
    except Exception:
        return None


def _gather(
    values: dict[Any, Any], prefix: str, suffix: str, flat: dict[str, Any], depth: int
) -> int:
    count = len(values)
    for name, value in values.items():
        kind = type(value)
        if kind in PLAIN_NUMBERS:
            flat[prefix + name + suffix] = value
        elif kind in TENSORS and not value.ndim:
            flat[prefix + name + suffix] = number = value.item()
            if type(number) is int and abs(number) > MAX_EXACT:
                raise ValueError
        elif kind in WIDE_INTEGERS and abs(int(value)) <= MAX_EXACT:
            flat[prefix + name + suffix] = value
        elif kind is dict and depth < _QUICK_DEPTH:
            count += _gather(value, prefix + name + "/", suffix, flat, depth + 1) - 1
        else:
            raise TypeError
    return count


class _TooManyError(Exception):
    """One call has more than `MAX_KEYS` keys."""


class Flattened:
    """The values of one log() call by their keys, and what was wrong with any of them."""

    def __init__(self, values: object, prefix: str, suffix: str) -> None:
        if not isinstance(values, Mapping):
            raise UnsupportedError(
                f"log() takes a dict, as in log({{'loss': 0.5}}), not {type_name(values)}"
            )
        self.numbers: dict[str, float] = {}
        self.others: list[tuple[str, Any]] = []  # and numbers whose key is already taken
        self._problems: list[tuple[str, str, Error]] = []
        self._rounded: dict[str, int] = {}
        self._suffix = suffix
        self._room = MAX_KEYS
        try:
            self._add(values, prefix, (id(values),))
        except _TooManyError:
            raise InvalidError(f"one log() call takes at most {MAX_KEYS:,} keys") from None
        except Exception as error:  # a mapping that cannot list all its keys
            self._refuse(prefix + "...", values, error)

    @contextmanager
    def refusing(self, key: str, value: object) -> Iterator[None]:
        """Keep a failure to store one value for `report`, so that the others are logged."""
        try:
            yield
        except Exception as error:
            self._refuse(key, value, error)

    def report(self, skipped: set[str] | None, changed: set[str]) -> None:
        """Warn of what was changed, and raise for what was not stored.

        The sets hold what has been warned of so far. With `skipped`, a value that cannot be stored
        only warns.
        """
        for key, whole in self._rounded.items():
            warn_once(
                changed,
                f"{key!r} is stored as {float(whole):.0f}, not {whole}: a metric is a float64, "
                "which rounds integers past 2**53. Log it as text to keep every digit.",
                topic=key,
            )
        keys = set(self.numbers) if self.others else set()
        for key, _ in self.others:
            if key in keys:
                warn_once(
                    changed, f"one log() call gives the key {key!r} twice; both values are kept"
                )
            keys.add(key)
        problems = []
        for key, message, error in self._problems:
            if skipped is None or isinstance(error, StorageError):
                problems.append((message, error))
            else:
                warn_once(skipped, f"{message}. It is skipped.", topic=key)
        if problems:
            first, lines = problems[0][1], [message for message, _ in problems]
            raise type(first)("\n".join(first_lines(lines, 5))) from first.__cause__

    def _refuse(self, key: str, value: object, raised: Exception) -> None:
        error = as_refusal(raised)
        shown = key if len(key) <= 100 else key[:100] + "..."
        self._problems.append((key, f"cannot log {shown!r} ({type_name(value)}): {error}", error))

    def _add(self, values: Mapping[Any, Any], prefix: str, parents: tuple[int, ...]) -> None:
        numbers = self.numbers
        self._room -= len(values)
        if self._room < 0:
            raise _TooManyError
        for name in values.keys():  # noqa: SIM118 - iterating over a TensorDict gives its rows
            key, value = None, values
            try:
                key = prefix + (name if type(name) is str and name.isascii() else key_part(name))
                kind = type(value := values[name])
                is_plain = kind in PLAIN_NUMBERS or kind is int
                if kind is dict or (not is_plain and isinstance(value, Mapping)):
                    if id(value) in parents or len(parents) >= MAX_DEPTH:
                        raise InvalidError(f"it holds itself, or nests over {MAX_DEPTH} deep")
                    self._add(value, key + "/", (*parents, id(value)))
                    continue
                if value is None:
                    continue
                key = check_key(key + self._suffix)
                number: Any = value if kind is float else as_number(value)
                if kind is not float and number and abs(number) >= MAX_EXACT:
                    if whole := rounded_integer(value, number):
                        self._rounded[key] = whole
                if number is None:
                    self.others.append((key, value))
                elif key in numbers:
                    self.others.append((key, number))
                else:
                    numbers[key] = number
            except _TooManyError:
                raise
            except Exception as error:
                self._refuse(prefix + reprlib.repr(name) if key is None else key, value, error)
