"""What stands in for the parts of a real package that a drop-in lacks."""

import re
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, Self

from runstore.errors import NoAttributeError, warn

warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in warned:
        warned.add(message)
        warn(message)


def ignoring(call: str, **arguments: object) -> None:
    """Warn of each argument that was given, and whose meaning is lost."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            warn_once(f"{call}({name}=...) is not supported, and the argument is ignored")


def missing(owner: str, name: str, known: Mapping[str, Any] | None = None) -> Any:
    """For a module's `__getattr__`. Python and its tools probe for private names, which raise."""
    if known and name in known:
        return known[name]
    if name.startswith("_"):
        raise NoAttributeError(f"{owner} has no attribute {name!r}")
    if name.endswith(("Error", "Exception")):  # for an except clause
        return type(name, (Exception,), {})
    return Unsupported(f"{owner}.{name}", known)


def missing_member(owner: str, name: str, methods: str, data: str = "") -> Any:
    """Only the names that match a pattern exist: scripts tell objects apart with `hasattr`."""
    if re.fullmatch(data, name):
        warn_once(f"{owner}.{name} is not supported, and is empty")
        return Nothing()
    if not re.fullmatch(methods, name):
        raise NoAttributeError(f"{owner} has no attribute {name!r}")
    return Unsupported(f"{owner}.{name}")


class Unsupported(ModuleType):
    """A module, class or function that warns once when it is called, and does nothing.

    `known` has the names that do work, under whatever submodule a script looks for them.
    """

    def __init__(self, name: str, known: Mapping[str, Any] | None = None) -> None:
        super().__init__(name)
        self._known = known

    def __getattr__(self, name: str) -> Any:
        return missing(self.__name__, name, self._known)

    def __call__(self, *arguments: Any, **keywords: Any) -> "Nothing":
        warn_once(f"{self.__name__} is not supported, and does nothing")
        return Nothing()

    def __mro_entries__(self, bases: object) -> tuple[type]:
        def start(_: object, *arguments: Any, **keywords: Any) -> None:
            self()

        return (type(self.__name__.rpartition(".")[2], (), {"__init__": start}),)

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __or__(self, other: object) -> Any:
        return Any  # in an annotation

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"<{self.__name__}, which runstore does not support>"


class Nothing:
    """The result of an unsupported call. It is false and empty, and absorbs what is done to it."""

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **keywords: Any) -> Self:
        return self

    __getitem__ = __enter__ = __call__

    def __setitem__(self, *arguments: Any) -> None:
        pass

    __exit__ = __setitem__

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<the result of a call that runstore does not support>"
