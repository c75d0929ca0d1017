"""API keys. They are remembered only so that they can be kept out of the store."""

import os
import re
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

_HIDDEN = "<hidden>"
_NAME = re.compile(r"api[-_]?key$|(wandb|comet)[-_.]?(key|token)$", re.I)
_LITERAL = re.compile(
    r"""(?:api_key["'\]]*\s*[=:]|login\((?:key=)?)\s*["']([\w-]{16,})["']""", re.I
)
_VARIABLES = ("WANDB_API_KEY", "COMET_API_KEY")
_SHORTEST = 6  # a shorter one is a placeholder, which would be found inside ordinary words

given: set[str] = set()


def note(key: object) -> None:
    if isinstance(key, str) and len(key.strip()) >= _SHORTEST:
        given.add(key.strip())


def note_those_in_the_script() -> None:
    """A run may take its snapshot before the script gets to the line that passes the key."""
    for before, argument in pairwise(sys.argv):
        name, is_pair, value = argument.partition("=")
        if before.startswith("-") and not argument.startswith("-"):
            _note_named(argument, before)
        if is_pair:
            _note_named(value, name)
    with suppress(OSError, AttributeError):
        for key in _LITERAL.findall(
            Path(str(sys.modules["__main__"].__file__)).read_text("latin-1")
        ):
            note(key)


def known() -> list[str]:
    for variable in _VARIABLES:
        note(os.environ.get(variable))
    return sorted(given, key=len, reverse=True)


def hidden(value: Any, name: str = "") -> Any:
    """Text or a plain config without the keys: the known ones, and those that are named as such."""
    _note_named(value, name)  # first, since an earlier entry may repeat one
    return _without(known(), value, name)


def _note_named(value: Any, name: str) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _note_named(item, key)
    elif isinstance(value, list):
        for item in value:
            _note_named(item, name)
    elif _NAME.search(name):
        note(value)


def _without(keys: list[str], value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _without(keys, item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(keys, item, name) for item in value]
    if isinstance(value, str):
        if value and _NAME.search(name):
            return _HIDDEN
        for key in keys:
            value = value.replace(key, _HIDDEN)
    return value
