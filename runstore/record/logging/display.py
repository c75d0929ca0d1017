"""What a run shows on the console."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from runstore.printing import is_terminal, say
from runstore.values.config.plain import leaves

_Item = TypeVar("_Item")
_MAX_SHOWN = 60  # characters of one value


def echo(step: int, numbers: Mapping[str, float], others: Sequence[tuple[str, Any]]) -> str:
    """Return the line that `echo=True` prints for one log() call."""
    shown = [f"{key} {number:.6g}" for key, number in numbers.items()]
    for key, value in others:
        text = repr(value) if type(value) is float else f"<{type(value).__name__}>"
        if issubclass(type(value), str):
            text = repr(str.__getitem__(value, slice(_MAX_SHOWN)))
        shown.append(f"{key} {text[:_MAX_SHOWN]}{'...' * (len(text) > _MAX_SHOWN)}")
    return " | ".join([f"step {step}", *shown])


def tracked(items: Sequence[_Item]) -> Iterator[_Item]:
    """Yield the items, and show a progress bar if stderr can."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    console.on_broken_pipe = lambda: None  # type: ignore[method-assign]  # rich would exit
    bar = Progress(console=console, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("Storing", total=len(items))
    with suppress(Exception):
        bar.start()
    try:
        for item in items:
            yield item
            bar.advance(task)
    finally:
        with suppress(Exception):
            bar.stop()


def confirm(config: dict[str, Any], may_ask: bool) -> None:
    """Print the config. On a terminal, exit unless the user agrees."""
    entries = dict(leaves(config))
    width = max(map(len, entries), default=0)
    say("\n".join(f"{key:<{width}}  {value!r}" for key, value in entries.items()))
    if may_ask and is_terminal(sys.stdin) and is_terminal(sys.stdout):
        try:
            answer = input("Start this run? [y/N] ")
        except EOFError:
            answer = ""
        if answer.strip().lower() not in ("y", "yes"):
            raise SystemExit("runstore: the run was not started")
