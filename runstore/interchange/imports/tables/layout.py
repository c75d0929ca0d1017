"""What a description of one tool's log folders consists of."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path
from typing import Any

from runstore.interchange.imports.report import Reading, Restarts
from runstore.interchange.imports.tables.table import Table, canonical


@dataclass(frozen=True)
class Layout:
    """How a tool spreads a run over files.

    Files are regular expressions for paths from the run's folder. Their groups `prefix` and
    `key` name the keys, and those that start with `run` tell the runs of one folder apart.
    """

    tool: str
    is_a_tool: bool = True  # otherwise a table is a log only if it has a step

    # Which files make one run.
    log: tuple[str, ...] = ()  # one log in several forms, of which the first found is read
    parts: str | None = None  # files that each hold some of the run's keys
    min_files: int = 1
    subfolder: str | None = None  # that has the parts
    summary: str | None = None  # the name of a JSON file with the latest results
    files: str | None = None  # that are stored as they are
    unparsed: str | None = None  # the name of a part that is no table, and which `reshape` reads
    event_tags: str | None = None  # what the tags start with in event files that repeat the log
    only_given: bool = False  # otherwise naming one file imports its whole run
    are_downloads: bool = False  # the name of a run is all that identifies it

    # How its tables are recognised.
    columns: tuple[str, ...] = ()  # each matches the canonical name of some column
    accepts: Callable[[Table], bool] = lambda _: True  # which gets a table's first rows
    marks: tuple[str, ...] = ()  # the names of files that together leave no doubt

    # How its rows are read.
    reshape: Callable[[list[Table], Reading], list[Table]] = lambda tables, _: tables
    step: str | None = None
    zone: tzinfo | None = None  # of dates that name none; None is the local one
    omit: tuple[str, ...] = ()  # columns that are no metrics
    restarts: Restarts = "keep"  # what it means if the steps start again

    # Where the rest is.
    config: tuple[str, ...] = ()  # the names of config files, besides the usual ones
    details: str | Callable[[Path, list[Table]], dict[str, Any]] | None = None  # as JSON
    # Dotted paths into the details, `config`, or `parent`, the name of the folder above.
    labels: dict[str, str] = field(default_factory=dict)
    wrapper: str | None = None  # the name of a folder that is left off the run's name

    def part(self, name: str) -> re.Match[str] | None:
        """Match the path of a part."""
        return re.fullmatch(self.parts, name, re.IGNORECASE) if self.parts else None

    def form(self, name: str) -> int | None:
        """Which form of the log has this path, if any."""
        return next((n for n, log in enumerate(self.log) if re.fullmatch(log, name, re.I)), None)

    def run_of(self, part: re.Match[str]) -> str:
        """The run that the path of a part names."""
        names = (text for group, text in part.groupdict("").items() if group.startswith("run"))
        return "".join(names).strip("_.-")

    def stores(self, name: str) -> bool:
        """Whether the file with this path is stored as it is."""
        return bool(self.files and re.fullmatch(self.files, name))

    def is_in(self, folder: Path) -> bool:
        """Whether a folder has all of the tool's marks."""
        return bool(self.marks) and all((folder / name).is_file() for name in self.marks)

    def paths_in(self, folder: Path) -> list[Path]:
        """The files of a run's folder, with those under the top of `subfolder`."""
        inner = (folder / Path(self.subfolder).parts[0]).rglob("*") if self.subfolder else ()
        return sorted(filter(Path.is_file, [*folder.iterdir(), *inner]))

    def recognises(self, head: Table) -> bool:
        """Whether a table that starts with these rows is one of the tool's."""
        names = list(map(canonical, head.header))
        has_columns = all(any(re.fullmatch(c, n) for n in names) for c in self.columns)
        return has_columns and self.accepts(head)
