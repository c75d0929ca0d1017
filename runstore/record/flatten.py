"""Sorting the argument of log() into numbers, other values, and what cannot be stored."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runstore.errors import Error, InvalidError, StorageError, UnsupportedError, type_name, warn
from runstore.values.scalars import PLAIN_NUMBERS, TENSORS, as_number, check_key, key_part

MAX_DEPTH = 32
MAX_KEYS = 100_000  # in one call

_QUICK_DEPTH = 4


def plain_numbers(values: dict[Any, Any], prefix: str, suffix: str) -> dict[str, Any] | None:
    """A quick way for nested dicts of numbers and 0-d tensors. It checks no key.

    None if there is anything else, or anything wrong, which is then for `Flattened` to name.
    """
    found: dict[str, Any] = {}
    try:
        return found if _gather(values, prefix, suffix, found, 1) == len(found) else None
    except Exception:
        return None


def _gather(
    values: dict[Any, Any], prefix: str, suffix: str, found: dict[str, Any], depth: int
) -> int:
    count = len(values)
    for name, value in values.items():
        kind = type(value)
        if kind in PLAIN_NUMBERS:
            found[prefix + name + suffix] = value
        elif kind in TENSORS and not value.ndim:
            found[prefix + name + suffix] = value.item()
        elif kind is dict and depth < _QUICK_DEPTH:
            count += _gather(value, prefix + name + "/", suffix, found, depth + 1) - 1
        else:
            raise TypeError
    return count


class _TooManyError(Exception):
    pass


class Flattened:
    def __init__(self, values: object, prefix: str, suffix: str) -> None:
        if not isinstance(values, Mapping):
            raise UnsupportedError(
                f"log() takes a dict, as in log({{'loss': 0.5}}), not {type_name(values)}"
            )
        self.numbers: dict[str, float] = {}
        self.others: list[tuple[str, Any]] = []  # and numbers whose key is already taken
        self._problems: list[tuple[str, str, Error]] = []
        self._suffix = suffix
        self._room = MAX_KEYS
        try:
            self._add(values, prefix, (id(values),))
        except _TooManyError:
            raise InvalidError(f"one log() call takes at most {MAX_KEYS:,} keys") from None

    @contextmanager
    def refusing(self, key: str, value: object) -> Iterator[None]:
        """Keep a failure to store one value for `report`, so that the others are logged."""
        try:
            yield
        except (InvalidError, UnsupportedError, StorageError) as error:
            self._refuse(key, value, error)

    def report(self, skipped: set[str] | None) -> None:
        """With `skipped`, the keys warned of so far, a value that cannot be stored only warns."""
        keys = set(self.numbers) if self.others else set()
        for key, _ in self.others:
            if key in keys:
                warn(f"one log() call gives the key {key!r} twice; both values are kept")
            keys.add(key)
        problems = []
        for key, message, error in self._problems:
            if skipped is None or isinstance(error, StorageError):
                problems.append((message, error))
            elif key not in skipped:
                skipped.add(key)
                warn(f"{message}. It is skipped.")
        if problems:
            more = [f"and {len(problems) - 5} more"] if len(problems) > 5 else []
            raise type(problems[0][1])("\n".join([message for message, _ in problems[:5]] + more))

    def _refuse(self, key: str, value: object, error: Error) -> None:
        shown = key if len(key) <= 100 else key[:100] + "..."
        self._problems.append((key, f"cannot log {shown!r} ({type_name(value)}): {error}", error))

    def _add(self, values: Mapping[Any, Any], prefix: str, parents: tuple[int, ...]) -> None:
        numbers = self.numbers
        self._room -= len(values)
        if self._room < 0:
            raise _TooManyError
        for name, value in values.items():
            key = None
            try:
                key = prefix + (name if type(name) is str and name.isascii() else key_part(name))
                kind = type(value)
                if kind is dict or (kind not in PLAIN_NUMBERS and isinstance(value, Mapping)):
                    if id(value) in parents or len(parents) >= MAX_DEPTH:
                        raise InvalidError(f"it holds itself, or nests over {MAX_DEPTH} deep")
                    self._add(value, key + "/", (*parents, id(value)))
                    continue
                if value is None:
                    continue
                key = check_key(key + self._suffix)
                number = value if kind is float else as_number(value)
                if number is None:
                    self.others.append((key, value))
                elif key in numbers:
                    self.others.append((key, number))
                else:
                    numbers[key] = number
            except (InvalidError, UnsupportedError) as error:
                self._refuse(prefix + repr(name) if key is None else key, value, error)
