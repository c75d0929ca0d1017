"""Any config object as plain data that reads the same in every process."""

import argparse
import dataclasses
import enum
import math
import os
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

from runstore.errors import (
    InvalidError,
    UnsupportedError,
    as_refusal,
    converting,
    first_lines,
    type_name,
    warn,
)
from runstore.storage.log.frames import MAX_BODY
from runstore.values.scalars import as_path, as_text, check_event_size, in_seconds, item_of

MAX_DEPTH = 32
_MAX_ELEMENTS = 1000  # of an array that is spelled out
_NO_ENTRY = object()
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@converting()
def plain_config(config: object, *, one_event: bool = False) -> dict[str, Any]:
    """Convert a config to a dict of None, bool, int, float, str, lists and dicts.

    An entry that raises when it is read becomes the name of the error, with a warning. With
    `one_event`, a config is refused as soon as it is seen to be too large for an event.
    """
    if isinstance(config, argparse.ArgumentParser):
        raise UnsupportedError("config must be the result of parse_args(), not the parser")
    if isinstance(config, str | os.PathLike):
        from runstore.values.config import config_files

        config = config_files.read(as_path(config))
    fields = _fields(config)
    if fields is None and hasattr(config, "__dict__"):
        fields = _attributes(config)
    if fields is None:
        raise UnsupportedError(
            f"config must be a dict, a file or an object with fields, not {type_name(config)}"
        )
    walk = _Walk(one_event)
    values = walk.entries(fields, (id(config),), "")
    if errors := walk.errors:
        warn(f"the config holds an error's name in place of {'; '.join(first_lines(errors, 5))}")
    return values


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A copy of `old` with `new` merged in. Nested dicts merge key by key."""
    result = dict(old)
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            value = merged(old[key], value)
        result[key] = value
    return result


def news(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The part of `new` that `old` does not have already."""
    result = {}
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            if inner := news(old[key], value):
                result[key] = inner
        elif key not in old or repr(old[key]) != repr(value):
            result[key] = value
    return result


def leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The dotted keys of `old` that have another value once `new` is merged in."""
    after = dict(leaves(merged(old, new)))
    return [
        key
        for key, value in leaves(old)
        # By repr too, because NaN is not equal to itself.
        if key not in after or (after[key] != value and repr(after[key]) != repr(value))
    ]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return _Lazy([f.name for f in dataclasses.fields(value)], partial(_attribute, value))
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return _Lazy([each.name for each in attributes], partial(_attribute, value))
    if callable(getattr(type(value), "flags_by_module_dict", None)):
        return _flags(value)
    for method in ("_asdict", "model_dump", "to_dict"):
        if callable(getattr(type(value), method, None)):
            fields = getattr(value, method)()
            return fields if isinstance(fields, Mapping) else None
    return None


def _flags(values: Any) -> dict[str, Any]:
    """absl's flags, without those that absl itself defines."""
    if not values.is_parsed():
        raise InvalidError("the flags are not parsed yet: call init() inside absl.app.run's main")
    by_module = values.flags_by_module_dict()
    absl = {id(f) for name in by_module if name.split(".")[0] == "absl" for f in by_module[name]}
    own = (values[name] for name in sorted(values) if id(values[name]) not in absl)
    # absl's help flags and ml_collections' overrides are registered under the script's name.
    plumbing = ("absl.app", "ml_collections.config_flags.config_flags._ConfigField")
    return {flag.name: flag.value for flag in own if not type_name(flag).startswith(plumbing)}


def _attributes(config: object) -> Mapping[str, Any]:
    """The public data of an object, including what its class declares."""

    def fetch(name: str) -> Any:
        value = _attribute(config, name)
        return _NO_ENTRY if isinstance(value, types.MethodType) else value

    return _Lazy([name for name in dir(config) if not name.startswith("_")], fetch)


def _attribute(owner: object, name: str) -> Any:
    """Read an attribute, or None for a field that was never set."""
    is_property = isinstance(getattr(type(owner), name, None), property)
    return getattr(owner, name) if is_property else getattr(owner, name, None)


class _Lazy(Mapping[Any, Any]):
    """Values that are fetched one by one, since each may fail on its own."""

    def __init__(self, keys: Sequence[Any], fetch: Callable[[Any], Any]) -> None:
        self._keys, self._fetch = keys, fetch

    def __getitem__(self, key: Any) -> Any:
        return self._fetch(key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class _Walk:
    """One conversion of a config. `parents` are the ids of what holds a value."""

    def __init__(self, one_event: bool) -> None:
        self.errors: list[str] = []
        self._one_event = one_event
        self._size = 0  # bytes that it will take at least
        self._is_over_limit = False  # which refuses the whole config, and not one entry

    def entries(
        self, fields: Mapping[Any, Any], parents: tuple[int, ...], path: str
    ) -> dict[str, Any]:
        """Convert each field. One that raises becomes its error's name, and is noted."""
        self._count(len(fields))
        result = {}
        for key in fields:
            name = f"<{type(key).__name__}>"
            try:
                name = str(self._plain(key, parents, path))
                if (value := fields[key]) is _NO_ENTRY:
                    continue
                value = self._plain(value, parents, f"{path}{name}.")
            except Exception as error:  # such as an interpolation that does not resolve
                if self._is_over_limit:
                    raise
                reason = str(as_refusal(error)).partition("\n")[0]
                self.errors.append(f"{path + name!r} ({reason})")
                value = f"<{type(error).__name__}>"
            while name in result:  # 1 and "1"
                name += "'"
            result[name] = value
        return result

    def _count(self, size: int) -> None:
        self._size += size
        if self._one_event and self._size > MAX_BODY:
            self._is_over_limit = True
            check_event_size(self._size, "the config")

    def _plain(self, value: Any, parents: tuple[int, ...], path: str) -> Any:
        if isinstance(value, enum.Enum):
            return as_text(value.value) if isinstance(value.value, str) else value.name
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str | bytes | bytearray):
            self._count(len(value))
            if isinstance(value, str):
                return as_text(value)
            return value.decode(errors="backslashreplace")
        if isinstance(value, int):
            return int(value) if -(2**63) <= value < 2**64 else str(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, os.PathLike):
            return as_text(os.fsdecode(value))
        if id(value) in parents:
            return "<cycle>"
        if len(parents) > MAX_DEPTH:
            self._is_over_limit = True
            raise InvalidError(f"config is nested more than {MAX_DEPTH} levels deep")
        return self._of_object(value, (*parents, id(value)), path)

    def _of_object(self, value: Any, parents: tuple[int, ...], path: str) -> Any:
        if (fields := _fields(value)) is not None:
            return self.entries(fields, parents, path)
        if isinstance(value, Set):
            items = self._items(list(value), parents, path)
            numeric = all(isinstance(item, int | float) for item in items)
            return sorted(items) if numeric else sorted(items, key=str)
        if isinstance(value, Sequence) and not isinstance(value, range):
            return self._items(value, parents, path)
        is_array = isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "tolist")
        if is_array and math.prod(value.shape) > _MAX_ELEMENTS:
            return f"<{value.dtype} array of shape {tuple(value.shape)}>"
        if (seconds := in_seconds(value)) is not None:
            return seconds
        if is_array:
            content = value.tolist() if value.shape else item_of(value)
            if type(content) is not type(value):
                return self._plain(content, parents, path)
        kind: Any = type(value)
        has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
        if has_no_text and not callable(value):
            own = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
            # Only a bag of settings: a data set or a loader could hold anything, at any size.
            if own and all(isinstance(v, bool | int | float | str | None) for v in own.values()):
                return self.entries(own, parents, path)
        return self._describe(value, parents, path)

    def _items(self, items: Sequence[Any], parents: tuple[int, ...], path: str) -> list[Any]:
        by_index = _Lazy(range(len(items)), items.__getitem__)
        return list(self.entries(by_index, parents, path).values())

    def _describe(self, value: Any, parents: tuple[int, ...], path: str) -> str:
        if isinstance(value, partial):
            given = [repr(argument) for argument in self._items(value.args, parents, path)]
            given += [f"{k}={v!r}" for k, v in self.entries(value.keywords, parents, path).items()]
            return f"{self._describe(value.func, parents, path)}({', '.join(given)})"
        if callable(value) and isinstance(name := getattr(value, "__qualname__", None), str):
            module = getattr(value, "__module__", None)
            return name if module in (None, "builtins") else f"{module}.{name}"
        return as_text(_ADDRESS.sub("", str(value)))
