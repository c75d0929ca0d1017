"""Progress bars for long work. They show only on a terminal, or in a notebook with ipywidgets."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

from runstore.printing import is_terminal

_Item = TypeVar("_Item")


@contextmanager
def bar(doing: str, total: float | None, shown: bool) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that advances it. Any thread may call that."""
    is_notebook = hasattr(ipython_shell(), "kernel")
    # Without ipywidgets, rich draws nothing in a notebook, and warns.
    if not (shown and (find_spec("ipywidgets") if is_notebook else is_terminal(sys.stderr))):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(doing, total=total)
        yield lambda done: progress.advance(task, done)


def each(doing: str, items: Iterable[_Item], shown: bool) -> Iterator[_Item]:
    """Yield the items, with a progress bar that counts them."""
    listed = list(items)
    with bar(doing, len(listed), shown) as advance:
        for item in listed:
            yield item
            advance(1)


def ipython_shell() -> Any:
    """Return the IPython shell that runs this code, or None."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
