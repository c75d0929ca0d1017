"""What a run shows on the console."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from runstore.values.config import leaves

_Item = TypeVar("_Item")
_MAX_SHOWN = 60  # characters of one value


def echo(step: int, numbers: Mapping[str, float], others: Sequence[tuple[str, Any]]) -> str:
    shown = [f"{key} {number:.6g}" for key, number in numbers.items()]
    for key, value in others:
        text = repr(value) if isinstance(value, str | float) else f"<{type(value).__name__}>"
        shown.append(f"{key} {text[:_MAX_SHOWN]}{'...' * (len(text) > _MAX_SHOWN)}")
    return " | ".join([f"step {step}", *shown])


def tracked(items: Sequence[_Item]) -> Iterable[_Item]:
    from rich.console import Console
    from rich.progress import track

    return track(items, "Storing", console=Console(stderr=True)) if items else items


def confirm(config: dict[str, Any], may_ask: bool) -> None:
    """Print the config. On a terminal, exit unless the user agrees."""
    found = dict(leaves(config))
    width = max(map(len, found), default=0)
    print("\n".join(f"{key:<{width}}  {value!r}" for key, value in found.items()), flush=True)
    if may_ask and all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)):
        try:
            answer = input("Start this run? [y/N] ")
        except EOFError:
            answer = ""
        if answer.strip().lower() not in ("y", "yes"):
            raise SystemExit("runstore: the run was not started")
