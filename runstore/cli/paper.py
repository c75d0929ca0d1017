"""Tables for a paper: Markdown and LaTeX, with results as mean ± std."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

_MARKDOWN = {ord(char): f"\\{char}" for char in "\\`*_[]<>|&~$@#"}
_LATEX = {ord(char): f"\\{char}" for char in "{}$&#_%"} | str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "[": "{[}",  # at the start of a row, these two would be arguments of the line break
        "*": "{*}",
        "±": r"$\pm$",
    }
)
_FIXED = (1e-4, 1e7)  # beyond these, a number has an exponent


def markdown(rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> Iterator[str]:
    """Yield the lines of a Markdown table. The first row is its header."""
    header, *body = ([text.translate(_MARKDOWN) for text in row] for row in rows)
    for row in (header, ["---:" if right else "---" for right in numeric], *body):
        yield f"| {' | '.join(row)} |"


def latex(rows: Sequence[Sequence[str]], numeric: Sequence[bool]) -> Iterator[str]:
    """Yield the lines of a `tabular` in the style of booktabs. The first row is its header."""
    header, *body = (" & ".join(map(_in_latex, row)) + r" \\" for row in rows)
    yield rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}"
    yield from (r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}")


def condensed(means: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Turn a long table of `Store.seeds` into a row for each group and a column for each key."""
    import polars as pl

    from runstore.query.analysis.frames import free_name

    labels = means[:, :-4]
    groups = list(map(repr, labels.iter_rows()))  # as text, since NaN equals nothing
    firsts = {group: row for row, group in reversed(list(enumerate(groups)))}
    rows = sorted(firsts.values())
    columns = labels[rows].to_dict()
    for key in keys:
        own = {g: r[1:] for g, r in zip(groups, means[:, -4:].rows(), strict=True) if r[0] == key}
        places = max((_places(mean, std) for mean, std, _ in own.values()), default=0)
        texts = {g: _result(mean, std, count, places) for g, (mean, std, count) in own.items()}
        cells = pl.Series([texts.get(groups[row]) for row in rows], dtype=pl.String)
        columns[free_name(key, "metric.", columns, ())] = cells
    return pl.DataFrame(columns)


def _in_latex(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", text.translate(_LATEX))  # no ligatures


def _result(mean: float, std: float | None, count: int, places: int) -> str:
    def spelt(number: float) -> str:
        return f"{number:.{places}f}" if _is_fixed(mean) else f"{number:.3g}"

    return f"{spelt(mean)}{'' if std is None else f' ± {spelt(std)}'} (n={count})"


def _places(mean: float, std: float | None) -> int:
    """The decimals that show two digits of the spread, or three of a mean that has none."""
    if not _is_fixed(mean):
        return 0
    if not std or not math.isfinite(std):
        return _decimals_for(3, mean)
    return min(_decimals_for(2, std), _decimals_for(6, max(abs(mean), std)))


def _decimals_for(digits: int, number: float) -> int:
    return max(digits - 1 - int(f"{number:.{digits - 1}e}".partition("e")[2]), 0)


def _is_fixed(number: float) -> bool:
    return number == 0 or _FIXED[0] <= abs(number) < _FIXED[1]
