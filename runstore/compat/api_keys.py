"""API keys. They are remembered only so that they can be kept out of the store."""

import os
import re
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from runstore.values.masking import SHORTEST_KEY, Mask, api_keys_in

_LITERAL = re.compile(
    r"""(?:api_key["'\]]*\s*[=:]|login\((?:key=)?)\s*["']([\w-]{16,})["']""", re.I
)
_VARIABLES = ("WANDB_API_KEY", "COMET_API_KEY")

given: set[str] = set()


def note(key: object) -> None:
    """Remember a key that the script has passed."""
    if isinstance(key, str) and len(key.strip()) >= SHORTEST_KEY:
        given.add(key.strip())


def note_those_in_the_script() -> None:
    """Remember the keys in the command line and the script's text, ahead of any snapshot."""
    for before, argument in pairwise(sys.argv):
        name, is_pair, value = argument.partition("=")
        if before.startswith("-") and not argument.startswith("-"):
            given.update(api_keys_in(argument, before))
        if is_pair:
            given.update(api_keys_in(value, name))
    with suppress(OSError, AttributeError):
        for key in _LITERAL.findall(
            Path(str(sys.modules["__main__"].__file__)).read_text("latin-1")
        ):
            note(key)


def known() -> list[str]:
    """List the keys seen so far and those in the environment, longest first."""
    for variable in _VARIABLES:
        note(os.environ.get(variable))
    return sorted(given, key=len, reverse=True)


def hidden(value: Any, name: str = "") -> Any:
    """Hide API keys in text or a plain config: the known ones, and those named as such."""
    given.update(api_keys_in(value, name))
    return Mask.of(known()).config(value, name)
