"""Rows of named values, whichever kind of text file they came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from runstore.interchange.imports.report import Reading
from runstore.interchange.imports.source import UNTIMED

# The first of these that a table has is its step.
AXES = ("step", "global_step", "trainer/global_step", "iteration", "iter", "epoch")
HEAD = 32  # rows by which a file is recognised
ROWS = "rows"  # the stream of a log that is one file

# Words in the name of a column that may be the step, the finest first.
_COARSEST = "episodes?|epochs?|ep|rounds?|generations?"
_COUNTERS = (
    "(time)?steps?",
    "iterations?|iters?|itr|it|updates?",
    "batch(es)?|frames",
    _COARSEST,
)
_USUAL_STEMS = ("metrics", "results", "trainer_state")

Row = tuple[int, dict[str, Any]]  # where it is in the file, and its values


@dataclass(frozen=True)
class File:
    """A text file under the folder `top`. `named` says that the user gave this very file."""

    path: Path
    top: Path
    named: bool
    is_json: bool

    @property
    def label(self) -> str:
        """What the id of the file's run starts with."""
        folder = self.path.parent.name
        return folder if is_usual(self.path) else f"{folder}/{self.path.stem}"

    @property
    def run_name(self) -> str:
        """The name of the file's run, if no layout gives it another."""
        path = self.path
        return name_of(path.parent if is_usual(path) else path.with_suffix(""), self.top)


@dataclass(frozen=True)
class Clock:
    """The columns that say when a row was logged, and the time that their cells stand for."""

    columns: tuple[str, ...] = ()
    times: dict[object, int] = field(default_factory=dict)

    def cell(self, row: dict[str, Any]) -> object:
        """A row's date, as it is spelled. None if it has none."""
        cells = [row[column] for column in self.columns if row.get(column) is not None]
        if len(cells) == 1 and isinstance(cells[0], int | float):
            return cells[0]
        return " ".join(map(str, cells)) or None

    def time_of(self, row: dict[str, Any]) -> int:
        """When a row was logged, or UNTIMED."""
        return self.times.get(self.cell(row), UNTIMED) if self.columns else UNTIMED


@dataclass(frozen=True)
class Table:
    """Rows from one file. A reader fills in the first group of fields, and a layout the rest."""

    file: File
    rows: list[Row]
    unit: str = "line"  # what the rows' numbers count
    is_open: bool = False  # the last row may have been caught while it was being written
    first_row_cut: tuple[Row, ...] = ()  # each way that the first row may have been caught so
    start: str = ""  # the first lines of the file
    header: tuple[str, ...] = ()  # of a CSV file, which also names the columns that are empty

    run: str = ""  # tells the runs of one file apart
    name: str | None = None  # of that run
    stream: str = ROWS
    step: str | None = None  # the column; without one, the rows count from 0
    clock: Clock = field(default_factory=Clock)
    is_summary: bool = False  # its one row holds results, and no curve
    is_in_doubt: bool = False  # it may hold several runs, and a note has said so
    config: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # in which a layout finds its labels

    @cached_property
    def columns(self) -> list[str]:
        """The names in the rows, in the order in which they first appear."""
        return list(dict.fromkeys(name for _, row in self.rows for name in row))

    def cells(self, column: str) -> list[Any]:
        """The values in a column, without the empty ones."""
        return [row[column] for _, row in self.rows if row.get(column) is not None]

    def has_steps(self, reading: Reading) -> bool:
        """Whether a column counts steps, or is one that was said to tell runs apart."""
        names = [*self.header, *self.columns]
        if {*map(canonical, reading.run_columns)} & {*map(canonical, names)}:
            return True
        return bool(axis_among(names, reading.step)) or any(map(self.rises, counters_among(names)))

    def is_whole(self, column: str) -> bool:
        """Whether a column has values, and all are whole numbers."""
        cells = self.cells(column)
        return bool(cells) and all(type(c) in (int, float) and c % 1 == 0 for c in cells)

    def rises(self, column: str) -> bool:
        """Whether a column has whole numbers that go up at least every other row, or one by one."""
        cells = self.cells(column)
        if len(cells) < max(2, len(self.rows) / 2) or not self.is_whole(column):
            return False
        if cells[0] in (0, 1) and {b - a for a, b in pairwise(cells)} == {0, 1}:
            return True
        return self.share_of_rises(column) >= 0.5 and cells[0] == min(cells)

    def share_of_rises(self, column: str) -> float:
        """How often a number in a column is greater than the one before, from 0 to 1."""
        numbers = [cell for cell in self.cells(column) if isinstance(cell, int | float)]
        return sum(a < b for a, b in pairwise(numbers)) / max(1, len(numbers) - 1)

    def is_length(self, column: str) -> bool:
        """Whether a column such as `steps` has the length of each row's episode, and no count."""
        if len(self.cells(column)) < len(self.rows) or self.share_of_rises(column) > 0.75:
            return False
        coarse = counters_among(self.columns, (_COARSEST,))
        return column not in coarse and any(
            self.is_whole(c)
            and len(self.cells(c)) == len(self.rows)
            and self.share_of_rises(c) > 0.9
            for c in coarse
        )


def canonical(column: str) -> str:
    """A column's name in lower case, with one underscore between its words."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower()).strip("_")


def axis_among(columns: Iterable[str], *asked: str | None) -> str | None:
    """The column that counts the steps: the first asked for that is there, or a usual one."""
    columns = list(columns)
    by_name = {canonical(column): column for column in reversed(columns)}
    for name in (*filter(None, asked), *AXES):
        if name in asked and name in columns:
            return name
        if canonical(name) in by_name:
            return by_name[canonical(name)]
    return None


def counters_among(columns: Iterable[str], patterns: tuple[str, ...] = _COUNTERS) -> list[str]:
    """The columns with a name such as `num_updates` or `Epoch #`, the finest first."""
    ranks = {}
    for column in columns:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)
        while words and words[-1].lower() in ("num", "number", "no", "idx", "index", "total"):
            words.pop()
        if words and "per" not in map(str.lower, words):
            for rank, pattern in enumerate(patterns):
                if re.fullmatch(pattern, words[-1].lower()):
                    ranks[column] = rank
    return sorted(ranks, key=ranks.__getitem__)


def name_of(path: Path, top: Path) -> str:
    """The path from the folder that was given, as TensorBoard names runs."""
    return path.relative_to(top).as_posix() if top in path.parents else path.name


def has_the_name_of_a_log(path: Path) -> bool:
    """Whether the file's name says that it holds metrics."""
    return bool(re.search(r"metrics|history|scalars|(?<![a-z])logs?(?![a-z])", path.stem.lower()))


def is_usual(path: Path) -> bool:
    """Whether the file has the name that a framework gives it, so that its folder names the run."""
    return path.stem.lower() in _USUAL_STEMS
