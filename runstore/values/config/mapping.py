"""The dict that users see a config as."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from runstore.errors import NoAttributeError, StateError, not_found
from runstore.values.config.plain import plain_config

Listener = Callable[[dict[str, Any]], None]


class Config(dict[str, Any]):
    """A run's config: a dict that also reads by attribute, as in `config.optimizer.lr`.

    On an open run, assignment and `update` are recorded. Nested dicts merge key by key, and
    nothing can be removed. Changing a list in place is not recorded: assign it.
    """

    __slots__ = ("_listener",)
    _listener: Listener | None

    def __init__(self, values: dict[str, Any], listener: Listener | None = None) -> None:
        object.__setattr__(self, "_listener", listener)
        self._merge(values)

    def update(self, values: object = None, /, **more: Any) -> None:
        """Merge in a dict, a Namespace, a dataclass, the values of a file, or keywords."""
        changes = {} if values is None else plain_config(values, one_event=True)
        changes |= plain_config(more, one_event=True)
        if changes and self._listener:
            self._listener(changes)
        self._merge(changes)

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Return the value of `key`, after setting it to `default` if it is absent."""
        if key not in self:
            self[key] = default
        return self[key]

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise NoAttributeError(str(self._absent(key)))
        return self[key]

    def __missing__(self, key: str) -> NoReturn:
        raise self._absent(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __ior__(self, values: object) -> Self:  # type: ignore[override]
        self.update(values)
        return self

    def _refuse(self, *arguments: object) -> NoReturn:
        raise StateError("nothing can be removed from a config: set it to None, or use a copy()")

    __delitem__ = __delattr__ = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (dict(self),)  # a copy, or one in a worker, is cut off from the run

    def _absent(self, key: object) -> KeyError:
        return not_found(f"the config has no {key!r}", str(key), self)

    def _merge(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            old = self.get(key)
            if not isinstance(value, dict):
                super().__setitem__(key, value)
            elif isinstance(old, Config):
                old._merge(value)
            else:
                super().__setitem__(key, Config(value, _under(key, self._listener)))


def _under(key: str, listener: Listener | None) -> Listener | None:
    """The limit on nesting counts from the top of the config, so it is checked at each level."""
    return listener and (lambda changes: listener(plain_config({key: changes})))
