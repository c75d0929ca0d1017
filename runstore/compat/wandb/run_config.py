"""wandb.config."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from runstore.compat.link import Link
from runstore.compat.unsupported import warn_once
from runstore.errors import NoAttributeError, StateError
from runstore.values.config.plain import plain_config

_NOT_IN_WANDB = ("clear", "pop", "popitem", "setdefault", "values")  # methods of any other mapping


class Config(MutableMapping[str, Any]):
    """A run's config, by key or by attribute. Changes are recorded, and need no permission.

    The script reads its API keys back from it, though the store does not get them.
    """

    _items: dict[str, Any]
    _link: Link | None
    _locked: set[str]  # a sweep's parameters, which the script's own values do not replace

    def __init__(self, items: dict[str, Any] | None = None, link: Link | None = None) -> None:
        vars(self).update(_items=dict(items or {}), _link=link, _locked=set())

    def update(self, d: Any = None, allow_val_change: Any = None, **more: Any) -> None:  # type: ignore[override]
        """Add the fields of a dict, a Namespace, absl's flags or a similar object."""
        changes = ({} if d is None else readable(d)) | readable(more)
        changes = {key.strip("-"): value for key, value in changes.items()}  # as docopt gives them
        for key in self._locked.intersection(changes):
            if changes.pop(key) != self._items[key]:
                warn_once(f"wandb.config[{key!r}] keeps the value that the sweep has chosen")
        if self._link:
            self._link.configure(changes)
        self._items.update(changes)

    def setdefaults(self, d: Any) -> None:
        """Add the keys that it lacks."""
        self.update({key: value for key, value in readable(d).items() if key not in self})

    def as_dict(self) -> dict[str, Any]:
        """Return a copy as a dict."""
        return dict(self._items)

    _as_dict = as_dict

    def persist(self) -> None:
        """Record what was changed in place."""
        self.update(self._items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __getattribute__(self, key: str) -> Any:
        if key in _NOT_IN_WANDB and key in self._items:
            return self._items[key]
        return super().__getattribute__(key)

    def __getattr__(self, key: str) -> Any:
        if key not in self._items:
            raise NoAttributeError(f"wandb.config has no {key!r}")
        return self._items[key]

    def __delitem__(self, key: str) -> None:
        raise StateError("nothing can be removed from a config: set it to None")

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self._items,)  # a copy, or one in a checkpoint, is cut off from the run


def readable(config: Any) -> dict[str, Any]:
    """Convert a config to what the script reads back from it.

    That is the plain config, except for what W&B leaves alone and the store cannot hold: ranges,
    sets, complex numbers, huge integers, and inner keys that are numbers.
    """
    given = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    return {key: _as_given(given.get(key), plain) for key, plain in plain_config(config).items()}


def _as_given(given: Any, plain: Any) -> Any:
    if isinstance(given, dict) and isinstance(plain, dict) and len(given) == len(plain):
        keys = map(_as_given, given, plain)
        return dict(zip(keys, map(_as_given, given.values(), plain.values()), strict=True))
    if isinstance(given, list | tuple) and isinstance(plain, list):
        return list(map(_as_given, given, plain))
    if isinstance(given, range):
        return list(given)
    return given if type(given) in (bool, int, float, complex, set, frozenset) else plain
