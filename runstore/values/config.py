"""Any config object as plain data that reads the same in every process."""

import argparse
import dataclasses
import enum
import functools
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from runstore.errors import InvalidError, UnsupportedError, type_name
from runstore.values.scalars import as_path, as_text, item_of

MAX_DEPTH = 32
_MAX_ELEMENTS = 1000  # of an array that is spelled out
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def plain_config(config: object) -> dict[str, Any]:
    """A dict of None, bool, int, float, str, lists and dicts."""
    if isinstance(config, argparse.ArgumentParser):
        raise UnsupportedError("config must be the result of parse_args(), not the parser")
    if isinstance(config, str | os.PathLike):
        from runstore.values import config_files

        config = config_files.read(as_path(config))
    fields = _fields(config)
    if fields is None and hasattr(config, "__dict__"):
        fields = _attributes(config)
    if fields is None:
        raise UnsupportedError(
            f"config must be a dict, a file or an object with fields, not {type_name(config)}"
        )
    return _plain_dict(fields, (id(config),))


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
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
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return {each.name: getattr(value, each.name, None) for each in attributes}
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
    theirs = {id(f) for name in by_module if name.split(".")[0] == "absl" for f in by_module[name]}
    flags = (values[name] for name in sorted(values))
    own = (flag for flag in flags if id(flag) not in theirs)
    # absl's help flags and ml_collections' overrides are registered under the script's name.
    plumbing = ("absl.app", "ml_collections.config_flags.config_flags._ConfigField")
    return {flag.name: flag.value for flag in own if not type_name(flag).startswith(plumbing)}


def _attributes(config: object) -> dict[str, Any]:
    """The public data of an object, including what its class declares."""
    names = (name for name in dir(config) if not name.startswith("_"))
    found = ((name, getattr(config, name, None)) for name in names)
    return {name: value for name, value in found if not isinstance(value, types.MethodType)}


def _plain_dict(fields: Mapping[Any, Any], parents: tuple[int, ...]) -> dict[str, Any]:
    result = {}
    for key in fields:
        try:
            value = fields[key]
        except Exception as error:  # such as an interpolation that does not resolve
            value = f"<{type(error).__name__}>"
        name = str(_plain(key, parents))
        while name in result:  # 1 and "1"
            name += "'"
        result[name] = _plain(value, parents)
    return result


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return as_text(value.value) if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else str(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, os.PathLike):
        return as_text(os.fsdecode(value))
    if id(value) in parents:
        return "<cycle>"
    if len(parents) > MAX_DEPTH:
        raise InvalidError(f"config is nested more than {MAX_DEPTH} levels deep")
    parents = (*parents, id(value))
    if (fields := _fields(value)) is not None:
        return _plain_dict(fields, parents)
    if isinstance(value, Set):
        items = [_plain(item, parents) for item in value]
        numeric = all(isinstance(item, int | float) for item in items)
        return sorted(items) if numeric else sorted(items, key=str)
    if isinstance(value, Sequence) and not isinstance(value, range):
        return list(_plain_dict(_Indexed(value), parents).values())
    if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "tolist"):
        if functools.reduce(int.__mul__, value.shape, 1) > _MAX_ELEMENTS:
            return f"<{value.dtype} array of shape {tuple(value.shape)}>"
        content = value.tolist() if value.shape else item_of(value)
        if type(content) is not type(value):
            return _plain(content, parents)
    kind: Any = type(value)
    has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    if has_no_text and not callable(value):
        fields = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
        # Only a bag of settings: a data set or a loader could hold anything, at any size.
        if fields and all(isinstance(v, bool | int | float | str | None) for v in fields.values()):
            return _plain_dict(fields, parents)
    return _describe(value, parents)


class _Indexed(Mapping[int, Any]):
    """A sequence whose items are fetched one by one, since each may fail on its own."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self._items)


def _describe(value: Any, parents: tuple[int, ...]) -> str:
    if isinstance(value, functools.partial):
        arguments = [repr(_plain(argument, parents)) for argument in value.args]
        arguments += [f"{k}={_plain(v, parents)!r}" for k, v in value.keywords.items()]
        return f"{_describe(value.func, parents)}({', '.join(arguments)})"
    if callable(value) and isinstance(name := getattr(value, "__qualname__", None), str):
        module = getattr(value, "__module__", None)
        return name if module in (None, "builtins") else f"{module}.{name}"
    try:
        return as_text(_ADDRESS.sub("", str(value)))
    except Exception:
        return f"<{type_name(value)}>"
