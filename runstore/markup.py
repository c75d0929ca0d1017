"""HTML for notebooks. All text is escaped here, so that nothing logged can act in a page."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from html import escape
from itertools import islice

MAX_ROWS = 20
_MAX_CELL = 200  # characters
_LEFT = ' style="text-align: left"'
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'  # or a notebook would typeset $...$


class Html(str):
    """Markup that was made here, and so needs no escaping."""


def text(value: object) -> str:
    """Format a value as escaped text, and cut it short if it is long. `Html` stays as it is."""
    if isinstance(value, Html):
        return value
    if isinstance(value, float):
        value = f"{value:.6g}"
    elif isinstance(value, datetime):
        value = f"{value:%Y-%m-%d %H:%M:%S %Z}"
    shown = "" if value is None else str(value)
    return escape(shown if len(shown) <= _MAX_CELL else f"{shown[:_MAX_CELL]}...")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], count: int) -> Html:
    """Make a table of the first rows, which says how many of `count` are left out."""
    lines = [_row("th", columns), *(_row("td", row) for row in islice(rows, MAX_ROWS))]
    more = f"<small>and {count - MAX_ROWS:,} more</small>" if count > MAX_ROWS else ""
    return Html(f"<table {_NO_MATH}>{''.join(lines)}</table>{more}")


def entries(title: str, values: Mapping[str, object]) -> Html:
    """Make a table of names and values, or nothing if there are none."""
    return table([title, ""], values.items(), len(values)) if values else Html()


def card(title: str, facts: Mapping[str, object], *tables: Html) -> Html:
    """Make a card: a title, a line of the facts that are not empty, and tables side by side."""
    known = ((name, value) for name, value in facts.items() if value not in (None, ""))
    line = " &middot; ".join(f"{text(name)} <b>{text(value)}</b>" for name, value in known)
    boxes = "".join(f"<div>{one}</div>" for one in tables if one)
    style = "display: flex; flex-wrap: wrap; gap: 0 2em; align-items: flex-start"
    head = f"<p><b>{text(title)}</b><br>{line}</p>"
    return Html(f'<div {_NO_MATH}>{head}<div style="{style}">{boxes}</div></div>')


def figure(content: Html, caption: str | None) -> Html:
    """Put a caption, if there is one, below some content."""
    below = f'<div style="white-space: pre-wrap">{escape(caption)}</div>' if caption else ""
    return Html(f"<div {_NO_MATH}>{content}{below}</div>")


def embedded(media_type: str, content: bytes | memoryview) -> Html:
    """Make an image or an audio player that has its content inline."""
    source = f'src="data:{media_type};base64,{b64encode(content).decode()}"'
    is_audio = media_type.startswith("audio/")
    return Html(f"<audio controls {source}></audio>" if is_audio else f"<img {source}>")


def _row(tag: str, cells: Iterable[object]) -> str:
    def cell(value: object) -> str:
        return f"<{tag}{'' if isinstance(value, int | float) else _LEFT}>{text(value)}</{tag}>"

    return f"<tr>{''.join(map(cell, cells))}</tr>"
